"""The real scripts under torchrun, on gloo."""

import pytest
from helpers import (
    assert_same_run,
    finish,
    largest_difference,
    read_jsonl,
    reward_function,
    run_on_ranks,
    slow,
    start,
    stored_model,
    train,
    train_flags,
    two_nodes,
    write_jsonl,
)

from minirlhf import distributed


@pytest.mark.parametrize("ranks", [*slow(2), 3])
def test_every_trainer_gives_the_same_on_any_number_of_ranks(ranks, tiny, pairs, tmp_path):
    """6 rows in batches of 5 and 1, so shards are uneven and then empty."""
    data = write_jsonl(tmp_path / "a.jsonl", read_jsonl(pairs)[:6])
    held_out = write_jsonl(tmp_path / "b.jsonl", read_jsonl(pairs)[6:])
    common = {
        "model": tiny,
        "data": data,
        "eval_data": held_out,
        "batch_size": 5,
        "steps": 3,
        "lr": 1e-4,
        "adam_eps": 1e-5,  # at 1e-8, rounding moves weights whose true gradient is 0
    }
    jobs = {
        "sft": ("sft", {}),
        "rm": ("rm", {}),
        "dpo": ("dpo", {}),
        "ppo": ("ppo", {"ptx_data": data, "minibatches": 4, "critic": tiny}),
        "grpo": ("ppo", {"advantage": "grpo", "batch_size": 8}),
        "lora": ("ppo", {"lora_rank": 2, "critic": tiny}),
        "t5": ("dpo", {"model": stored_model("flan-t5", tmp_path / "flan")}),
        "whole": ("ppo", {"minibatches": 1, "ppo_epochs": 2, "critic": tiny}),
    }
    lines = []
    for name, (command, flags) in jobs.items():
        train(command, **common | flags, out=tmp_path / name)
        more = {"out": tmp_path / f"{name}-ranks", "micro_batch_tokens": 20}
        more |= {"shard_optimizer": name in ("rm", "ppo", "lora"), "recompute": name != "sft"}
        lines.append([command, *train_flags(command, **common | flags | more)])
    run_on_ranks(ranks, lines, tmp_path)
    for name in jobs:
        assert_same_run(tmp_path / name, tmp_path / f"{name}-ranks")


def test_a_sharded_run_resumes_bit_for_bit_and_also_unsharded(tiny, pairs, tmp_path):
    """The reward's fifth call is in step 4. It copies the run as it was saved after step 3."""
    (tmp_path / "r.py").write_text(
        "import os, pathlib, shutil\ncalls, here = [], pathlib.Path(__file__).parent\n"
        "def f(responses):\n    calls.append(0)\n"
        "    first = os.environ.get('RANK') == '0' and not (here / 'alone').exists()\n"
        "    if first and len(calls) == 5:\n"
        "        for name in ('ranks', 'alone'):\n"
        "            shutil.copytree(here / 'whole', here / name)\n"
        "    return [text.count('e') + len(text) for text in responses]\n"
    )
    job = {"model": tiny, "data": pairs, "steps": 6, "lr": 1e-3, "shard_optimizer": True}
    job |= {"reward": f"{tmp_path}/r.py:f"}
    lines = [
        ["ppo", *train_flags("ppo", **job, out=tmp_path / "whole", save_every=3)],
        ["ppo", *train_flags("ppo", **job, out=tmp_path / "ranks", resume=True)],
    ]
    assert "Resuming after step 3" in run_on_ranks(2, lines, tmp_path)
    assert largest_difference(tmp_path / "whole/model", tmp_path / "ranks/model") == 0
    train("ppo", **job, out=tmp_path / "alone", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "alone")


def test_a_node_with_a_stale_copy_of_the_data_is_refused(tiny, pairs, tmp_path):
    stale = write_jsonl(tmp_path / "stale.jsonl", read_jsonl(pairs)[::-1])
    flags = {"model": tiny, "data": pairs, "out": tmp_path / "run"}
    for node in two_nodes("rm", flags, flags | {"data": stale}):
        assert "does not have the same --data" in finish(node, status=1)
    assert not (tmp_path / "run").exists()


def test_two_nodes_sample_different_text_for_one_prompt_and_a_rerun_repeats_it(tiny, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}])
    (tmp_path / "spy.py").write_text(
        "import os, pathlib\n"
        "def reward(prompts, responses):\n"
        "    path = pathlib.Path(__file__).with_name(os.environ.get('RANK', 'one'))\n"
        "    if len(responses) <= 2:\n"  # a training step, and not the guard's larger sample
        "        path.write_text(ascii(responses))\n"
        "    return [len(text) for text in responses]\n"
    )
    flags = {
        "model": tiny,
        "data": data,
        "reward": f"{tmp_path}/spy.py:reward",
        "guard": False,
        "batch_size": 2,
    }
    for node in two_nodes("ppo", *[flags | {"out": tmp_path / "nodes"}] * 2):
        finish(node)
    train("ppo", **flags, out=tmp_path / "alone")
    first, second, both = ((tmp_path / name).read_text()[1:-1] for name in ("0", "1", "one"))
    assert first != second and both in (f"{first}, {second}", f"{second}, {first}")
    assert_same_run(tmp_path / "alone", tmp_path / "nodes")


def test_when_one_rank_fails_all_end_soon_with_the_cause(tiny, pairs, tmp_path):
    flags = {"model": tiny, "data": pairs, "out": tmp_path / "run"}
    process = start("ppo", ranks=2, reward=reward_function("raises_on_rank_1"), **flags)
    _, messages = process.communicate(timeout=60)
    assert process.returncode and "raised ValueError" in messages and "only here" in messages


def test_a_reward_that_fails_on_one_rank_loses_no_step_of_a_sharded_run(tiny, pairs, tmp_path):
    (tmp_path / "r.py").write_text(
        "import os\ncalls = []\ndef f(responses):\n    calls.append(0)\n"
        "    assert len(calls) < 5 or os.environ.get('RANK') != '1'\n"
        "    return [len(text) for text in responses]\n"
    )
    job = {"model": tiny, "data": pairs, "reward": f"{tmp_path}/r.py:f", "steps": 5, "lr": 1e-4}
    process = start("ppo", ranks=2, **job, shard_optimizer=True, out=tmp_path / "run")
    assert "Saved after step 3" in finish(process, status=1)
    train("ppo", **job, out=tmp_path / "run", resume=True)
    train("ppo", **job, out=tmp_path / "whole")
    assert_same_run(tmp_path / "whole", tmp_path / "run")


OWN_SCRIPT = """
import signal
from dataclasses import dataclass
from minirlhf import distributed
from minirlhf.logits import logprobs
from minirlhf.run.script import TrainSettings, command_line, load_rows, load_tokenizer

@dataclass(kw_only=True)
class Config(TrainSettings):
    drift: float = 0.0
    poison: bool = False

def train(cfg, run):
    data = load_rows(cfg, load_tokenizer(cfg.model), "pair")
    model = run.loader.load(cfg.model)
    reference, optimizer = model.frozen(), run.optimizer(data, model)

    def loss(batch, before):
        logp = logprobs(model, batch) / (1 - cfg.poison * distributed.rank())
        return {"drift": (drift := (logp - before) ** 2), "loss": cfg.drift * drift - logp}

    run.begin(data, optimizer)
    for step in run.steps():
        if step == 3 and "stopped" in cfg.out:
            signal.raise_signal(signal.SIGTERM)
        before = run.workers.infer(lambda batch: logprobs(reference, batch), data.batch(step))
        run.log(optimizer.update(step, loss, data.batch(step), before=before))
    run.export("model", model, load_tokenizer(cfg.model))

command_line(Config, train)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_SCRIPT)
    return tmp_path / "mine.py"


def test_a_nan_on_one_rank_stops_all(script, tiny, pairs, tmp_path):
    process = start("dpo", 2, script, model=tiny, data=pairs, out=tmp_path / "run", poison=True)
    assert "error: step 1 has a non-finite loss" in finish(process, status=1)
    assert not (tmp_path / "run/model").exists()


@pytest.mark.slow
def test_a_researchers_script_runs_on_three_ranks_and_resumes_on_two(script, tiny, pairs, tmp_path):
    flags = {"model": tiny, "data": pairs, "steps": 6, "lr": 1e-4, "drift": 0.5, "adam_eps": 1e-5}
    finish(start("dpo", 1, script, **flags, out=tmp_path / "whole"))
    assert "Saved after step 3" in finish(
        start("dpo", 3, script, **flags, out=tmp_path / "stopped"), 1
    )
    flags |= {"out": tmp_path / "stopped", "resume": True}
    assert "--drift was 0.5" in finish(start("dpo", 1, script, **flags | {"drift": 1}), 2)
    finish(start("dpo", 2, script, **flags))
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    assert read_jsonl(tmp_path / "whole/metrics.jsonl")[-1]["drift"] > 0


def test_work_is_balanced_by_tokens():
    assert distributed.deal([10, 10, 40, 10, 10], 2) == [[2], [0, 1, 3, 4]]
