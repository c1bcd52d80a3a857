"""What the user reads: messages and errors on standard error, tables on standard output."""

import io
import os
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NoReturn

from tqdm import tqdm

# Terminals obey control characters and direction overrides, and data or a model may hold any.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Stop(Exception):
    """An end that needs a message and an exit status, and no traceback."""

    def __init__(self, message: str, status: int, everywhere: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.everywhere = everywhere  # all processes raise it together, so they can still talk


class UserError(Stop):
    """A mistake that the user can mend. The message names the cause and the mend."""

    def __init__(self, message: str, everywhere: bool = False) -> None:
        super().__init__(message, 2, everywhere)


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Tell the user, once however many processes there are."""
    if _speaks():
        tqdm.write(printable(message), file=sys.stderr)


class _Lines(io.StringIO):
    """Turns each redrawing of a bar into a plain line."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def progress(
    total: int, unit: str, initial: int = 0, name: str = "", delay: float = 1
) -> tqdm[NoReturn]:
    """A bar with the rate and the time left, for a job that takes long. In a file, plain lines."""
    options: dict[str, Any] = {"delay": delay}
    if not sys.stderr.isatty():
        words = "{desc}{n_fmt}/{total_fmt} in {elapsed}, {remaining} left, {rate_fmt}{postfix}"
        options = {"delay": 5, "mininterval": 10, "file": _Lines(), "bar_format": words}
    options |= {"desc": name and printable(name) + " ", "unit_scale": unit == "B", "position": 0}
    return tqdm(total=total, initial=initial, unit=unit, disable=not _speaks(), **options)


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print_side_by_side(title: str, columns: Sequence[tuple[str, str]]) -> None:
    """Print a title, and under it one column for each (heading, text)."""
    width = max(20, shutil.get_terminal_size((120, 24)).columns // len(columns) - 3)
    cells = [_wrap(heading, width) + _wrap(text, width) for heading, text in columns]
    print("\n> " + printable(title).replace("\n", "\\n"))
    for line in zip_longest(*cells, fillvalue=""):
        print(" | ".join(cell + " " * (width - _columns(cell)) for cell in line).rstrip())


def _wrap(text: str, width: int) -> list[str]:
    text = printable(text).replace("\n", "\\n")
    return textwrap.wrap(text, width if _columns(text) == len(text) else width // 2)


def _columns(text: str) -> int:
    """A Chinese or Japanese character takes two of a terminal's."""
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
