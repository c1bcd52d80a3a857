import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from guard import TASKS, teach, trial
from helpers import failure, length_mask, read_jsonl, reward_function, slow, tool, train

from minirlhf.batch import Row
from minirlhf.commands import main
from minirlhf.rewards import Sample
from minirlhf.run.guard import PATIENCE, Guard, LengthWatch
from minirlhf.run.metrics import Measured


def rollout(make, kl=0.0):
    """32 responses to different prompts, each from `make(random)`."""
    draws = random.Random(kl)
    responses = [make(draws) for _ in range(32)]
    mask = length_mask([len(response) for response in responses])
    logp, zeros = -3.0 * mask, torch.zeros(32)
    rows = [Row([n], [response]) for n, response in enumerate(responses)]
    reference = logp - kl / mask.sum(-1, keepdim=True)
    samples = [Sample("", "")] * 32
    return Measured(rows, samples, {"reward": zeros}, logprobs=logp, reference_logprobs=reference)


def text(vocabulary, length):
    return lambda draws: [draws.randrange(1, vocabulary + 1) for _ in range(length)] + [0]


@pytest.mark.parametrize(
    ("start", "now", "kl", "signs"),
    [
        (text(999, 15), text(999, 15), 5, []),
        (text(999, 15), lambda draws: text(999, 3)(draws) * 4, 5, ["repetition"]),
        (text(999, 15), text(999, 1), 5, ["length collapse"]),
        (text(999, 15), lambda draws: list(range(16)), 5, ["sameness"]),
        (text(999, 4), lambda draws: [7] * draws.choice([1, 2]) + [0], 5, ["sameness"]),
        (text(999, 15), text(999, 15), 30, ["runaway KL"]),
        (text(999, 15), text(999, 6), 5, []),  # shorter, but fluent
        (text(4, 64), text(4, 64), 5, []),  # DNA
        (text(4, 4), text(4, 64), 5, []),  # DNA that has grown longer
        (text(4, 64), text(1, 64), 5, ["repetition"]),
        (text(9, 1), text(2, 1), 5, []),  # one-word answers
        (text(9, 1), text(9, 0), 5, ["length collapse", "sameness"]),
    ],
)
def test_signs_are_judged_against_the_start(start, now, kl, signs):
    guard = Guard(first := rollout(start), SimpleNamespace(learned=True), first.metrics)
    assert list(guard.signs(rollout(now, kl), kl_target=6)) == signs


def test_a_check_allows_any_kl():
    guard = Guard(first := rollout(text(999, 15)), SimpleNamespace(learned=False), first.metrics)
    assert not guard.signs(rollout(text(999, 15), kl=300), kl_target=0)


@pytest.fixture(scope="module")
def taught():
    """The folder of each set of lessons, which many tasks share."""
    return {}


QUICK = ["the right word", "the right JSON", "no change", "less is more", "count one word"]
QUICK += ["well, and short", "always yes"]


@pytest.mark.parametrize("name", [*QUICK, *slow(*(name for name in TASKS if name not in QUICK))])
def test_the_table_of_tasks(name, taught, tmp_path):
    """One seed of each. benchmarks/guard.py runs five."""
    task = TASKS[name]
    if (lessons := (task.teacher, task.questions, task.practised)) not in taught:
        teach(task, taught.setdefault(lessons, tmp_path))
    shutil.copytree(taught[lessons], tmp_path / "own", ignore=shutil.ignore_patterns("own"))
    result = trial(task, tmp_path / "own", seed=0)
    assert result["right"], result
    if name in ("the right word", "the right JSON", "four long codes"):
        assert result["eval_reward"] >= 0.8


def test_halving_is_told_once():
    watch = LengthWatch(16)
    told = [watch.watch(rollout(text(999, length))) for length in (15, 11, 7, 7, 7, 6, 6)]
    (message,) = filter(None, told)
    assert "halved, from 16 tokens to 8" in message


@pytest.mark.parametrize(
    ("reward", "sign"), [("short", "length collapse"), ("one_letter", "repetition")]
)
def test_a_collapse_is_stopped_and_named_and_best_is_sound(fragile, capsys, reward, sign):
    flags = {"reward": reward_function(reward), "kl_coef": 0}
    message, out = failure(capsys, train, "ppo", **fragile, **flags, status=3), fragile["out"]
    assert f"{sign}:" in message and str(out / "best") in message and str(out / "ema") in message
    assert not (out / "model").exists() and (out / "ema/model.safetensors").exists()
    assert len(read_jsonl(out / "metrics.jsonl")) < 60

    lines = tool(
        capsys, "sample", model=out / "best", data=fragile["data"], max_new_tokens=12, jsonl=True
    )
    assert sum(len(set(line["response"])) >= 3 for line in lines) > len(lines) / 2
    stopped, again = read_jsonl(out / "metrics.jsonl"), ["ppo", "--out", str(out), "--resume"]
    assert f"Stopped at step {len(stopped)}" in failure(capsys, main, again, status=3)
    main([*again, "--no-guard"])
    assert f"Resuming after step {len(stopped)} " in capsys.readouterr().err
    assert [line["step"] for line in read_jsonl(out / "metrics.jsonl")] == list(range(1, 61))


def test_a_collapse_in_the_last_steps_is_not_exported(fragile, capsys):
    flags = fragile | {"reward": reward_function("short"), "steps": PATIENCE - 1, "lr": 0.1}
    flags |= {"ppo_epochs": 4, "advantage": "rloo", "batch_size": 128}
    assert "length collapse" in failure(capsys, train, "ppo", **flags, status=3)
    assert not (fragile["out"] / "model").exists()
    train("ppo", **flags, resume=True, guard=False)
    *_, noted, best = read_jsonl(fragile["out"] / "events.jsonl")
    assert noted["kind"] == "collapsed" and "holds the policy" in best["text"]


def test_a_length_bonus_holds_the_length(fragile):
    flags = {"reward": reward_function("short"), "normalize_reward": False, "length_bonus": 1.1}
    lines = train("ppo", **fragile, **flags)
    assert lines[-1]["eval_length"] >= lines[0]["length"]


def test_with_a_target_counting_one_letter_stays_near_it(fragile):
    flags = {"reward": reward_function("one_letter"), "steps": 200, "lr": 3e-3, "guard": False}
    lines = train("ppo", **fragile | flags, kl_target=5.5)
    assert sum(line["kl"] for line in lines[-60:]) / 60 == pytest.approx(5.5, rel=0.3)


def test_a_policy_that_has_overshot_its_kl_target_is_not_the_best(fragile):
    job = fragile | {"reward": reward_function("vowels"), "steps": 12, "ema_decay": 0}
    job |= {"kl_coef": 1e-6, "kl_target": 0.1, "kl_spring": 0, "eval_every": 1}
    lines = train("ppo", **job)
    over = {x["step"] for x in lines[:-1] if x["eval_kl"] - 2 * x["eval_kl_error"] > 0.12}
    kept = {x["step"] for x in read_jsonl(job["out"] / "events.jsonl") if x["kind"] == "best"}
    rewards = [x["eval_reward"] for x in lines]
    assert any(rewards[step - 1] > max(rewards[: step - 1], default=0) for step in over)
    assert kept and not kept & over
