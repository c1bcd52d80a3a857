"""The real script, on tiny models."""

import math
from collections import Counter
from functools import partial

import pytest
import torch
from helpers import (
    byte_tokenizer,
    copy_model,
    edit_json,
    failure,
    fixed_policy,
    largest_difference,
    random_model,
    read_jsonl,
    reward_function,
    reward_model,
    train,
    without_times,
)

import train_ppo
from minirlhf.batch import Row
from minirlhf.flags import Settings
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.runtime import Runtime
from minirlhf.scratch import EOS, write_new_model

METRICS = "step seconds lr loss reward kl kl_coef entropy length eos_rate repetition"
METRICS += " clip_fraction approx_kl explained_variance"


@pytest.fixture
def seen(monkeypatch):
    """Each step's rollout, advantages and returns."""
    steps, estimate = [], train_ppo.estimate_advantages

    def spy(cfg, rollout, *rest):
        steps.append((rollout, *estimate(cfg, rollout, *rest)))
        return steps[-1][1:]

    monkeypatch.setattr(train_ppo, "estimate_advantages", spy)
    return steps


def test_a_run_learns_and_leaves_all_that_it_should(tiny, pairs, tmp_path, capsys):
    out = tmp_path / "run"
    lines = train(
        "ppo", model=tiny, data=pairs, out=out, steps=20, batch_size=32, lr=3e-3, eval_fraction=0.2
    )
    assert [line["step"] for line in lines] == list(range(1, 21))
    assert set(METRICS.split()) <= lines[0].keys()
    assert {"eval_reward", "eval_kl", "eval_ema_reward"} <= lines[-1].keys()
    assert lines[-1]["reward"] > 2 * lines[0]["reward"]
    assert 0 < lines[-1]["eval_ema_kl"] < lines[-1]["eval_kl"]
    assert largest_difference(out / "best", tiny) > 0
    assert {line["model"] for line in read_jsonl(out / "samples.jsonl")} == {
        "start",
        "policy",
        "ema",
    }
    assert "ema (" in capsys.readouterr().out


def test_rollouts_ignore_the_checkpoints_top_k(letters, tmp_path, seen):
    folder = fixed_policy(tmp_path / "m", [math.log(p) for p in (0.5, 0.3, 0.15, 0.05)])
    edit_json(folder / "generation_config.json", do_sample=True, top_k=2)
    train(
        "ppo",
        model=folder,
        data=letters,
        out=tmp_path / "run",
        steps=1,
        batch_size=4000,
        max_new_tokens=1,
    )
    counts = Counter(response[0] for response in seen[0][0].responses)
    assert [counts[n] / 4000 for n in range(4)] == pytest.approx([0.5, 0.3, 0.15, 0.05], abs=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_before_any_update_the_ratio_is_1_and_the_kl_0(tiny, pairs, tmp_path, precision):
    folder = copy_model(tiny, tmp_path / "m", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    flags = {"lr": 0, "precision": precision, "temperature": 0.7, "ppo_epochs": 2}
    for line in train("ppo", model=folder, data=pairs, out=tmp_path / "run", **flags):
        assert line["kl"] == line["clip_fraction"] == 0
        assert line["approx_kl"] < (1e-4**2 / 2 if precision == "fp32" else 1e-4)


def test_every_path_has_the_temperature(letters, tmp_path, seen):
    folder = fixed_policy(tmp_path / "m", [-99, 2, 0, -99])
    flags = {"temperature": 0.5, "max_new_tokens": 1, "batch_size": 2000, "steps": 1, "lr": 0}
    (line,) = train("ppo", model=folder, data=letters, out=tmp_path / "run", **flags)
    rollout = seen[0][0]
    first = torch.tensor([response == [1] for response in rollout.responses])
    assert first.double().mean() == pytest.approx(math.exp(-0.01815), abs=0.01)
    for logp in (rollout.logprobs, rollout.reference_logprobs):
        assert (logp[first] + 0.01815).abs().max() < 1e-5
    assert line["approx_kl"] < 1e-9


@pytest.mark.parametrize("batch_size", [1, 4])
def test_one_token_responses_and_a_constant_reward_stay_finite(
    letters, tmp_path, capsys, batch_size
):
    folder, out = fixed_policy(tmp_path / "m", [99, 0, 0, 0]), tmp_path / "run"
    lines = train(
        "ppo",
        model=folder,
        data=letters,
        out=out,
        batch_size=batch_size,
        reward=reward_function("zero"),
    )
    assert all(math.isfinite(value) for line in lines for value in line.values())
    assert lines[0]["length"] == lines[0]["eos_rate"] == 1
    assert largest_difference(out / "model", folder) < 1e-3
    assert "no signal" in capsys.readouterr().err


def test_scores_land_on_any_stop_id_and_on_untouched_cut_off_responses(letters, tmp_path, seen):
    folder = fixed_policy(tmp_path / "m", [0, 1, 1, 0])
    edit_json(folder / "generation_config.json", eos_token_id=[0, 3])
    flags = {"max_new_tokens": 3, "batch_size": 64, "steps": 1, "lam": 0, "normalize_reward": False}
    flags |= {
        "unfinished_penalty": 10,
        "length_bonus": 0.5,
        "reward": reward_function("one_letter"),
    }
    train("ppo", model=folder, data=letters, out=tmp_path / "run", **flags)
    rollout, _, returns = seen[0]  # with lambda 0 and a new critic, returns are the token rewards
    assert {response[-1] for response in rollout.responses} == {0, 1, 2, 3}
    for ids, sample, rewards in zip(rollout.responses, rollout.samples, returns, strict=True):
        assert sample.response == "".join("?ab"[n] for n in ids if n in (1, 2))
        score = ids.count(1) + 0.5 * len(ids) - 10 * (ids[-1] in (1, 2))
        assert rewards.tolist() == [0] * (len(ids) - 1) + [score] + [0] * (3 - len(ids))


def test_a_rare_success_stands_out_and_the_update_is_sane(tiny, pairs, tmp_path, seen):
    flags = {"reward": reward_function("rare_success"), "batch_size": 16}
    lines = train("ppo", model=tiny, data=pairs, out=tmp_path / "run", **flags)
    _, advantages, returns = seen[0]
    assert returns.max() == pytest.approx(16.6 / 0.006, rel=1e-3)
    assert advantages[0, 0] > 2 > 0 > advantages[1:, 0].max()
    assert all(abs(line["loss"]) < 2 and line["grad_norm"] < 100 for line in lines)


def test_an_offset_in_the_scores_changes_nothing(tiny, pairs, tmp_path):
    for name in ("vowels", "vowels_plus_50"):
        train(
            "ppo",
            model=tiny,
            data=pairs,
            out=tmp_path / name,
            reward=reward_function(name),
            lr=1e-3,
        )
    assert largest_difference(tmp_path / "vowels/model", tmp_path / "vowels_plus_50/model") < 1e-6
    assert largest_difference(tmp_path / "vowels/model", tiny) > 1e-4


@pytest.mark.parametrize("target", [0.5, 2])
def test_the_controller_holds_kl_near_its_target(letters, tmp_path, target):
    folder = fixed_policy(tmp_path / "m", [-2, 0, 0, 0])
    flags = {"steps": 300, "batch_size": 64, "lr": 1e-2, "kl_target": target, "kl_coef": 0.5}
    flags |= {"reward": reward_function("one_letter"), "guard": False, "minibatches": 1}
    lines = train("ppo", model=folder, data=letters, out=tmp_path / "run", **flags)
    assert sum(line["kl"] for line in lines[-50:]) / 50 == pytest.approx(target, rel=0.2)


def test_a_critic_from_a_reward_model_starts_on_the_rewards_scale(tiny, pairs, tmp_path, seen):
    folder = reward_model(tiny, tmp_path / "rm")
    for normalize in (False, True):
        flags = {
            "critic": folder,
            "reward": folder,
            "normalize_reward": normalize,
            "batch_size": 64,
        }
        train("ppo", model=tiny, data=pairs, out=tmp_path / str(normalize), steps=1, **flags)
    raw, scaled = (rollout.values[rollout.mask] for rollout, _, _ in seen)
    assert raw.std() > 3 and scaled.std() == pytest.approx(1, abs=0.3)
    assert torch.corrcoef(torch.stack([raw, scaled]))[0, 1] > 0.999


def test_a_critic_of_another_vocabulary_is_refused(tiny, pairs, tmp_path, capsys):
    write_new_model(
        tmp_path / "m", byte_tokenizer(["<s>", EOS]), layers=1, width=4, heads=1, context=256
    )
    flags = {"model": tiny, "data": pairs, "out": tmp_path / "run", "critic": tmp_path / "m"}
    assert "needs the policy's vocabulary" in failure(capsys, train, "ppo", **flags)


def test_the_pretraining_mix_is_added_to_the_loss_and_learnt(tiny, pairs, tmp_path):
    (tmp_path / "a.txt").write_text("0123456789" * 4)
    flags = {
        "model": tiny,
        "data": pairs,
        "steps": 10,
        "lr": 3e-3,
        "minibatches": 1,
        "guard": False,
    }
    mixed = train("ppo", **flags, out=tmp_path / "a", ptx_data=tmp_path / "a.txt", ptx_coef=2)
    alone = train("ppo", **flags, out=tmp_path / "b")
    assert mixed[0]["loss"] == pytest.approx(alone[0]["loss"] + 2 * mixed[0]["ptx_loss"])
    assert mixed[-1]["ptx_loss"] < mixed[0]["ptx_loss"] - 1


@pytest.mark.parametrize(
    "flags", [{}, {"micro_batch_tokens": 1, "recompute": True}, {"advantage": "rloo"}]
)
def test_with_one_minibatch_a_pass_is_saved_and_the_result_is_the_same(
    flags, tiny, pairs, tmp_path, monkeypatch
):
    passes, forward, infer = Counter(), Transformer.forward, Runtime.infer

    def counted(model, *args):
        passes[name] += 1
        return forward(model, *args)

    monkeypatch.setattr(Transformer, "forward", counted)
    flags = flags | {"model": tiny, "data": pairs, "steps": 3, "minibatches": 1, "ppo_epochs": 2}
    lines = {}
    for name in ("kept", "again"):
        lines[name] = without_times(train("ppo", **flags, lr=1e-3, out=tmp_path / name))
        monkeypatch.setattr(Runtime, "infer", lambda *args, keep=False: infer(*args))
    assert passes["again"] - passes["kept"] == 3  # one a step
    for ours, theirs in zip(lines["kept"], lines["again"], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-4)
    assert largest_difference(tmp_path / "kept/model", tmp_path / "again/model") < 1e-5


def test_a_kept_pass_is_never_used_after_another_update():
    runtime, model = Runtime(Settings(device="cpu")), random_model("gpt2")
    rows, others = [Row([1], [[2, 3]]), Row([4], [[5]])], [Row([6], [[7]])]
    for between in ((others, [0]), (rows, [1]), (rows, [0, 1])):
        assert not runtime.infer(partial(logprobs, model), rows, keep=True).requires_grad
        (batch,) = runtime.update_batches(*between)
        assert (batch.kept is not None) == (between == (rows, [0, 1]))
        assert runtime.update_batches(rows, [0, 1])[0].kept is None
