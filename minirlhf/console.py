"""What the user reads: messages and errors on standard error, tables on standard output."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import NoReturn

from tqdm import tqdm

# Terminals obey control characters and direction overrides, and data or a model may hold any.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Stop(Exception):
    """An end that needs a message and an exit status, and no traceback."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class UserError(Stop):
    """A mistake that the user can mend. The message names the cause and the mend."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Tell the user, once however many processes there are."""
    if _speaks():
        tqdm.write(printable(message), file=sys.stderr)


def progress(total: int, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    """A bar for jobs of over a second. In a file it is redrawn only now and then."""
    pause = 0.1 if sys.stderr.isatty() else 10
    return tqdm(
        total=total, initial=initial, unit=unit, delay=1, mininterval=pause, disable=not _speaks()
    )


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print_side_by_side(title: str, columns: Sequence[tuple[str, str]]) -> None:
    """Print a title, and under it one column for each (heading, text)."""
    width = max(20, shutil.get_terminal_size((120, 24)).columns // len(columns) - 3)
    cells = [
        textwrap.wrap(printable(heading), width)
        + textwrap.wrap(printable(text).replace("\n", "\\n"), width)
        for heading, text in columns
    ]
    print("\n> " + printable(title).replace("\n", "\\n"))
    for line in zip_longest(*cells, fillvalue=""):
        print(" | ".join(cell.ljust(width) for cell in line).rstrip())
