import pytest
import torch
from helpers import random_model, random_rows, stored_model, weights
from torch.testing import assert_close

from minirlhf.batch import pack
from minirlhf.common.settings import TrainSettings
from minirlhf.logits import logprobs
from minirlhf.pretrained import load_model, load_tokenizer, save_model
from minirlhf.pretrained.loader import Loader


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
