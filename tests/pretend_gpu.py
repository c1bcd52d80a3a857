"""A pretend GPU: its tensors say that they are on cuda:0, and hold real values on the CPU.

Inside `with pretend_gpu() as gpu`, the CUDA branches run, whole trainers included. It raises where
CUDA would: on tensors of two devices in one operation, and on a wait while a graph is recorded. It
counts waits, launches and graphs. It runs no CUDA kernel, and shows nothing about speed.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import pretend_flash  # noqa: F401 - gives FlashAttention's operators a CPU kernel
import torch
import torch._dynamo  # before CUDA seems to exist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CUDA, META, CPU = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@dataclass
class Counts:
    waits: int = 0  # of the host, for the device
    launches: int = 0  # of kernels and copies, outside graphs
    graphs: int = 0
    replays: int = 0
    recording: list | None = None


gpu = Counts()


def wait(why):
    if gpu.recording is not None:
        raise RuntimeError(f"{why} while a CUDA graph is being recorded")
    gpu.waits += 1


def as_meta(x):
    """To C++ the tensors are on the meta device, so that nothing looks for a driver."""
    return META if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device = property(lambda self: CUDA)
    is_cuda = property(lambda self: True)
    is_meta = property(lambda self: False)

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        return cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=META, **layout)

    def __init__(self, held):
        self.held = held

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})

    def to(self, *args, **kwargs):  # the modes below are off when a backward pass recomputes
        return super().to(*map(as_meta, args), **kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError("a tensor on cuda:0 can't become a NumPy array")

    def __repr__(self):
        return f"OnGpu({self.held!r})"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy


def check(op, args, kwargs, tensors):
    """Apply CUDA's rules to an operation. Returns whether its result is on the GPU."""
    name, target = op.overloadpacket, kwargs.get("device")
    on_gpu = target in (None, META)
    if name in (aten._to_copy, aten.copy_):
        source = args[1] if name is aten.copy_ else args[0]
        on_gpu = isinstance(args[0], OnGpu) if name is aten.copy_ else on_gpu
        queued = on_gpu and (kwargs.get("non_blocking") or any(args[2:]))
        if isinstance(source, OnGpu) != on_gpu and (not queued or gpu.recording is not None):
            wait("a copy between devices")
    elif name in INDEXING:
        values = [x for x in args[2:3] if x.ndim]
        if not all(isinstance(x, OnGpu) for x in (args[0], *values)):
            raise RuntimeError(f"{op} got tensors of two devices")
        if any(not isinstance(i, OnGpu) or i.dtype == torch.bool for i in args[1] if i is not None):
            wait("an index that is a mask, or is on the CPU")
    elif target is None and any(x.ndim for x in tensors if not isinstance(x, OnGpu)):
        raise RuntimeError(f"{op} got tensors of two devices")
    if name in READS or (op is aten.repeat_interleave.Tensor and not kwargs.get("output_size")):
        wait(str(op))
    return on_gpu


def dispatch(op, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if kwargs.get("device") != META and not any(isinstance(x, OnGpu) for x in tensors):
        return op(*args, **kwargs)
    on_gpu = check(op, args, kwargs, tensors)
    held, options = tree_map_only(OnGpu, lambda x: x.held, (args, kwargs))
    options |= {"device": CPU} if kwargs.get("device") else {}
    in_place = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
    recording = gpu.recording is not None
    result = held[0] if recording and in_place else op(*held, **options)  # recording writes nothing
    if not op.is_view and "empty" not in op.__name__ and op is not aten._unsafe_view.default:
        gpu.launches += not recording
        if recording:
            gpu.recording.append((op, held, options, None if in_place else result))
    if op._schema.is_mutable and not op._schema.returns:
        return None
    if not on_gpu:
        return result
    return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, OnGpu, result))


class Factories(TorchDispatchMode):
    """Sees the operations that make a tensor on the GPU from none that is there."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


class Renaming(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to(META)
        setting = getattr(function, "__self__", None) is torch._C.TensorBase.data and args[1:]
        if setting and any(isinstance(x, OnGpu) for x in args):  # weight.data = ...
            old, new = args[0], args[1].detach().requires_grad_(args[0].requires_grad)
            new._is_param = isinstance(old, torch.nn.Parameter)
            return torch.utils.swap_tensors(old, new)
        if function is not torch.device and as_meta(kwargs.get("device")) is META:
            if function in (torch.tensor, torch.as_tensor):
                return function(*args, **kwargs | {"device": CPU}).to(META)
            kwargs["device"] = META
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            args = list(map(as_meta, args))
        if function is torch.Tensor.__getitem__ and isinstance(args[0], OnGpu):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.tensor(i) if isinstance(i, list) else i for i in index)
        return function(*args, **kwargs)


class Graph:
    """Operations on fixed tensors."""

    def replay(self):
        gpu.replays += 1
        with _disable_current_modes():
            for op, args, options, kept in self.operations:
                result = op(*args, **options)
                if kept is not None:
                    for old, new in zip(tree_leaves(kept), tree_leaves(result), strict=True):
                        old is None or old.copy_(new)


@contextmanager
def record(graph, pool=None, **_):
    wait("recording")
    gpu.graphs += 1
    graph.operations = gpu.recording = []
    try:
        yield
    finally:
        gpu.recording = None
    with _disable_current_modes():  # a real recording computes nothing
        for x in tree_leaves([kept for *_, kept in graph.operations]):
            if x is not None and x.is_floating_point():
                x.fill_(torch.nan)


@contextmanager
def pretend_gpu(capability=(9, 0), memory=80 * 2**30):
    fakes = {
        "device_count": lambda: 1,
        "set_device": lambda device: None,
        "get_device_name": lambda device: "pretend GPU",
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "compute_120"],
        "get_device_capability": lambda device=None: capability,
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=memory),
        "mem_get_info": lambda device: (memory, memory),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "is_bf16_supported": lambda including_emulation: capability >= (8, 0),
        "graph_pool_handle": object,
        "CUDAGraph": Graph,
        "graph": record,
    }
    vars(gpu).update(vars(Counts()))
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **fakes))
        stack.enter_context(patch("torch.backends.cuda.is_flash_attention_available", lambda: True))
        stack.callback(setattr, torch.backends.cuda.matmul, "allow_tf32", False)
        stack.enter_context(Renaming())
        stack.enter_context(Factories())
        yield gpu
