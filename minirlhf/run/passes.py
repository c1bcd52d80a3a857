"""Not running the policy twice over the same rows with the same weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from minirlhf.batch import Batch, Row
from minirlhf.optim import Optimizer


class Passes:
    """A function of a batch, for use both in a loss and outside it.

    A result is reused only for the very same tokens and weights. If either has changed, the pass
    is run again. So the function must depend on nothing else that changes between the two uses.
    """

    def __init__(self, function: Callable[[Batch], Tensor], optimizer: Optimizer) -> None:
        self.function, self.optimizer, self.workers = function, optimizer, optimizer.workers
        self._kept: tuple[Any, Tensor] | None = None  # a result with its graph, and what it is of
        self._seen: tuple[int, list[tuple[Batch, Tensor]]] = (-1, [])  # in the latest update

    def __call__(self, batch: Batch) -> Tensor:
        kept, self._kept = self._kept, None
        result = kept[1] if kept and kept[0] == self._identity(batch) else None
        del kept  # if it is of no use, its memory is free for the new pass
        result = self.function(batch) if result is None else result
        if self._seen[0] != self.optimizer.updates:
            self._seen = self.optimizer.updates, []
        self._seen[1].append((batch, result.detach()))
        return result

    def infer(self, rows: Sequence[Row], keep: bool = True) -> Tensor:
        """As `workers.infer`. With `keep`, an update on all these rows skips its first pass.

        Only one micro-batch's activations are kept, which is what an update holds anyway.
        """
        self._kept, parts = None, []
        # If one process could reuse its pass and another not, a sharded model would hang.
        keep = keep and not any(getattr(m, "sharded", False) for m in self.optimizer.models)
        batches = self.workers.micro_batches(rows)
        for batch in reversed(batches):
            with torch.set_grad_enabled(kept := keep and batch is batches[0]):
                result = self.function(batch)
            self._kept = (self._identity(batch), result) if kept else None
            parts.append((batch, result.detach()))
        return self.workers.join(parts, rows)

    def recall(self, rows: Sequence[Row]) -> Tensor:
        """What `infer` would have given before the latest update, which was on all these rows."""
        parts = self._seen[1] if self._seen[0] == self.optimizer.updates - 1 else []
        return self.workers.join(parts, rows)

    def _identity(self, batch: Batch) -> Any:
        edits = [weight._version for weight in self.optimizer.weights]  # counts writes in place
        tokens = [
            [tuple(line) for line in (row.prompt, *row.responses, *row.marks)] for row in batch.rows
        ]
        return self.optimizer.updates, edits, tokens
