"""Rewards from a model with a score head: a reward model, or a classifier's label."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from minirlhf.batch import Batch, Row, pack
from minirlhf.chat import plain_text
from minirlhf.console import UserError
from minirlhf.data.encode import fit
from minirlhf.pretrained import labels, load_config, load_tokenizer
from minirlhf.rewards.sample import Sample
from minirlhf.runtime import Runtime, fill
from minirlhf.tokenizer import Tokenizer


@torch.no_grad()
def run_rows(
    runtime: Runtime, rows: Sequence[Row], function: Callable[[Batch, list[int]], Tensor]
) -> Tensor:
    """`function(batch, its rows' numbers)` over all the rows, in this process alone."""
    costs = [row.tokens for row in rows]
    groups = fill(range(len(rows)), costs, runtime.micro_batch_tokens)
    return torch.cat([function(pack([rows[n] for n in g], runtime.device), g) for g in groups])


def scored_rows(tokenizer: Tokenizer, samples: Sequence[Sample]) -> list[Row]:
    """Through the encoder of reward training: the model's own template, and always an EOS."""
    prompts = [sample.prompt for sample in samples]
    responses = tokenizer.responses(prompts, [sample.response for sample in samples], scored=True)
    return [
        fit(Row(prompt, [response]), tokenizer.context, scored=True)
        for prompt, response in zip(tokenizer.prompts(prompts), responses, strict=True)
    ]


def text_encodings(tokenizer: Tokenizer, samples: Sequence[Sample], pair: bool) -> list[Any]:
    """As a classifier's tokenizer would. A single text that is too long loses its start."""
    escape = tokenizer.escape
    tokenizer.opening.enable_truncation(tokenizer.context, direction="right" if pair else "left")
    texts = [
        (escape(plain_text(s.prompt)), escape(s.response)) if pair else escape(s.text)
        for s in samples
    ]
    return tokenizer.opening.encode_batch_fast(texts)


class ModelScorer:
    def __init__(self, name: str, label: str | None, pair: bool, runtime: Runtime) -> None:
        config = load_config(name, "scores")
        known = labels(config)
        matches = [i for i, k in enumerate(known) if k == label]
        matches = matches or [i for i, k in enumerate(known) if k.lower() == (label or "").lower()]
        if len(matches) != 1 and (label is not None or len(known) > 1):
            problem = f"has no label {label!r}" if label else "is a classifier"
            raise UserError(f"{name} {problem}: write {name}:LABEL with one of {', '.join(known)}")
        self.label = matches[0] if matches else 0
        # Then each output is already a log-odds, and not one of the inputs of a softmax.
        several = config.source.get("problem_type") == "multi_label_classification"
        self.independent = len(known) == 1 or several
        self.is_reward_model = config.causal and len(known) == 1 and not pair
        self.pair, self.runtime = pair, runtime
        self.tokenizer = load_tokenizer(name)
        self.model = runtime.load_frozen(name, "scores", f"reward {name}")

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        outputs = self._as_trained(samples) if self.is_reward_model else self._as_text(samples)
        if self.independent:
            return outputs[:, self.label]
        others = [i for i in range(outputs.shape[1]) if i != self.label]
        return outputs[:, self.label] - outputs[:, others].logsumexp(-1)  # log p / (1 - p)

    def _as_trained(self, samples: Sequence[Sample]) -> Tensor:
        rows: list[Row] = []
        limit = self.runtime.micro_batch_tokens
        for row in scored_rows(self.tokenizer, samples):
            if rows and rows[-1].prompt == row.prompt and rows[-1].tokens + row.tokens <= limit:
                # The prompt is run once for both.
                row = Row(row.prompt, [*rows.pop().responses, *row.responses])
            rows.append(row)
        return run_rows(self.runtime, rows, lambda batch, _: self.model.scores(batch))

    def _as_text(self, samples: Sequence[Sample]) -> Tensor:
        encodings = text_encodings(self.tokenizer, samples, self.pair)
        lines = [encoding.ids or [self.tokenizer.eos] for encoding in encodings]
        rows = [Row(ids[:-1], [ids[-1:]]) if len(ids) > 1 else Row(ids, [ids]) for ids in lines]

        def scores(batch: Batch, numbers: list[int]) -> Tensor:
            if self.model.config.token_types < 2:
                return self.model.scores(batch)
            types = [kind for n in numbers for kind in encodings[n].type_ids]
            return self.model.scores(batch, torch.tensor(types, device=batch.ids.device))

        return run_rows(self.runtime, rows, scores)
