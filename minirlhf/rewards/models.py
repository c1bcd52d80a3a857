"""Rewards from a model with a score head: a reward model, or a classifier's label."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from minirlhf.batch import Batch, Row, fill, pack
from minirlhf.common.console import UserError
from minirlhf.data.encode import fit
from minirlhf.pretrained import labels, load_config, load_tokenizer
from minirlhf.pretrained.bert import Bert, BertConfig
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards.record import recorded
from minirlhf.rewards.sample import Sample, Scorer
from minirlhf.tokenizer import Tokenizer, in_batches
from minirlhf.tokenizer.exchanges import Exchange
from minirlhf.tokenizer.messages import plain_text


@torch.no_grad()
def run_rows(
    loader: Loader, rows: Sequence[Row], function: Callable[[Batch, list[int]], Tensor]
) -> Tensor:
    """`function(batch, its rows' numbers)` over all the rows.

    That is in this process alone, unless models are sharded. Then all must bring the same rows.
    """
    if loader.mesh is not None:
        rows = [replace(row, columns={"number": n}) for n, row in enumerate(rows)]
        return loader.workers.infer(
            lambda batch: function(batch, [row.columns["number"] for row in batch.rows]), rows
        )
    costs = [row.tokens for row in rows]
    groups = fill(range(len(rows)), costs, loader.workers.micro_batch_tokens)
    return torch.cat(
        [function(pack([rows[n] for n in g], loader.workers.device), g) for g in groups]
    )


def scored_rows(tokenizer: Tokenizer, samples: Sequence[Sample]) -> tuple[list[Row], list[bool]]:
    """As in reward training: its template, an EOS and its length limit. Also, which were cut."""
    limit = min(tokenizer.context, recorded(tokenizer.files.config).get("max_length") or 2**62)
    rows, cut = [], []
    for some in in_batches([sample.text for sample in samples]):
        asked = [Exchange(s.prompt, [s.turns or s.response]) for s in samples[some]]
        for prompt, (response,), _ in tokenizer.exchanges(asked, scored=True):
            rows.append(fit(Row(prompt, [response]), limit, scored=True))
            cut.append(len(prompt) + len(response) > limit)
    return rows, cut


def text_ids(
    tokenizer: Tokenizer, samples: Sequence[Sample], pair: bool
) -> tuple[list[list[int]], list[list[int]], list[bool]]:
    """Ids and segments as a classifier's tokenizer gives them, and which texts were cut.

    A single text that is too long loses its start.
    """
    escape, encoder = tokenizer.escape, tokenizer.opening
    encoder.enable_truncation(tokenizer.context, direction="right" if pair else "left")
    most = 64 * tokenizer.context  # characters; the library keeps every pairing of what it cuts off
    ids, types, cut = [], [], []
    for some in in_batches([sample.text for sample in samples]):
        texts = [
            (escape(plain_text(s.prompt)[:most]), escape(s.response[:most]))
            if pair
            else escape(s.text[-most:])
            for s in samples[some]
        ]
        for encoding in encoder.encode_batch_fast(texts):
            ids.append(encoding.ids)
            types.append(encoding.type_ids)
            cut.append(bool(encoding.overflowing))
    return ids, types, cut


class ModelScorer(Scorer):
    def __init__(self, name: str, label: str | None, pair: bool, loader: Loader) -> None:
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
        self.is_reward_model = len(known) == 1 and not pair and not isinstance(config, BertConfig)
        self.log_odds, self.doubt = len(known) > 1, str(recorded(config.source).get("doubt") or "")
        self.pair, self.loader = pair, loader
        self.tokenizer = load_tokenizer(name)
        self.model = loader.load_frozen(name, "scores", f"reward {name}")
        self.sharded = self.model.sharded

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        outputs = self._as_trained(samples) if self.is_reward_model else self._as_text(samples)
        if self.independent:
            return outputs[:, self.label]
        others = [i for i in range(outputs.shape[1]) if i != self.label]
        return outputs[:, self.label] - outputs[:, others].logsumexp(-1)  # log p / (1 - p)

    def _as_trained(self, samples: Sequence[Sample]) -> Tensor:
        rows: list[Row] = []
        limit = self.loader.workers.micro_batch_tokens
        singles, cut = scored_rows(self.tokenizer, samples)
        self.count_cuts(cut)
        for row in singles:
            if rows and rows[-1].prompt == row.prompt and rows[-1].tokens + row.tokens <= limit:
                # The prompt is run once for both.
                row = Row(row.prompt, [*rows.pop().responses, *row.responses])
            rows.append(row)
        return run_rows(self.loader, rows, lambda batch, _: self.model.scores(batch))

    def _as_text(self, samples: Sequence[Sample]) -> Tensor:
        encoded, segments, cut = text_ids(self.tokenizer, samples, self.pair)
        self.count_cuts(cut)
        lines = [ids or [self.tokenizer.eos] for ids in encoded]
        rows = [Row(ids[:-1], [ids[-1:]]) if len(ids) > 1 else Row(ids, [ids]) for ids in lines]

        def scores(batch: Batch, numbers: list[int]) -> Tensor:
            if not isinstance(self.model, Bert) or self.model.config.token_types < 2:
                return self.model.scores(batch)
            types = [kind for n in numbers for kind in segments[n]]
            return self.model.scores(batch, torch.tensor(types, device=batch.ids.device))

        return run_rows(self.loader, rows, scores)
