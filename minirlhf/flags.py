"""Settings are dataclass fields, and each field is a command-line flag of the same name."""

import argparse
import math
import operator
from collections.abc import Sequence
from copy import copy
from dataclasses import MISSING, dataclass, field, fields
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from minirlhf.console import UserError

REQUIRED: Any = MISSING
LORA_RATE = 10
_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def flag(default: Any, help: str, **notes: Any) -> Any:
    """A field with a line of help. The notes may give:

    at_least, above, at_most, below: the range of a number.
    on_resume: "free" if it may change, or "files", "model" or "reward" to compare contents.
    """
    factory: Any = MISSING if default is REQUIRED else lambda: copy(default)
    return field(default_factory=factory, metadata={"help": help, **notes})


def learning_rate(default: float) -> Any:
    """The flag of the peak rate. Adapters start from nothing, and want a higher one."""
    help = f"peak learning rate (default: {default:g}; with LoRA, {LORA_RATE * default:g})"
    return flag(None, help, at_least=0, usual=default)


@dataclass(kw_only=True)
class Flags:
    """Checks each number against its flag's range."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{option(spec.name)} must be a finite number, not {value}")
            for word, holds in _BOUNDS.items():
                bound = spec.metadata.get(word)
                if bound is not None and value is not None and not holds(value, bound):
                    wanted = f"{word.replace('_', ' ')} {bound}"
                    raise UserError(f"{option(spec.name)} must be {wanted}, not {value}")


@dataclass(kw_only=True)
class Settings(Flags):
    """The flags of everything that runs a model."""

    device: str = flag("auto", "auto, cpu, cuda, cuda:N or mps", on_resume="free")
    precision: Literal["auto", "fp32", "bf16"] = flag(
        "auto", "of matrix products; auto takes bf16 if the hardware has it and it suits the model"
    )
    micro_batch_tokens: int | None = flag(
        None,
        "in one pass; changes only memory and time (default: suits model and device)",
        above=0,
        on_resume="free",
    )


REWARD_HELP = "file.py:function, a reward model, CLASSIFIER:LABEL, judge:MODEL, or a server's URL"


@dataclass(kw_only=True)
class RewardSettings(Settings):
    """The flags of everything that takes a reward."""

    reward: list[str] = flag(REQUIRED, REWARD_HELP)
    reward_weights: list[float] = flag([], "one for each --reward (default: 1 each)")
    reward_tokenizer: str | None = flag(None, "for a server that takes input_ids")
    reward_timeout: float = flag(60.0, "seconds to wait for a server", above=0, on_resume="free")
    judge_question: str | None = flag(None, "what a judge is asked, to answer with yes or no")

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = self.reward_weights
        if weights and (len(weights) != len(self.reward) or not all(map(math.isfinite, weights))):
            raise UserError(f"--reward-weights needs {len(self.reward)} finite numbers")


@dataclass(kw_only=True)
class TrainSettings(Settings):
    """The flags of all four trainers. Each script's Config adds its own."""

    model: str = flag(REQUIRED, "folder or hub name of the starting model", on_resume="model")
    data: list[str] = flag(REQUIRED, "files to train on", on_resume="files")
    columns: list[str] = flag([], "other column names, as in prompt=question chosen=response_j")
    out: str | None = flag(None, "run folder (default: a new one under runs/)", on_resume="free")
    steps: int | None = flag(None, "steps to train for, in place of --epochs", above=0)
    epochs: float | None = flag(None, "passes over the data (default: 1)", above=0)
    batch_size: int = flag(16, "rows in a step, over all processes", above=0)
    lr: float = learning_rate(5e-5)
    max_length: int = flag(1024, "tokens in a prompt and its response together", at_least=2)
    seed: int = flag(0, "fixes the split, the order of rows and all sampling", at_least=0)
    eval_data: list[str] = flag([], "held-out files, in place of a split", on_resume="files")
    eval_fraction: float = flag(0.05, "share held out; 0 turns it off", at_least=0, below=1)
    eval_every: int | None = flag(
        None, "steps between evaluations (default: a quarter of the run)", above=0, on_resume="free"
    )
    save_every: int | None = flag(
        None, "steps between checkpoints (default: 5 minutes)", above=0, on_resume="free"
    )
    log_to: Literal["tensorboard", "wandb"] | None = flag(
        None, "send the metrics there too", on_resume="free"
    )
    resume: bool = flag(False, "go on with the run in --out", on_resume="free")
    lora_rank: int = flag(0, "train adapters of this rank, such as 16; 0 trains all", at_least=0)
    recompute: bool = flag(
        False, "recompute each block in the backward pass, to save memory", on_resume="free"
    )
    shard_optimizer: bool = flag(
        False, "divide Adam's state between processes, to save memory", on_resume="free"
    )
    compile: bool | None = flag(
        None, "use torch.compile (default: if the run is long enough to gain)", on_resume="free"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is None:
            usual = next(spec for spec in fields(self) if spec.name == "lr").metadata["usual"]
            self.lr = usual * (LORA_RATE if self.lora_rank else 1)
        if self.steps and self.epochs:
            raise UserError("--steps and --epochs both set the length of the run: give one")
        if self.resume and not self.out:
            raise UserError("--resume needs --out, the folder of the run to go on with")


S = TypeVar("S")
OWN = "settings"
GROUPS = {  # of --help, in order
    "inputs and outputs": "model data prompt columns out resume",
    "reward": "reward reward_weights reward_tokenizer reward_timeout judge_question",
    "training": "steps epochs batch_size lr lora_rank",
    OWN: "",  # all that the others don't name
    "staying near the starting model": "kl_coef kl_target kl_horizon ptx_data ptx_coef guard",
    "evaluation and logs": "eval_data eval_fraction eval_every save_every log_to",
    "speed and memory": "device precision compile micro_batch_tokens recompute shard_optimizer",
}


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(settings: type[S], argv: Sequence[str] | None, about: str | None, prog: str | None) -> S:
    """Build the dataclass from command-line words."""
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s [flags]",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # defaults stay in the dataclass
        allow_abbrev=False,
    )
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    titles = {name: title for title, names in GROUPS.items() for name in names.split()}
    hints = get_type_hints(settings)
    for spec in fields(settings):  # type: ignore[arg-type]
        default = spec.default if spec.default_factory is MISSING else spec.default_factory()
        help = spec.metadata.get("help", "")
        if default is REQUIRED:
            help += " (required)"
        elif default not in (None, []):
            help += f" (default: {' '.join(default) if isinstance(default, list) else default})"
        groups[titles.get(spec.name, OWN)].add_argument(
            option(spec.name),
            required=default is REQUIRED,
            help=help.replace("%", "%%"),
            **_argument_kind(hints[spec.name]),
        )
    return settings(**vars(parser.parse_args(argv)))


def _argument_kind(hint: Any) -> dict[str, Any]:
    if get_origin(hint) in (Union, UnionType):  # X | None
        hint = get_args(hint)[0]
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(hint) is Literal:
        return {"choices": get_args(hint)}
    if get_origin(hint) is list:
        return {"nargs": "+", "action": "extend", **_argument_kind(get_args(hint)[0])}
    return {"type": hint, "metavar": {int: "N", float: "X"}.get(hint, "TEXT")}
