"""What is logged of a rollout."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from minirlhf import ppo
from minirlhf.common.stats import with_errors
from minirlhf.losses import sequence_logprobs
from minirlhf.run.rollout import Rollout


@dataclass(kw_only=True)
class Measured(Rollout):
    """A scored rollout, with its tokens' log-probs."""

    logprobs: Tensor  # [responses, time]
    reference_logprobs: Tensor | None  # with no reference, there is no KL to tell

    @classmethod
    def by(cls, rollout: Rollout, logp: Tensor, ref_logp: Tensor | None) -> Measured:
        parts = rollout.rows, rollout.samples, rollout.rewards
        ref_logp = None if ref_logp is None else ref_logp.cpu()
        return cls(*parts, logprobs=logp.cpu(), reference_logprobs=ref_logp)

    @property
    def kl(self) -> Tensor | None:
        """[responses]"""
        reference = self.reference_logprobs
        return None if reference is None else ppo.response_kl(self.logprobs, reference, self.mask)

    def metrics(self) -> dict[str, float]:
        sums = self._sums().items()
        return {name: (totals.sum() / counts.sum()).item() for name, (totals, counts) in sums}

    def estimates(self, log_odds: bool = False) -> dict[str, float]:
        """The metrics with their standard errors. A prompt's responses count as one draw."""
        sums = self._sums()
        if log_odds:
            sums["above_0"] = (self.scores > 0).double(), torch.ones(len(self.scores))
        draws = len(self.rows) if len(self.rows) > 1 else len(self.scores)
        return with_errors(
            {
                k: (t.view(draws, -1).sum(-1), c.view(draws, -1).sum(-1))
                for k, (t, c) in sums.items()
            }
        )

    def _sums(self) -> dict[str, tuple[Tensor, Tensor]]:
        lengths = self.mask.sum(-1).double()
        each = dict(self.rewards)
        if (kl := self.kl) is not None:
            each["kl"] = kl
        each |= {
            "length": lengths,
            "eos_rate": self.finished,
            "repetition": torch.tensor(list(map(repetition, self.responses))),
        }
        sums = {name: (x.double(), torch.ones_like(lengths)) for name, x in each.items()}
        # On the policy's own samples, the mean of -log pi estimates its entropy per token.
        surprise = -sequence_logprobs(self.logprobs, self.mask).double()
        return sums | {"entropy": (surprise, lengths)}


def repetition(ids: Sequence[int]) -> float:
    """The share of a response's pairs of adjacent tokens that it has used before."""
    pairs = list(pairwise(ids))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
