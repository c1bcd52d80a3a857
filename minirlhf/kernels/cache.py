"""The sampler's keys and values, in pages, and attention over them.

A text is a list of pages. One that continues another lists that one's pages too, and writes on
pages of its own. So the start that all prompts share is held once, and so is a group's prompt:

    start ─┬─ prompt ─┬─ response        pages 0 1 2 4
           │          └─ response        pages 0 1 2 5 7
           └─ prompt ─── response        pages 0 1 3 6

A page is free again when the last text that lists it is released.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.kernels.attention import PackedAttention, capped, soft_cap
from minirlhf.kernels.cuda import integers, power_of_two

PAGE = 32  # tokens
Slots = tuple[Tensor, Tensor]  # for each token: its page, and its place on the page


@dataclass
class Text:
    next_id: int = 0  # the token that is to be run next
    length: int = 0  # and its position
    pages: list[int] = field(default_factory=list)
    room: int = 0  # slots that it may still write on its last page


class Cache:
    """`keys` and `values` are [layers, pages, PAGE, kv_heads, head_dim]."""

    def __init__(
        self, pages: int, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        layers, heads, head_dim = shape
        if device.type == "cpu":  # in the order that `_by_bags` reads; its scores have keys' type
            wide = torch.promote_types(dtype, torch.float32)
            self.keys = _untouched(wide, layers, pages, heads, head_dim, PAGE).movedim(-1, 2)
            self.values = _untouched(dtype, layers, pages, heads, PAGE, head_dim).transpose(2, 3)
        else:
            self.keys = torch.zeros(layers, pages, PAGE, *shape[1:], dtype=dtype, device=device)
            self.values = torch.zeros_like(self.keys)
        # For each page: the texts that list it, its first token's position, and its tokens.
        self.users, self.first, self.filled = np.zeros((3, pages), dtype=np.int64)

    def branch(self, parent: Text, next_id: int) -> Text:
        """A new text that continues the parent."""
        self.users[parent.pages] += 1
        return Text(next_id, parent.length, list(parent.pages))

    def release(self, text: Text) -> None:
        self.users[text.pages] -= 1

    def _extend(self, text: Text) -> tuple[int, int]:
        """Give a text one more slot."""
        if not text.room:
            page = int(self.users.argmin())  # the lowest that is free, so that few are ever touched
            assert not self.users[page], "the cache is full"
            self.users[page], self.first[page] = 1, text.length
            text.pages.append(page)
            text.room = PAGE
        text.length, text.room = text.length + 1, text.room - 1
        self.filled[text.pages[-1]] = PAGE - text.room
        return text.pages[-1], PAGE - text.room - 1

    def reserve(self, texts: Sequence[Text], lengths: Sequence[int]) -> Slots:
        """The slots of so many more tokens of each text, end to end."""
        slots = [
            self._extend(text) for text, n in zip(texts, lengths, strict=True) for _ in range(n)
        ]
        pages, places = integers(slots, self.keys.device).T
        return pages, places

    def write(self, layer: int, slots: Slots, k: Tensor, v: Tensor) -> None:
        self.keys[layer].index_put_(slots, k.to(self.keys.dtype))
        self.values[layer].index_put_(slots, v)

    def advance(self, texts: Sequence[Text]) -> Tensor:
        """Give each text a slot for its next token, and list its pages, the newest first.

        The table is [texts, pages, 3], on the CPU: a page, its first position, and its tokens.
        """
        for text in texts:
            self._extend(text)
        counts = np.array([len(text.pages) for text in texts])
        width = int(counts.max())
        if not self.keys.is_cpu:  # each width needs a CUDA graph
            width = power_of_two(width)
        pages = np.fromiter(chain.from_iterable(reversed(text.pages) for text in texts), np.int64)
        table = np.zeros((len(texts), width, 3), dtype=np.int64)
        table[np.arange(width) < counts[:, None]] = np.c_[
            pages, self.first[pages], self.filled[pages]
        ]
        return torch.from_numpy(table)


def _untouched(dtype: torch.dtype, *shape: int) -> Tensor:
    """Zeros that take no memory until they are written, as NumPy's do."""
    raw = np.zeros(math.prod(shape) * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(raw).view(dtype).view(shape)


class Prefill:
    """Attention for many more tokens of texts that all continue `start`. They lie end to end."""

    def __init__(
        self, cache: Cache, start: Text, texts: Sequence[Text], lengths: Sequence[int]
    ) -> None:
        device, self.shared = cache.keys.device, start.length
        self.cache, self.slots = cache, cache.reserve(texts, lengths)
        self.start_pages = integers(start.pages, device)
        lengths = [n for n in lengths if n]
        ranges = [np.arange(self.shared), *(self.shared + np.arange(n) for n in lengths)]
        positions = integers(np.concatenate(ranges), device)
        layout = [[self.shared, *lengths]] if self.shared else [[n] for n in lengths]
        self.packed, self.positions = PackedAttention(layout, positions), positions[self.shared :]

    def attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float = 0.0
    ) -> Tensor:
        self.cache.write(layer, self.slots, k, v)
        if self.shared:  # whole pages, which take the place of a packed row's prompt
            k, v = (
                torch.cat([held[layer][self.start_pages].flatten(0, 1).to(new.dtype), new])
                for held, new in ((self.cache.keys, k), (self.cache.values, v))
            )
            q = F.pad(q, (0, 0, 0, 0, self.shared, 0))
        return self.packed(q, k, v, window, cap=cap)[self.shared :]


Reader = Callable[[int, Tensor], Tensor]  # (layer, q) -> [texts, heads, head_dim]


class Step:
    """Attention for one more token of each text in a table from `Cache.advance`."""

    def __init__(self, cache: Cache, table: Tensor) -> None:
        self.cache, (self.pages, first, filled) = cache, table.unbind(-1)
        self.slots = self.pages[:, 0], filled[:, 0] - 1
        self.positions = first[:, 0] + filled[:, 0] - 1
        places = torch.arange(PAGE, device=table.device)
        age = self.positions[:, None, None] - first[..., None] - places
        # [texts, slots]: how far back each slot's token lies, and -1 where there is none
        self.age = age.masked_fill(places >= filled[..., None], -1).flatten(1)
        self._readers: dict[int | None, Reader] = {}  # made once, for all layers

    def attention(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, cap: float = 0.0
    ) -> Tensor:
        self.cache.write(layer, self.slots, k, v)
        if window not in self._readers:
            visible = self.age >= 0 if window is None else (self.age >= 0) & (self.age < window)
            self._readers[window] = self.reader(visible, q.shape[1], q.shape[2] ** -0.5, cap=cap)
        return self._readers[window](layer, q)

    def reader(
        self,
        visible: Tensor,
        heads: int,
        scale: float,
        bias: Tensor | None = None,
        cap: float = 0.0,
    ) -> Reader:
        """softmax(scale q k^T + bias) v over the visible slots. A bias is [texts, heads, slots]."""
        zero = self.cache.keys.new_zeros(())
        bias = (zero if bias is None else bias.to(zero.dtype)).where(visible[:, None], -math.inf)
        if self.age.is_cpu:
            return self._by_bags(visible, heads, scale, bias, cap)
        return partial(_gathered, self.cache, self.pages, scale, bias, cap)

    def _by_bags(
        self, visible: Tensor, heads: int, scale: float, bias: Tensor, cap: float
    ) -> Reader:
        """Read only the pages that have a visible token, where they lie.

        `embedding_bag` gives weighted sums of chosen rows of a matrix, at the speed of memory. A
        page's scores are such a sum: of its keys' channels, weighted by the query. So is the
        result: of the tokens' values, weighted by their probabilities.
        """
        keys, values = self.cache.keys.movedim(2, -1), self.cache.values.transpose(2, 3)
        layers, _, kv_heads, head_dim, _ = keys.shape
        keys, values = keys.view(layers, -1, PAGE), values.view(layers, -1, head_dim)
        texts, width = self.pages.shape
        # A block is what one head reads of one page.
        used = visible.view(texts, 1, width, PAGE).any(-1).expand(-1, heads, -1).flatten()
        blocks = used.nonzero().squeeze(1)
        owners, before = blocks // width, (used.cumsum(0) - used.long()).int()
        held = self.pages[:, None] * kv_heads + torch.arange(heads)[:, None] // (heads // kv_heads)
        held = held.flatten()[blocks, None].int()
        channels, tokens = (
            (held * n + torch.arange(n, dtype=torch.int32)).flatten() for n in (head_dim, PAGE)
        )
        each_block, each_head = before * head_dim, before[::width] * PAGE  # where the sums begin

        def read(layer: int, q: Tensor) -> Tensor:
            weights = q.to(keys.dtype).flatten(0, 1).index_select(0, owners)
            scores = _sums(keys[layer], channels, each_block, weights).view(texts, heads, -1)
            probs = (
                torch.add(bias, soft_cap(scores, cap / scale), alpha=scale)
                .softmax(-1)
                .to(values.dtype)
            )
            weights = probs.view(-1, PAGE).index_select(0, blocks)
            return _sums(values[layer], tokens, each_head, weights).view(q.shape)

        return read


def _gathered(
    cache: Cache, pages: Tensor, scale: float, bias: Tensor, cap: float, layer: int, q: Tensor
) -> Tensor:
    """Copy each text's pages into a line. Its shapes are the table's, as a CUDA graph needs."""
    k, v = (x[layer][pages].flatten(1, 2).transpose(1, 2) for x in (cache.keys, cache.values))
    # The heads that share a key head take the place of a sequence of queries.
    q = q.unflatten(1, (k.shape[1], -1))  # [texts, kv_heads, heads / kv_heads, head_dim]
    if cap:
        return capped(cap, q, k, v, bias[:, :, None] == 0).flatten(1, 2)
    return F.scaled_dot_product_attention(q, k, v, bias[:, :, None], scale=scale).flatten(1, 2)


def _sums(matrix: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, matrix, starts, mode="sum", per_sample_weights=weights.flatten())
