"""No run is ever lost. Set KILLS to kill each trainer more often than twice."""

import errno
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    copy_model,
    edit_json,
    failure,
    finish,
    interrupt,
    largest_difference,
    read_jsonl,
    reward_model,
    start,
    train,
    train_flags,
    train_watched,
    weights,
    without_times,
    write_jsonl,
)
from safetensors.torch import save_file

from minirlhf.commands import main
from minirlhf.common.console import UserError
from minirlhf.common.settings import TrainSettings
from minirlhf.data.dataset import load_rows
from minirlhf.pretrained import load_tokenizer
from minirlhf.run.script import command_line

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


@pytest.mark.parametrize("command", TRAINERS)
def test_lora_resumes_bit_for_bit_from_only_what_is_trained(command, job, tmp_path, capsys):
    job |= {"lora_rank": 1, "steps": 5, "eval_fraction": 0.2}
    train(command, **job, out=tmp_path / "whole")
    interrupt(capsys, command, 3, **job, out=tmp_path / "broken")
    train(command, **job, out=tmp_path / "broken", resume=True)
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    size = (tmp_path / "whole/checkpoint/state.pt").stat().st_size
    assert size < (job["model"] / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize("command", TRAINERS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_rest_is_bit_for_bit(command, number, job, tmp_path, capsys):
    job |= {"eval_fraction": 0.2, "eval_every": 3}
    if command == "ppo" and number == signal.SIGINT:
        job |= {"critic": job["model"], "ptx_data": job["data"]}
    train(command, **job, out=tmp_path / "whole")
    interrupt(capsys, command, 7, number, **job, out=tmp_path / "run")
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


def test_checkpoints_are_made_by_the_clock(job, tmp_path, monkeypatch):
    now, saved = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: now() + 70 * len(saved))  # 70 seconds a step

    def look(run):
        path = run.folder / "checkpoint/state.pt"
        saved.append(torch.load(path)["step"] if path.exists() else 0)

    train_watched("sft", look, **job, out=tmp_path)
    assert saved == [0] * 5 + [5] * 5 + [10] * 2


def test_a_change_to_the_maths_is_refused_by_name(job, tmp_path, capsys):
    job |= {"model": copy_model(job["model"], tmp_path / "m"), "out": tmp_path / "run"}
    interrupt(capsys, "dpo", 3, **job)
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
    monkeypatch.setattr("minirlhf.pretrained.hardware.has_bf16", lambda device: True)
    interrupt(capsys, "sft", 3, **job)
    monkeypatch.setattr("minirlhf.pretrained.hardware.has_bf16", lambda device: False)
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
        assert any("rows" in line for line in process.stderr)
        assert "in use by another run" in failure(capsys, train, "sft", **job, resume=True)
    finally:
        process.kill()
        process.communicate()


def test_running_out_of_memory_names_the_flag(job, tmp_path, capsys):
    def too_much(run):
        torch.empty(2**60, dtype=torch.uint8)

    message = failure(capsys, train_watched, "sft", too_much, **job, out=tmp_path)
    assert "--micro-batch-tokens" in message


def test_a_retrained_reward_model_is_refused(job, tmp_path, capsys):
    job |= {"reward": reward_model(job["model"], tmp_path / "rm"), "out": tmp_path / "run"}
    interrupt(capsys, "ppo", 3, **job)
    save_file(
        {k: -w for k, w in weights(job["reward"]).items()}, job["reward"] / "model.safetensors"
    )
    assert "--reward is not what it was" in failure(capsys, train, "ppo", **job, resume=True)


def test_a_ctrl_c_that_breaks_the_step_is_told_as_an_interrupt(job, tmp_path, capsys):
    def compiler_killed(run):
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("C++ compile error")

    message = failure(
        capsys, train_watched, "sft", compiler_killed, **job, out=tmp_path / "run", status=130
    )
    assert "Interrupted in step 1" in message


def failing_reward(folder, call, how="raise KeyError"):
    """It fails at that call, counted from 1, as long as the file `broken` is there."""
    (folder / "broken").touch()
    (folder / "r.py").write_text(
        "import pathlib\ncalls = []\ndef f(responses):\n    calls.append(0)\n"
        f"    if len(calls) == {call} and pathlib.Path(__file__).with_name('broken').exists():\n"
        f"        {how}\n    return [text.count('e') + len(text) for text in responses]\n"
    )
    return f"{folder}/r.py:f"


# The calls are the starting samples, a step each, and three for the evaluation after step 4.
@pytest.mark.parametrize(
    ("call", "how", "saved"),
    [(4, "raise KeyError", 2), (4, "exit()", 2), (7, "raise KeyError", 4), (9, "exit(0)", 4)],
)
def test_a_failing_reward_loses_no_step(call, how, saved, job, tmp_path, capsys):
    job |= {"reward": failing_reward(tmp_path, call, how), "eval_fraction": 0.2, "eval_every": 4}
    message = failure(capsys, train, "ppo", **job, out=tmp_path / "run")
    assert f"Saved after step {saved}." in message and "r.py:f raised" in message
    (tmp_path / "broken").unlink()
    main(["ppo", "--out", str(tmp_path / "run"), "--resume"])
    assert f"Resuming after step {saved} " in capsys.readouterr().err
    train("ppo", **job, out=tmp_path / "whole")
    assert_identical(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize(
    ("command", "update", "copied", "saved"),
    [("sft", 6, 0, 5), ("dpo", 6, 0, 5), ("ppo", 7, 0, 3), ("ppo", 8, 10**6, 3), ("ppo", 8, 0, 2)],
)
def test_a_bug_saves_the_last_whole_step_and_never_half_of_one(
    command, update, copied, saved, job, tmp_path, monkeypatch, capsys
):
    """PPO's eighth update is the second of its fourth step."""
    job["save_every"], passes = 2, iter(range(1, 99))

    def plant(optimizer):
        optimizer.weights[-1].register_hook(lambda gradient: gradient + 0 / (next(passes) - update))

    monkeypatch.setattr("minirlhf.run.COPIED_WEIGHTS", copied)
    with pytest.raises(ZeroDivisionError):
        train_watched(command, at_start=plant, **job, out=tmp_path / "run")
    train(command, **job, out=tmp_path / "run", resume=True)
    assert f"Resuming after step {saved} " in capsys.readouterr().err
    train(command, **job, out=tmp_path / "whole")
    assert_identical(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("command", TRAINERS)
def test_out_and_resume_are_enough_from_any_folder(command, job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    job |= {"model": copy_model(job["model"], Path("m")), "data": shutil.copy(job["data"], ".")}
    job |= {"seed": 3, "eval_fraction": 0.3}
    if command == "ppo":
        job["reward"] = shutil.copy(ROOT / "tests/reward_functions.py", ".") + ":vowels"
        job["reward_tokenizer"] = "m"
    train(command, **job, out=tmp_path / "whole")
    interrupt(capsys, command, 5, signal.SIGHUP, **job, out=tmp_path / "run")
    monkeypatch.chdir("run")
    main([command, "--out", ".", "--resume"])
    assert_identical(tmp_path / "whole", tmp_path / "run")


@pytest.mark.parametrize("command", TRAINERS)
def test_a_finished_run_is_left_alone_or_given_more_steps(command, job, tmp_path, capsys):
    job |= {"lr_decay": "none", "warmup": 0, "lora_rank": 2 * (command == "rm")}
    out = tmp_path / "run"
    train(command, **job | {"steps": 4}, out=out)
    for name in (added := ("README.md", "model-int8.safetensors")):
        (out / "model" / name).write_text("mine")
    edit_json(out / "model/config.json", mine=True)
    again = [command, "--out", str(out), "--resume"]
    main(again)
    assert "mine" in (out / "model/config.json").read_text()
    assert "has done 4 steps" in failure(capsys, main, [*again, "--steps", "3"])

    main([*again, "--steps", "12"])
    assert all((out / "model" / name).read_text() == "mine" for name in added)
    train(command, **job, out=tmp_path / "whole")
    assert_identical(tmp_path / "whole", out)


def own_script(stop_at=0, **state):
    def train(cfg, run):
        data = load_rows(cfg, load_tokenizer(cfg.model), "completion")
        model = run.loader.load(cfg.model)
        run.begin(data, run.optimizer(data, model), **state)
        for step in run.steps():
            state["totals"]["sum"] += np.float32(0.1)
            if step == stop_at:
                raise UserError("stopped")
            state["totals"][step], state["seen"][step] = [np.arange(2)], 1
            run.log({"sum": torch.tensor(float(state["totals"]["sum"]), requires_grad=True)})

    return train


def test_a_scripts_own_state_may_hold_numpy_and_dicts_and_it_may_log_tensors(job, tmp_path, capsys):
    argv = train_flags("sft", **job, out=tmp_path, resume=True)
    script = own_script(3, totals={"sum": np.float32(0)}, seen=np.zeros(13))
    assert "Saved after step 2" in failure(capsys, command_line, TrainSettings, script, argv)
    totals, seen = {"sum": np.float32(0)}, np.zeros(13)
    command_line(TrainSettings, own_script(totals=totals, seen=seen), argv)
    assert type(totals["sum"]) is np.float32 and totals[1][0].tolist() == [0, 1]
    assert seen.sum() == 12
    sums = [line["sum"] for line in read_jsonl(tmp_path / "metrics.jsonl")]
    assert sums == pytest.approx([n / 10 for n in range(1, 13)])


@pytest.mark.parametrize("state", [0.5, {"where": Path()}])
def test_state_that_cannot_be_saved_is_refused_before_step_1(state, job, tmp_path, capsys):
    argv = train_flags("sft", **job, out=tmp_path / "run")
    assert "state 'odd'" in failure(
        capsys, command_line, TrainSettings, own_script(odd=state), argv
    )
    assert not (tmp_path / "run").exists()


def test_a_bug_in_an_export_is_not_told_as_a_full_disk(job, tmp_path):
    def plant(optimizer):
        optimizer.models[0].config.source["not JSON"] = {1}

    with pytest.raises(TypeError):
        train_watched("sft", at_start=plant, **job, out=tmp_path / "run")


def test_a_copy_of_the_working_folder_uses_its_own_files(job, tmp_path, monkeypatch, capsys):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path / "a")
    failure(capsys, train, "ppo", **job, reward=failing_reward(Path(), 4), out=Path("run"))
    monkeypatch.chdir(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    Path("broken").unlink()
    main(["ppo", "--out", "run", "--resume"])
    assert len(read_jsonl(Path("run/metrics.jsonl"))) == 12
