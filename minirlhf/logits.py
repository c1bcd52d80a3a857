"""Functions of the logits, computed a chunk of tokens at a time.

Logits are by far the largest tensor of a step: 1.6 GB for 16 x 512 tokens of GPT-2. So they are
made for response tokens only, a chunk at a time, and unless they are few, made again in the
backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from minirlhf import losses
from minirlhf.batch import Batch
from minirlhf.kernels.compiling import region
from minirlhf.kernels.linear import linear
from minirlhf.model import Transformer

CPU_CHUNK, GPU_CHUNK = 2**23, 2**27  # logits in a chunk
FEW = 2**26  # logits in all; to make these again would cost a tenth of a step

_logprobs = region(losses.token_logprobs)


def logprobs(
    model: Transformer, batch: Batch, temperature: float = 1.0, hidden: Tensor | None = None
) -> Tensor:
    """[responses, time]: the log-prob of every response token, and 0 outside `batch.mask`.

    Pass `hidden = model(batch, batch.states)` if you need those states for something else too.
    """
    if hidden is None:
        hidden = model(batch, batch.states)
    return batch.unpack(map_logits(_logprobs, model, hidden / temperature, batch.targets))


def map_logits(
    function: Callable[..., Tensor], model: Transformer, hidden: Tensor, *extras: Tensor
) -> Tensor:
    """`function(logits, *extras)` for every token, with gradients through the logits.

    The function gets [chunk, vocabulary] logits and the same chunk of each extra, and returns
    [chunk, ...]. In bf16 each token's logits are shifted by a constant of their own.
    """
    matrix = model.vocabulary_matrix()
    return _MapLogits.apply(function, hidden.to(matrix.dtype), matrix, *extras)


def _chunks(matrix: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    most = max(128, (CPU_CHUNK if matrix.is_cpu else GPU_CHUNK) // len(matrix))
    count = len(tensors[0]) // (most + 1) + 1  # of equal size: a small last one would be slow
    return list(zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True))


class _MapLogits(torch.autograd.Function):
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
            grad_hidden.append(grad_logits @ matrix)
            if grad_matrix is not None:
                grad_matrix.addmm_(grad_logits.T, states)
            elif ctx.needs_input_grad[2]:
                grad_matrix = grad_logits.T @ states
        return None, torch.cat(grad_hidden), grad_matrix, *[None] * len(extras)
