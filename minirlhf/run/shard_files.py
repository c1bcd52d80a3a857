"""The part of a checkpoint that no process holds whole, through torch.distributed.checkpoint."""

import errno
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from minirlhf import distributed
from minirlhf.common.console import UserError
from minirlhf.common.errors import system_error

_METADATA = "Metadata MetadataIndex StorageMeta TensorStorageMetadata ChunkStorageMetadata"
_METADATA += " TensorProperties _MEM_FORMAT_ENCODING"
_ALLOWED = {f"torch.distributed.checkpoint.metadata.{name}" for name in _METADATA.split()}
_ALLOWED |= {"torch.distributed.checkpoint.filesystem._StorageInfo", "torch.Size"}
_ALLOWED |= {"torch.serialization._get_layout"}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} describes no tensor")
        return super().find_class(module, name)


class _Reader(FileSystemReader):
    """The index is a pickle, and PyTorch's own reader would run any code in it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _Unpickler(file).load()


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """It would note this machine's path in the index."""

    def write_data(self, *job: Any, **options: Any) -> Any:
        try:
            return super().write_data(*job, **options)
        except RuntimeError as error:  # whose cause would be lost on its way to the other processes
            raise OSError(errno.EIO, cause) if (cause := system_error(error)) else error from None


def write(folder: Path, tensors: dict[str, Any]) -> None:
    """Every process must call it. Those of the first replica write, each its own shares."""
    mesh, cause = next(iter(tensors.values())).device_mesh, None
    if distributed.rank() < mesh.size(-1):
        try:
            group = mesh.get_group("shard")
            save(tensors, storage_writer=_Writer(folder), process_group=group)
        except CheckpointException as error:  # which every writer raises
            if not (cause := _cause(error)):
                raise RuntimeError(str(error)) from None
    if cause := distributed.gather(cause)[0]:
        raise UserError(
            f"{folder} could not be written ({cause}). What was saved before is whole: "
            "mend that, and go on with --resume.",
            everywhere=True,
        )


def _cause(error: CheckpointException) -> str | None:
    causes = (getattr(failure, "strerror", None) for failure, _ in error.failures.values())
    return next(filter(None, causes), None)


def read(folder: Path, targets: dict[str, Tensor]) -> None:
    """Fill the tensors, however they are divided now. Each process reads for itself."""
    try:
        with warnings.catch_warnings(action="ignore"):  # that it is reading alone
            load(targets, storage_reader=_Reader(folder), no_dist=True)
    except Exception, CheckpointException:
        raise UserError(
            f"{folder} is missing or damaged, or is another trainer's. If several machines wrote "
            "it, this one must see all their files."
        ) from None
