"""AdamW with its state divided between processes (ZeRO, stage 1)."""

from typing import Any

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from minirlhf import distributed


class ShardedAdamW(ZeroRedundancyOptimizer):
    """Its saved state is plain AdamW's, so a run may resume with or without sharding."""

    def __init__(self, weights: list[nn.Parameter], **options: Any) -> None:
        super().__init__(weights, torch.optim.AdamW, **options)
        numbers = {weight: number for number, weight in enumerate(weights)}
        self.mine = [numbers[weight] for weight in self.optim.param_groups[0]["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Every process must call it, and the first gets the result."""
        self.consolidate_state_dict(to=0)
        return super().state_dict() if distributed.rank() == 0 else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Straight into the local optimiser, which puts step counts where fused kernels need them.
        state = {here: state_dict["state"][number] for here, number in enumerate(self.mine)}
        self.optim.load_state_dict(self.optim.state_dict() | {"state": state})
