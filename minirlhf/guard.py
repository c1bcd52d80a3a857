"""Telling when a policy has collapsed.

Each sign is judged against the starting policy's own level. A four-letter alphabet repeats itself
from the start, and one-word answers are short from the start, so neither is flagged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median

from minirlhf.batch import Row
from minirlhf.console import say
from minirlhf.rollout import Rollout

PATIENCE = 5  # steps in a row that make a sign lasting
SHORT = 3  # tokens, EOS included, in the longest response that may count as near-empty

# Three signs are shares. Each trips when it has gone this far from its starting level towards 1.
MARGINS = {"repetition": 0.5, "length collapse": 0.5, "sameness": 0.7}
EXPLANATIONS = {
    "repetition": "{:.0%} of token pairs are repeats. Raise --kl-coef, or lower --lr",
    "length collapse": "{:.0%} of responses are near-empty. Add a --length-bonus",
    "sameness": "responses to different prompts share {:.0%} of their text. Lower --kl-target",
    "runaway KL": "KL is {:.1f} nats. Lower --lr, or raise --kl-coef",
}


def sameness(rows: Sequence[Row]) -> float:
    """The mean overlap of token pairs between responses to different prompts.

    Short answers don't count, since many prompts may rightly have the same one.
    """
    texts = [
        (row.prompt, set(pairwise(r))) for row in rows for r in row.responses[:1] if len(r) > SHORT
    ]
    overlaps = [len(a & b) / len(a | b) for (p, a), (q, b) in pairwise(texts) if p != q]
    return sum(overlaps) / max(1, len(rows) - 1)


@dataclass
class Guard:
    start_length: float  # the starting policy's median
    kl_limit: float  # past this, KL has run away
    kl_budget: float  # within this, a policy may be kept as the best
    start: dict[str, float] = field(default_factory=dict)
    streaks: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_start(cls, rollout: Rollout, kl_target: float) -> "Guard":
        metrics = rollout.metrics()
        # A policy that picks one ordinary response and keeps to it has a KL of the whole entropy.
        limit = max(20, 4 * kl_target or metrics["entropy"] * metrics["length"] / 2)
        guard = cls(median(map(len, rollout.responses)), limit, 1.5 * kl_target or limit / 2)
        guard.start = guard.signs(rollout)
        return guard

    def signs(self, rollout: Rollout) -> dict[str, float]:
        metrics = rollout.metrics()
        empty = min(SHORT, max(1, self.start_length // 3))
        return {
            "repetition": metrics["repetition"],
            "length collapse": fmean(len(response) <= empty for response in rollout.responses),
            "sameness": sameness(rollout.rows),
            "runaway KL": metrics["kl"],
        }

    def tripped(self, rollout: Rollout, share: float = 1.0) -> dict[str, str]:
        """The signs that are past this share of their margins, with what to say of each."""
        limits = {s: self.start[s] + share * m * (1 - self.start[s]) for s, m in MARGINS.items()}
        limits["runaway KL"] = self.kl_limit
        signs = self.signs(rollout).items()
        return {s: EXPLANATIONS[s].format(level) for s, level in signs if level > limits[s]}

    def healthy(self, rollout: Rollout) -> bool:
        """Fit to keep as the best: within the KL budget, and not a third of the way to tripping."""
        return rollout.metrics()["kl"] <= self.kl_budget and not self.tripped(rollout, share=1 / 3)

    def watch(self, rollout: Rollout) -> dict[str, str]:
        """Call every step. Once any sign has lasted, returns all that are tripped."""
        tripped = self.tripped(rollout)
        self.streaks = {sign: self.streaks.get(sign, 0) + 1 for sign in tripped}
        return tripped if max(self.streaks.values(), default=0) >= PATIENCE else {}


@dataclass
class LengthWatch:
    """Shrinking, fluent responses may be what the user wants, so this only tells."""

    told: float  # the median length at the start, or when it last spoke
    streak: int = 0

    def watch(self, rollout: Rollout) -> None:
        length = median(map(len, rollout.responses))
        self.streak = self.streak + 1 if length <= self.told / 2 else 0
        if self.streak == 2:
            say(
                f"The median response length has halved, from {self.told:g} tokens to {length:g}. "
                "If you don't want that, a --length-bonus such as 0.1 holds it."
            )
            self.told, self.streak = length, 0
