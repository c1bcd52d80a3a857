"""What a reward is given, and what it must give back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from minirlhf.common.console import UserError, say
from minirlhf.tokenizer.messages import Messages, Prompt, plain_text


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    response: str
    columns: dict[str, Any] = field(default_factory=dict)  # the other fields of the prompt's row
    continues: bool = True  # whether a response goes on from a plain prompt; T5's stands apart
    finished: bool = True  # False for a response that was cut off
    turns: Messages | None = None  # the response as a row gave it, if that was more than text

    @property
    def text(self) -> str:
        """Prompt and response as one, for readers that take no messages."""
        joint = "" if isinstance(self.prompt, str) and self.continues else "\n\n"
        return plain_text(self.prompt) + joint + self.response

    def column(self, name: str) -> Any:
        """The field of that name, in any case, or None."""
        return next((v for k, v in self.columns.items() if k.lower() == name.lower()), None)


class Scorer:
    """Gives one number for each sample."""

    spec = ""
    learned = True  # a model's opinion, which a policy can fool; else a check
    log_odds = False  # whether a score of 0 means an even chance
    sharded = False  # whether every process must call it together, with the same samples
    doubt = ""  # that its training left
    seen = cut = told = 0  # samples; those too long to be read whole; and those told of

    def __call__(self, samples: Sequence[Sample]) -> Any:
        raise NotImplementedError

    def count_cuts(self, cut: Sequence[bool]) -> None:
        """Tell of the first, and again whenever the count has grown tenfold."""
        self.seen, self.cut = self.seen + len(cut), self.cut + sum(cut)
        if self.cut >= 10 * self.told:
            self.tell_cuts()

    def tell_cuts(self) -> None:
        if self.cut > self.told:
            self.told = self.cut
            say(f"{self.cut:,} of {self.seen:,} texts were cut to fit the reward {self.spec}.")


def checked(result: Any, samples: Sequence[Sample], name: str) -> list[float]:
    """One finite number for each sample. A score is never made up."""
    try:
        scores = np.asarray(result.tolist() if isinstance(result, Tensor) else result)
    except TypeError, ValueError, RuntimeError:
        scores = np.asarray(None)
    if scores.dtype.kind not in "biuf" or scores.ndim == 0:
        raise UserError(f"the reward {name} must return a list of numbers, not {repr(result)[:80]}")
    if not scores.size == len(scores) == len(samples):
        raise UserError(f"the reward {name} gave {scores.size} scores for {len(samples)} responses")
    values: list[float] = scores.astype(float).ravel().tolist()
    for value, sample in zip(values, samples, strict=True):
        if not np.isfinite(value):
            what = "NaN" if np.isnan(value) else value
            raise UserError(f"the reward {name} gave {what} for {sample.response[:80]!r}")
    return values
