"""x W^T + b, by the fastest route.

On an x86 CPU, PyTorch gives fp32 products to MKL, which on AMD's processors leaves AVX-512 unused.
oneDNN, which PyTorch also ships, uses it, and is then over twice as fast.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGE = 2**16  # weights in a matrix that repays oneDNN's cost of setting up
SLICE = 4096  # rows of a sum that stay in the processor's cache
# It keeps a kernel for each shape, and each batch has a new one. By default they come to 700 MB.
KERNEL_CACHES = "LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
os.environ.update({name: os.environ.get(name, "64") for name in KERNEL_CACHES})
_X86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.ndim > 2:
        return linear(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    if not torch.compiler.is_compiling() and weight.is_mkldnn:
        return _onednn(x, weight, bias)
    if _suits_onednn(weight) and x.ndim == 2 and x.dtype == torch.float32:  # bf16 goes anyway
        return torch.ops.minirlhf.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a^T b, with no second tensor of its size."""
    if not _suits_onednn(total) or total.dtype != torch.float32:
        total.addmm_(a.T, b)
        return
    for part, columns in zip(total.split(SLICE), a.split(SLICE, dim=1), strict=True):
        part += linear(columns.T, b.T)


def prepack(layers: Iterable[Any]) -> None:
    """Put the layers' matrices in the order that the kernel reads, as it else does at every call.

    With a few rows that is a third of a product's time. They then serve `linear` alone, uncompiled.
    """
    for layer in layers:
        weight = layer.weight
        bf16 = weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        if _suits_onednn(weight) and (bf16 or weight.dtype == torch.float32):
            layer.weight = nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(weight, 32), False)


def _suits_onednn(weight: Tensor) -> bool:
    return _X86 and weight.is_cpu and weight.layout == torch.strided and weight.numel() >= LARGE


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.numel():
        return F.linear(x, weight.to_dense(), bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    wanted, product = ctx.needs_input_grad, torch.ops.minirlhf.linear
    return (
        product(grad, weight.T, None) if wanted[0] else None,
        product(grad.T, x.T, None) if wanted[1] else None,
        grad.sum(0) if wanted[2] else None,
    )


# An operator of our own, so that autograd can differentiate it and torch.compile leaves it whole.
_library = torch.library.Library("minirlhf", "DEF")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", _onednn, "CPU")
_library.impl("linear", F.linear, "Meta")
torch.library.register_autograd("minirlhf::linear", _gradients, setup_context=_remember)
