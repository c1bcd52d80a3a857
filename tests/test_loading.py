"""Loading is strict, and says what is wrong."""

import os

import pytest
import torch
from helpers import DECODERS, copy_model, failure, reward_model, train, weights
from safetensors.torch import save_file

from minirlhf.common.console import UserError
from minirlhf.pretrained import load_model
from minirlhf.pretrained.families import read_config


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gpt2", {"model_type": "mamba"}, "mamba"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, "mish"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(name, change, named):
    with pytest.raises(UserError, match=named):
        read_config(DECODERS[name] | change)


@pytest.mark.parametrize(
    ("config", "named"),
    [({"n_layer": 3}, "lacks the weight"), ({"n_layer": 1}, "no place"), ({"n_inner": 8}, "shape")],
)
def test_weights_must_fit_the_config(tiny, tmp_path, config, named):
    with pytest.raises(UserError, match=named):
        load_model(copy_model(tiny, tmp_path / "m", **config))


def test_damaged_weights_are_named(tiny, tmp_path):
    file = copy_model(tiny, tmp_path / "m") / "model.safetensors"
    save_file(weights(tiny) | {"transformer.ln_f.bias": torch.full([32], torch.nan)}, file)
    with pytest.raises(UserError, match=r"ln_f\.bias holds NaN"):
        load_model(file.parent)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match="damaged"):
        load_model(file.parent)


def test_a_pickle_cannot_run_code(tiny, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy_model(tiny, tmp_path / "m")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        load_model(folder)
    assert not (tmp_path / "ran").exists()


def test_a_reward_model_is_not_a_policy(tiny, tmp_path):
    with pytest.raises(UserError, match="give a language model"):
        load_model(reward_model(tiny, tmp_path / "rm"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"model": "./no/such/folder"}, "./no/such/folder is not a folder"),
        ({"model": "no-such/model"}, "could not be downloaded"),
        ({"data": "missing.jsonl"}, "missing.jsonl: there is no such file"),
        ({"temperature": 0}, "--temperature must be above 0"),
        ({"lr": "nan"}, "--lr must be a finite number"),
        ({"device": "tpu"}, "--device tpu is not available"),
        ({"max_new_tokens": 256}, "context of 256"),
        ({"max_new_tokens": 255}, "no prompt leaves room for --max-new-tokens 255"),
        ({"advantage": "rloo", "group_size": 3}, "multiple of --group-size"),
        ({"kl_horizon": 1}, "at least --batch-size"),
        ({"epochs": 1, "steps": 1}, "give one"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(tiny, pairs, tmp_path, capsys, flags, named):
    flags = {"model": tiny, "data": pairs, "out": tmp_path / "run"} | flags
    message = failure(capsys, train, "ppo", **flags)
    assert named in message and "runs on" not in message
    assert not (tmp_path / "run").exists()
