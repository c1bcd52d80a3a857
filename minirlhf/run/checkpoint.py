"""The checkpoint file, and writing files so that a crash leaves either the old or the new."""

import os
import shutil
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minirlhf import distributed
from minirlhf.common.console import UserError
from minirlhf.common.errors import system_error
from minirlhf.kernels.shards import is_sharded, sharded_like
from minirlhf.optim import Optimizer
from minirlhf.pretrained.weights import WEIGHT_FILE
lazy from minirlhf.run import shard_files  # slow to import

FORMAT = 2  # format 1 is this one with nothing sharded
OURS = ("config.json", "adapter_config.json", "adapter_model.safetensors")  # and WEIGHT_FILE
NUMPY = "__numpy__"  # the one key of a dict that stands for an array or a NumPy number
SHARDED = "__sharded__"  # and of one that stands for a tensor in the folder of shards


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or folder under another name. Once whole and on disk, it becomes `path`."""
    new, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("new", "old"))
    try:
        path.parent.mkdir(exist_ok=True)
        _remove(new)
        yield new
        for file in new.rglob("*") if new.is_dir() else [new]:
            if file.is_file() and not file.is_symlink():
                with file.open("r+b" if os.name == "nt" else "rb") as written:
                    os.fsync(written.fileno())
        if path.is_dir():  # a folder can't be renamed over another
            _remove(old)
            path.rename(old)
        new.replace(path)
        _remove(old)
    except Exception as error:
        if not (cause := system_error(error)):
            raise
        raise UserError(
            f"{path} could not be written ({cause}). What was saved before is whole: "
            "mend that, and go on with --resume."
        ) from None
    finally:
        _remove(new)


def carry_over(old: Path, new: Path) -> None:
    """Copy what the user has added to an export, such as a model card, to its successor."""
    for path in old.iterdir() if old.is_dir() else []:
        is_ours = path.name in OURS or WEIGHT_FILE.fullmatch(path.name)
        if not is_ours and not (new / path.name).exists():
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new / path.name, symlinks=True)
            else:
                shutil.copy2(path, new / path.name, follow_symlinks=False)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def collect(
    objects: dict[str, Any], hold: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
) -> dict[str, Any]:
    """The objects' state, as tensors and copies of plain values. `hold` may copy the tensors."""

    def key(value: Any, name: str) -> Any:
        return value.item() if isinstance(value, np.generic) else plain(value, name)

    def plain(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return hold(value.detach())
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {NUMPY: torch.from_numpy(np.array(value))}
        if type(value) in (dict, OrderedDict, Counter):
            return type(value)({key(k, name): plain(v, name) for k, v in value.items()})
        if type(value) in (list, tuple, set):
            return type(value)((key if type(value) is set else plain)(x, name) for x in value)
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        raise UserError(
            f"the state {name!r} holds a {type(value).__name__}, which a checkpoint can't: "
            "use tensors, arrays, numbers, text, lists and dicts"
        )

    return {name: plain(_state(thing, name), name) for name, thing in objects.items()}


def save(path: Path, state: dict[str, Any], writes: bool = True, **header: Any) -> None:
    """Every process must call it if any tensor is sharded.

    Shards go into a folder with a new name. Only then is the file that names them replaced, so a
    checkpoint is never seen half made.
    """
    shards: dict[str, torch.Tensor] = {}

    def set_aside(value: Any, _: Any) -> Any:
        if not is_sharded(value):
            return value
        shards[key := str(len(shards))] = value
        return {SHARDED: (key, tuple(value.shape), value.dtype)}

    state, folder = _mapped(set_aside, state), None
    if shards:
        if writes:  # what a save that was killed has left
            _remove_shards(path, but=load(path).get("shards") if path.exists() else None)
        folder = distributed.gather(f"shards-{uuid.uuid4().hex[:8]}")[0]
        try:
            shard_files.write(path.parent / folder, shards)
        except Exception:
            shutil.rmtree(path.parent / folder, ignore_errors=True)
            raise
    if writes:
        with replacing(path) as new, new.open("wb") as file:
            torch.save({"format": FORMAT, **header, "shards": folder, "state": state}, file)
        _remove_shards(path, but=folder)


def _remove_shards(path: Path, but: str | None) -> None:
    for old in path.parent.glob("shards-*"):
        if old.name != but:
            _remove(old)


def load(path: Path) -> dict[str, Any]:
    try:  # weights_only admits tensors and plain values, and nothing that runs
        content: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)
        version = content["format"]
    except Exception as error:
        raise UserError(f"{path} is damaged or is no checkpoint ({type(error).__name__})") from None
    if version not in (1, FORMAT):
        raise UserError(f"{path} has format {version}, and this release reads {FORMAT}: upgrade")
    return content


def restore(objects: dict[str, Any], state: dict[str, Any], shards: Path | None = None) -> None:
    for name, thing in objects.items():
        try:
            saved = _as_held(thing, name, state[name], shards)
            if isinstance(thing, torch.Tensor | np.ndarray):
                (thing.detach() if isinstance(thing, torch.Tensor) else thing)[...] = saved
            elif hasattr(thing, "load_state_dict"):
                thing.load_state_dict(saved)
            elif isinstance(thing, dict | set | list | deque):
                thing.clear()
                thing.update(saved) if isinstance(thing, dict | set) else thing.extend(saved)
            else:
                vars(thing).update(saved)
        except KeyError, RuntimeError, ValueError:
            raise UserError(
                f"the checkpoint has no such {name}: is it another trainer's?"
            ) from None


def _state(thing: Any, name: str) -> Any:
    if isinstance(thing, torch.Tensor | np.ndarray):
        return thing
    if hasattr(thing, "state_dict"):
        return thing.state_dict()
    if isinstance(thing, dict | set | list | deque):
        return dict(thing) if isinstance(thing, dict) else list(thing)
    if not hasattr(thing, "__dict__"):
        raise UserError(
            f"the state {name!r} is a {type(thing).__name__}, which can't be restored in place: "
            "put it in a dict"
        )
    return vars(thing)


def _as_held(thing: Any, name: str, saved: Any, shards: Path | None) -> Any:
    """The thing's saved state, with each tensor divided between processes as the thing's is now."""
    if isinstance(thing, Optimizer):  # Adam's moments don't exist yet, and are cut as weights are
        moments = {n: {"exp_avg": w, "exp_avg_sq": w} for n, w in enumerate(thing.weights)}
        now: Any = {"models": thing.models.state_dict(), "adam": {"state": moments}}
    else:
        now = _state(thing, name)
    unread: dict[str, torch.Tensor] = {}

    def held(value: Any, like: Any) -> Any:
        if isinstance(value, dict) and NUMPY in value:
            return value[NUMPY].numpy().copy()[()]
        if isinstance(value, dict):
            key, shape, dtype = value[SHARDED]
            unread[key] = (
                torch.empty_like(like) if is_sharded(like) else torch.empty(shape, dtype=dtype)
            )
            return unread[key]
        return sharded_like(value, like)

    saved = _mapped(held, saved, now)
    if unread and shards:
        shard_files.read(shards, unread)
    return saved


def _mapped(function: Callable[[Any, Any], Any], value: Any, other: Any = None) -> Any:
    """The same nest, with `function(leaf, what the other nest has there, or None)` in each leaf."""
    if isinstance(value, dict) and not value.keys() & {NUMPY, SHARDED}:
        theirs = other if isinstance(other, dict) else {}
        return type(value)({k: _mapped(function, x, theirs.get(k)) for k, x in value.items()})
    if isinstance(value, list | tuple):
        theirs = dict(enumerate(other)) if isinstance(other, list | tuple) else {}
        return type(value)(_mapped(function, x, theirs.get(n)) for n, x in enumerate(value))
    return function(value, other)
