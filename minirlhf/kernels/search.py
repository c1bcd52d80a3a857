"""Inverting a cumulative sum, without taking all of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256


def quantile(weights: Tensor, share: Tensor) -> Tensor:
    """For each row, the first place at which its cumulative sum reaches `share` of its total.

    A share in (0, 1] can't land on a weight of 0. A cumulative sum goes one element at a time, and
    a plain sum many, so a long row's block is found first, and then the place within it.
    """
    whole = (weights.shape[-1] - 1) // BLOCK * BLOCK
    if whole < 4 * BLOCK:
        return _search(weights, share)[0]
    blocks, last = weights[:, :whole].unflatten(-1, (-1, BLOCK)), weights[:, whole:]
    block, share = _search(torch.cat([blocks.sum(-1), last.sum(-1, keepdim=True)], dim=-1), share)
    places = block[:, None] * BLOCK + torch.arange(BLOCK, device=weights.device)
    real = places.clamp(max=weights.shape[-1] - 1)
    place, _ = _search(weights.gather(-1, real) * (real == places), share)
    return real.gather(-1, place[:, None]).squeeze(-1)


def _search(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The place, and what share of its own weight was needed."""
    sums = weights.cumsum(-1)
    point = share[:, None] * sums[:, -1:]
    place = torch.searchsorted(sums, point).clamp(max=weights.shape[-1] - 1)  # NaN finds none
    before, after = F.pad(sums, (1, 0)).gather(-1, place), sums.gather(-1, place)
    return place.squeeze(-1), ((point - before) / (after - before)).squeeze(-1)
