"""torch.compile by region.

A region is a small function of flat [tokens, ...] tensors. It is compiled with dynamic shapes, so
one graph serves every layer and every length, and compiling takes seconds however deep the model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

import torch

_enabled = False


def region[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function as one to run compiled inside `with compiled()`."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        return (_compiled(function) if _enabled else function)(*args, **kwargs)

    return run


@cache
def _compiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    # Fused kernels skip bf16 roundings, and not the same ones with and without gradients. Keeping
    # them all makes the policy and its reference agree.
    options: dict[str, Any] = {"emulate_precision_casts": True}
    # Else the first call's size decides how sums are split between threads, and a resumed run,
    # whose first call is another, would round differently.
    options["cpp.min_chunk_size"] = 1
    return torch.compile(function, dynamic=True, options=options)


@contextmanager
def compiled(on: bool = True) -> Iterator[None]:
    """Run regions compiled or, with False, as they are written. It also serves as a decorator."""
    global _enabled
    # Each model needs graphs with and without gradients, and for inputs of one token. And regions
    # are too small to be worth splitting at DDP's buckets.
    limits = {"recompile_limit": 64, "optimize_ddp": False}
    limits["skip_fsdp_guards"] = False  # or one sharded model could be run by another's graph
    before, _enabled = _enabled, on
    try:
        with torch._dynamo.config.patch(limits) if on else nullcontext():
            yield
    finally:
        _enabled = before


def obstacle(device: torch.device) -> str:
    """Why compiling won't work here, if it won't."""
    if device.type == "mps":
        return "torch.compile is not used on MPS"
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # whatever is missing: a compiler, Python's headers, Triton
        return f"torch.compile needs a working C++ compiler ({str(error).strip().splitlines()[0]})"
    return ""


def will_pay(steps: int, work: float, device: torch.device) -> bool:
    """Whether steps of this many weights x tokens will save more time than compiling takes."""
    return steps > 10 and steps * work > {"cpu": 2e13, "cuda": 5e14}.get(device.type, float("inf"))
