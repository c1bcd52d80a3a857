"""All that a script needs besides the algorithm. docs/scripts.md describes it, and it is stable."""

from collections.abc import Callable, Sequence

from minirlhf import distributed
from minirlhf.common.console import UserError
from minirlhf.common.errors import clear_errors
from minirlhf.common.flags import CHOSEN, flag, parse
from minirlhf.common.settings import RolloutSettings, TrainSettings, learning_rate
from minirlhf.data.dataset import load_queries, load_rows, load_texts
from minirlhf.data.encode import Query
from minirlhf.pretrained import load_tokenizer
from minirlhf.rewards import Reward
from minirlhf.rewards.record import record_training
from minirlhf.run import Run
from minirlhf.run.defaults import suit_answers, suit_reward
from minirlhf.run.evaluation import evaluate
from minirlhf.run.monitor import Monitor
from minirlhf.run.passes import Passes
from minirlhf.run.rollout import Rollout

__all__ = [
    "CHOSEN",
    "Monitor",
    "Passes",
    "Query",
    "Reward",
    "Rollout",
    "RolloutSettings",
    "Run",
    "TrainSettings",
    "UserError",
    "command_line",
    "evaluate",
    "flag",
    "learning_rate",
    "load_queries",
    "load_rows",
    "load_texts",
    "load_tokenizer",
    "record_training",
    "suit_answers",
    "suit_reward",
]


def command_line[C: TrainSettings](
    config: type[C],
    train: Callable[[C, Run], None],
    argv: Sequence[str] | None = None,
    prog: str | None = None,
) -> None:
    """Read the flags and train. A user's mistake ends in one message, with no traceback."""
    with clear_errors():
        distributed.start()  # first, so that the others learn of any mistake on this machine
        cfg = parse(config, argv, train.__globals__.get("__doc__"), prog)
        with Run(cfg) as run:
            train(cfg, run)
        del run  # it holds DDP, which holds the process group
        distributed.finish()
