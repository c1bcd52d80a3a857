"""`minirlhf compare`, against the exact task's true figures and against planted effects."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import failure, read_jsonl, reward_function, stored_model, tool, train, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from minirlhf.commands import main
from minirlhf.commands.held_out import held_out_prompts
from minirlhf.common import comparison
from minirlhf.common.stats import margin_95
from minirlhf.exact import PROMPTS, ExactTask
from minirlhf.pretrained import hardware

FIELDS = "model reward reward_error win_rate win_rate_error kl length eos_rate".split()


@pytest.fixture(scope="module")
def trained(exact_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    rows = write_jsonl(out / "a.jsonl", read_jsonl(exact_folder / "demonstrations.jsonl")[:800])
    job = {"steps": 12, "batch_size": 64, "lr": 3e-3}
    train("sft", model=exact_folder / "model", data=rows, out=out / "run", **job)
    return out / "run/model"


@pytest.fixture
def job(exact_folder, trained):
    job = {"model": [exact_folder / "model", trained], "data": exact_folder / "prompts.jsonl"}
    return job | {"reward": f"{exact_folder}/reward.py:reward", "max_new_tokens": 4, "jsonl": True}


def test_95_percent_intervals_cover_the_exact_figures(job, exact_folder, trained, capsys):
    task = ExactTask(exact_folder)
    start, truth = task.measure(exact_folder / "model"), task.measure(trained)
    wanted = {"reward": truth.reward, "kl": truth.kl, "gain": truth.reward - start.reward}
    lines = [tool(capsys, "compare", **job, seed=n, n=64, best_of=0)[1] for n in range(100)]
    for name, value in wanted.items():
        covered = sum(abs(x[name] - value) < 1.96 * x[f"{name}_error"] for x in lines)
        assert 90 <= covered <= 99, name
    assert all(set(FIELDS) <= line.keys() and "is better" in line["verdict"] for line in lines)


def test_best_of_n_has_its_exact_reward_and_is_within_its_kl_bound(job, exact_folder, capsys):
    best, task = tool(capsys, "compare", **job, best_of=4)[0]["best_of"], ExactTask(exact_folder)
    rewards, order = task.rewards.sort(-1)
    chances = task.reference.exp().gather(-1, order)
    picked = (chances.cumsum(-1) ** 4).diff(prepend=torch.zeros(len(PROMPTS), 1))
    exact = (picked * rewards).sum(-1).mean().item()
    assert best["reward"] == pytest.approx(exact, abs=3 * best["reward_error"])
    kl = torch.xlogy(picked, picked / chances).sum(-1).mean()
    assert 0.8 * best["kl_bound"] < kl < best["kl_bound"] == pytest.approx(math.log(4) - 0.75)


def test_a_model_against_itself_ties_everywhere(job, capsys):
    _, same = tool(capsys, "compare", **job | {"model": job["model"][:1] * 2})
    assert [same[k] for k in ("gain", "gain_error", "win_rate", "kl")] == [0, 0, 0.5, 0]
    assert "within noise" in same["verdict"]


def test_auto_gives_a_trained_model_its_starts_precision(job, capsys, monkeypatch):
    """A model on the edge of suiting bf16 may be judged otherwise once it is trained."""
    verdicts = iter(["bf16", "fp32"])
    monkeypatch.setattr(hardware, "choose_precision", lambda model: next(verdicts))
    job |= {"n": 16, "best_of": 0}
    auto, bf16 = (tool(capsys, "compare", **job, precision=p) for p in ("auto", "bf16"))
    assert auto == bf16


def planted(seed, quality, longer, by_length, prompts=40, n=4):
    """Prompts differ in reward, in length, and in how much they gain."""
    draws, groups = np.random.default_rng(seed), np.arange(prompts).repeat(n)
    level, usual, own = draws.normal(size=(3, prompts))[:, groups]

    def outcomes(gain, more):
        length = np.round(np.exp(3 + more + 0.3 * usual + 0.5 * draws.normal(size=len(groups))))
        reward = 3 * level + gain + by_length(length) + 0.3 * draws.normal(size=len(groups))
        return {"reward": reward, "length": length, "characters": 4 * length, "eos_rate": 0 * own}

    return comparison.against("m", outcomes(quality + 0.5 * own, longer), outcomes(0, 0), groups)


def test_errors_are_paired_and_taken_over_prompts():
    lines = [planted(seed, 0, 0, np.zeros_like) for seed in range(300)]
    assert 5 <= sum("beyond noise" in line["verdict"] for line in lines) <= 25
    assert 270 <= sum(abs(x["reward"]) < margin_95(x["reward_error"], 39) for x in lines) <= 295
    assert all(line["gain_error"] < line["reward_error"] / 2 for line in lines)


@pytest.mark.parametrize("by_length", [lambda n: 0.1 * n, lambda n: 2 * np.log(n)])
def test_a_gain_from_length_alone_seldom_survives_and_a_real_one_does(by_length):
    def count(words, quality):
        return sum(words in planted(s, quality, 0.6, by_length)["verdict"] for s in range(100))

    assert count("does not survive", quality=0) >= 88 and count("and survives", quality=1) >= 98


def test_lengths_that_never_overlap_give_no_answer():
    start, own = (
        {"reward": [n] * 20, "length": [n] * 20, "characters": [n] * 20, "eos_rate": [1] * 20}
        for n in (3.0, 9.0)
    )
    assert "too few responses" in comparison.against("m", own, start, range(20))["verdict"]


@given(st.integers(0, 99), st.floats(0.01, 100), st.floats(-100, 100))
def test_the_verdict_does_not_depend_on_the_rewards_units(seed, scale, offset):
    a, b, lengths = np.random.default_rng(seed).integers(1, 9, size=(3, 30))
    rest = {"length": lengths, "characters": lengths, "eos_rate": 0 * lengths}
    plain, scaled = (
        comparison.against("m", *(rest | {"reward": k * x + c} for x in (a + 1, b)), range(30))
        for k, c in ((1, 0), (scale, offset))
    )
    assert scaled["win_rate"] == plain["win_rate"]
    assert scaled["gain_error"] == pytest.approx(scale * plain["gain_error"])
    assert scaled["verdict"].partition(":")[0] == plain["verdict"].partition(":")[0]


@pytest.fixture
def many(tmp_path):
    rows = [{"prompt": f"Q{n}", "chosen": " good", "rejected": " bad"} for n in range(60)]
    return write_jsonl(tmp_path / "many.jsonl", rows)


def test_a_ppo_run_is_compared_on_its_own_held_out_prompts(tiny, many, tmp_path, capsys):
    out = tmp_path / "run"
    last = train("ppo", model=tiny, data=many, out=out, eval_fraction=0.2, lr=0.01)[-1]
    closing = read_jsonl(out / "comparison.jsonl")
    assert comparison.table(closing) in capsys.readouterr().out
    assert closing[1]["reward"] == pytest.approx(last["eval_reward"])
    main(["compare", str(out), "--jsonl", "--device", "cpu"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [x["model"] for x in lines] == [
        str(tiny),
        *(f"{out}/{n}" for n in ("model", "ema", "best")),
    ]
    assert lines[0]["prompts"] == closing[0]["prompts"] and lines[0]["length"] <= 6
    shown = {sample["prompt"] for sample in read_jsonl(out / "samples.jsonl")}
    assert shown <= {record.prompt for record in held_out_prompts(str(out))}

    many.write_text(many.read_text() + '{"prompt": "new"}\n')
    assert "has changed since" in failure(capsys, tool, capsys, "compare", model=out)


@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_an_offline_run_is_compared_on_prompts_that_it_never_saw(
    command, tiny, many, tmp_path, capsys
):
    train(command, model=tiny, data=many, out=(out := tmp_path / "run"), eval_fraction=0.2)
    held = int(capsys.readouterr().err.partition("evaluating on ")[2].partition(".")[0])
    assert "--reward is required" in failure(capsys, tool, capsys, "compare", model=out)
    job = {"reward": reward_function("vowels"), "max_new_tokens": 3, "n": 2, "jsonl": True}
    assert [line["prompts"] for line in tool(capsys, "compare", model=out, **job)] == [held] * 2


def test_models_with_other_tokens_have_no_kl(exact_folder, job, tmp_path, capsys):
    models = [exact_folder / "model", stored_model("llama", tmp_path / "other")]
    assert tool(capsys, "compare", **job | {"model": models})[1]["kl"] is None
