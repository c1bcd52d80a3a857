"""Updates for --shard-optimizer (ZeRO, stage 1) and for --shard-model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from minirlhf import distributed
from minirlhf.kernels.shards import is_sharded, whole
from minirlhf.optim import Optimizer
from minirlhf.pretrained.sharded import reduce_between_replicas


def _weights(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class ShardedAdamW(ZeroRedundancyOptimizer):
    """Each process updates some of the weights. What it saves is plain AdamW's state."""

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, torch.optim.AdamW, **options)
        numbers = {weight: number for number, weight in enumerate(_weights(self))}
        self.mine = [numbers[weight] for weight in _weights(self.optim)]

    def state_dict(self) -> dict[str, Any]:
        """Every process must call it, and the first gets the result.

        The pieces go one by one through the CPU: consolidate_state_dict takes minutes for a billion
        weights, and puts whole shards on every GPU.
        """
        local, state = self.optim.state_dict(), {}
        for owner, numbers in enumerate(distributed.gather(self.mine)):
            for here, number in enumerate(numbers):
                piece: list[Any] = [None]
                if owner == distributed.rank():
                    piece = [
                        {name: value.cpu() for name, value in local["state"].get(here, {}).items()}
                    ]
                    if owner:
                        dist.send_object_list(piece, dst=0)
                if distributed.rank() == 0:
                    if owner:
                        dist.recv_object_list(piece, src=owner)
                    state[number] = piece[0]  # which is empty before the first update
        group = local["param_groups"][0] | {"params": sorted(state)}
        return {"state": state, "param_groups": [group]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Straight into the local optimiser, which puts step counts where fused kernels need them.
        state = {
            here: state_dict["state"][number]
            for here, number in enumerate(self.mine)
            if state_dict["state"].get(number)
        }
        self.optim.load_state_dict(self.optim.state_dict() | {"state": state})


def _by_kind(weights: Sequence[Tensor]) -> list[list[Tensor]]:
    """One fused call can't take both sharded and whole tensors."""
    return [
        part for kind in (True, False) if (part := [w for w in weights if is_sharded(w) == kind])
    ]


class MixedAdamW(torch.optim.AdamW):
    """For a sharded model. Its weights keep their numbers, so its state is any other run's."""

    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [g | {"params": part} for g in groups for part in _by_kind(g["params"])]
        super().step(closure)
        self.param_groups = groups

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in _weights(self):
            if set_to_none or is_sharded(weight):  # which leaves the sampler their memory
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.zero_()


class ShardedModelOptimizer(Optimizer):
    """FSDP reduces the sharded weights' gradients in every pass, and DDP the others' at the end."""

    def _run(self, passes: Sequence[Callable[[], Tensor]], reduce: bool) -> None:
        for number, compute in enumerate(passes, start=1):
            reduce_between_replicas(self.models, now=number == len(passes))
            super()._run([compute], reduce=False)
        if reduce and any(not is_sharded(weight) for weight in self.weights):
            super()._run([], reduce)  # by itself, so that the two never interleave

    def _clip(self) -> float:
        parts = _by_kind([weight for weight in self.weights if weight.grad is not None])
        gradients: Any = [[weight.grad for weight in part] for part in parts]
        norm = torch.stack([whole(nn.utils.get_total_norm(part)) for part in gradients]).norm()
        for part in parts:
            nn.utils.clip_grads_with_norm_(part, self.max_grad_norm, norm)
        return norm.item()
