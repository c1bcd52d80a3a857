"""One optimiser step: micro-batches, normalising, DDP, clipping and the schedule.

A loss function takes a Batch and returns named tensors: "loss", and any metrics. Each is either
[responses, time], a value per token, or 1-D, a value per row or per response. It takes no means.
They are taken here, over the step's whole batch, so neither micro-batches nor ranks can skew them.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from minirlhf import distributed
from minirlhf.batch import Batch, Row
from minirlhf.console import UserError
from minirlhf.runtime import Runtime

Loss = Callable[[Batch], dict[str, Tensor]]

WARM_UP = 0.05  # of the steps
MAX_GRAD_NORM = 1.0
# At 1e-8, Adam blows rounding errors up into full-sized steps where the true gradient is 0.
ADAM_EPS = 1e-5


def schedule(step: int, steps: int) -> float:
    """The share of the peak rate at a step (from 1): straight up, and then down to nearly 0."""
    warm = math.ceil(WARM_UP * steps)
    return min(step / warm, (steps - step + 1) / (steps - warm + 1))


class _Means:
    """Running sums, for means over all micro-batches of all processes."""

    def __init__(self) -> None:
        self.totals: dict[str, Tensor | float] = defaultdict(float)
        self.counts: dict[str, Tensor | float] = defaultdict(float)

    def add(self, outputs: dict[str, Tensor], batch: Batch) -> None:
        for name, values in outputs.items():
            self.totals[name] += _total(values.detach().float(), batch)
            self.counts[name] += len(batch.targets) if values.ndim == 2 else values.numel()

    def result(self) -> dict[str, float]:
        # Meet on the CPU before waiting for a GPU: gloo notices a dead process. NCCL hangs.
        distributed.gather(None)
        mine = {name: (float(self.totals[name]), float(self.counts[name])) for name in self.totals}
        sums: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for theirs in distributed.gather(mine):
            for name, pair in theirs.items():
                sums[name].append(pair)
        return {
            name: sum(t for t, _ in s) / max(1, sum(n for _, n in s)) for name, s in sums.items()
        }


def _total(values: Tensor, batch: Batch) -> Tensor:
    return (values.where(batch.mask, 0) if values.ndim == 2 else values).sum()


def _count(loss: Tensor, batch: Batch, rows: Sequence[Row]) -> int:
    """How many values like these the whole step has."""
    if loss.shape == batch.mask.shape:
        return sum(row.trained_tokens for row in rows)
    if loss.shape == batch.starts.shape:
        return len(rows)
    if loss.shape == batch.ends.shape:
        return sum(len(row.responses) for row in rows)
    raise ValueError(f"a loss has a value per token, row or response, not shape {list(loss.shape)}")


@torch.no_grad()
def evaluate(runtime: Runtime, loss: Loss, rows: Sequence[Row]) -> dict[str, float]:
    means = _Means()
    for batch in runtime.micro_batches(rows):
        means.add(loss(batch), batch)
    return means.result()


class _Weights(nn.ParameterList):
    """DDP has to see the forward pass, and this lets that be any function of the weights."""

    def __call__(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Optimizer:
    def __init__(
        self, runtime: Runtime, models: Sequence[nn.Module], lr: float, steps: int
    ) -> None:
        self.runtime, self.peak_lr, self.steps = runtime, lr, steps
        self.models = nn.ModuleList(models)
        self.weights = [p for p in self.models.parameters() if p.requires_grad]
        options: dict[str, Any] = {"lr": lr, "eps": ADAM_EPS, "weight_decay": 0, "fused": True}
        self.adam: torch.optim.Optimizer
        if getattr(runtime.settings, "shard_optimizer", False) and distributed.world_size() > 1:
            from minirlhf.sharding import ShardedAdamW  # slow to import

            self.adam = ShardedAdamW(self.weights, **options)
        else:
            self.adam = torch.optim.AdamW(self.weights, **options)
        self._accumulated: dict[str, float] = {}
        self._forward: nn.Module = _Weights(self.weights)
        if distributed.world_size() > 1:
            self._forward = DistributedDataParallel(self._forward, gradient_as_bucket_view=True)
            # DDP regroups its buckets after one pass, which changes the order of its sums. Get
            # that over with, so that the first step after resuming rounds like any other.
            self._forward(self._nothing).backward()

    def accumulate(self, loss: Loss, rows: Sequence[Row]) -> None:
        """Add another loss, on other rows, to the next update."""
        self._accumulated = self._backward(loss, rows, range(len(rows)), reduce=False)

    def update(
        self, step: int, loss: Loss, rows: Sequence[Row], only: Sequence[int] | None = None
    ) -> dict[str, float]:
        """Update on the rows, or on those numbered in `only`. Returns the means from before it."""
        metrics = self._backward(
            loss, rows, range(len(rows)) if only is None else only, reduce=True
        )
        earlier, self._accumulated = self._accumulated, {}
        metrics = earlier | metrics | {"loss": metrics["loss"] + earlier.get("loss", 0)}
        norm = nn.utils.clip_grad_norm_(self.weights, MAX_GRAD_NORM).item()
        if not math.isfinite(metrics["loss"] + norm):  # both are global, so all processes stop
            self.adam.zero_grad()
            raise UserError(
                f"step {step} has a non-finite loss ({metrics['loss']:g}) or gradient ({norm:g}), "
                "which was not applied. Try a lower --lr, or --precision fp32."
            )
        lr = self.adam.param_groups[0]["lr"] = self.peak_lr * schedule(step, self.steps)
        self.adam.step()
        # DDP's buckets stay anyway, and gradients that are views of them take no more memory.
        self.adam.zero_grad(set_to_none=distributed.world_size() == 1)
        return metrics | {"lr": lr, "grad_norm": norm}

    def _backward(
        self, loss: Loss, rows: Sequence[Row], only: Sequence[int], reduce: bool
    ) -> dict[str, float]:
        means, used = _Means(), [rows[n] for n in only]

        def share_of_mean(batch: Batch) -> Tensor:
            outputs = loss(batch)
            count = _count(outputs["loss"], batch, used)
            means.add(outputs, batch)
            # DDP averages gradients over processes, and we want their sum.
            return _total(outputs["loss"], batch) * (distributed.world_size() / count)

        batches = self.runtime.update_batches(rows, only)
        passes: list[Callable[[], Tensor]] = [partial(share_of_mean, batch) for batch in batches]
        for number, compute in enumerate(passes or [self._nothing], start=1):
            last = reduce and number >= len(passes)  # gradients are reduced once a step
            with nullcontext() if last else getattr(self._forward, "no_sync", nullcontext)():
                self._forward(compute).backward()
        return means.result()

    def _nothing(self) -> Tensor:
        """A loss of 0 that touches every weight, so a process with no rows joins the reduction."""
        return torch.stack([weight.sum() for weight in self.weights]).sum() * 0

    def state_dict(self) -> dict[str, Any]:
        """The trained weights, and Adam's moments. Every process must call it."""
        return {"models": self.models.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.models.load_state_dict(state["models"])
        self.adam.load_state_dict(state["adam"])
        for moments in getattr(self.adam, "optim", self.adam).state.values():
            moments.update(copy.deepcopy(moments))  # they would keep the mapped file
