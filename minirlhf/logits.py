"""Functions of the logits, computed a chunk of tokens at a time.

Logits are by far the largest tensor of a step: 1.6 GB for 16 x 512 tokens of GPT-2. So they are
made for response tokens only, a chunk at a time, and unless they are few, made again in the
backward pass.
"""

from collections.abc import Callable

from torch import Tensor

from minirlhf import losses
from minirlhf.batch import Batch
from minirlhf.kernels.chunks import MapLogits, after_cap, logit_cap
from minirlhf.kernels.compiling import region
from minirlhf.model import Transformer

_logprobs = region(losses.token_logprobs)


def logprobs(
    model: Transformer, batch: Batch, temperature: float = 1.0, hidden: Tensor | None = None
) -> Tensor:
    """[responses, time]: the log-prob of every response token, and 0 outside `batch.mask`.

    Pass `hidden = model(batch, batch.states)` if you need those states for something else too.
    """
    if hidden is None:
        hidden = model(batch, batch.states)
    return batch.unpack(
        map_logits(_logprobs, model, hidden, batch.targets, temperature=temperature)
    )


def map_logits(
    function: Callable[..., Tensor],
    model: Transformer,
    hidden: Tensor,
    *extras: Tensor,
    temperature: float = 1.0,
) -> Tensor:
    """`function(logits / temperature, *extras)` for every token, with gradients through the logits.

    The function gets [chunk, vocabulary] logits and the same chunk of each extra, and returns
    [chunk, ...]. In bf16 each token's logits are shifted by a constant of their own.
    """
    matrix = model.vocabulary_matrix()
    function = after_cap(function, logit_cap(model) / temperature)
    return MapLogits.apply(function, (hidden / temperature).to(matrix.dtype), matrix, *extras)
