"""No run is ever lost. Set KILLS to kill each trainer more often than twice."""

import errno
import os
import random
import shutil
import signal
import time

import pytest
import torch
from helpers import (
    copy_model,
    failure,
    finish,
    largest_difference,
    read_jsonl,
    reward_model,
    start,
    train,
    weights,
    without_times,
    write_jsonl,
)
from safetensors.torch import save_file

from minirlhf import checkpoint
from minirlhf.optim import Optimizer
from minirlhf.run import Run

TRAINERS = ["sft", "rm", "dpo", "ppo"]


def assert_identical(a, b):
    assert without_times(read_jsonl(a / "metrics.jsonl")) == without_times(
        read_jsonl(b / "metrics.jsonl")
    )
    assert (a / "samples.jsonl").read_text() == (b / "samples.jsonl").read_text()
    for name in ("model", "ema", "best"):
        if (a / name).exists():
            assert largest_difference(a / name, b / name) == 0


@pytest.fixture
def job(tiny, pairs):
    return {"model": tiny, "data": pairs, "batch_size": 2, "steps": 12, "lr": 1e-3}


def interrupt(monkeypatch, capsys, command, at, number=signal.SIGINT, **flags):
    log = Run.log

    def log_and_signal(run, metrics, prefix=""):
        log(run, metrics, prefix)
        if run.step == at and not prefix:
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "log", log_and_signal)
        assert "--resume" in failure(capsys, train, command, **flags, status=128 + number)


@pytest.mark.parametrize("command", TRAINERS)
def test_lora_resumes_bit_for_bit_from_only_what_is_trained(
    command, job, tmp_path, monkeypatch, capsys
):
    job |= {"lora_rank": 1, "steps": 5, "eval_fraction": 0.2}
    train(command, **job, out=tmp_path / "whole")
    interrupt(monkeypatch, capsys, command, 3, **job, out=tmp_path / "broken")
    train(command, **job, out=tmp_path / "broken", resume=True)
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    size = (tmp_path / "whole/checkpoint/state.pt").stat().st_size
    assert size < (job["model"] / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize("command", TRAINERS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_rest_is_bit_for_bit(
    command, number, job, tmp_path, monkeypatch, capsys
):
    job |= {"eval_fraction": 0.2, "eval_every": 3}
    if command == "ppo" and number == signal.SIGINT:
        job |= {"critic": job["model"], "ptx_data": job["data"]}
    train(command, **job, out=tmp_path / "whole")
    interrupt(monkeypatch, capsys, command, 7, number, **job, out=tmp_path / "run")
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 7
    train(command, **job, out=tmp_path / "run", resume=True)
    assert "Resuming after step 7" in capsys.readouterr().err
    assert_identical(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("command", TRAINERS)
def test_kill_9_at_random_moments(command, job, tmp_path):
    """With a save after every step, much of the time is spent in the middle of one."""
    kills, draws, out = int(os.environ.get("KILLS", "2")), random.Random(command), tmp_path / "run"
    job |= {"steps": 30 * kills, "save_every": 1, "eval_fraction": 0.2, "eval_every": 7, "lr": 1e-4}
    lines = train(command, **job, out=tmp_path / "whole")
    step_time = sorted(line["seconds"] for line in lines)[len(lines) // 2]
    for _ in range(kills):
        process = start(command, **job, out=out, resume=True)
        for line in process.stderr:
            if " runs on " in line:
                break
        config = out / "config.json"
        before = config.stat().st_mtime_ns if config.exists() else None
        while process.poll() is None and not (
            config.exists() and config.stat().st_mtime_ns != before
        ):
            time.sleep(0.002)
        time.sleep(draws.uniform(0, 20 * step_time))
        process.kill()
        finish(process, status=-signal.SIGKILL)
    train(command, **job, out=out, resume=True)
    assert_identical(tmp_path / "whole", out)


def test_a_full_disk_leaves_the_last_checkpoint_whole(job, tmp_path, monkeypatch, capsys):
    train("sft", **job, out=tmp_path / "whole")
    save = torch.save

    def save_until_full(content, file):
        if content["step"] > 4:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_until_full)
        assert "No space left" in failure(
            capsys, train, "sft", **job, out=tmp_path / "run", save_every=4
        )
    assert os.listdir(tmp_path / "run/checkpoint") == ["state.pt"]
    train("sft", **job, out=tmp_path / "run", resume=True)
    assert "Resuming after step 4" in capsys.readouterr().err
    assert_identical(tmp_path / "whole", tmp_path / "run")


def test_checkpoints_are_made_by_the_clock_unless_told_otherwise(job, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(checkpoint, "save", lambda *args, step, **rest: saved.append(step))
    train("sft", **job, out=tmp_path / "quick")
    monkeypatch.setattr("minirlhf.run.SAVE_SECONDS", 0)
    train("sft", **job, out=tmp_path / "slow")
    assert saved == [12, *range(1, 13)]


def test_a_change_to_the_maths_is_refused_by_name(job, tmp_path, monkeypatch, capsys):
    job |= {"model": copy_model(job["model"], tmp_path / "m"), "out": tmp_path / "run"}
    interrupt(monkeypatch, capsys, "dpo", 3, **job)
    fewer = write_jsonl(tmp_path / "fewer.jsonl", read_jsonl(job["data"])[1:])
    other = copy_model(job["model"], tmp_path / "other", layer_norm_epsilon=1e-3)
    for change in ({"data": fewer}, {"model": other}, {"beta": 0.2}, {"steps": 13}, {"seed": 1}):
        assert f"--{next(iter(change))} " in failure(
            capsys, train, "dpo", **job | change, resume=True
        )
    assert "no --beta" in failure(capsys, train, "sft", **job, resume=True)

    moved = {"model": job["model"].rename(tmp_path / "moved"), "micro_batch_tokens": 5}
    moved["data"] = shutil.copy(job["data"], tmp_path / "copy.jsonl")
    assert len(train("dpo", **job | moved, resume=True)) == 12


def test_a_resumed_run_keeps_the_precision_that_auto_chose(job, tmp_path, monkeypatch, capsys):
    job |= {"precision": "auto", "out": tmp_path / "run"}
    monkeypatch.setattr("minirlhf.hardware.choose_precision", lambda model: "bf16")
    interrupt(monkeypatch, capsys, "sft", 3, **job)
    monkeypatch.setattr("minirlhf.hardware.choose_precision", lambda model: "fp32")
    train("sft", **job, resume=True)
    assert "in bf16" in capsys.readouterr().err


def test_a_checkpoint_has_a_version_and_cannot_run_code(job, tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    job["out"] = tmp_path / "run"
    train("sft", **job)
    for content, message in [({"format": 99}, "format 99"), ({"format": Trap()}, "no checkpoint")]:
        torch.save(content, job["out"] / "checkpoint/state.pt")
        assert message in failure(capsys, train, "sft", **job, resume=True)
    assert not (tmp_path / "ran").exists()


def test_no_run_overwrites_another_or_a_model(job, tmp_path, capsys):
    original, job["model"] = job["model"], copy_model(job["model"], tmp_path / "home/model")
    for out in (job["model"], tmp_path / "home"):
        for resume in (False, True):
            assert "is not a run" in failure(capsys, train, "sft", **job, out=out, resume=resume)
    job["out"] = job["model"] / "inside"
    train("sft", **job)
    assert "already holds a run" in failure(capsys, train, "sft", **job)
    assert len(train("sft", **job, resume=True)) == 12
    assert largest_difference(job["model"], original) == 0


def test_two_runs_cannot_share_a_folder(job, tmp_path, capsys):
    job |= {"out": tmp_path / "run", "steps": 10**6}
    process = start("sft", **job)
    try:
        assert "rows" in process.stderr.readline()
        assert "in use by another run" in failure(capsys, train, "sft", **job, resume=True)
    finally:
        process.kill()
        process.communicate()


def test_running_out_of_memory_names_the_flag(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Optimizer, "update", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    assert "--micro-batch-tokens" in failure(capsys, train, "sft", **job, out=tmp_path / "run")


def test_a_retrained_reward_model_is_refused(job, tmp_path, monkeypatch, capsys):
    job |= {"reward": reward_model(job["model"], tmp_path / "rm"), "out": tmp_path / "run"}
    interrupt(monkeypatch, capsys, "ppo", 3, **job)
    save_file(
        {k: -w for k, w in weights(job["reward"]).items()}, job["reward"] / "model.safetensors"
    )
    assert "--reward is not what it was" in failure(capsys, train, "ppo", **job, resume=True)


def test_a_ctrl_c_that_breaks_the_step_is_told_as_an_interrupt(job, tmp_path, monkeypatch, capsys):
    def compiler_killed(*args):
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("C++ compile error")

    monkeypatch.setattr(Optimizer, "update", compiler_killed)
    message = failure(capsys, train, "sft", **job, out=tmp_path / "run", status=130)
    assert "Interrupted in step 1" in message
