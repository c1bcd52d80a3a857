"""Sharing a batch's passes between processes, of which there may be just one.

Every process holds the whole of a step's batch, which is only ids and a few numbers per token.
The passes through models are shared out, and their results are gathered again. So whitening, reward
statistics and the KL controller see the global batch without knowing that ranks exist.
"""

import gc
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from minirlhf.batch import Batch, Row, fill, pack
from minirlhf.kernels.decoding import Decoding
from minirlhf.model import Transformer
from minirlhf.sampler import Sampling, generate


def start() -> None:
    """Join the other processes, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        # Their default arguments name the process group, and would keep it alive if there were one.
        for module in ("torch.distributed.nn", "torch.distributed.optim"):
            importlib.import_module(module)
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")


def finish() -> None:
    """Free the group, which ends its threads. One that outlived Python could abort the process."""
    if dist.is_initialized():
        gather(None)  # nobody leaves while another still needs an answer
        gc.collect()  # a finished run, and its DDP, may be in a cycle
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather[T](value: T) -> list[T]:
    """Every process's value, in rank order. Tensors in it must be on the CPU."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def deal(costs: Sequence[int], hands: int) -> list[list[int]]:
    """The numbers of each hand's items, which may be none. The dearest are dealt first."""
    loads = [0] * hands
    dealt: list[list[int]] = [[] for _ in loads]
    for number in sorted(range(len(costs)), key=lambda n: -costs[n]):
        idlest = loads.index(min(loads))
        loads[idlest] += costs[number]
        dealt[idlest].append(number)
    return [sorted(hand) for hand in dealt]


def my_share(costs: Sequence[int]) -> list[int]:
    return deal(costs, world_size())[rank()]


def share[T](work: Callable[[list[int]], Sequence[T]], costs: Sequence[int]) -> list[T]:
    """Each process runs `work` on its items' numbers, and all get every item's result."""
    mine = my_share(costs)
    done = dict(zip(mine, work(mine), strict=True)) if mine else {}
    results = {number: result for part in gather(done) for number, result in part.items()}
    return [results[number] for number in range(len(costs))]


def generator(*key: int) -> torch.Generator:
    """Random numbers that depend on the key alone, such as (seed, step): no state to save."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


@dataclass
class Workers:
    """Runs a model over a global batch: across the processes, and in each a part at a time."""

    device: torch.device
    micro_batch_tokens: int = 2048
    decoding: Decoding = field(default_factory=Decoding)

    def micro_batches(self, rows: Sequence[Row], only: Sequence[int] | None = None) -> list[Batch]:
        """This process's share of the rows, or of those whose numbers are in `only`."""
        only = range(len(rows)) if only is None else only
        costs = [row.tokens for row in rows]
        mine = [only[i] for i in my_share([costs[n] for n in only])]
        return self.packed(rows, fill(mine, costs, self.micro_batch_tokens))

    def packed(self, rows: Sequence[Row], groups: list[list[int]]) -> list[Batch]:
        """A batch for each group of rows' numbers."""
        firsts = [0, *accumulate(len(row.responses) for row in rows)]
        return [
            pack(
                [rows[n] for n in group],
                self.device,
                index=[i for n in group for i in range(firsts[n], firsts[n + 1])],
            )
            for group in groups
        ]

    @torch.no_grad()
    def infer(self, function: Callable[[Batch], Tensor], rows: Sequence[Row]) -> Tensor:
        """`function` over all rows, with no gradients: [responses] or [responses, time, ...]."""
        return self.join([(batch, function(batch)) for batch in self.micro_batches(rows)], rows)

    def join(self, results: list[tuple[Batch, Tensor]], rows: Sequence[Row]) -> Tensor:
        """Every process's results, each with its micro-batch, as one tensor."""
        mine = [(batch.index, part) for batch, part in results if not batch.spare]
        if world_size() > 1:
            mine = [(index.cpu(), part.cpu()) for index, part in mine]
        parts = [part for theirs in gather(mine) for part in theirs]
        responses = sum(len(row.responses) for row in rows)
        if sum(len(part) for _, part in parts) != responses:
            raise ValueError(f"there must be one result for each of the {responses} responses")
        sizes = [max(axis) for axis in zip(*(part.shape[1:] for _, part in parts), strict=True)]
        whole = parts[0][1].new_zeros(responses, *sizes)
        for index, part in parts:
            corner: tuple[Any, ...] = (index, *map(slice, part.shape[1:]))
            whole[corner] = part
        return whole.to(self.device)

    def sample(
        self,
        model: Transformer,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        draws: torch.Generator,
        group: int = 1,
    ) -> list[Row]:
        """`group` responses to each prompt, the same however the work is divided."""
        uniform = torch.rand(len(prompts), group, sampling.max_new_tokens, generator=draws)
        costs = [group * (len(prompt) + sampling.max_new_tokens) for prompt in prompts]

        def work(mine: list[int]) -> list[Row]:
            job = model, [prompts[n] for n in mine], sampling, uniform[mine]
            return generate(*job, self.micro_batch_tokens, self.decoding)

        return share(work, costs)
