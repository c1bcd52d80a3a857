"""An exponential moving average of a model's weights."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn


@torch.no_grad()
def ema_update(averages: Iterable[Tensor], weights: Iterable[Tensor], decay: float) -> None:
    """average <- decay average + (1 - decay) weight, in place."""
    for average, weight in zip(averages, weights, strict=True):
        average.lerp_(weight.to(average.dtype), 1 - decay)


def corrected_decay(decay: float, updates: int) -> float:
    """The decay for update number `updates` (from 1) that leaves the starting weights out.

    A plain average is decay^n the starting model after n updates: 62% of it after 60 at 0.992.
    This is Adam's bias correction, applied as the average is made.
    """
    return 1 - (1 - decay) / (1 - decay**updates)


class EMA[M: nn.Module](nn.Module):
    """`average` is a copy of the model that holds the bias-corrected average of its weights."""

    def __init__(self, model: M, decay: float) -> None:
        super().__init__()
        shared = {id(buffer): buffer for buffer in model.buffers()}  # such as LoRA's frozen base
        self.average: M = copy.deepcopy(model, shared).requires_grad_(False)
        if any(weight.element_size() < 4 for weight in model.parameters()):
            self.average.float()  # bf16 would round small updates away
        self.weights, self.decay = list(model.parameters()), decay
        self.updates = nn.Buffer(torch.tensor(0))

    def update(self) -> None:
        self.updates.add_(1)
        decay = corrected_decay(self.decay, int(self.updates))
        ema_update(self.average.parameters(), self.weights, decay)
