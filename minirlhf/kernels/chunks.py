"""A function of the logits and its gradient, with only a chunk of the logits in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minirlhf.kernels.attention import soft_cap
from minirlhf.kernels.linear import add_product, linear

CPU_CHUNK, GPU_CHUNK = 2**23, 2**27  # logits in a chunk
FEW = 2**26  # logits in all; to make these again would cost a tenth of a step


def logit_cap(model: Any) -> float:
    """The limit that the model puts on its logits with `soft_cap`. Few have one."""
    return getattr(model, "logit_cap", 0.0)


def after_cap(function: Callable[..., Tensor], cap: float) -> Callable[..., Tensor]:
    return (lambda logits, *rest: function(soft_cap(logits, cap), *rest)) if cap else function


def _chunks(matrix: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    most = max(128, (CPU_CHUNK if matrix.is_cpu else GPU_CHUNK) // len(matrix))
    count = len(tensors[0]) // (most + 1) + 1  # of equal size: a small last one would be slow
    return list(zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True))


class MapLogits(torch.autograd.Function):
    """Like activation checkpointing, but all chunks add into one gradient for the matrix."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], hidden: Tensor, matrix: Tensor, *extras: Tensor
    ) -> Tensor:
        ctx.function, ctx.extra_count = function, len(extras)
        results, kept = [], []
        keep = hidden.requires_grad and len(hidden) * len(matrix) <= FEW
        for states, *rest in _chunks(matrix, hidden, *extras):
            logits = linear(states, matrix)
            results.append(function(logits, *rest))
            if keep:
                kept.append(logits)
        ctx.save_for_backward(hidden, matrix, *extras, *kept)
        return torch.cat(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, matrix, *saved = ctx.saved_tensors
        extras, kept = saved[: ctx.extra_count], saved[ctx.extra_count :]
        grad_hidden, grad_matrix = [], None
        for grad_chunk, states, *rest in _chunks(matrix, grad, hidden, *extras):
            logits = (kept.pop(0).detach() if kept else linear(states, matrix)).requires_grad_()
            with torch.enable_grad():
                (grad_logits,) = torch.autograd.grad(
                    ctx.function(logits, *rest), logits, grad_chunk
                )
            grad_hidden.append(linear(grad_logits, matrix.T))
            if grad_matrix is not None:
                add_product(grad_matrix, grad_logits, states)
            elif ctx.needs_input_grad[2]:
                grad_matrix = linear(grad_logits.T, states.T)
        return None, torch.cat(grad_hidden), grad_matrix, *[None] * len(extras)
