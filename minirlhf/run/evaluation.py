"""A loss's figures on held-out rows."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from minirlhf import distributed
from minirlhf.batch import Row
from minirlhf.common.stats import with_errors
from minirlhf.distributed import Workers
from minirlhf.optim import Loss, with_parts


@torch.no_grad()
def evaluate(
    workers: Workers, loss: Loss, rows: Sequence[Row], /, **given: Tensor
) -> dict[str, float]:
    """The mean of each of the loss's outputs, and its standard error."""
    mine, of_batch = [], with_parts(loss, rows, given)
    for batch in workers.micro_batches(rows):
        for name, values in of_batch(batch).items():
            counts = batch.mask.sum(-1) if values.ndim == 2 else torch.ones_like(values)
            totals = values.where(batch.mask, 0).sum(-1) if values.ndim == 2 else values
            if not batch.spare:
                mine.append((name, torch.stack([totals.float(), counts.float()])))
    sums = defaultdict(list)
    # Meet on the CPU before waiting for a GPU: gloo notices a dead process. NCCL hangs.
    distributed.gather(None)
    for theirs in distributed.gather([(name, part.cpu()) for name, part in mine]):
        for name, part in theirs:
            sums[name].append(part)
    whole = {name: torch.cat(parts, dim=1) for name, parts in sums.items()}
    return with_errors({name: (both[0], both[1]) for name, both in whole.items()})
