"""Token lists -> one packed batch.

A row is a prompt and one or more responses. Rows lie end to end with no padding, and a prompt is
there once. Each response sees its prompt and itself, and its positions go on from the prompt's:

    ids        p0 p1 p2 a0 a1 b0 b1 b2 | q0 q1 c0
    positions   0  1  2  3  4  3  4  5 |  0  1  2
    predicts         a0 a1    b1 b2         c0      p2 predicts both responses' first tokens
                     b0

Everything here comes from lengths. No id has a special meaning.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirlhf.kernels.attention import PackedAttention
from minirlhf.kernels.cuda import integers


@dataclass(frozen=True)
class Row:
    prompt: Sequence[int]
    responses: Sequence[Sequence[int]] = ()
    # For each token of each response: False if it is only read, as a user's or a tool's turn is.
    trained: Sequence[Sequence[bool]] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # its other fields in the user's file

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(len, self.responses))

    @property
    def marks(self) -> Sequence[Sequence[bool]]:
        return self.trained or [[True] * len(response) for response in self.responses]

    @property
    def trained_tokens(self) -> int:
        return sum(map(sum, self.marks))


@dataclass
class Batch:
    rows: Sequence[Row]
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
    spare: bool = False  # its results are dropped: a sharded model's processes must keep in step

    def unpack(self, values: Tensor) -> Tensor:
        """[trained] -> [responses, time], with 0 outside the mask."""
        flat = values.new_zeros(self.mask.numel()).index_copy(0, self.slots, values)
        return flat.view(self.mask.shape)

    def take(self, whole: Tensor) -> Tensor:
        """This batch's part of a [responses] or [responses, time, ...] tensor of the whole."""
        part = whole.to(self.index.device, non_blocking=self.index.is_cuda)[self.index]
        return part[:, : self.mask.shape[1]] if whole.ndim > 1 else part


def pack(
    rows: Sequence[Row], device: torch.device | str = "cpu", index: Sequence[int] | None = None
) -> Batch:
    ids: list[int] = []
    positions: list[int] = []
    before: list[int] = []  # for every response token, where the token before it is
    starts, ends = [], []
    for row in rows:
        if not len(row.prompt) or not all(map(len, row.responses)):
            raise ValueError("every prompt and every response needs at least one token")
        if list(map(len, row.marks)) != list(map(len, row.responses)):
            raise ValueError("`trained` needs a list for each response, with a mark for each token")
        starts.append(len(ids))
        ids += row.prompt
        positions += range(len(row.prompt))
        prompt_end = len(ids) - 1
        for response in row.responses:
            before += [prompt_end, *range(len(ids), len(ids) + len(response) - 1)]
            ids += response
            positions += range(len(row.prompt), len(row.prompt) + len(response))
            ends.append(len(ids) - 1)

    tensor, mask = partial(integers, device=device), trained_mask(rows)
    trained = [mark for row in rows for marks in row.marks for mark in marks]
    response_ids = [token for row in rows for response in row.responses for token in response]
    layout = [[len(row.prompt), *map(len, row.responses)] for row in rows]
    return Batch(
        rows=rows,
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


def trained_mask(rows: Sequence[Row]) -> Tensor:
    """[responses, time]: True on each token that is trained on."""
    lines = [marks for row in rows for marks in row.marks]
    mask = np.zeros((len(lines), max(map(len, lines), default=0)), dtype=bool)
    for line, marks in zip(mask, lines, strict=True):
        line[: len(marks)] = marks
    return torch.from_numpy(mask)


def fill(numbers: Sequence[int], costs: Sequence[int], limit: int) -> list[list[int]]:
    """Cut the numbers, in order, into groups that cost at most `limit`, or are a single item."""
    groups: list[list[int]] = []
    room = 0
    for number in numbers:
        if not groups or costs[number] > room:
            groups.append([])
            room = limit
        groups[-1].append(number)
        room -= costs[number]
    return groups
