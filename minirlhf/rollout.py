"""A batch of sampled responses, with all that PPO knows about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from torch import Tensor

from minirlhf import ppo
from minirlhf.batch import Row
from minirlhf.data.encode import Query
from minirlhf.rewards import Sample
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
        return {name: scores.mean().item() for name, scores in self.rewards.items()} | {
            "kl": self.kl,
            # On the policy's own samples, the mean of -log pi estimates its entropy per token.
            "entropy": -ppo.masked_mean(self.logprobs, self.mask).item(),
            "length": fmean(map(len, self.responses)),
            "eos_rate": self.finished.double().mean().item(),
            "repetition": fmean(map(repetition, self.responses)),
        }


def as_text(queries: Sequence[Query], rows: Sequence[Row], tokenizer: Tokenizer) -> list[Sample]:
    return [
        Sample(r.prompt, tokenizer.decode(response, r.prompt), r.columns, tokenizer.continues)
        for r, row in zip((query.record for query in queries), rows, strict=True)
        for response in row.responses
    ]


def repetition(ids: Sequence[int]) -> float:
    """The share of a response's pairs of adjacent tokens that it has used before."""
    pairs = list(pairwise(ids))
    return 1 - len(set(pairs)) / len(pairs) if pairs else 0.0
