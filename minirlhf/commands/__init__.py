"""The `minirlhf` command. A subcommand's module is imported only when it is run."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from minirlhf import __version__
from minirlhf.common.errors import clear_errors

TRAINERS = {
    "sft": "fine-tune on responses or plain text",
    "rm": "train a reward model on preference pairs",
    "dpo": "train a policy on preference pairs",
    "ppo": "train a policy against a reward",
    "grpo": "the same with no critic: GRPO, Dr. GRPO, DAPO, GSPO or RLOO",
}
TOOLS = {
    "sample": "show models' responses side by side, or make preference pairs",
    "score": "score responses, or measure a reward's accuracy on pairs",
    "compare": "tell whether training helped: models against their start, by a reward",
    "init": "make a new tokenizer and an untrained model",
    "serve": "serve a reward over HTTP",
    "report": "draw runs' curves and samples on one HTML page",
    "exact": "write the task whose optimum is known, check a model, or compare losses",
}


def _installed(name: str) -> ModuleType:
    """The script beside this package. `python -m` would find a copy in the working folder first."""
    sys.path.insert(0, home := str(Path(__file__).parents[2]))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(home)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("minirlhf", description="RLHF from scratch on PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, about in (TRAINERS | TOOLS).items():
        commands.add_parser(name, help=about)
    name = parser.parse_args(words[:1]).command

    if name in TRAINERS:
        script = _installed(f"train_{name}")
        script.command_line(script.Config, script.train, words[1:], f"minirlhf {name}")
    else:
        with clear_errors():
            importlib.import_module(f"minirlhf.commands.{name}").main(words[1:])
