"""--train-layers: what moves, what is held once, and what is stored."""

import pytest
import torch
from helpers import failure, random_rows, stored_model, train, weights, without_times
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.common.settings import TrainSettings
from minirlhf.ema import EMA
from minirlhf.logits import logprobs
from minirlhf.pretrained import load_model, load_tokenizer, save_model
from minirlhf.pretrained.loader import Loader
from minirlhf.run import checkpoint

MAY_MOVE = {  # with one block
    "gpt2": ("transformer.h.1.", "transformer.ln_f."),  # its head is its embedding
    "mistral": ("model.layers.1.", "model.norm.", "lm_head."),
    "opt-350m": ("model.decoder.layers.1.", "model.decoder.project_out."),
    "flan-t5": ("decoder.block.2.", "decoder.final_layer_norm.", "lm_head."),
}


def top_block(folder, precision="fp32"):
    settings = TrainSettings(model="", data=[], device="cpu", precision=precision, train_layers=1)
    return Loader(settings).load(folder)


@pytest.mark.parametrize("name", MAY_MOVE)
def test_the_top_moves_and_the_rest_is_exported_bit_for_bit_even_from_bf16(name, pairs, tmp_path):
    base, out = stored_model(name, tmp_path / "base"), tmp_path / "run"
    train("sft", model=base, data=pairs, out=out, train_layers=1, precision="bf16", lr=0.01)
    before, after = weights(base), weights(out / "model")
    assert before.keys() == after.keys()
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert moved == {key for key in before if key.startswith(MAY_MOVE[name])}


def test_gradients_are_those_of_the_whole_model_and_stop_at_the_frozen_part(tiny):
    whole, part, batch = load_model(tiny), top_block(tiny), pack(random_rows([[3, 4, 5]]))
    batch.ids %= 200
    batch.targets %= 200
    below = []
    part.blocks[0].register_forward_hook(lambda *call: below.append(call[-1].requires_grad))
    for model in (whole, part):
        logprobs(model, batch).sum().backward()
    assert below == [False]
    for name, weight in part.named_parameters():
        assert_close(weight.grad, whole.get_parameter(name).grad)


def test_the_frozen_part_is_held_once(tiny):
    policy = top_block(tiny, "bf16")
    assert policy.blocks[0].up.weight.dtype == torch.bfloat16
    for copy in (policy.frozen(), EMA(policy, 0.9).average):
        assert copy.embed.weight is policy.embed.weight
        assert copy.blocks[0].up.weight is policy.blocks[0].up.weight
        assert copy.blocks[1].up.weight is not policy.blocks[1].up.weight


@pytest.mark.parametrize("command", ["rm", "dpo", "ppo", "grpo"])
def test_a_checkpoint_holds_only_the_top_and_resumes_exactly(command, tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "train_layers": 1, "lr": 0.01, "lr_decay": "none"}
    job |= {"critic": tiny} if command == "ppo" else {}
    whole = train(command, **job, out=tmp_path / "a", steps=3)
    train(command, **job, out=tmp_path / "b")
    state = checkpoint.load(tmp_path / "b/checkpoint/state.pt")["state"]
    names = [*state["optimizer"]["models"], *state.get("ema", [])]
    assert any("blocks.1." in name for name in names)
    assert not any("blocks.0." in name or "embed" in name for name in names)
    resumed = train(command, **job, out=tmp_path / "b", steps=3, resume=True)
    assert without_times(resumed) == without_times(whole)


def test_with_lora_only_the_top_blocks_get_adapters(tiny, pairs, tmp_path):
    train("sft", model=tiny, data=pairs, out=tmp_path, train_layers=1, lora_rank=2, lr=0.01)
    before, after = weights(tiny), weights(tmp_path / "model")
    moved = [key for key in before if not torch.equal(before[key], after[key])]
    assert len(moved) == 4 and all(".h.1." in key for key in moved)


def test_more_blocks_than_the_model_has_are_refused(tiny, pairs, tmp_path, capsys):
    message = failure(capsys, train, "sft", model=tiny, data=pairs, out=tmp_path, train_layers=3)
    assert "--train-layers can be at most 2" in message


def test_a_frozen_head_learns_a_stop_token_that_it_never_wrote(tiny, pairs, tmp_path):
    model, base, batch = load_model(tiny), tmp_path / "base", pack([Row([5], [[0, 0]])])
    model.embed.weight.data[100:140] = model.embed.weight.data[0]  # so it has 40 twins
    save_model(model, load_tokenizer(tiny), base)
    policy, below = top_block(base), []
    policy.blocks[0].register_forward_hook(lambda *call: below.append(call[-1].requires_grad))
    logprobs(policy, batch)
    assert below == [False]
    train("sft", model=base, data=pairs, out=tmp_path / "run", train_layers=1, lr=0.01)
    before, after = (weights(f)["transformer.wte.weight"] for f in (base, tmp_path / "run/model"))
    assert (before != after).any(-1).nonzero().tolist() == [[0]]
