"""Attention over a packed batch: the only part of a forward pass that knows about sequences.

In bf16 on a GPU it is one call of FlashAttention. Elsewhere the tokens are cut into spans, with one
call for each. Short rows share a span, under a mask, which saves calls. A long row gets spans of
its own, which saves masked-out work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.kernels.cuda import FlashAttention, has_flash, integers, unshare_heads


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Gemma 2's limit on attention's scores and on logits. A cap of 0 is none."""
    return cap * torch.tanh(x.float() / cap) if cap else x


def capped(cap: float, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    scores = soft_cap(q @ k.mT / q.shape[-1] ** 0.5, cap)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v


@dataclass
class Span:
    tokens: int
    sees: list[int]  # the spans that hold its keys: its prompt's, if that is apart, and itself
    one_sequence: bool


class PackedAttention:
    def __init__(self, layout: list[list[int]], positions: Tensor, limit: int = 0) -> None:
        """`layout` gives, for each row, its prompt's length and then its responses' lengths."""
        self.layout, self.device = layout, positions.device
        self.spans = _cut(layout, limit or (128 if positions.is_cpu else 2048))
        self.sizes = [span.tokens for span in self.spans]
        parts = [(row, part) for row, sizes in enumerate(layout) for part in range(len(sizes))]
        lengths = [length for sizes in layout for length in sizes]
        owners = integers(np.repeat(parts, lengths, axis=0), self.device)
        # For each token: its row, its part (0 is the prompt) and its position.
        self.places = torch.column_stack([owners, positions]).split(self.sizes)
        self.masks: dict[tuple[bool, int | None], list[Tensor | None]] = {}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None,
        causal: bool = True,
        cap: float = 0.0,
    ) -> Tensor:
        """q is [tokens, heads, head_dim], as is the result. k and v may have fewer heads."""
        if cap:  # which no fused kernel of PyTorch's has
            masks = [self.visible(span, causal, window) for span in self.spans]
            return self.by_span(partial(capped, cap), q, *unshare_heads(q, k, v), masks)
        if has_flash(q):
            return self._flash(q, k, v, window, causal)
        if q.is_cuda:
            k, v = unshare_heads(q, k, v)
        if (causal, window) not in self.masks:  # made once, for all layers
            self.masks[causal, window] = [
                None  # the kernel's own rule will do
                if span.one_sequence and (window is None or span.tokens <= window)
                else self.visible(span, causal, window)
                for span in self.spans
            ]

        def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal and mask is None, enable_gqa=k.shape[1] < q.shape[1]
            )

        return self.by_span(kernel, q, k, v, self.masks[causal, window])

    @cached_property
    def _flash(self) -> FlashAttention:
        return FlashAttention(self.layout, self.device)

    def by_span(
        self, kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Any]
    ) -> Tensor:
        """`kernel` gets a span's q, k and v as [1, heads, tokens, head_dim], and its mask."""
        # split, and not slices, because its backward pass fills one tensor and not one per span
        queries, keys, values = (x.split(self.sizes) for x in (q, k, v))
        outputs = []
        for span, query, mask in zip(self.spans, queries, masks, strict=True):
            key, value = (_join([x[i] for i in span.sees]) for x in (keys, values))
            output = kernel(*(x.transpose(0, 1)[None] for x in (query, key, value)), mask)
            outputs.append(output[0].transpose(0, 1))
        return _join(outputs)

    def visible(self, span: Span, causal: bool, window: int | None) -> Tensor:
        """[queries, keys]: True where a query may look."""
        row, part, position = self.places[span.sees[-1]].T[:, :, None]
        key_row, key_part, key_position = _join([self.places[i] for i in span.sees]).T[:, None, :]
        visible = row == key_row
        if causal:
            visible &= ((key_part == 0) | (key_part == part)) & (key_position <= position)
        if window is not None:
            visible &= position - key_position < window
        return visible


def _cut(layout: list[list[int]], limit: int) -> list[Span]:
    spans: list[Span] = []
    room = 0  # tokens that the last span can still take
    for prompt, *responses in layout:
        tokens, here = prompt + sum(responses), len(spans)
        if tokens <= room:
            spans[-1].tokens += tokens
            spans[-1].one_sequence = False
        elif tokens <= limit or len(responses) <= 1:
            spans.append(Span(tokens, [here], one_sequence=len(responses) <= 1))
            room = limit
        else:
            spans.append(Span(prompt, [here], one_sequence=True))
            spans += [Span(n, [here, here + i], False) for i, n in enumerate(responses, start=1)]
            room = 0
        room -= tokens
    return spans


def _join(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
