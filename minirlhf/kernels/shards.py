"""A weight under --shard-model is a DTensor: each process holds a share of its rows.

Importing that class takes a second, so a run that shards nothing never does.
"""

from typing import Any

from torch import Tensor


def is_sharded(weight: Any) -> bool:
    return hasattr(weight, "full_tensor")


def whole(weight: Any) -> Tensor:
    """The weight itself or, if it is sharded, all of it. Every process must then ask together."""
    if not is_sharded(weight):
        return weight
    from torch.distributed.tensor import Partial

    # As under DDP, its gradient is the mean of the processes' gradients.
    return weight.full_tensor(grad_placements=[Partial("avg")] * weight.device_mesh.ndim)


def sharded_like(tensor: Tensor, other: Any) -> Tensor:
    """This process's share of a whole tensor, cut as the other is. Nothing is sent."""
    return share_of(tensor, other.device_mesh) if is_sharded(other) else tensor


def share_of(tensor: Tensor, mesh: Any) -> Tensor:
    """The mesh is [shards], or [replicas, shards]."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).clone()
