"""From the command line to a script's function."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from minirlhf import distributed
from minirlhf.errors import clear_errors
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
        del run  # it holds DDP, which holds the process group
        distributed.finish()
