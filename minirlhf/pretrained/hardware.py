"""Choosing the device, and the precision for each model."""

import os
import re

import torch
from torch import Tensor

from minirlhf import losses
from minirlhf.batch import Row, pack
from minirlhf.common.console import UserError
from minirlhf.distributed import gather
from minirlhf.kernels.attention import soft_cap
from minirlhf.kernels.chunks import logit_cap
from minirlhf.model import ModelConfig, Transformer

TOLERANCE = 0.05  # nats per token, or units of score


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
        _check_kernels(name)
        torch.cuda.set_device(name)
        # cuDNN's attention makes a plan for each new shape, and nearly every batch has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device(name)


def _check_kernels(name: str) -> None:
    """A GPU that is older than all that PyTorch was built for fails at its first kernel."""
    built = [int(m[1]) for arch in torch.cuda.get_arch_list() if (m := re.match(r"sm_(\d+)", arch))]
    major, minor = torch.cuda.get_device_capability(name)
    if built and 10 * major + minor < min(built):
        raise UserError(
            f"this build of PyTorch has no kernels for the {torch.cuda.get_device_name(name)} "
            f"(compute capability {major}.{minor}). Build PyTorch from source for it, or give "
            "--device cpu."
        )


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
def rounding_error(model: Transformer, precision: str = "bf16") -> float:
    """How far bf16 or tf32 moves the model's log-probs or scores, on a few rows of random ids.

    The rows are fixed, so every process and every command comes to the same answer.
    """
    c, before, allowed = model.config, model.dtype, torch.backends.cuda.matmul.allow_tf32
    generator = torch.Generator().manual_seed(0)
    lines = torch.randint(c.vocab_size, (4, min(32, c.context)), generator=generator).tolist()
    batch = pack([Row(ids[:1], [ids[1:]]) for ids in lines], model.device)

    probe = torch.randn(c.embed_width, generator=generator).to(model.device) / c.embed_width**0.5

    def outputs(precision: str) -> Tensor:
        model.compute_in(dtype := torch.bfloat16 if precision == "bf16" else torch.float32)
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        if c.outputs and model.score.weight.any():
            return model.scores(batch)
        if c.outputs:  # a new head is all zeros, so stand one of unit scale in for it
            return model(batch, batch.states) @ probe
        logits = model(batch, batch.states).to(dtype) @ model.vocabulary_matrix().T
        return losses.log_softmax(soft_cap(logits, logit_cap(model)))

    exact, rounded = outputs("fp32"), outputs(precision)
    model.compute_in(before)
    torch.backends.cuda.matmul.allow_tf32 = allowed
    error = (rounded - exact).abs()
    return (error if c.outputs else (exact.exp() * error).sum(-1)).mean().item()


def choose_precision(model: Transformer) -> str:
    """The fastest that the hardware has and that suits the model. A GPU with bf16 has tf32 too.

    Machines may differ, and all follow the first.
    """
    if not model.linears():  # none of its products are ours, and random ids may not suit it
        return "fp32"
    fast = ["bf16", "tf32"] if model.device.type == "cuda" else ["bf16"]
    suited = (name for name in fast if gather(rounding_error(model, name))[0] < TOLERANCE)
    return next(suited, "fp32") if gather(has_bf16(model.device))[0] else "fp32"
