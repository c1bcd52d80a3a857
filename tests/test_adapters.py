"""A peft adapter's folder, wherever a model is asked for."""

import shutil

import pytest
import torch
from helpers import edit_json, stored_model, train
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.common.console import UserError
from minirlhf.logits import logprobs
from minirlhf.pretrained import load_model

ROW = Row([5, 60, 7, 80], [[9, 100, 11, 120, 13]])
IDS = torch.tensor([[*ROW.prompt, *ROW.responses[0]]])


def in_peft(base, folder, task="CAUSAL_LM", **options):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    if task == "SEQ_CLS":
        kind = transformers.AutoModelForSequenceClassification
        model = kind.from_pretrained(base, num_labels=1, pad_token_id=None)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, **options)).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def their_logprobs(model):
    return model(IDS).logits[0, 3:-1].log_softmax(-1)[range(5), ROW.responses[0]][None]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"target_modules": "all-linear", "bias": "all"}),
        ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
        ("neox", {"use_rslora": True, "modules_to_save": ["embed_in"]}),
        ("qwen3", {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 3}}),
        ("llama", {"target_modules": ["embed_tokens", "up_proj"]}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"trainable_token_indices": ROW.responses[0][:2]}),
    ],
)
def test_it_gives_pefts_log_probs(name, options, tmp_path):
    theirs = in_peft(stored_model(name, tmp_path / "base"), tmp_path / "adapter", **options)
    ours, base = (logprobs(load_model(tmp_path / n), pack([ROW])) for n in ("adapter", "base"))
    assert_close(ours, their_logprobs(theirs), atol=1e-4, rtol=0)
    assert (ours - base).abs().max() > 0.01


def test_a_reward_adapter_gives_pefts_score(tmp_path):
    theirs = in_peft(stored_model("qwen3", tmp_path / "base"), tmp_path / "adapter", "SEQ_CLS")
    ours = load_model(tmp_path / "adapter", "scores").scores(pack([ROW]))
    assert_close(ours, theirs(IDS).logits, atol=1e-5, rtol=0)


def test_one_that_cannot_be_read_right_is_refused(tmp_path):
    in_peft(base := stored_model("qwen3", tmp_path / "base"), adapter := tmp_path / "adapter")
    shutil.rmtree(base)
    with pytest.raises(UserError, match="where its base is now"):
        load_model(adapter)
    for other, cause in [("llama", "does not fit its base"), ("gpt2", "has no place for")]:
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / other))
        stored_model(other, tmp_path / other)
        with pytest.raises(UserError, match=cause):
            load_model(adapter)
    for odd in ({"alpha_pattern": {"q_proj": None}}, {"alpha_pattern": {}, "lora_alpha": "32"}):
        edit_json(adapter / "adapter_config.json", **odd)
        with pytest.raises(UserError, match="is not a number"):
            load_model(adapter)
    edit_json(adapter / "adapter_config.json", use_dora=True)
    with pytest.raises(UserError, match="use_dora"):
        load_model(adapter)


def test_our_own_serve_as_model_reward_and_reference(tiny, pairs, tmp_path, capsys):
    job = {"model": tiny, "data": pairs, "lora_rank": 2, "lr": 0.01}
    train("sft", **job, out=tmp_path / "sft")
    train("rm", **job, out=tmp_path / "rm", max_length=8)
    lines = []
    for kind in ("model", "adapter"):
        flags = {"model": tmp_path / "sft" / kind, "reward": tmp_path / "rm" / kind, "lr": 1e-4}
        flags |= {"reference": flags["model"], "out": tmp_path / kind, "steps": 1}
        lines += train("ppo", **job | flags)
    for name in ("reward", "kl", "loss"):
        assert lines[1][name] == pytest.approx(lines[0][name], abs=1e-4)
    # peft can't read an adapter of an adapter, so that run's results are whole models.
    assert (tmp_path / "adapter/ema/model.safetensors").exists()


def test_under_lora_ema_and_best_are_adapters_that_transformers_loads(tiny, pairs, tmp_path):
    transformers = pytest.importorskip("transformers") if pytest.importorskip("peft") else None
    job = {"model": tiny, "data": pairs, "lora_rank": 2, "lr": 0.01, "eval_data": pairs}
    train("ppo", **job, out=tmp_path, steps=1)
    assert [path.parent.name for path in tmp_path.glob("*/model.safetensors")] == ["model"]
    merged = logprobs(load_model(tmp_path / "model"), pack([ROW]))  # one step is its own average
    assert_close(logprobs(load_model(tmp_path / "ema"), pack([ROW])), merged, atol=1e-4, rtol=0)
    for name in ("ema", "best"):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        ours = logprobs(load_model(tmp_path / name), pack([ROW]))
        assert_close(ours, their_logprobs(theirs), atol=1e-4, rtol=0)


def test_a_best_that_is_the_start_changes_nothing(tiny, pairs, tmp_path):
    (tmp_path / "r.py").write_text("def f(responses): return [0.0] * len(responses)")
    job = {"model": tiny, "data": pairs, "lora_rank": 2, "eval_data": pairs, "lr": 0.01}
    train("ppo", **job, reward=f"{tmp_path}/r.py:f", out=tmp_path / "run", length_bonus=1)
    start, best, last = (
        logprobs(load_model(name), pack([ROW]))
        for name in (tiny, tmp_path / "run/best", tmp_path / "run/model")
    )
    assert torch.equal(best, start) and not torch.equal(last, start)
