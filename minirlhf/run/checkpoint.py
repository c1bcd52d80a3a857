"""The checkpoint file, and writing files so that a crash leaves either the old or the new."""

import os
import re
import shutil
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from minirlhf.common.console import UserError
from minirlhf.common.errors import system_error

FORMAT = 1
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")  # an export's own
NUMPY = "__numpy__"  # the one key of a dict that stands for an array or a NumPy number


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
        if not WEIGHTS.fullmatch(path.name) and not (new / path.name).exists():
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


def save(path: Path, state: dict[str, Any], **header: Any) -> None:
    with replacing(path) as new, new.open("wb") as file:
        torch.save({"format": FORMAT, **header, "state": state}, file)


def load(path: Path) -> dict[str, Any]:
    try:  # weights_only admits tensors and plain values, and nothing that runs
        content: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)
        version = content["format"]
    except Exception as error:
        raise UserError(f"{path} is damaged or is no checkpoint ({type(error).__name__})") from None
    if version != FORMAT:
        raise UserError(f"{path} has format {version}, and this release reads {FORMAT}: upgrade")
    return content


def restore(objects: dict[str, Any], state: dict[str, Any]) -> None:
    for name, thing in objects.items():
        try:
            saved = _with_arrays(state[name])
            if isinstance(thing, torch.Tensor | np.ndarray):
                (thing.detach() if isinstance(thing, torch.Tensor) else thing)[...] = saved
            elif hasattr(thing, "load_state_dict"):
                thing.load_state_dict(saved)
            elif isinstance(thing, dict | set | list | deque):
                thing.clear()
                thing.update(saved) if isinstance(thing, dict | set) else thing.extend(saved)
            else:
                vars(thing).update(saved)
        except (KeyError, RuntimeError, ValueError):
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


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict) and NUMPY in value:
        return value[NUMPY].numpy().copy()[()]
    if isinstance(value, dict):
        return type(value)({key: _with_arrays(part) for key, part in value.items()})
    return type(value)(map(_with_arrays, value)) if isinstance(value, list | tuple) else value
