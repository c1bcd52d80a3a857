import random

import pytest
import torch
from helpers import failure, read_jsonl, reward_function, tool, train, write_jsonl

from minirlhf.batch import Row, length_mask
from minirlhf.guard import PATIENCE, Guard, LengthWatch, sameness
from minirlhf.rollout import Rollout
from minirlhf.scratch import letter_tokenizer, write_new_model


def rollout(make, kl=0.0):
    """32 responses to different prompts, each from `make(random)`."""
    draws = random.Random(kl)
    responses = [make(draws) for _ in range(32)]
    mask = length_mask([len(response) for response in responses])
    logp, zeros = -3.0 * mask, torch.zeros(32)
    rows = [Row([n], [response]) for n, response in enumerate(responses)]
    return Rollout(
        rows,
        [],
        {"reward": zeros},
        zeros,
        mask,
        logp,
        logp - kl / mask.sum(-1, keepdim=True),
        0 * logp,
    )


def text(vocabulary, length):
    return lambda draws: [draws.randrange(1, vocabulary + 1) for _ in range(length)] + [0]


@pytest.mark.parametrize(
    ("start", "now", "kl", "signs"),
    [
        (text(999, 15), text(999, 15), 5, []),
        (text(999, 15), lambda draws: text(999, 3)(draws) * 4, 5, ["repetition"]),
        (text(999, 15), text(999, 1), 5, ["length collapse"]),
        (text(999, 15), lambda draws: list(range(16)), 5, ["sameness"]),
        (text(999, 15), text(999, 15), 30, ["runaway KL"]),
        (text(999, 15), text(999, 6), 5, []),  # shorter, but fluent
        (text(4, 64), text(4, 64), 5, []),  # DNA
        (text(4, 4), text(4, 64), 5, []),  # DNA that has grown longer
        (text(4, 64), text(1, 64), 5, ["repetition", "sameness"]),
        (text(9, 1), text(1, 1), 5, []),  # one-word answers, even all the same one
        (text(9, 1), text(9, 0), 5, ["length collapse"]),
    ],
)
def test_signs_are_judged_against_the_start(start, now, kl, signs):
    guard = Guard.from_start(rollout(start), kl_target=6)
    assert list(guard.tripped(rollout(now, kl))) == signs
    assert guard.healthy(rollout(now, kl)) == (not signs)


def test_a_sign_must_last_and_the_best_must_be_within_budget():
    good, bad = rollout(text(999, 15)), rollout(text(999, 1))
    guard = Guard.from_start(good, kl_target=6)
    steps = [bad] * (PATIENCE - 1) + [good] + [bad] * PATIENCE
    assert [bool(guard.watch(step)) for step in steps] == [False] * (len(steps) - 1) + [True]
    assert not guard.healthy(rollout(text(999, 15), kl=10))


def test_halving_is_told_once():
    watch = LengthWatch(16)
    told = [watch.watch(rollout(text(999, length))) for length in (15, 11, 7, 7, 7, 6, 6)]
    (message,) = filter(None, told)
    assert "halved, from 16 tokens to 8" in message


@pytest.fixture
def job(tmp_path):
    write_new_model(
        tmp_path / "m", letter_tokenizer("abcdefghijkl"), layers=1, width=16, heads=1, context=32
    )
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": x + y} for x in "abcdef" for y in "ghijkl"]
    )
    flags = {"model": tmp_path / "m", "data": data, "out": tmp_path / "run", "max_new_tokens": 12}
    return flags | {
        "steps": 60,
        "batch_size": 32,
        "lr": 1e-2,
        "eval_fraction": 0.2,
        "eval_every": 2,
    }


@pytest.mark.parametrize(
    ("reward", "sign"), [("short", "length collapse"), ("one_letter", "repetition")]
)
def test_a_collapse_is_stopped_and_named_and_best_is_sound(job, capsys, reward, sign):
    flags = {"reward": reward_function(reward), "kl_coef": 0}
    message, out = failure(capsys, train, "ppo", **job, **flags, status=3), job["out"]
    assert f"{sign}:" in message and str(out / "best") in message and str(out / "ema") in message
    assert not (out / "model").exists() and (out / "ema/model.safetensors").exists()
    assert len(read_jsonl(out / "metrics.jsonl")) < 60

    lines = tool(
        capsys, "sample", model=out / "best", data=job["data"], max_new_tokens=12, jsonl=True
    )
    assert sum(len(set(line["response"])) >= 3 for line in lines) > len(lines) / 2
    assert len(train("ppo", **job, **flags, resume=True, guard=False)) == 60


def test_a_collapse_in_the_last_steps_is_not_exported(job, capsys):
    flags = job | {"reward": reward_function("short"), "steps": PATIENCE - 1, "lr": 0.2}
    assert "length collapse" in failure(capsys, train, "ppo", **flags, status=3)
    assert not (job["out"] / "model").exists()
    train("ppo", **flags, resume=True, guard=False)
    assert read_jsonl(job["out"] / "events.jsonl")[-1]["kind"] == "collapsed"


def test_a_length_bonus_holds_the_length(job):
    flags = {"reward": reward_function("short"), "normalize_reward": False, "length_bonus": 1.1}
    lines = train("ppo", **job, **flags)
    assert lines[-1]["eval_length"] >= lines[0]["length"]


def test_sameness_is_seen_when_one_prompt_is_most_of_the_data():
    assert sameness([Row([n % 5 == 0], [[1, 2, 3, 4, 5]]) for n in range(32)]) == 1


def test_with_the_default_coefficient_counting_one_letter_stays_near_the_target(job):
    flags = {"reward": reward_function("one_letter"), "steps": 200, "lr": 3e-3, "guard": False}
    lines = train("ppo", **job | flags)
    assert sum(line["kl"] for line in lines[-60:]) / 60 == pytest.approx(5.5, rel=0.3)
