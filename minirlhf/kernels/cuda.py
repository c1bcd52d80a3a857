"""What only a GPU needs: copies that don't wait, attention in one call, and CUDA graphs."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def integers(values: ArrayLike, device: torch.device | str) -> Tensor:
    """A tensor on the device, made without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.asarray(values, dtype=np.int64))
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def power_of_two(n: int) -> int:
    """The least that is not under n."""
    return 1 << (n - 1).bit_length()


def free_bytes(device: torch.device) -> int:
    """What the GPU has free, with what PyTorch holds there and doesn't use."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def has_flash(q: Tensor) -> bool:
    if not q.is_cuda or q.dtype != torch.bfloat16 or q.shape[-1] % 8 or q.shape[-1] > 128:
        return False
    built = torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(q.device) >= (8, 0)


def unshare_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values for every query head, which the GPU's leaner kernels need."""
    if (repeats := q.shape[1] // k.shape[1]) == 1:
        return k, v
    return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)


class FlashAttention:
    """A packed batch as sequences of varying length, with no mask.

    A prompt and its first response are one sequence. Each further response is another, whose keys
    are a copy of the prompt's followed by its own. The kernel lines the last query up with the last
    key, so such a response sees all of its prompt.
    """

    def __init__(self, layout: list[list[int]], device: torch.device) -> None:
        queries: list[int] = []  # how many each sequence has
        keys: list[np.ndarray] = []  # where each sequence's are
        for_row = accumulate(map(sum, layout), initial=0)
        for start, (prompt, *responses) in zip(for_row, layout, strict=False):
            shared = np.arange(start, start + prompt)
            queries.append(prompt + sum(responses[:1]))
            keys.append(np.arange(start, end := start + queries[-1]))
            for length in responses[1:]:
                queries.append(length)
                keys.append(np.concatenate([shared, np.arange(end, end := end + length)]))
        self.gather = integers(np.concatenate(keys), device) if len(keys) > len(layout) else None
        sizes = queries, [len(places) for places in keys]
        self.query_cuts, self.key_cuts = (
            integers([0, *accumulate(n)], device).int() for n in sizes
        )
        self.longest = max(sizes[0]), max(sizes[1])

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, causal: bool) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        if self.gather is not None:
            k, v = k.index_select(0, self.gather), v.index_select(0, self.gather)
        k, v = unshare_heads(q, k, v)
        # With no limit either way, torch 2.14 takes cuDNN's slower kernel. This limit is as good.
        unlimited = -1 if causal else self.longest[1]
        reach = (unlimited if window is None else window - 1, 0 if causal else -1)  # back, ahead
        cuts = self.query_cuts, self.key_cuts
        mixed = varlen_attn(q, k, v, *cuts, *self.longest, window_size=reach)
        assert isinstance(mixed, Tensor)
        return mixed


class Graphed:
    """Records a function's kernels once for each shape, and then replays them as one launch.

    Its inputs and its result have a line for each row. Rows are made up to a power of two with
    copies of the first, so that a few graphs serve all. Running a row twice must do no harm.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device = function, device
        self.pool = torch.cuda.graph_pool_handle()  # they run in turn, and so may share memory
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        if extra := power_of_two(rows) - rows:
            inputs = tuple(torch.cat([x, x[:1].expand(extra, *x.shape[1:])]) for x in inputs)
        if (shapes := tuple(x.shape for x in inputs)) not in self.graphs:
            fixed, graph = [x.to(self.device, copy=True) for x in inputs], torch.cuda.CUDAGraph()
            self.function(*fixed)  # whatever compiles or allocates only once does so now
            # thread_local, or NCCL's watchdog thread would spoil the recording
            with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
                self.graphs[shapes] = graph, fixed, self.function(*fixed)
        graph, fixed, result = self.graphs[shapes]
        for recorded, tensor in zip(fixed, inputs, strict=True):
            recorded.copy_(tensor, non_blocking=True)
        graph.replay()
        return result[:rows].clone()
