"""Telling when a policy has collapsed.

Each sign is judged against the starting policy's own level. A four-letter alphabet repeats itself
from the start, and one-word answers are short from the start, so neither is flagged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from random import Random
from statistics import fmean, median

from minirlhf.batch import Row
from minirlhf.rollout import Rollout, repetition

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

    Short answers count as none, since many prompts may rightly have the same one.
    """
    overlaps = []
    for row, other in pairwise(rows):
        if row.prompt != other.prompt:
            a, b = (set(pairwise(r.responses[0])) for r in (row, other))
            long = min(len(r.responses[0]) for r in (row, other)) > SHORT
            overlaps.append(len(a & b) / len(a | b) if long else 0.0)
    return fmean(overlaps or [0.0])


@dataclass
class Guard:
    start_length: float  # the starting policy's median
    start_tokens: list[int]  # some of what it sampled
    kl_limit: float  # past this, KL has run away
    kl_budget: float  # within this, a policy may be kept as the best
    start: dict[str, float] = field(default_factory=dict)
    streaks: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_start(cls, rollout: Rollout, kl_target: float) -> "Guard":
        metrics = rollout.metrics()
        tokens = [token for response in rollout.responses for token in response[:-1][:64]]
        # A policy that picks one ordinary response and keeps to it has a KL of the whole entropy.
        limit = max(20, 4 * kl_target or metrics["entropy"] * metrics["length"] / 2)
        length = median(map(len, rollout.responses))
        guard = cls(length, tokens, kl_limit=limit, kl_budget=1.5 * kl_target or limit / 2)
        guard.start = guard.shares(rollout.rows)
        return guard

    def shares(self, rows: Sequence[Row]) -> dict[str, float]:
        responses = [response for row in rows for response in row.responses]
        empty = min(SHORT, max(1, self.start_length // 3))
        return {
            "repetition": fmean(map(repetition, responses)),
            "length collapse": fmean(len(response) <= empty for response in responses),
            "sameness": sameness(rows),
        }

    def usual(self, rows: Sequence[Row]) -> dict[str, float]:
        """The starting levels, raised where responses as long as these must repeat more."""
        draw = partial(Random(0).choices, self.start_tokens or range(2**16))
        chance = self.shares([Row(r.prompt, [draw(k=len(r.responses[0]))]) for r in rows])
        return self.start | {s: max(self.start[s], chance[s]) for s in ("repetition", "sameness")}

    def tripped(self, rollout: Rollout, part: float = 1.0) -> dict[str, str]:
        """The signs that are past this part of their margins, with what to say of each."""
        usual = self.usual(rollout.rows)
        limits = {s: usual[s] + part * margin * (1 - usual[s]) for s, margin in MARGINS.items()}
        limits["runaway KL"] = self.kl_limit
        levels = self.shares(rollout.rows) | {"runaway KL": rollout.kl}
        return {s: EXPLANATIONS[s].format(x) for s, x in levels.items() if x > limits[s]}

    def healthy(self, rollout: Rollout) -> bool:
        """Fit to keep as the best: within the KL budget, and not a third of the way to tripping."""
        return rollout.kl <= self.kl_budget and not self.tripped(rollout, part=1 / 3)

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

    def watch(self, rollout: Rollout) -> str | None:
        """What to tell the user, if anything."""
        length = median(map(len, rollout.responses))
        self.streak = self.streak + 1 if length <= self.told / 2 else 0
        if self.streak < 2:
            return None
        before, self.told, self.streak = self.told, length, 0
        return (
            f"The median response length has halved, from {before:g} tokens to {length:g}. "
            "If you don't want that, a --length-bonus such as 0.1 holds it."
        )
