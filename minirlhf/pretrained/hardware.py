"""Choosing the device, and the precision for each model."""

import os

import torch
from torch import Tensor

from minirlhf import losses
from minirlhf.batch import Row, pack
from minirlhf.common.console import UserError
from minirlhf.model import ModelConfig, Transformer

BF16_TOLERANCE = 0.05  # nats per token, or units of score


def use_huge_pages() -> None:
    """A large CPU tensor is fresh memory, and at 4 kB a page, faulting it in is a tenth of a step.

    PyTorch reads this when it makes its first tensor.
    """
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def find_device(name: str) -> torch.device:
    alone = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) == 1
    if not alone and name not in ("auto", "cpu", "cuda"):
        raise UserError(f"processes can't share --device {name}: give cpu, or cuda for a GPU each")
    if name == "auto":
        mps = alone and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    present += ["mps"] * torch.backends.mps.is_available()
    if name not in present:
        raise UserError(f"--device {name} is not available; this machine has {', '.join(present)}")
    if name.startswith("cuda"):
        torch.cuda.set_device(name)
        # cuDNN's attention makes a plan for each new shape, and nearly every batch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(name)


def micro_batch_tokens(config: ModelConfig, device: torch.device) -> int:
    """Enough to keep the device busy. A token's activations are some 60 bytes x layers x width."""
    memory, most = 4 * 10**9, 2048  # a CPU gains nothing from more
    if device.type == "cuda":
        memory, most = torch.cuda.get_device_properties(device).total_memory, 16384
    return min(max(memory // (400 * config.layers * config.width), 512), most)


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@torch.no_grad()
def bf16_error(model: Transformer) -> float:
    """How far bf16 moves the model's log-probs or scores, on a few rows of random ids.

    The rows are fixed, so every process and every command comes to the same answer.
    """
    c, before = model.config, model.dtype
    generator = torch.Generator().manual_seed(0)
    lines = torch.randint(c.vocab_size, (4, min(32, c.context)), generator=generator).tolist()
    batch = pack([Row(ids[:1], [ids[1:]]) for ids in lines], model.device)

    probe = torch.randn(c.embed_width, generator=generator).to(model.device) / c.embed_width**0.5

    def outputs(dtype: torch.dtype) -> Tensor:
        model.compute_in(dtype)
        if c.outputs and model.score.weight.any():
            return model.scores(batch)
        if c.outputs:  # a new head is all zeros, so stand one of unit scale in for it
            return model(batch, batch.states) @ probe
        return losses.log_softmax(
            model(batch, batch.states).to(dtype) @ model.vocabulary_matrix().T
        )

    exact, rounded = outputs(torch.float32), outputs(torch.bfloat16)
    model.compute_in(before)
    error = (rounded - exact).abs()
    return (error if c.outputs else (exact.exp() * error).sum(-1)).mean().item()


def choose_precision(model: Transformer) -> str:
    return "bf16" if has_bf16(model.device) and bf16_error(model) < BF16_TOLERANCE else "fp32"
