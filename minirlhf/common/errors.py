"""From a command's errors to one message and an exit status."""

import importlib
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from minirlhf.common.console import Stop, UserError, printable


def import_extra(module: str, extra: str, use: str) -> Any:
    """A module that only some need, and that `pip install minirlhf[extra]` would have brought."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{use} needs the extra minirlhf[{extra}] ({error}): pip install {package}"
        ) from None


def system_error(error: BaseException | None) -> str | None:
    """What the operating system refused, such as a write to a full disk, if that is the cause.

    torch raises another error after the OSError, and the Rust libraries have theirs as text.
    """
    while error:
        if isinstance(error, OSError) and error.errno:
            return str(error)
        if re.search(r"\(os error \d+\)|Os \{ code: \d+", str(error)):
            return str(error)
        error = error.__context__ if isinstance(error, RuntimeError) else None
    return None


@contextmanager
def clear_errors() -> Iterator[None]:
    """End with one message for what is not a bug. Bugs keep their tracebacks."""
    try:
        yield
        sys.stdout.flush()  # or a full disk would show only as Python exits
    except Stop as stop:
        _leave(f"error: {stop}" if stop.status == 2 else str(stop), stop.status)
    except KeyboardInterrupt:
        _leave("Interrupted.", 130)
    except BrokenPipeError:  # as after `| head`
        with suppress(OSError):
            print("Stopped: a pipe or connection was closed.", file=sys.stderr)
        _flush_or_discard_output()
        sys.exit(141)
    except Exception as error:
        text = str(error) if isinstance(error, RuntimeError) else ""
        if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
            mends = "Lower --micro-batch-tokens or, to train, try --recompute and --lora-rank 16."
            _leave(f"error: out of memory. {mends}", 2)
        if _one_of_several() and "by peer" in text:
            _leave("error: another process of this run has failed: see its message.", 1)
        if cause := system_error(error):
            _flush_or_discard_output()
            _leave(f"error: {cause}", 2)
        raise


def _flush_or_discard_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _leave(message: str, status: int) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # If all have the same error, the first process tells it and torchrun ends the rest now.
        time.sleep(3)
        message = f"rank {os.environ.get('RANK')}: {message}"
    print(printable(message), file=sys.stderr, flush=True)
    if _one_of_several():
        sys.stdout.flush()
        os._exit(status)  # an orderly exit would wait on collectives that can't finish
    sys.exit(status)


def _one_of_several() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"
