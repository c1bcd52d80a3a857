"""A batch of sampled responses, with all that PPO knows about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from minirlhf import ppo
from minirlhf.batch import Row
from minirlhf.data.encode import Query
from minirlhf.losses import sequence_logprobs
from minirlhf.rewards import Sample
from minirlhf.stats import Sums, with_errors
from minirlhf.tokenizer import Tokenizer


@dataclass
class Rollout:
    rows: list[Row]  # each prompt with its responses, exactly as they were sampled
    samples: list[Sample]  # [responses]: the same as text
    rewards: dict[str, Tensor]  # [responses]: "reward", and any parts of it; float64, on the CPU
    finished: Tensor  # [responses]: True if it ended by itself; on the CPU
    mask: Tensor  # [responses, time], as are the rest
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor

    @property
    def scores(self) -> Tensor:
        return self.rewards["reward"]

    @property
    def responses(self) -> list[Sequence[int]]:
        return [response for row in self.rows for response in row.responses]

    @property
    def kl(self) -> float:
        return ppo.response_kl(self.logprobs, self.reference_logprobs, self.mask).mean().item()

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

    def _sums(self) -> dict[str, Sums]:
        lengths = self.mask.sum(-1).cpu().double()
        each = self.rewards | {
            "kl": ppo.response_kl(self.logprobs, self.reference_logprobs, self.mask),
            "length": lengths,
            "eos_rate": self.finished,
            "repetition": torch.tensor(list(map(repetition, self.responses))),
        }
        sums = {name: (x.cpu().double(), torch.ones_like(lengths)) for name, x in each.items()}
        # On the policy's own samples, the mean of -log pi estimates its entropy per token.
        surprise = -sequence_logprobs(self.logprobs, self.mask).cpu().double()
        return sums | {"entropy": (surprise, lengths)}


def as_text(queries: Sequence[Query], rows: Sequence[Row], tokenizer: Tokenizer) -> list[Sample]:
    return [
        Sample(
            record.prompt,
            tokenizer.decode(response, record.prompt),
            record.columns,
            tokenizer.continues,
            finished=response[-1] in tokenizer.stop_ids,
        )
        for record, row in zip((query.record for query in queries), rows, strict=True)
        for response in row.responses
    ]


def repetition(ids: Sequence[int]) -> float:
    """The share of a response's pairs of adjacent tokens that it has used before."""
    pairs = list(pairwise(ids))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
