"""Folders that a command fills, and that must not hold anything yet."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minirlhf.common.console import UserError
from minirlhf.common.errors import system_error


def make_empty_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} can't be made: {error}") from None
    if any(folder.iterdir()):
        raise UserError(f"{folder} is not empty: choose a new folder")


@contextmanager
def new_folder(folder: Path) -> Iterator[None]:
    """Fill an empty folder. If that fails it is emptied again, so that the command can be rerun."""
    make_empty_folder(folder)
    try:
        yield
    except BaseException as error:
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if cause := system_error(error):
            raise UserError(f"{folder} could not be written: {cause}") from None
        raise
