import gc
import json
import shutil

import pytest
import torch
from helpers import (
    failure,
    largest_difference,
    random_model,
    random_rows,
    stored_model,
    train,
    train_watched,
    weights,
)
from torch.testing import assert_close

from minirlhf.batch import pack
from minirlhf.common.settings import TrainSettings
from minirlhf.logits import logprobs
from minirlhf.pretrained import load_model, load_tokenizer, save_model
from minirlhf.pretrained.loader import Loader
from minirlhf.run import memory
from minirlhf.run.folder import Folder


@pytest.mark.parametrize("name", ["gpt2", "mistral", "flan-t5"])
def test_recomputing_keeps_less_and_gives_equal_gradients(name):
    model, batch = random_model(name), pack(random_rows([[90, 50, 40], [5, 3]]))
    gradients, kept = [], []
    for model.recompute in (False, True):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x.numel()) or x, lambda x: x
        ):
            loss = logprobs(model, batch).sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        kept.append(sum(saved))
    assert_close(*gradients, atol=0, rtol=0)
    assert kept[1] < kept[0] / 2


def test_a_large_export_is_sharded(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("minirlhf.pretrained.weights.SHARD_BYTES", 30_000)
    save_model(load_model(tiny), load_tokenizer(tiny), tmp_path)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 3
    assert_close(load_model(tmp_path).state_dict(), load_model(tiny).state_dict())
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(theirs[key], weight) for key, weight in weights(tiny).items())


def test_half_precision_files_are_widened_only_for_training(tmp_path):
    folder = stored_model("llama", tmp_path / "model", torch.bfloat16)
    loader = Loader(TrainSettings(model="", data=[], device="cpu", precision="bf16"))
    for model, dtype in [
        (load_model(folder, compact=True), torch.bfloat16),
        (loader.load_frozen(folder), torch.bfloat16),
        (loader.load(folder), torch.float32),
    ]:
        assert {linear.weight.dtype for linear in model.linears().values()} == {dtype}
        assert model.embed.weight.dtype == torch.float32


def shape(folder, tiny, **config):
    """A config with no weights, so a run that got as far as loading would say that."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


MISTRAL = {"model_type": "mistral", "vocab_size": 32000, "max_position_embeddings": 4096}
MISTRAL |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
MISTRAL |= {"num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_70B = MISTRAL | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "vocab_size": 128256}


def test_a_run_that_cannot_fit_says_what_would_before_it_loads(tiny, pairs, tmp_path, capsys):
    job = {"model": shape(tmp_path / "7b", tiny, **MISTRAL), "data": pairs, "out": tmp_path / "run"}
    message = failure(capsys, train, "dpo", **job, precision="bf16", memory_gb=24)
    assert "at least 131 GB" in message and "has 24 GB" in message
    assert "--lora-rank 16 (15.7 GB), or --shard-model on 8 processes (16.4 GB)" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["dpo", "ppo"])
@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"train_layers": 1, "precision": "bf16"}])
def test_the_formula_counts_the_tensors_that_a_run_holds(command, more, tiny, pairs, tmp_path):
    def tensors():
        gc.collect()
        found = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
        plain = (x for x in found if x.layout == torch.strided and x.is_cpu)
        return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in plain}

    def measure(run):
        if run.step == 2:  # Adam has its state, and the gradients have been freed
            gradients = sum(weight.nbytes for weight in run._optimizer.weights)
            held = sum(size for place, size in tensors().items() if place not in before)
            compute = 2 if run.cfg.precision == "bf16" else 4
            ratios.append((held + gradients) / memory.needed(vars(run.cfg), compute, 1, 1))

    before, ratios = tensors(), []
    more = more | ({"minibatches": 1} if command == "ppo" else {})  # or a small run keeps a copy
    train_watched(command, measure, model=tiny, data=pairs, out=tmp_path, **more)
    assert len(ratios) == 1 and 1 <= ratios[0] < 1.15


def test_the_same_weights_are_written_once(tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "eval_data": pairs, "lr": 0.003, "ema_decay": 0}
    train("ppo", **job, out=tmp_path, steps=6, batch_size=16, eval_every=6)
    best, model = (tmp_path / name / "model.safetensors" for name in ("best", "model"))
    assert best.samefile(model)
    before = best.read_bytes()
    shutil.rmtree(tmp_path / "model")
    assert best.read_bytes() == before


def test_a_model_that_has_changed_is_written_again(tiny, tmp_path):
    folder, model, tokenizer = Folder(tmp_path, writes=True), load_model(tiny), load_tokenizer(tiny)
    folder.export("before", model, tokenizer, step=1)
    model.embed.weight.data[0, 0] += 1
    folder.export("after", model, tokenizer, step=1)
    assert largest_difference(tmp_path / "before", tmp_path / "after") == pytest.approx(1)
