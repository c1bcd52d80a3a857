"""From the command line to a script's function, and from its errors to an exit status."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from minirlhf import distributed
from minirlhf.console import Stop, printable
from minirlhf.flags import TrainSettings, parse
from minirlhf.run import Run

C = TypeVar("C", bound=TrainSettings)


def launch(
    config: type[C],
    train: Callable[[C, Run], None],
    argv: Sequence[str] | None = None,
    prog: str | None = None,
) -> None:
    with clear_errors():
        distributed.start()  # first, so that the others learn of any mistake on this machine
        cfg = parse(config, argv, train.__globals__.get("__doc__"), prog)
        with Run(cfg) as run:
            train(cfg, run)
        distributed.finish()


@contextmanager
def clear_errors() -> Iterator[None]:
    """End with one message for what is not a bug. Bugs keep their tracebacks."""
    try:
        yield
    except Stop as stop:
        _leave(f"error: {stop}" if stop.status == 2 else str(stop), stop.status)
    except KeyboardInterrupt:
        _leave("Interrupted.", 130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text:
            _leave("error: out of memory. Lower --micro-batch-tokens, or else --max-length.", 2)
        if distributed.world_size() > 1 and "by peer" in text:
            _leave("error: another process of this run has failed: see its message.", 1)
        raise


def _leave(message: str, status: int) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # If all have the same error, the first process tells it and torchrun ends the rest now.
        time.sleep(3)
        message = f"rank {os.environ.get('RANK')}: {message}"
    print(printable(message), file=sys.stderr, flush=True)
    if distributed.world_size() > 1:
        sys.stdout.flush()
        os._exit(status)  # an orderly exit would wait on collectives that can't finish
    sys.exit(status)
