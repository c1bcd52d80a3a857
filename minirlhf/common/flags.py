"""Settings are dataclass fields, and each field is a command-line flag of the same name."""

import argparse
import math
import operator
from collections.abc import Sequence
from copy import copy
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from minirlhf.common.console import UserError, say

REQUIRED: Any = MISSING
CHOSEN: Any = None  # a default that suits the job, which `Flags.choose` fills in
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


OWN = "settings"
GROUPS = {  # of --help, in order
    "inputs and outputs": "model data prompt columns chat chat_template out resume",
    "reward": "reward reward_weights reward_tokenizer reward_timeout judge_question",
    "training": "steps epochs batch_size lr critic_lr train_layers lora_rank lora_stop_rows",
    OWN: "",  # all that the others don't name
    "optimiser": "warmup lr_decay weight_decay adam_eps adam_beta2 max_grad_norm",
    "staying near the starting model": "reference kl_coef kl_target kl_horizon kl_spring "
    "hold_length ptx_data ptx_coef guard",
    "evaluation and logs": "eval_data eval_fraction split eval_every save_every log_to",
    "speed and memory": "device precision compile micro_batch_tokens recompute shard_optimizer "
    "shard_model memory_gb",
}


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse[S](
    settings: type[S], argv: Sequence[str] | None, about: str | None, prog: str | None
) -> S:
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
            shown = " ".join(map(str, default)) if isinstance(default, list) else default
            help += f" (default: {shown})"
        groups[titles.get(spec.name, OWN)].add_argument(
            option(spec.name),
            help=help.replace("%", "%%"),
            **_argument_kind(hints[spec.name]),
        )
    return settings(**vars(parser.parse_args(argv)))


def _argument_kind(hint: Any) -> dict[str, Any]:
    if get_origin(hint) is Union:  # X | None
        hint = get_args(hint)[0]
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(hint) is Literal:
        return {"choices": get_args(hint)}
    if get_origin(hint) is list:
        return {"nargs": "+", "action": "extend", **_argument_kind(get_args(hint)[0])}
    return {"type": hint, "metavar": {int: "N", float: "X"}.get(hint, "TEXT")}
