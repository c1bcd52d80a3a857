"""SFT, the reward model and DPO, through the real scripts."""

import json
import math

import pytest
import torch
from helpers import copy_model, largest_difference, read_jsonl, train, weights, write_jsonl
from safetensors.torch import save_file

from minirlhf.batch import Row, pack
from minirlhf.distributed import Workers
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.optim import NonFinite, Optimizer, schedule
from minirlhf.pretrained import load_model, load_tokenizer
from minirlhf.run.evaluation import evaluate


@pytest.mark.parametrize("command", ["sft", "rm", "dpo"])
def test_three_rows_in_a_batch_of_eight_are_learnt(command, tiny, pairs, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", read_jsonl(pairs)[:3])
    flags = {"batch_size": 8, "epochs": 5, "lr": 1e-3, "eval_fraction": 0.05}
    lines = train(command, model=tiny, data=data, out=tmp_path / "run", **flags)
    assert len(lines) == 5 and lines[-1]["loss"] < lines[0]["loss"] - 0.03
    assert "eval_loss" in lines[-1]
    assert json.loads((tmp_path / "run/config.json").read_text())["batch_size"] == 8


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dpo_starts_at_ln_2_with_a_gradient_and_logs_both_sides(tiny, pairs, tmp_path, precision):
    first, last = train("dpo", model=tiny, data=pairs, out=tmp_path / "run", precision=precision)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6) and first["grad_norm"] > 0.1
    assert last["margin"] == pytest.approx(
        last["reward_chosen"] - last["reward_rejected"], abs=1e-6
    )
    assert last["logp_chosen"] < 0 and last["logp_rejected"] < 0


def test_dpo_variants_equal_their_closed_forms(tiny, pairs, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", read_jsonl(pairs)[:1])

    def second(name, **flags):
        return train("dpo", model=tiny, data=data, out=tmp_path / name, lr=1e-4, beta=0.2, **flags)[
            1
        ]

    line = second("ipo", loss="ipo")
    assert line["loss"] == pytest.approx((line["margin"] / 0.2 - 2.5) ** 2, rel=1e-4)
    line = second("smooth", label_smoothing=0.1, nll_weight=0.5)
    tokens = len(load_tokenizer(tiny).responses([""], ["good "])[0])
    smoothed = math.log1p(math.exp(-line["margin"])) + 0.1 * line["margin"]
    assert line["margin"] > 0.01
    assert line["loss"] == pytest.approx(smoothed - 0.5 * line["logp_chosen"] / tokens, rel=1e-5)


def test_the_reference_runs_once_for_each_pair_when_it_is_first_used(tiny, pairs, tmp_path):
    calls = []

    def count(module, inputs):
        if isinstance(module, Transformer):
            calls.append(len(inputs[0].starts) * (not module.embed.weight.requires_grad))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        train("dpo", model=tiny, data=pairs, out=tmp_path / "run", epochs=3)
    assert calls == [4, 0, 4, 0, 2, 0] + [0] * 6


def test_a_bf16_checkpoint_is_trained_in_fp32(tiny, pairs, tmp_path):
    folder = copy_model(tiny, tmp_path / "m", torch_dtype="bfloat16")
    save_file({k: w.bfloat16() for k, w in weights(tiny).items()}, folder / "model.safetensors")
    train(
        "sft", model=folder, data=pairs, out=tmp_path / "run", steps=200, lr=1e-5, precision="bf16"
    )
    gains = weights(tmp_path / "run/model")["transformer.ln_f.weight"]  # 1 + 1e-5 is 1 in bf16
    assert gains.dtype == torch.float32 and (gains != 1).all()


def test_the_fallback_template_is_saved_only_by_a_run_that_used_it(tiny, pairs, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Tea?", "output": "Yes"}])
    for name, file in (("chat", data), ("plain", pairs)):
        train("sft", model=tiny, data=file, out=tmp_path / name)
        assert (tmp_path / name / "model/chat_template.jinja").exists() == (name == "chat")


@pytest.mark.parametrize("command", ["sft", "rm", "dpo", "ppo"])
def test_micro_batches_change_nothing(command, tiny, pairs, tmp_path):
    # At 1e-8, Adam makes whole steps of rounding errors where the true gradient is 0.
    flags = {"model": tiny, "data": pairs, "steps": 3, "lr": 1e-3, "adam_eps": 1e-5}
    a, b = (train(command, **flags, out=tmp_path / str(n), micro_batch_tokens=n) for n in (1, 999))
    assert [x["loss"] for x in a] == pytest.approx([x["loss"] for x in b], abs=1e-5)
    assert largest_difference(tmp_path / "1/model", tmp_path / "999/model") < 1e-5


def one_weight():
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    return model.weight, Optimizer([model], Workers(torch.device("cpu"), 1), lambda step: 0.1)


ROWS = [Row([0], [[4]]), Row([0], [[1] * 9])]


def test_a_mean_is_over_tokens_and_not_over_micro_batches():
    weight, optimizer = one_weight()
    metrics = optimizer.update(1, lambda b: {"loss": weight * b.unpack(b.targets.float())}, ROWS)
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((1.3, 1.3))


def test_a_loss_or_a_metric_that_took_its_own_mean_is_refused():
    weight, optimizer = one_weight()
    with pytest.raises(ValueError, match="a value per token"):
        optimizer.update(1, lambda batch: {"loss": weight.mean()}, ROWS)
    with pytest.raises(ValueError, match="`mine` needs a value per token"):
        optimizer.update(1, lambda batch: {"loss": weight[0], "mine": weight.mean()}, ROWS)


@pytest.mark.parametrize("broken", [lambda w: w + math.inf, lambda w: (w - 1).sqrt()])
def test_a_non_finite_loss_or_gradient_never_reaches_the_weights(broken):
    weight, optimizer = one_weight()
    with pytest.raises(NonFinite, match="non-finite"):
        optimizer.update(1, lambda batch: {"loss": broken(weight[0])}, ROWS)
    assert weight.item() == 1 and not optimizer.adam.state


def test_the_schedule_rises_then_falls_and_wastes_no_step():
    shares = [schedule(step, 100) for step in range(1, 101)]
    assert shares[:6] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 95 / 96])
    assert 0 < shares[-1] < 0.02 and schedule(1, 1) == 1


def test_the_other_schedules():
    assert [schedule(s, 4, 0, "linear") for s in (1, 2, 3, 4)] == [1, 0.75, 0.5, 0.25]
    assert [schedule(s, 4, 0.5, "none") for s in (1, 2, 3, 4)] == [0.5, 1, 1, 1]
    cosine = [(1 + math.cos(math.pi * n / 4)) / 2 for n in range(4)]
    assert [schedule(s, 4, 0, "cosine") for s in (1, 2, 3, 4)] == pytest.approx(cosine)


@pytest.mark.parametrize("norm", [0, 0.01])
def test_the_optimisers_flags_give_a_plain_adamw_loop(norm, tiny, pairs, tmp_path):
    flags = {"lr": 1e-2, "warmup": 0, "lr_decay": "none", "weight_decay": 0.5, "adam_eps": 1e-4}
    flags |= {"max_grad_norm": norm, "steps": 3, "batch_size": 10}
    train("sft", model=tiny, data=pairs, out=tmp_path / "run", **flags)

    model, tokenizer, rows = load_model(tiny), load_tokenizer(tiny), read_jsonl(pairs)
    prompts, responses = ([row[key] for row in rows] for key in ("prompt", "chosen"))
    ids = zip(tokenizer.prompts(prompts), tokenizer.responses(prompts, responses), strict=True)
    batch = pack([Row(prompt, [response]) for prompt, response in ids])
    groups = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for p in model.parameters()]
    adam = torch.optim.AdamW(groups, lr=1e-2, eps=1e-4)
    for _ in range(3):
        adam.zero_grad()
        (-logprobs(model, batch)[batch.mask].mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), norm or math.inf)
        adam.step()
    trained = load_model(tmp_path / "run/model").state_dict()
    torch.testing.assert_close(trained, model.state_dict(), atol=1e-5, rtol=0)


def test_a_reward_models_first_step_moves_its_blocks_at_the_full_rate(tiny, pairs, tmp_path):
    """With a head of zeros, or with an epsilon larger than the gradients, it would not."""
    train("rm", model=tiny, data=pairs, out=tmp_path, steps=1, lr=1e-3)
    key = "transformer.h.0.mlp.c_fc.weight"
    assert (weights(tmp_path / "model")[key] - weights(tiny)[key]).abs().median() > 0.99e-3


def test_dpo_from_its_result_with_the_old_reference_starts_where_it_ended(tiny, pairs, tmp_path):
    job = {"data": pairs, "eval_data": pairs, "batch_size": 10, "lr": 1e-3}
    ended = train("dpo", **job, model=tiny, out=tmp_path / "a")[-1]["eval_loss"]
    lines = train("dpo", **job, model=tmp_path / "a/model", reference=tiny, out=tmp_path / "b")
    assert lines[0]["loss"] == pytest.approx(ended, abs=1e-5) and ended < 0.6


def test_held_out_errors_are_between_rows(tiny, pairs, tmp_path):
    line = train("rm", model=tiny, data=pairs, eval_data=pairs, out=tmp_path, lr=0)[-1]
    p = line["eval_accuracy"]
    assert 0 < p < 1 and line["eval_accuracy_error"] == pytest.approx((p * (1 - p) / 9) ** 0.5)
    figures = [name for name in line if name.startswith("eval_") and "_error" not in name]
    assert all(f"{name}_error" in line for name in figures)

    # Tokens of loss 4, and 1 x 9: the mean is 1.3, and the rows are off by 2.7 and -2.7.
    workers = Workers(torch.device("cpu"))
    result = evaluate(workers, lambda batch: {"x": batch.unpack(batch.targets.float())}, ROWS)
    assert result == pytest.approx({"x": 1.3, "x_error": (2 * 2 * 2.7**2) ** 0.5 / 10})
