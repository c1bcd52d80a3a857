import json
import math
import shutil

import pytest
import torch
from helpers import ENCODER_DECODERS, byte_tokenizer, edit_json, stored_model, train, weights
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.common.settings import Settings, TrainSettings
from minirlhf.ema import EMA
from minirlhf.logits import logprobs
from minirlhf.pretrained import load_model, load_tokenizer, lora, save_model
from minirlhf.pretrained.loader import Loader
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.rewards import Reward, Sample
from minirlhf.tokenizer.new import EOS

ROW = Row([5, 6, 7], [[8, 9, 10, 11]])


def adapted(folder, precision="fp32"):
    settings = TrainSettings(model="", data=[], lora_rank=3, device="cpu", precision=precision)
    return Loader(settings).load(folder)


@pytest.mark.parametrize("name", ["gpt2", "opt-350m", "neox", "qwen3", "t5", "flan-t5"])
def test_trained_merged_and_in_peft_give_the_same_logits(name, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    model, batch = adapted(base := stored_model(name, tmp_path / "base")), pack([ROW])
    start = logprobs(model, batch)
    for layer in lora.adapters(model).values():
        layer.b.data.normal_(0, 0.02, generator=torch.manual_seed(0))
    save_model(model, load_tokenizer(base), tmp_path / "merged")
    lora.save_adapter(model, tmp_path / "adapter", load_tokenizer(base))
    ours, merged = (
        m(batch, batch.states) @ m.vocabulary_matrix().T
        for m in (model, load_model(tmp_path / "merged"))
    )
    assert (logprobs(model, batch) - start).abs().max() > 0.01
    assert_close(merged, ours, atol=1e-4, rtol=0)

    prompt, response = torch.tensor([ROW.prompt]), torch.tensor(ROW.responses)
    if name in ENCODER_DECODERS:
        theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
        theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter")
        logits = theirs(input_ids=prompt, labels=response).logits[0]
    else:
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
        logits = theirs(torch.cat([prompt, response], dim=1)).logits[0, 2:-1]
    assert_close(logits, ours, atol=1e-4, rtol=0)


def test_a_reward_models_adapter_brings_its_head(tiny, pairs, tmp_path):
    peft = pytest.importorskip("peft")
    train("rm", model=tiny, data=pairs, out=tmp_path, lora_rank=2, steps=4, lr=0.01)
    kind = peft.AutoPeftModelForSequenceClassification
    theirs = kind.from_pretrained(tmp_path / "adapter", num_labels=1)
    ours = load_model(tmp_path / "model", "scores").scores(pack([ROW]))
    assert ours.abs() > 0.01
    assert_close(theirs(torch.tensor([ROW.prompt + ROW.responses[0]])).logits, ours)


def test_the_base_is_held_once_in_bf16_and_the_reference_stays_put(tiny):
    policy, batch = adapted(tiny, "bf16"), pack([ROW])
    reference, ema, before = policy.frozen(), EMA(policy, 0.9), logprobs(policy, batch)
    for name, layer in lora.adapters(policy).items():
        copies = [m.get_submodule(name).weight for m in (reference, ema.average)]
        assert all(copy is layer.weight for copy in copies)
        assert (layer.weight.dtype, layer.b.dtype) == (torch.bfloat16, torch.float32)
        layer.b.data += 0.01
    ema.update()
    assert torch.equal(logprobs(reference, batch), before)
    assert torch.equal(logprobs(ema.average, batch), logprobs(policy, batch))
    assert not torch.equal(logprobs(policy, batch), before)


def test_merging_does_not_round_the_base(tiny, pairs, tmp_path):
    train("sft", model=tiny, data=pairs, out=tmp_path, lora_rank=2, lr=0, precision="bf16")
    assert_close(weights(tmp_path / "model"), weights(tiny), atol=0, rtol=0)


def test_merging_survives_a_base_that_was_replaced_or_removed(tmp_path):
    base = stored_model("gpt2", tmp_path / "base")
    model, tokenizer, before = adapted(base, "bf16"), load_tokenizer(base), weights(base)
    save_model(load_model(base).initialize(seed=5), tokenizer, tmp_path / "other")
    (tmp_path / "other/model.safetensors").replace(base / "model.safetensors")
    save_model(model, tokenizer, tmp_path / "a")
    shutil.rmtree(base)
    save_model(model, tokenizer, tmp_path / "b")
    for name in "ab":
        assert_close(weights(tmp_path / name), before, atol=0, rtol=0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dpo_starts_at_ln_2_and_learns_at_a_rate_of_its_own(precision, tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "out": tmp_path, "precision": precision, "steps": 12}
    lines = train("dpo", **job, lora_rank=4)
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and lines[-1]["loss"] < 0.68
    train("dpo", **job | {"out": tmp_path / "full", "steps": 1})
    rates = [json.loads((tmp_path / run / "config.json").read_text())["lr"] for run in ("", "full")]
    assert rates[0] == 10 * rates[1]


@pytest.mark.parametrize("specials", [[EOS], [EOS, "<spare>"]])
def test_an_adapter_scores_the_eos_where_the_base_pads_with_it(specials, pairs, tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    base, out = tmp_path / "base", tmp_path / "run"
    write_new_model(base, byte_tokenizer(specials), layers=1, width=8, heads=1, context=64, std=0.3)
    edit_json(base / "config.json", pad_token_id=0)
    edit_json(base / "tokenizer_config.json", pad_token=EOS)
    train("rm", model=base, data=pairs, out=out, lora_rank=2, lr=0.01)
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(out / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "adapter")
    texts = ["good", "a bad pear"][: len(specials)]  # with a spare token, in a padded batch
    inputs = tokenizer([f"Q {text}{EOS}" for text in texts], padding=True, return_tensors="pt")
    reward = Reward(str(out / "model"), Loader(Settings(device="cpu", precision="fp32")))
    ours = reward([Sample("Q", " " + text) for text in texts])
    assert_close(theirs(**inputs).logits[:, 0].double(), ours, atol=1e-5, rtol=0)
