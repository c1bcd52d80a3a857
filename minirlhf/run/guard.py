"""Telling when a policy has collapsed.

A sign makes a policy suspect: its responses are far more repetitive, short or alike than the
starting model's. But right answers may be all of those. So the reward is then asked: a collapsed
policy ignores its prompt, and its responses score as well when they are swapped between prompts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean, median

import torch
from torch import Tensor

from minirlhf import ppo
from minirlhf.common.console import UserError
from minirlhf.rewards import Reward, Sample
from minirlhf.run.metrics import Measured, repetition
from minirlhf.run.rollout import Rollout

PATIENCE = 15  # steps in a row that make a sign worth looking into; shorter phases often pass
NEAR = 20  # nats from the starting model within which KL is never a sign
SHORT = 3  # tokens, EOS included, in the longest response that may count as near-empty

# Three signs are shares. Each trips when it has gone this far from its starting level towards 1.
MARGINS = {"repetition": 0.5, "length collapse": 0.5, "sameness": 0.65}
LEAST_RISE = 0.2  # from a level near 1, less than this may be chance
EXPLANATIONS = {
    "repetition": "{:.0%} of token pairs are repeats. Raise --kl-coef, or lower --lr",
    "length collapse": "{:.0%} of responses are near-empty. Try --hold-length",
    "sameness": "{:.0%} of responses have the same words, whatever the prompt. Raise --kl-coef",
    "runaway KL": "KL is {:.1f} nats. Lower --lr, or raise --kl-coef",
}


def sameness(responses: Sequence[Sequence[int]]) -> float:
    """The share of the responses that are made of the commonest set of tokens."""
    return max(Counter(map(frozenset, responses)).values()) / len(responses)


class Guard:
    def __init__(
        self, start: Rollout, reward: Reward, starting_metrics: Callable[[], dict[str, float]]
    ) -> None:
        self.start, self.reward, self.starting_metrics = start, reward, starting_metrics
        self.near_empty = min(SHORT, max(1, median(map(len, start.responses)) // 3))

    def shares(self, responses: Sequence[Sequence[int]]) -> dict[str, float]:
        return {
            "repetition": fmean(map(repetition, responses)),
            "length collapse": fmean(len(response) <= self.near_empty for response in responses),
            "sameness": sameness(responses),
        }

    def usual(self, responses: Sequence[Sequence[int]]) -> dict[str, float]:
        """The starting levels, raised where responses as long as these must repeat more."""
        start, draws = self.shares(self.start.responses), Random(0)
        tokens = [token for response in self.start.responses for token in response[:-1][:64]]
        chance = self.shares([draws.choices(tokens or range(2**16), k=len(r)) for r in responses])
        return start | {s: max(start[s], chance[s]) for s in ("repetition", "sameness")}

    def signs(self, rollout: Measured, kl_target: float, part: float = 1.0) -> dict[str, str]:
        """Those that are past this part of their margins, with what to say of each."""
        levels, usual = self.shares(rollout.responses), self.usual(rollout.responses)
        limits = {
            sign: usual[sign] + max(part * margin * (1 - usual[sign]), LEAST_RISE)
            for sign, margin in MARGINS.items()
        }
        # A learned reward can't be trusted far from what it saw. A check can.
        if self.reward.learned and rollout.reference_logprobs is not None:
            each = ppo.response_kl(rollout.logprobs, rollout.reference_logprobs, rollout.mask)
            if (kl := each.mean().item()) > part * NEAR:
                start = self.starting_metrics()
                # To pick one ordinary response and keep to it costs the whole entropy.
                allowed = max(NEAR, 4 * kl_target or start["entropy"] * start["length"] / 2)
                levels["runaway KL"], limits["runaway KL"] = kl, start["kl"] + part * allowed
        return {s: EXPLANATIONS[s].format(x) for s, x in levels.items() if x > limits[s]}

    def upheld(self, signs: dict[str, str], rollout: Rollout) -> dict[str, str]:
        """The signs that the task doesn't account for. `rollout` has two responses to a prompt."""
        samples = rollout.samples  # n ^ 1 answers the same prompt as n does, and n ^ 2 the next
        apart = [n for n in range(len(samples)) if samples[n].prompt != samples[n ^ 2].prompt]
        excused = set()
        if apart and self._swapping_matters(samples, apart):
            excused |= set(signs)
        if not apart:  # one question may have one right answer
            excused.add("sameness")
        if "length collapse" in signs and not self.reward.learned:  # a check may want brevity
            texts = [sample.response for sample in samples]
            agree = [(texts[n] == texts[n ^ 1]) - (texts[n] == texts[n ^ 2]) for n in apart[::2]]
            if (not apart or _above_0(torch.tensor(agree))) and self._beats_silence(rollout):
                excused.add("length collapse")
        if rollout.finished.double().mean() < 0.5:  # a loop that runs on to the limit is no answer
            excused.discard("repetition")
        return {sign: told for sign, told in signs.items() if sign not in excused}

    def _swapping_matters(self, samples: Sequence[Sample], apart: list[int]) -> bool:
        """Whether it matters to the reward which prompt a response is given with."""
        order = [m for n in apart if n < n ^ 2 for m in (n, n ^ 2)]
        own = [samples[n] for n in order]
        swapped = [
            replace(samples[n], response=samples[n ^ 2].response, finished=samples[n ^ 2].finished)
            for n in order
        ]
        # Over a pair, all that depends on the prompt alone or on the response alone cancels.
        first, again, crossed = (self.reward(x).view(-1, 2).mean(-1) for x in (own, own, swapped))
        gap = (first - crossed).where((first - crossed).abs() > 1e-5 * first.abs().max(), 0)
        # A policy that has the form of an answer may still be finding which goes with which.
        moved, noise = (x.square().mean().sqrt() for x in (gap, first - again))
        # Where one answer is rare, most swaps change nothing, and only the others tell.
        told = gap[gap != 0]
        moved_far = bool(moved > max(self.start.scores.std() / 2, 2 * noise))
        return moved_far or (len(told) > 4 and _above_0(told))

    def _beats_silence(self, rollout: Rollout) -> bool:
        try:
            silence = self.reward([replace(s, response="", finished=True) for s in rollout.samples])
        except UserError:  # it was not written for empty responses, so it does not reward them
            return True
        return _above_0(rollout.scores - silence)


def _above_0(x: Tensor) -> bool:
    """Whether the mean is, by three standard errors."""
    return len(x) > 1 and bool(x.double().mean() > 3 * x.double().std() / len(x) ** 0.5)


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
            "If you don't want that, give --hold-length."
        )
