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
from minirlhf.flags import OptimizerSettings
from minirlhf.runtime import Runtime
from minirlhf.stats import with_errors

Loss = Callable[[Batch], dict[str, Tensor]]


def schedule(step: int, steps: int, warmup: float = 0.05, decay: str = "linear") -> float:
    """The share of the peak rate at a step (from 1): straight up, and then down to nearly 0."""
    warm = max(1, math.ceil(warmup * steps))
    left = min(1, (steps - step + 1) / (steps - warm + 1))
    falling = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "none": 1}[decay]
    return min(step / warm, falling)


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
    """The mean of each of the loss's outputs, and its standard error."""
    mine = []
    for batch in runtime.micro_batches(rows):
        for name, values in loss(batch).items():
            counts = batch.mask.sum(-1) if values.ndim == 2 else torch.ones_like(values)
            totals = values.where(batch.mask, 0).sum(-1) if values.ndim == 2 else values
            mine.append((name, torch.stack([totals.float(), counts.float()])))
    sums = defaultdict(list)
    distributed.gather(None)  # as in `_Means.result`
    for theirs in distributed.gather([(name, part.cpu()) for name, part in mine]):
        for name, part in theirs:
            sums[name].append(part)
    whole = {name: torch.cat(parts, dim=1) for name, parts in sums.items()}
    return with_errors({name: (both[0], both[1]) for name, both in whole.items()})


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
        given = runtime.settings
        self.cfg = cfg = given if isinstance(given, OptimizerSettings) else OptimizerSettings()
        self.updates = 0  # begun in this process
        options: dict[str, Any] = {"lr": lr, "eps": cfg.adam_eps, "weight_decay": 0, "fused": True}
        self.adam: torch.optim.Optimizer
        self.sharded = cfg.shard_optimizer and distributed.world_size() > 1
        if self.sharded:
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
        norm = nn.utils.clip_grad_norm_(self.weights, self.cfg.max_grad_norm or math.inf).item()
        if not math.isfinite(metrics["loss"] + norm):  # both are global, so all processes stop
            self.adam.zero_grad()
            raise UserError(
                f"step {step} has a non-finite loss ({metrics['loss']:g}) or gradient ({norm:g}), "
                "which was not applied. Try a lower --lr, or --precision fp32.",
                everywhere=True,
            )
        share = schedule(step, self.steps, self.cfg.warmup, self.cfg.lr_decay)
        lr = self.adam.param_groups[0]["lr"] = self.peak_lr * share
        self.updates += 1
        if self.cfg.weight_decay:  # AdamW's, but sparing biases and the gains of norms
            for matrix in (weight for weight in self.weights if weight.ndim > 1):
                matrix.detach().mul_(1 - lr * self.cfg.weight_decay)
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
