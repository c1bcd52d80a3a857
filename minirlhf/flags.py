"""Settings are dataclass fields, and each field is a command-line flag of the same name."""

import argparse
import math
import operator
from collections.abc import Sequence
from copy import copy
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from minirlhf import previous
from minirlhf.console import UserError, say

REQUIRED: Any = MISSING
CHOSEN: Any = None  # a default that suits the job, which `Flags.choose` fills in
LORA_RATE = 10  # adapters start from nothing, and want a rate this many times higher
LONGEST_ROW = 32768  # tokens, by default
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


def learning_rate(small: float, large: float | None = None) -> Any:
    """The flag of the peak rate, from the rates that suit 82M weights and 7B."""
    help = f"peak learning rate (default: {small:g} at 82M weights, {large or small:g} at 7B)"
    return flag(CHOSEN, help, at_least=0, rates=(small, large or small))


def default_of(spec: Field[Any]) -> Any:
    return spec.default if spec.default_factory is MISSING else spec.default_factory()


class _Completing(type):
    """`Config(...)` and the command line both pass here, before any default is applied."""

    def __call__(cls: Any, **given: Any) -> Any:
        given = cls.completed(given)
        for spec in fields(cls):
            if spec.init and spec.name not in given and default_of(spec) is REQUIRED:
                raise UserError(f"{option(spec.name)} is required: {spec.metadata.get('help', '')}")
        return super().__call__(**given)


@dataclass(kw_only=True)
class Flags(metaclass=_Completing):
    """Checks each number against its flag's range."""

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if isinstance(value, int) and abs(value) >= 2**64:
                raise UserError(f"{option(spec.name)} is too large: it must fit in 64 bits")
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{option(spec.name)} must be a finite number, not {value}")
            for word, holds in _BOUNDS.items():
                bound = spec.metadata.get(word)
                if bound is not None and value is not None and not holds(value, bound):
                    wanted = f"{word.replace('_', ' ')} {bound}"
                    raise UserError(f"{option(spec.name)} must be {wanted}, not {value}")

    def choose(self, name: str, value: float, why: str) -> None:
        """Fill in a flag that the user left open, and say so."""
        if getattr(self, name) is None:
            setattr(self, name, value)
            switch = option(name if value else f"no_{name}")
            told = switch if isinstance(value, bool) else f"{option(name)} {value:g}"
            say(f"Chose {told}, {why}.")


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


CHAT_HELP = "take each plain prompt as a user's message, through the chat template"
LENGTH_HELP = f"tokens in a prompt and a response (default: the context, up to {LONGEST_ROW:,})"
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
class OptimizerSettings(Flags):
    warmup: float = flag(0.05, "share of the steps in which the rate rises", at_least=0, at_most=1)
    lr_decay: Literal["linear", "cosine", "none"] = flag("linear", "how the rate then falls")
    weight_decay: float = flag(0.0, "AdamW's, on matrices and embeddings", at_least=0)
    adam_eps: float = flag(1e-8, "a gradient well under this barely moves its weight", above=0)
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 turns it off", at_least=0)
    shard_optimizer: bool = flag(
        False, "divide Adam's state between processes, to save memory", on_resume="free"
    )


@dataclass(kw_only=True)
class TrainSettings(OptimizerSettings, Settings):
    """The flags of all four trainers. Each script's Config adds its own."""

    model: str = flag(REQUIRED, "folder or hub name of the starting model", on_resume="model")
    data: list[str] = flag(REQUIRED, "files to train on", on_resume="files")
    columns: list[str] = flag([], "other column names, as in prompt=question chosen=response_j")
    chat: bool = flag(False, CHAT_HELP)
    out: str | None = flag(None, "run folder (default: a new one under runs/)", on_resume="free")
    steps: int | None = flag(None, "steps to train for, in place of --epochs", above=0)
    epochs: float | None = flag(None, "passes over the data (default: 1; up to 3 if few)", above=0)
    batch_size: int = flag(16, "rows in a step, over all processes", above=0)
    lr: float = learning_rate(5e-5, 1e-6)
    max_length: int = flag(CHOSEN, LENGTH_HELP, at_least=2)
    seed: int = flag(0, "fixes the split, the order of rows and all sampling", at_least=0)
    eval_data: list[str] = flag([], "held-out files, in place of a split", on_resume="files")
    eval_fraction: float = flag(
        CHOSEN, "share held out; 0 turns it off (default: suits the file)", at_least=0, below=1
    )
    split: Literal["text", "shuffle"] = flag("text", "by text, all trainers hold out the same rows")
    eval_every: int | None = flag(
        None, "steps between evaluations (default: a quarter of the run)", above=0, on_resume="free"
    )
    save_every: int | None = flag(
        None, "steps between checkpoints (default: 5 minutes)", above=0, on_resume="free"
    )
    log_to: Literal["tensorboard", "wandb"] | None = flag(
        None, "send the metrics there too", on_resume="free"
    )
    resume: bool = flag(False, "go on with the run in --out, with its settings", on_resume="free")
    lora_rank: int = flag(0, "train adapters of this rank, such as 16; 0 trains all", at_least=0)
    recompute: bool = flag(
        False, "recompute each block in the backward pass, to save memory", on_resume="free"
    )
    compile: bool | None = flag(
        None, "use torch.compile (default: if the run is long enough to gain)", on_resume="free"
    )

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """On resuming, what is not given comes from the run, and not from today's defaults."""
        if not given.get("resume"):
            return given
        if not given.get("out"):
            raise UserError("--resume needs --out, the folder of the run to go on with")
        stored, hints = previous.read_config(given["out"]), get_type_hints(cls)
        given = {name: value for name, value in given.items() if value is not None}
        if given.keys() & {"steps", "epochs"}:
            stored |= {"steps": None, "epochs": None}
        for spec in fields(cls):
            if spec.init and spec.name in stored and spec.name not in given:
                value, kind = stored[spec.name], spec.metadata.get("on_resume")
                if kind in ("files", "model", "reward") or spec.name == "reward_tokenizer":
                    value = previous.located(value, stored.get("directory"))
                path = value is not None and Path in (hints[spec.name], *get_args(hints[spec.name]))
                given[spec.name] = Path(value) if path and isinstance(value, str) else value
        return given

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise UserError("--steps and --epochs both set the length of the run: give one")


S = TypeVar("S")
OWN = "settings"
GROUPS = {  # of --help, in order
    "inputs and outputs": "model data prompt columns chat out resume",
    "reward": "reward reward_weights reward_tokenizer reward_timeout judge_question",
    "training": "steps epochs batch_size lr lora_rank",
    OWN: "",  # all that the others don't name
    "optimiser": "warmup lr_decay weight_decay adam_eps max_grad_norm",
    "staying near the starting model": "reference kl_coef kl_target kl_horizon hold_length "
    "ptx_data ptx_coef guard",
    "evaluation and logs": "eval_data eval_fraction split eval_every save_every log_to",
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
        default, help = default_of(spec), spec.metadata.get("help", "")
        if default is REQUIRED:
            help += " (required)"
        elif default not in (None, []):
            help += f" (default: {' '.join(default) if isinstance(default, list) else default})"
        groups[titles.get(spec.name, OWN)].add_argument(
            option(spec.name),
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
