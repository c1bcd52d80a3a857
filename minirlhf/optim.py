"""One optimiser step: micro-batches, normalising, DDP, clipping and the schedule.

A loss function takes a micro-batch and returns named tensors: "loss", and any metrics. Each is
[responses, time], a value per token, or 1-D, a value per row or per response. It takes no means.
They are taken here, over the step's whole batch, so neither micro-batches nor ranks can skew them.

    optimizer.update(step, loss, rows, advantages=advantages)    # a line for each response
    def loss(batch, advantages): ...                             # the lines of this micro-batch
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from minirlhf import distributed
from minirlhf.batch import Batch, Row
from minirlhf.distributed import Workers
from minirlhf.kernels.shards import is_sharded

Loss = Callable[..., dict[str, Tensor]]


class NonFinite(ArithmeticError):
    """An update was not applied. Every process raises it together."""


def with_parts(loss: Loss, rows: Sequence[Row], given: Mapping[str, Tensor | None]) -> Loss:
    """The loss as a function of a micro-batch alone: it gets its own part of each tensor."""
    lengths = [len(response) for row in rows for response in row.responses]
    tensors = {name: whole for name, whole in given.items() if whole is not None}
    for name, whole in tensors.items():
        if list(whole.shape[:2]) not in ([len(lengths)], shape := [len(lengths), max(lengths)]):
            wanted = f"[responses] or [responses, time, ...], here {shape}"
            raise ValueError(f"`{name}` must be {wanted}, and not {list(whole.shape)}")
    return lambda batch: loss(batch, **{**given, **{k: batch.take(x) for k, x in tensors.items()}})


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
            if not values.ndim:  # its mean over micro-batches would depend on their sizes
                raise ValueError(f"`{name}` needs a value per token, row or response: take no mean")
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


def _added(earlier: dict[str, float], means: dict[str, float]) -> dict[str, float]:
    return earlier | means | {"loss": means["loss"] + earlier.get("loss", 0)}


class _Weights(nn.ParameterList):
    """DDP has to see the forward pass, and this lets that be any function of the weights."""

    def __call__(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class Optimizer:
    def __init__(
        self,
        models: Sequence[nn.Module],
        workers: Workers,
        rate: Callable[[int], float],  # the learning rate of each step
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,  # 0 turns clipping off
        adam: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
        own_rates: Mapping[nn.Module, Callable[[int], float]] | None = None,  # such as a critic's
    ) -> None:
        self.models, self.workers = nn.ModuleList(models), workers
        self.rates = [(own_rates or {}).get(model, rate) for model in models]
        self.weight_decay, self.max_grad_norm = weight_decay, max_grad_norm or math.inf
        self.weights = [p for p in self.models.parameters() if p.requires_grad]
        unclaimed = dict.fromkeys(self.weights, True)  # models may share a weight
        own = [[p for p in model.parameters() if unclaimed.pop(p, False)] for model in models]
        groups = [{"params": weights} for weights in own]
        self.adam = adam(groups, lr=rate(1), eps=eps, weight_decay=0, fused=True)
        self.updates = 0  # begun in this process
        self._accumulated: dict[str, float] = {}
        self._forward: Any = _Weights(w for w in self.weights if not is_sharded(w))
        if distributed.world_size() > 1 and len(self._forward):
            self._forward = DistributedDataParallel(self._forward, gradient_as_bucket_view=True)
            # DDP regroups its buckets after one pass, which changes the order of its sums. Get
            # that over with, so that the first step after resuming rounds like any other.
            self._forward(self._nothing).backward()

    def accumulate(self, loss: Loss, rows: Sequence[Row], /, **given: Tensor | None) -> None:
        """Add another loss, on other rows, to the next update."""
        means = self._backward(with_parts(loss, rows, given), rows, range(len(rows)), reduce=False)
        self._accumulated = _added(self._accumulated, means)

    def update(
        self,
        step: int,
        loss: Loss,
        rows: Sequence[Row],
        /,
        part: Sequence[int] | None = None,
        **given: Tensor | None,
    ) -> dict[str, float]:
        """Update on the rows, or on those numbered in `part`. Returns the means from before it."""
        if part is None or sorted(part) == list(range(len(rows))):
            part = range(len(rows))  # a whole batch keeps its order
        if not len(part):
            raise ValueError("an update needs at least one row")
        means = self._backward(with_parts(loss, rows, given), rows, part, reduce=True)
        metrics, self._accumulated = _added(self._accumulated, means), {}
        norm = self._clip()
        if not math.isfinite(metrics["loss"] + norm):  # both are global, so all processes stop
            self.adam.zero_grad()
            raise NonFinite(
                f"step {step} has a non-finite loss ({metrics['loss']:g}) or gradient ({norm:g})"
            )
        self.updates += 1
        for group, rate in zip(self.adam.param_groups, self.rates, strict=True):
            group["lr"] = rate(step)
            if self.weight_decay:  # AdamW's, but sparing biases and the gains of norms
                for matrix in (weight for weight in group["params"] if weight.ndim > 1):
                    matrix.detach().mul_(1 - group["lr"] * self.weight_decay)
        self.adam.step()
        # DDP's buckets stay anyway, and gradients that are views of them take no more memory.
        self.adam.zero_grad(set_to_none=distributed.world_size() == 1)
        return metrics | {"lr": self.rates[0](step), "grad_norm": norm}

    def _backward(
        self, loss: Loss, rows: Sequence[Row], part: Sequence[int], reduce: bool
    ) -> dict[str, float]:
        means, used = _Means(), [rows[n] for n in part]

        def share_of_mean(batch: Batch) -> Tensor:
            outputs = loss(batch)
            if batch.spare:
                return 0 * _total(outputs["loss"], batch)
            count = _count(outputs["loss"], batch, used)
            means.add(outputs, batch)
            # DDP averages gradients over processes, and we want their sum.
            return _total(outputs["loss"], batch) * (distributed.world_size() / max(1, count))

        batches = self.workers.micro_batches(rows, part)
        self._run([partial(share_of_mean, batch) for batch in batches], reduce)
        return means.result()

    def _run(self, passes: Sequence[Callable[[], Tensor]], reduce: bool) -> None:
        for number, compute in enumerate(passes or [self._nothing], start=1):
            last = reduce and number >= len(passes)  # gradients are reduced once a step
            with nullcontext() if last else getattr(self._forward, "no_sync", nullcontext)():
                self._forward(compute).backward()

    def _clip(self) -> float:
        """Returns the gradient's norm from before."""
        return nn.utils.clip_grad_norm_(self.weights, self.max_grad_norm).item()

    def _nothing(self) -> Tensor:
        """A loss of 0 that touches every weight, so a process with no rows joins the reduction."""
        return torch.stack([weight.sum() for weight in self._forward.parameters()]).sum() * 0

    def state_dict(self) -> dict[str, Any]:
        """The trained weights, and Adam's moments. Every process must call it."""
        return {"models": self.models.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.models.load_state_dict(state["models"])
        local = getattr(self.adam, "optim", self.adam)  # this process's part, if it is sharded
        groups = local.state_dict()["param_groups"]  # settings come from the flags
        self.adam.load_state_dict(state["adam"] | {"param_groups": groups})
        for moments in local.state.values():
            mapped = {name: x for name, x in moments.items() if not is_sharded(x)}
            moments.update(copy.deepcopy(mapped))  # or they would keep the file open
