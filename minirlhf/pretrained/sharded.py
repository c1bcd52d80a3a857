"""--shard-model: running models whose large matrices are divided between processes (FSDP2).

The blocks' matrices and the vocabulary's are sharded. All else is small, such as norms, score heads
and adapters, so it stays whole and DDP trains it. A script's model is then still a plain module,
which can be copied, frozen, averaged and saved. Only its forward pass differs.
"""

import copy
import gc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from minirlhf import distributed
from minirlhf.batch import Batch, Row
from minirlhf.distributed import Workers
from minirlhf.kernels.shards import is_sharded, whole
from minirlhf.model import Transformer


class Mesh(DeviceMesh):
    """Each run of `shards` processes holds one copy of every model between them."""

    def __init__(self, device: torch.device, shards: int) -> None:
        ranks = torch.arange(distributed.world_size()).view(-1, shards).squeeze(0)
        super().__init__(device.type, ranks, mesh_dim_names=("replica", "shard")[-ranks.ndim :])
        # PyTorch's caches keep a mesh for good. It must not keep the process groups too, whose
        # threads can abort the exit. Only a compiled collective would look for them here.
        self._pg_registry.clear()

    def __deepcopy__(self, memo: dict[int, Any]) -> Mesh:
        return self  # a copy would fill that in again


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Frozen weights are buffers."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _copy(model: Transformer, replacements: dict[int, Any]) -> Transformer:
    """A copy with the ordinary forward pass, which shares the tensors that are not replaced."""
    shared = {id(x): x for x in (model.config, *_tensors(model).values())}
    clone = copy.deepcopy(model, shared | replacements)
    del clone.forward, clone.sharded
    return clone


class GatheringForward:
    """A sharded model's `forward`. It runs a twin, made by `fully_shard`, of the very same weights.

    The twin gathers each block's matrices just before the block runs, and then frees them. So every
    process must run the model as often as the others do.
    """

    def __init__(self, model: Transformer, mesh: DeviceMesh) -> None:
        self.model, self.mesh = model, mesh
        self.twin: Any = None
        self._held: dict[str, Tensor] = {}  # its tensors, so that no other can get one of their ids
        self._made_for: list[Any] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> GatheringForward:
        return GatheringForward(copy.deepcopy(self.model, memo), self.mesh)

    def __call__(self, *inputs: Any) -> Tensor:
        model = self.model
        now = [(id(x), x.requires_grad) for x in _tensors(model).values()]
        if (made_for := [model.dtype, model.recompute, *now]) != self._made_for:
            self.forget()
            self.twin, self._made_for = self._new_twin(), made_for
        return self.twin(*inputs)

    def forget(self) -> None:
        """Free the twin, and any weights that the model has since replaced."""
        if self.twin is not None:
            self.twin, self._held, self._made_for = None, {}, []
            gc.collect()  # FSDP's state is in cycles

    def _new_twin(self) -> nn.Module:
        model = self.model
        self._held = _tensors(model)
        large = {name: x for name, x in self._held.items() if is_sharded(x)}
        twin = _copy(model, {})

        def put(name: str, weight: Tensor) -> None:
            owner, _, kind = name.rpartition(".")
            is_trained = isinstance(weight, nn.Parameter)  # FSDP passes over buffers
            setattr(
                twin.get_submodule(owner),
                kind,
                weight if is_trained else nn.Parameter(weight, False),
            )

        for name, x in large.items():  # FSDP is shown shapes, and then given the shards
            put(
                name,
                nn.Parameter(torch.empty(x.shape, dtype=x.dtype, device="meta"), x.requires_grad),
            )
        small = {weight for weight in twin.parameters() if not weight.is_meta}
        options: Any = {"mesh": self.mesh, "ignored_params": small, "reshard_after_forward": True}
        # A block's matrices are cast before they are sent, as `Linear` would cast them after.
        cast = MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        for child in twin.children():
            if isinstance(child, nn.ModuleList):
                for block in child:
                    fully_shard(block, mp_policy=cast, **options)
            elif any(weight.is_meta for weight in child.parameters()):
                fully_shard(child, **options)
        fully_shard(twin, **options)  # it holds nothing, and has the next block fetched early
        for name, x in large.items():
            put(name, x)
        return twin


def reduce_between_replicas(models: nn.Module, now: bool) -> None:
    """Links between machines are slow, so gradients cross them only in an update's last pass."""
    for module in models.modules():
        if isinstance(twin := getattr(module.forward, "twin", None), FSDPModule):
            twin.set_requires_all_reduce(now)


@dataclass
class ShardedWorkers(Workers):
    _whole: Any = None  # the sampler's model, for whichever was sampled last
    _sources: dict[str, Tensor] = field(default_factory=dict)  # where its weights came from

    def micro_batches(self, rows: Sequence[Row], only: Sequence[int] | None = None) -> list[Batch]:
        """As many in every process. One that has too few runs the shortest row to no effect."""
        batches = super().micro_batches(rows, only)
        if lacking := max(distributed.gather(len(batches))) - len(batches):
            shortest = min(range(len(rows)) if only is None else only, key=lambda n: rows[n].tokens)
            batches += [replace(self.packed(rows, [[shortest]])[0], spare=True)] * lacking
        return batches

    def join(self, results: list[tuple[Batch, Tensor]], rows: Sequence[Row]) -> Tensor:
        distributed.gather(None)  # before waiting for a GPU, as gloo notices a dead process
        return super().join(results, rows)

    def sample(self, model: Transformer, *job: Any, **options: Any) -> list[Row]:
        """From a whole copy in each process, so that decoding sends nothing."""
        return super().sample(self._gathered(model) if model.sharded else model, *job, **options)

    @torch.no_grad()
    def _gathered(self, model: Transformer) -> Transformer:
        """It is refreshed in place, which keeps a GPU's graphs. Frozen weights are sent once."""
        tensors, kept = _tensors(model), self._whole
        alike = kept and (kept.config, kept.dtype) == (model.config, model.dtype)
        if not alike or tensors.keys() != self._sources.keys():
            self._whole, self._sources, kept = None, {}, None
            self.decoding.forget()
            matrices, blank = {id(layer.weight) for layer in model.linears().values()}, {}
            for x in tensors.values():
                dtype = (
                    model.dtype if id(x) in matrices or (is_sharded(x) and x.ndim == 3) else x.dtype
                )
                empty = torch.empty(x.shape, dtype=dtype, device=self.device)
                blank[id(x)] = nn.Parameter(empty, False) if isinstance(x, nn.Parameter) else empty
            self._whole = _copy(model, blank)
        for name, target in _tensors(self._whole).items():
            if isinstance(x := tensors[name], nn.Parameter) or x is not self._sources.get(name):
                target.copy_(whole(x.to(target.dtype)))
        self._sources = tensors
        return self._whole
