"""What training leaves in a reward model's config.json, for whoever scores with it."""

import math
from typing import Any

from minirlhf.common.console import say
from minirlhf.common.stats import shown
from minirlhf.model import Transformer

KEY = "minirlhf"


def record_training(model: Transformer, max_length: int, held_out: dict[str, float]) -> None:
    """Keep the length that rows were cut to, and tell and keep any doubt about the model."""
    if doubt := doubt_about(held_out):
        say(f"Warning: this reward model {doubt}")
    model.config.source[KEY] = {"max_length": max_length, "doubt": doubt}


def recorded(config: dict[str, Any]) -> dict[str, Any]:
    record = config.get(KEY)
    return record if isinstance(record, dict) else {}


def doubt_about(held_out: dict[str, float]) -> str:
    """It must beat a coin by two standard errors, and a rule that sees only lengths by one."""
    if not {"accuracy", "length_accuracy"} <= held_out.keys():
        return ""
    accuracy, error = held_out["accuracy"], held_out.get("accuracy_error", math.inf)
    longer, told = held_out["length_accuracy"], shown(held_out, "accuracy", ".0%")
    if accuracy - 2 * error <= 0.5:
        return (
            f"is not shown to be better than chance: it gets {told} of held-out pairs. "
            "Train it on more pairs, or for more --epochs."
        )
    if accuracy - error <= max(longer, 1 - longer):
        which = "longer" if longer > 0.5 else "shorter"
        return (
            f"is not shown to be better than length: it gets {told} of held-out pairs, and the "
            f"{which} response wins {max(longer, 1 - longer):.0%}. "
            "Train it on more pairs of like length."
        )
    return ""
