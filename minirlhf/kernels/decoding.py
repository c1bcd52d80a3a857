"""Setting the sampler up: its copy of the model, how many rows fit, and on a GPU, its graphs."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from minirlhf.kernels.cache import PAGE, Cache
from minirlhf.kernels.cuda import Graphed, free_bytes, power_of_two
from minirlhf.kernels.linear import prepack

# Not a share of the free memory: the number of rows affects rounding, and a rerun must repeat it.
CPU_CACHE_BYTES = 2 * 2**30
# A CPU's prepacked copy repays its making in so many tokens. Of a larger model, none is made.
PREPACKED_TOKENS, PREPACKED_WEIGHTS = 32, 2**29
TOKENS_PER_ROW = 8  # of the micro-batch, for each row that is decoded


@dataclass
class Decoder:
    """All that one call of the sampler works with."""

    model: Any  # a frozen copy
    cache: Cache
    step: Callable[..., Tensor]  # with the model, the cache and the settings bound
    rows: int = 0  # responses that are decoded at once
    shared: int = 0  # tokens at the start of every prompt that are held once


@dataclass
class Decoding:
    """The sampler's limits. On a GPU it keeps the last decoder, whose graphs took time to make."""

    cache_bytes: int | None = None  # None suits the device
    _kept: tuple[Any, Any, Decoder] | None = None

    def prepare(
        self,
        model: Any,
        step: Callable[..., Tensor],
        sampling: Any,
        prompts: Sequence[Sequence[int]],
        group: int,
        pass_tokens: int,
    ) -> Decoder:
        c, device, longest = model.config, model.device, max(map(len, prompts))
        shared = 0
        if model.causal and len(prompts) > 1:
            columns = zip(*(ids[:-1] for ids in prompts), strict=False)
            shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns))) // PAGE * PAGE

        own, prompt = (math.ceil(n / PAGE) for n in (sampling.max_new_tokens, longest - shared))

        def pages(rows: int) -> int:
            """The most that so many rows can need: each may be the last of its group."""
            return shared // PAGE + min(rows, len(prompts)) * prompt + rows * own

        def copies(rows: int) -> int:
            """The room, in pages, of a GPU's copy of one layer's keys and values for every row."""
            lines = power_of_two(rows) * power_of_two(shared // PAGE + prompt + own)
            return 0 if device.type == "cpu" else math.ceil(lines / c.layers)

        if self.cache_bytes is None:
            self.cache_bytes = free_bytes(device) // 2 if device.type == "cuda" else CPU_CACHE_BYTES
        key_size = 4 if device.type == "cpu" else model.dtype.itemsize
        page_bytes = PAGE * c.layers * c.kv_heads * c.head_dim * (key_size + model.dtype.itemsize)
        room, most = self.cache_bytes // page_bytes, pass_tokens // TOKENS_PER_ROW
        counts = range(1, min(most, len(prompts) * group) + 1)
        rows = max(1, bisect_right(counts, room, key=lambda n: pages(n) + copies(n)))

        needed = pages(rows)
        if not (decoder := self._refreshed(model, sampling, needed)):
            if device.type == "cuda":  # with room to spare, for the next step's longer prompts
                needed = max(needed, min(2 * needed, room - copies(rows)))
            decoder = _new_decoder(model, step, sampling, needed)
            self._kept = (model, sampling, decoder) if device.type == "cuda" else None
        decoder.rows, decoder.shared = rows, shared
        return decoder

    def forget(self) -> None:
        """Free what is kept: the last model, its copy, the cache and the graphs."""
        self._kept = None

    def _refreshed(self, model: Any, sampling: Any, pages: int) -> Decoder | None:
        """The kept decoder if it will do, with the model's weights as they are now."""
        kept, self._kept = self._kept, None  # if not, its memory is free for the next
        if not kept or kept[:2] != (model, sampling) or len(kept[2].cache.users) < pages:
            return None
        self._kept, decoder = kept, kept[2]
        for name, weight in decoder.model.named_parameters():  # in place, where the graphs read
            head = name == "head.weight"
            weight.copy_(model.vocabulary_matrix() if head else model.get_parameter(name))
        decoder.cache.users[:] = 0
        return decoder


def make_ready(model: Any) -> Any:
    """Change a frozen model, in place, into one that is quicker to sample and good for no more."""
    prepack([*model.linears().values(), model.head])
    return model


def _new_decoder(model: Any, step: Callable[..., Tensor], sampling: Any, pages: int) -> Decoder:
    c, device, copy = model.config, model.device, model.frozen(share=True)
    weights = sum(layer.weight.numel() for layer in copy.linears().values())
    if sampling.max_new_tokens >= PREPACKED_TOKENS and weights <= PREPACKED_WEIGHTS:
        make_ready(copy)
    cache = Cache(pages, (c.layers, c.kv_heads, c.head_dim), model.dtype, device)
    step = partial(step, copy, cache, sampling)
    if device.type == "cuda" and getattr(model, "graphed", True):
        return Decoder(copy, cache, Graphed(step, device))
    return Decoder(copy, cache, lambda *inputs: step(*(x.to(device) for x in inputs)))
