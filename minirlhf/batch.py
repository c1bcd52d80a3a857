"""Token lists -> one packed batch.

A row is a prompt and one or more responses. Rows lie end to end with no padding, and a prompt is
there once. Each response sees its prompt and itself, and its positions go on from the prompt's:

    ids        p0 p1 p2 a0 a1 b0 b1 b2 | q0 q1 c0
    positions   0  1  2  3  4  3  4  5 |  0  1  2
    states           a0 a1    b1 b2         c0      the token that each hidden state predicts
                     b0

Everything here comes from lengths. No id has a special meaning.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from minirlhf.attention import PackedAttention
from minirlhf.cuda import integers


@dataclass(frozen=True)
class Row:
    prompt: Sequence[int]
    responses: Sequence[Sequence[int]] = ()
    # For a conversation as one response: False on the user's later turns, which are only read.
    trained: Sequence[bool] | None = None

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.responses))

    @property
    def trained_tokens(self) -> int:
        return self.tokens - len(self.prompt) if self.trained is None else sum(self.trained)


@dataclass
class Batch:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    attention: PackedAttention
    mask: Tensor  # [responses, time]: True where a response has a token to train on
    targets: Tensor  # [trained]: those tokens, in the mask's order
    states: Tensor  # [trained]: for each, the place in `ids` whose hidden state predicts it
    slots: Tensor  # [trained]: where in the flattened mask each of them is
    starts: Tensor  # [rows]: where each row's first token is
    ends: Tensor  # [responses]: where each response's last token is
    index: Tensor  # [responses]: each response's number in the whole of which this is a part
    kept: Tensor | None = None  # a result with its graph, from `Runtime.infer` with `keep`

    def unpack(self, values: Tensor) -> Tensor:
        """[trained] -> [responses, time], with 0 outside the mask."""
        flat = values.new_zeros(self.mask.numel()).index_copy(0, self.slots, values)
        return flat.view(self.mask.shape)

    def take(self, whole: Tensor) -> Tensor:
        """This batch's part of a tensor that has a line for every response of the whole."""
        part = whole[self.index]
        return part[:, : self.mask.shape[1]] if whole.ndim > 1 else part


def pack(
    rows: Sequence[Row], device: torch.device | str = "cpu", index: Sequence[int] | None = None
) -> Batch:
    ids: list[int] = []
    positions: list[int] = []
    before: list[int] = []  # for every response token, where the token before it is
    trained: list[bool] = []
    starts, ends, lengths = [], [], []
    for row in rows:
        if not len(row.prompt) or not all(map(len, row.responses)):
            raise ValueError("every prompt and every response needs at least one token")
        starts.append(len(ids))
        ids += row.prompt
        positions += range(len(row.prompt))
        prompt_end = len(ids) - 1
        for response in row.responses:
            before += [prompt_end, *range(len(ids), len(ids) + len(response) - 1)]
            trained += row.trained or [True] * len(response)
            ids += response
            positions += range(len(row.prompt), len(row.prompt) + len(response))
            ends.append(len(ids) - 1)
            lengths.append(len(response))

    tensor = partial(integers, device=device)
    mask = length_mask(lengths)
    mask[mask.clone()] = torch.tensor(trained, dtype=torch.bool)
    response_ids = [token for row in rows for response in row.responses for token in response]
    layout = [[len(row.prompt), *map(len, row.responses)] for row in rows]
    return Batch(
        ids=tensor(ids),
        positions=tensor(positions),
        attention=PackedAttention(layout, tensor(positions)),
        mask=tensor(mask.numpy()).bool(),
        targets=tensor(np.compress(trained, response_ids)),
        states=tensor(np.compress(trained, before)),
        slots=tensor(np.flatnonzero(mask.numpy())),
        starts=tensor(starts),
        ends=tensor(ends),
        index=tensor(range(len(ends)) if index is None else index),
    )


def length_mask(lengths: Sequence[int]) -> Tensor:
    """[responses, time]: True in the first `length` slots of each line."""
    return torch.arange(max(lengths, default=0)) < torch.tensor(lengths)[:, None]
