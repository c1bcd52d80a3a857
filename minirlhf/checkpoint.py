"""The checkpoint file, and writing files so that a crash leaves either the old or the new."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from minirlhf import hub
from minirlhf.console import UserError
from minirlhf.rewards.reward import model_in

FORMAT = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or folder under another name. Once whole and on disk, it becomes `path`."""
    new, old = (path.with_name(f".{path.name}.{suffix}") for suffix in ("new", "old"))
    try:
        path.parent.mkdir(exist_ok=True)
        _remove(new)
        yield new
        for file in list(new.iterdir()) if new.is_dir() else [new]:
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if path.is_dir():  # a folder can't be renamed over another
            _remove(old)
            path.rename(old)
        new.replace(path)
        _remove(old)
    except Exception as error:  # torch and safetensors each have their own errors for a full disk
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(
            f"{path} could not be written ({cause}). What was saved before is whole: "
            "make room on the disk, and go on with --resume."
        ) from None
    finally:
        _remove(new)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def collect(objects: dict[str, Any]) -> dict[str, Any]:
    """Each object is a tensor, has a state_dict, or is a dataclass of plain values."""
    return {name: _state(thing) for name, thing in objects.items()}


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
            if isinstance(thing, torch.Tensor):
                thing.copy_(state[name])
            elif hasattr(thing, "load_state_dict"):
                thing.load_state_dict(state[name])
            else:
                vars(thing).update(state[name])
        except (KeyError, RuntimeError, ValueError):
            raise UserError(
                f"the checkpoint has no such {name}: is it another trainer's?"
            ) from None


def _state(thing: Any) -> Any:
    if isinstance(thing, torch.Tensor):
        return thing
    return thing.state_dict() if hasattr(thing, "state_dict") else vars(thing)


def fingerprint(kind: str, value: Any) -> str:
    """A hash of the contents of data files, a model or a reward model, wherever they are kept."""
    if kind == "reward":  # a function is known by name, so that one which raised can be mended
        models = [(spec, model_in(spec)) for spec in value]
        return " ".join(s.replace(m, fingerprint("model", m), 1) if m else s for s, m in models)
    files: list[Path] = []
    for name in [value] if isinstance(value, str) else value or []:
        if kind == "files":
            files.append(hub.data_file(name))
        else:
            small = [hub.model_folder(name) / file for file in hub.SMALL_FILES]
            files += [*filter(Path.exists, small), *hub.weight_files(name)]
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
