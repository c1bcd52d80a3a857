"""A batch of sampled responses: as ids for the policy, and as text for the reward."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice

import torch
from torch import Tensor

from minirlhf.batch import Row, trained_mask
from minirlhf.common.comparison import Outcomes
from minirlhf.data.encode import Query
from minirlhf.rewards import Sample
from minirlhf.tokenizer import Tokenizer


@dataclass
class Rollout:
    """Its tensors have a line for each response, in the rows' order, and are on the CPU."""

    rows: list[Row]  # each prompt with its responses, exactly as they were sampled
    samples: list[Sample]  # the same as text
    rewards: dict[str, Tensor] = field(default_factory=dict)  # "reward" and its parts, once scored

    @classmethod
    def of(cls, queries: Sequence[Query], rows: Sequence[Row], tokenizer: Tokenizer) -> Rollout:
        """From the prompts, and a row of responses to each."""
        answered = [(query.record, row) for query, row in zip(queries, rows, strict=True)]
        samples = [
            Sample(
                record.prompt,
                tokenizer.decode(response, record.prompt),
                record.columns,
                tokenizer.continues,
                finished=response[-1] in tokenizer.stop_ids or bool(tokenizer.ended(response)),
            )
            for record, row in answered
            for response in row.responses
        ]
        return cls([replace(row, columns=record.columns) for record, row in answered], samples)

    @property
    def responses(self) -> list[Sequence[int]]:
        return [response for row in self.rows for response in row.responses]

    @property
    def mask(self) -> Tensor:
        """[responses, time]: True on the tokens that are trained, as in every batch of the rows."""
        return trained_mask(self.rows)

    @property
    def finished(self) -> Tensor:
        """True for a response that ended by itself."""
        return torch.tensor([sample.finished for sample in self.samples], dtype=torch.bool)

    @property
    def scores(self) -> Tensor:
        return self.rewards["reward"]

    def outcomes(self, kl: Tensor | None) -> Outcomes:
        """What a comparison needs of it, once scored. A checkpoint can hold plain lists."""
        return {
            "reward": self.scores.tolist(),
            "length": [len(response) for response in self.responses],
            "characters": [len(sample.response) for sample in self.samples],
            "eos_rate": self.finished.double().tolist(),
        } | ({} if kl is None else {"kl": kl.tolist()})

    def filter(self, keep: Tensor | Sequence[bool]) -> Rollout:
        """The responses for which `keep` is True. A row that is left with none is dropped."""
        keep = torch.as_tensor(keep, device="cpu")
        if keep.dtype != torch.bool or keep.shape != (len(self.samples),):
            raise ValueError(f"give True or False for each of the {len(self.samples)} responses")
        rows, flags = [], iter(keep.tolist())
        for row in self.rows:
            if any(own := list(islice(flags, len(row.responses)))):
                marks = row.trained and list(compress(row.trained, own))
                rows.append(Row(row.prompt, list(compress(row.responses, own)), marks, row.columns))
        rewards = {name: scores[keep] for name, scores in self.rewards.items()}
        return Rollout(rows, list(compress(self.samples, keep.tolist())), rewards)

    def __add__(self, other: Rollout) -> Rollout:
        if not self.rows or not other.rows:
            return self if self.rows else other
        if self.rewards.keys() != other.rewards.keys():
            raise ValueError("to join two rollouts, score both or neither")
        rewards = {name: torch.cat([x, other.rewards[name]]) for name, x in self.rewards.items()}
        return Rollout(self.rows + other.rows, self.samples + other.samples, rewards)
