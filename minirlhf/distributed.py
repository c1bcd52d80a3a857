"""Start-up, and sharing work between processes. In one process these do nothing.

Every process holds the whole of a step's batch, which is only ids and a few numbers per token.
The passes through models are shared out, and their results are gathered again. So whitening, reward
statistics and the KL controller see the global batch without knowing that ranks exist.
"""

import gc
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from minirlhf.console import UserError

T = TypeVar("T")
R = TypeVar("R")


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


def gather(value: T) -> list[T]:
    """Every process's value, in rank order. Tensors in it must be on the CPU."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def my_share(costs: Sequence[int]) -> list[int]:
    """The numbers of this process's items, which may be none. The dearest are dealt first."""
    loads, mine = [0] * world_size(), []
    for number in sorted(range(len(costs)), key=lambda n: -costs[n]):
        idlest = loads.index(min(loads))
        loads[idlest] += costs[number]
        if idlest == rank():
            mine.append(number)
    return sorted(mine)


def share(work: Callable[[list[int]], Sequence[R]], costs: Sequence[int]) -> list[R]:
    """Each process runs `work` on its items' numbers, and all get every item's result.

    If one meets a UserError, all raise it, and so can save the run together.
    """
    mine, failure = my_share(costs), ""
    try:
        done = dict(zip(mine, work(mine), strict=True)) if mine else {}
    except UserError as error:
        done, failure = {}, str(error)
    parts, failures = zip(*gather((done, failure)), strict=True)
    if any(failures):
        raise UserError(next(filter(None, failures)), everywhere=True)
    results = {number: result for part in parts for number, result in part.items()}
    return [results[number] for number in range(len(costs))]
