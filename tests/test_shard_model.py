"""--shard-model, through the real scripts under torchrun, on gloo."""

import math
import pickle
import shutil
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    assert_same_run,
    failure,
    finish,
    largest_difference,
    read_jsonl,
    reward_model,
    run_on_ranks,
    slow,
    start,
    stored_model,
    train,
    train_flags,
    two_nodes,
    write_jsonl,
)

from minirlhf.commands import main

EQUAL = {"lr": 1e-4, "adam_eps": 1e-5}  # at 1e-8, rounding moves weights whose true gradient is 0


def line(command, **flags):
    return [command, *train_flags(command, **flags)]


@pytest.mark.parametrize("ranks", [*slow(2), 3])
def test_every_trainer_gives_the_same_sharded(ranks, tiny, pairs, tmp_path):
    """6 rows in batches of 5 and 1, so ranks have unlike numbers of passes, and then no rows."""
    data = write_jsonl(tmp_path / "a.jsonl", read_jsonl(pairs)[:6])
    held_out = write_jsonl(tmp_path / "b.jsonl", read_jsonl(pairs)[6:])
    llama, scorer = stored_model("llama3", tmp_path / "llama"), reward_model(tiny, tmp_path / "rm")
    common = {"model": tiny, "data": data, "eval_data": held_out, "batch_size": 5, "steps": 2}
    judged = {"reward": f"judge:{llama}", "judge_question": "Is it kind?", "batch_size": 4}
    jobs = {
        "sft": ("sft", {"weight_decay": 0.1, "model": stored_model("opt-350m", tmp_path / "opt")}),
        "rm": ("rm", {}),
        "dpo": (
            "dpo",
            {
                "model": llama,
                "reference": stored_model("qwen3", tmp_path / "qwen"),
                "max_grad_norm": 0.01,
            },
        ),
        "ppo": ("ppo", {"ptx_data": data, "critic": scorer, "reward": scorer}),
        "grpo": ("grpo", {"batch_size": 4, "model": llama, "train_layers": 1}),
        "lora": ("ppo", {"lora_rank": 2, "minibatches": 1, **judged}),
        "t5": ("dpo", {"model": stored_model("flan-t5", tmp_path / "flan")}),
    }
    lines = []
    for name, (command, flags) in jobs.items():
        flags = common | EQUAL | flags
        train(command, **flags, out=tmp_path / f"{name}-alone")
        more = {"micro_batch_tokens": 20 if name != "lora" else 200, "recompute": ranks == 3}
        lines.append(
            line(command, **flags, **more, shard_model=True, out=tmp_path / f"{name}-ranks")
        )
    assert run_on_ranks(ranks, lines, tmp_path).count(f"Sharding over {ranks}") == len(jobs)
    for name in jobs:
        assert_same_run(tmp_path / f"{name}-alone", tmp_path / f"{name}-ranks")
    assert largest_difference(tmp_path / "ppo-alone/ema", tmp_path / "ppo-ranks/ema") < 1e-5


@pytest.mark.slow
def test_compiled_and_in_bf16_it_starts_where_its_reference_is(tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "precision": "bf16", "compile": True, **EQUAL}
    train("dpo", **job | {"compile": False}, out=tmp_path / "alone")
    auto = job | {"precision": "auto", "compile": False, "lora_rank": 2, "shard_model": True}
    lines = [line("dpo", **job, shard_model=True, recompute=True, out=tmp_path / "ranks")]
    run_on_ranks(2, [*lines, line("ppo", **auto, out=tmp_path / "ppo")], tmp_path)
    alone, ranks = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("alone", "ranks"))
    assert ranks[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert ranks[0]["grad_norm"] == pytest.approx(alone[0]["grad_norm"], rel=0.02)
    assert ranks[1]["margin"] == pytest.approx(alone[1]["margin"], abs=0.005)
    assert read_jsonl(tmp_path / "ppo/metrics.jsonl")[0]["kl"] == 0


COPIER = """
import os, pathlib, shutil
calls, here = [], pathlib.Path(__file__).parent
def f(responses):
    calls.append(0)
    if os.environ.get("RANK", "0") == "0" and len(calls) == 4:  # in step 3
        for run in here.glob("*-whole"):
            for n in (1, 2, 3):
                if not (copy := run.with_name(run.name.replace("whole", str(n)))).exists():
                    shutil.copytree(run, copy)
    return [text.count("e") + len(text) for text in responses]
"""


def test_a_run_resumes_on_any_number_of_ranks_sharded_or_not(tiny, pairs, tmp_path):
    """The reward copies each run as it was saved after step 2."""
    (tmp_path / "r.py").write_text(COPIER)
    job = {"model": tiny, "data": pairs, "steps": 4, "reward": f"{tmp_path}/r.py:f", **EQUAL}
    job |= {"critic": tiny, "save_every": 2}

    def resumed(name, **flags):
        return line("ppo", **job, out=tmp_path / name, resume=True, **flags)

    train("ppo", **job, out=tmp_path / "plain-whole")
    lines = [line("ppo", **job, shard_model=True, out=tmp_path / "sharded-whole")]
    lines += [resumed("sharded-2"), resumed("plain-2", shard_model=True)]
    assert run_on_ranks(2, lines, tmp_path).count("Resuming after step 2") == 2
    shutil.copytree(tmp_path / "sharded-3", tmp_path / "sharded-ddp")
    lines = [resumed("sharded-3"), resumed("sharded-ddp", shard_model=False, shard_optimizer=True)]
    assert run_on_ranks(3, lines, tmp_path).count("Resuming after step 2") == 2
    main(resumed("sharded-1"))

    assert largest_difference(tmp_path / "sharded-whole/model", tmp_path / "sharded-2/model") == 0
    for name in ("sharded-1", "sharded-3", "sharded-ddp", "plain-2"):
        assert_same_run(tmp_path / "plain-whole", tmp_path / name)
        assert largest_difference(tmp_path / "plain-whole/ema", tmp_path / name / "ema") < 1e-5
    kept = [len(list(tmp_path.glob(f"sharded-{n}/checkpoint/shards-*"))) for n in (1, 2, 3)]
    assert kept == [0, 1, 1]


@pytest.mark.parametrize(
    ("memory", "told"), [(1, "over 2 processes, in each of 2"), (0.0006, "over 4")]
)
def test_two_nodes_each_hold_a_copy_if_it_fits(memory, told, tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "batch_size": 7, "steps": 3, **EQUAL}
    train("dpo", **job, out=tmp_path / "alone")
    flags = job | {"out": tmp_path / "nodes", "shard_model": True, "micro_batch_tokens": 20}
    first, second = map(finish, two_nodes("dpo", *[flags | {"memory_gb": memory}] * 2, ranks=2))
    assert told in first and "rror" not in second
    assert_same_run(tmp_path / "alone", tmp_path / "nodes")
    for name in ("alone", "nodes"):
        train("dpo", **job | {"steps": 4}, out=tmp_path / name, resume=True, memory_gb=1)
    assert_same_run(tmp_path / "alone", tmp_path / "nodes")


DIES = """
import os, signal, train_sft
from minirlhf import distributed
from minirlhf.run import shard_files
from minirlhf.run.script import command_line

def dying(function, calls):
    def call(*args):
        result = function(*args)
        if not calls.pop() and distributed.rank() == {rank}:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return call

{target} = dying({target}, [0] * 9 + [1] * {lives})
command_line(train_sft.Config, train_sft.train)
"""


@pytest.mark.parametrize(
    ("target", "rank"), [("train_sft.logprobs", 1), ("shard_files.write", 0)], ids=["pass", "save"]
)
def test_a_killed_rank_ends_both_nodes_and_leaves_a_checkpoint(target, rank, tiny, pairs, tmp_path):
    """It dies in step 3: after a forward pass, or half way through a save."""
    (script := tmp_path / "dies.py").write_text(DIES.format(target=target, rank=rank, lives=2))
    job = {"model": tiny, "data": pairs, "steps": 4, "save_every": 1, **EQUAL}
    flags = job | {"out": tmp_path / "run", "shard_model": True}
    messages = [finish(node, status=1) for node in two_nodes("sft", flags, flags, script=script)]
    assert "another process of this run has failed" in messages[1 - rank]
    assert len(train("sft", **job, out=tmp_path / "run", resume=True)) == 4
    train("sft", **job, out=tmp_path / "whole")
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoint").iterdir()] == ["state.pt"]


@pytest.mark.slow
def test_nodes_with_unlike_micro_batches_score_alike(tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "reward": reward_model(tiny, tmp_path / "rm"), **EQUAL}
    train("grpo", **job, out=tmp_path / "alone")
    flags = job | {"out": tmp_path / "nodes", "shard_model": True}
    for node in two_nodes("grpo", flags, flags | {"micro_batch_tokens": 20}):
        finish(node)
    assert_same_run(tmp_path / "alone", tmp_path / "nodes")


def test_nodes_that_each_have_a_copy_of_the_run_are_refused(tiny, pairs, tmp_path):
    train("sft", model=tiny, data=pairs, out=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (script := tmp_path / "apart.py").write_text(
        "import os, sys\nfrom minirlhf.commands import main\n"
        f"os.chdir({str(tmp_path)!r} + '/' + 'ab'[int(os.environ['RANK'])])\n"
        "main(['sft', *sys.argv[1:]])"
    )
    flags = {"out": ".", "resume": True, "shard_model": True, "steps": 3}
    for node in two_nodes("sft", flags, flags, script=script):
        assert "put it on a shared disk" in finish(node, status=1)


def test_a_full_disk_is_named_and_leaves_no_shards(tiny, pairs, tmp_path):
    (script := tmp_path / "small.py").write_text(
        "import resource, sys\nfrom minirlhf.commands import main\n"
        "sys.dont_write_bytecode = True\n"  # which the limit would cut short
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\nmain(['sft', *sys.argv[1:]])"
    )
    run = start("sft", 2, script, model=tiny, data=pairs, out=tmp_path / "run", shard_model=True)
    assert "could not be written (File too large)" in finish(run, status=1)
    assert not list(tmp_path.glob("run/checkpoint/shards-*/*"))


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_shards_that_are_damaged_or_hold_code_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored", tmp_path / "stored"))
    (shards,) = Path("dpo-sharded/checkpoint").glob("shards-*")
    again = ["dpo", "--out", "dpo-sharded", "--resume"]
    (shards / "__1_0.distcp").unlink()
    assert "is missing or damaged" in failure(capsys, main, again)
    (shards / ".metadata").write_bytes(pickle.dumps(Trap()))
    assert "is missing or damaged" in failure(capsys, main, again)
    assert not Path("sprung").exists()
