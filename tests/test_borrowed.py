"""Families that transformers runs for us, against transformers by itself."""

import json
import math
import subprocess
import sys

import pytest
import torch
from helpers import (
    LLAMA,
    ROOT,
    assert_same_run,
    byte_tokenizer,
    edit_json,
    failure,
    random_rows,
    read_jsonl,
    run_on_ranks,
    train,
    train_flags,
    weights,
)
from safetensors.torch import save_file
from torch.testing import assert_close

from minirlhf.batch import pack
from minirlhf.common.console import UserError
from minirlhf.common.settings import Settings
from minirlhf.logits import logprobs
from minirlhf.pretrained import load_model, load_tokenizer
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward, Sample
from minirlhf.sampler import Sampling, generate

transformers = pytest.importorskip("transformers")

MIXED = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CAPS = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5}
GRANITE = {"logits_scaling": 4.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0}
FAMILIES = {
    "gemma3_text": LLAMA | MIXED | {"query_pre_attn_scalar": 5},
    "phi3": LLAMA | {"sliding_window": 5, "resid_pdrop": 0.5},
    "olmo2": LLAMA,
    "smollm3": LLAMA | {"no_rope_layers": [1, 0]},
    "granite": LLAMA | GRANITE,
    "qwen3_moe": LLAMA | EXPERTS,
    "gptj": {"vocab_size": 300, "n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4},
    "gemma2": LLAMA | MIXED | CAPS,
    "stablelm": LLAMA | {"sliding_window": 32},  # which passes on no arguments, and has no window
    "llama": LLAMA | {"rope_parameters": YARN | {"rope_theta": 100.0}},
}
IDS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}


def stored(kind, folder, options=None, auto="AutoModelForCausalLM"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **IDS | (options or FAMILIES[kind]))
    model = getattr(transformers, auto).from_config(config)
    for name, weight in model.named_parameters():
        weight.data = weight.data * ("norm" in name) + 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folder


def in_transformers(folder, auto="AutoModelForCausalLM"):
    options = {"attn_implementation": "eager", "output_loading_info": True}
    model, report = getattr(transformers, auto).from_pretrained(folder, **options)
    assert not any(report.values())
    return model.eval()


def their_logprobs(model, prompt, response, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


@pytest.mark.parametrize("kind", FAMILIES)
def test_packed_log_probs_and_sampling_are_transformers(kind, tmp_path):
    model, theirs = load_model(stored(kind, tmp_path)), in_transformers(tmp_path)
    rows = random_rows([[9, 7, 12], [140, 3, 8], [2, 1]])
    batch = pack(rows)
    expected = [their_logprobs(theirs, r.prompt, ids, 0.7) for r in rows for ids in r.responses]
    assert_close(logprobs(model, batch, 0.7)[batch.mask], torch.cat(expected), atol=1e-4, rtol=0)

    prompts = [[*rows[1].prompt[:40], n] for n in (5, 6)]  # which share a page
    uniform = torch.rand(2, 1, 8, generator=torch.manual_seed(0))
    for row, draws in zip(generate(model, prompts, Sampling(8), uniform), uniform, strict=True):
        (response,) = row.responses
        logits = theirs(torch.tensor([[*row.prompt, *response]])).logits[0, 40:-1]
        passed = logits.softmax(-1).cumsum(-1) < 1 - draws.T
        assert response == passed.sum(-1).tolist()


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_trains_from_transformers_loss_and_its_export_loads_there(kind, pairs, tmp_path):
    base = stored(kind, tmp_path / "base")
    job = {"model": base, "data": pairs, "batch_size": 10, "lr": 1e-3, "lr_decay": "none"}
    lines = train("sft", **job, out=tmp_path / "two", recompute=True)
    train("sft", **job, out=tmp_path / "one", steps=1)
    tokenizer, rows = load_tokenizer(base), read_jsonl(pairs)
    prompts, chosen = ([row[key] for row in rows] for key in ("prompt", "chosen"))
    ids = [*zip(tokenizer.prompts(prompts), tokenizer.responses(prompts, chosen), strict=True)]
    for line, folder in zip(lines, (base, tmp_path / "one/model"), strict=True):
        theirs = in_transformers(folder)
        loss = -torch.cat([their_logprobs(theirs, *pair) for pair in ids]).mean()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert lines[1]["loss"] < lines[0]["loss"]
    assert weights(tmp_path / "one/model").keys() == weights(base).keys()

    job = {"model": base, "data": pairs, "steps": 1}
    assert train("ppo", **job, out=tmp_path / "ppo", precision="bf16")[0]["kl"] == 0
    first = train("dpo", **job, out=tmp_path / "dpo", lora_rank=2, lr=0.01)[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    batch = pack(random_rows([[4, 5]]))
    start, merged, adapter = (
        logprobs(load_model(folder), batch)
        for folder in (base, tmp_path / "dpo/model", tmp_path / "dpo/adapter")
    )
    assert_close(adapter, merged, atol=1e-4, rtol=0)
    assert (merged - start).abs().max() > 0.01


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "olmo2", "qwen3_moe"])
def test_on_a_gpu_ppo_starts_at_its_reference(kind, pairs, tmp_path):
    job = {"model": stored(kind, tmp_path / "base"), "data": pairs}
    cpu = train("ppo", **job, out=tmp_path / "cpu")[0]
    gpu = train("ppo", **job, out=tmp_path / "gpu", device="cuda", precision="bf16")[0]
    assert gpu["kl"] == pytest.approx(0, abs=0.02)
    assert gpu["entropy"] == pytest.approx(cpu["entropy"], rel=0.1)


def test_a_reward_model_made_of_one_scores_the_same_in_transformers(pairs, tmp_path):
    base = stored("gemma2", tmp_path / "base")
    train("rm", model=base, data=pairs, out=tmp_path, train_layers=1, lr=0.01)
    theirs = in_transformers(tmp_path / "model", "AutoModelForSequenceClassification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    texts = ["good", "a bad pear"]
    inputs = tokenizer([f"Q {x}<|endoftext|>" for x in texts], padding=True, return_tensors="pt")
    reward = Reward(str(tmp_path / "model"), Loader(Settings(device="cpu", precision="fp32")))
    ours = reward([Sample("Q", " " + text) for text in texts])
    assert_close(theirs(**inputs).logits[:, 0].double(), ours, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_of_a_tied_embedding_leaves_the_head_alone(tmp_path):
    peft, base = pytest.importorskip("peft"), stored("gemma3_text", tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
    theirs, (row,) = peft.get_peft_model(in_transformers(base), settings), random_rows([[4, 5]])
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = their_logprobs(theirs, row.prompt, row.responses[0])
    ours = logprobs(load_model(tmp_path / "adapter"), pack([row]))
    assert_close(ours[0], expected, atol=1e-4, rtol=0)


def test_deberta_is_a_reward(tmp_path):
    options = LLAMA | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "num_labels": 1}
    auto = "AutoModelForSequenceClassification"
    stored("deberta-v2", tmp_path, options | {"pad_token_id": 0, "pooler_hidden_size": 32}, auto)
    theirs, texts = in_transformers(tmp_path, auto), ["good", "a bad pear and tea"]
    ours = Reward(str(tmp_path), Loader(Settings(device="cpu")))([Sample("Q ", x) for x in texts])
    lines = [byte_tokenizer().encode(f"Q {text}").ids for text in texts]
    expected = torch.cat([theirs(torch.tensor([ids])).logits[0] for ids in lines])
    assert_close(ours, expected.double(), atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="can only be a --reward"):
        load_model(tmp_path)


def test_of_a_model_that_also_sees_the_language_model_is_used(tmp_path):
    batch, inner = pack(random_rows([[4, 5]])), stored("gemma3_text", tmp_path)
    expected, config = logprobs(load_model(inner), batch), inner / "config.json"
    renamed = {f"language_model.{key}": weight for key, weight in weights(inner).items()}
    save_file(renamed | {"vision_tower.x": torch.ones(1)}, inner / "model.safetensors")
    text = json.loads(config.read_text())
    config.write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert torch.equal(logprobs(load_model(inner), batch), expected)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("gpt_oss", LLAMA | MIXED | {"num_local_experts": 4}, "attention sinks"),
        ("lfm2", LLAMA | {"layer_types": ["conv", "full_attention"]}, "conv"),
        ("moshi", LLAMA | {"ffn_dim": 48, "sliding_window": 99}, "differ"),  # which ignores it
        ("mamba", {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 2}, ""),
        ("bloom", {"vocab_size": 300, "hidden_size": 16, "n_layer": 2, "n_head": 2}, ""),
    ],
)
def test_one_that_would_differ_is_refused_by_name(kind, options, cause, tmp_path):
    with pytest.raises(UserError, match=f"{kind}' can't be run on packed rows.*{cause}"):
        load_model(stored(kind, tmp_path, options))


def test_the_check_sees_a_step_after_the_last_block_that_we_lack(tmp_path, monkeypatch):
    head = transformers.Olmo2ForCausalLM.forward
    monkeypatch.setattr(
        transformers.Olmo2ForCausalLM, "forward", lambda *a, **k: [1.01 * head(*a, **k).logits]
    )
    with pytest.raises(UserError, match=r"differ from transformers' own, by 1\.0%"):
        load_model(stored("olmo2", tmp_path))


def test_a_repositorys_own_code_is_never_run(tmp_path):
    (stored("olmo2", tmp_path) / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    mine = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "mine.Mine")
    edit_json(tmp_path / "config.json", auto_map=mine, attn_implementation="someone/kernel")
    load_model(tmp_path)
    edit_json(tmp_path / "config.json", model_type="mine")
    with pytest.raises(UserError, match=r"'mine'.*no such language model"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_no_layer_is_replaced_by_a_kernel_from_the_hub(tmp_path, monkeypatch):
    folder, asked = stored("olmo2", tmp_path), []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *x, **y: asked.append(x))
    load_model(folder)
    assert not asked


def test_with_no_extra_the_message_has_its_command(pairs, tmp_path, monkeypatch, capsys):
    base = stored("llama", tmp_path / "base")
    monkeypatch.setitem(sys.modules, "transformers", None)
    message = failure(capsys, train, "sft", model=base, data=pairs, out=tmp_path / "run")
    assert "yarn" in message and "pip install transformers" in message


def test_our_own_families_never_import_transformers(tiny, pairs, tmp_path):
    words = ["dpo", *train_flags("dpo", model=tiny, data=pairs, out=tmp_path, lora_rank=2)]
    code = f"import sys, minirlhf.commands as c\nc.main({words})\n"
    code += "assert not {'transformers', 'peft'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT, capture_output=True)


def test_sharded_it_gives_the_same(pairs, tmp_path):
    common, lines = {"data": pairs, "lr": 1e-4, "adam_eps": 1e-5, "batch_size": 3}, []
    jobs = {"qwen3_moe": ("ppo", {"recompute": True}), "gptj": ("dpo", {"lora_rank": 2})}
    for kind, (command, flags) in jobs.items():
        flags |= common | {"model": stored(kind, tmp_path / kind)}
        train(command, **flags, out=tmp_path / f"{kind}-alone")
        flags |= {"shard_model": True, "out": tmp_path / f"{kind}-ranks"}
        lines.append([command, *train_flags(command, **flags)])
    run_on_ranks(2, lines, tmp_path)
    for kind in jobs:
        assert_same_run(tmp_path / f"{kind}-alone", tmp_path / f"{kind}-ranks")
