"""BERT's kind of classifier, as a reward: our blocks, with every token seeing its whole row."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from minirlhf.batch import Batch
from minirlhf.model import ModelConfig, Transformer, embedding, norm


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    post_norm: bool = True
    token_types: int = 0  # the segments that it can tell apart
    pooler: str  # "tanh" or "relu": the activation of the layer before its outputs


class Bert(Transformer):
    config: BertConfig

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        if config.token_types:
            self.type_embed = embedding(config.token_types, config.width)
        self.embed_norm = norm(config, config.width)
        self.pooler = nn.Linear(config.width, config.width)
        if config.outputs:
            self.score = nn.Linear(config.width, config.outputs)

    def forward(self, batch: Batch, read: Tensor, types: Tensor | None = None) -> Tensor:
        """`types` is [tokens]: which segment each is in."""
        c, attend = self.config, partial(batch.attention, causal=False)
        x = self.embed(batch.ids) + self.position_embed(batch.positions + c.position_offset)
        if c.token_types:
            x = x + self.type_embed(torch.zeros_like(batch.ids) if types is None else types)
        x = self.embed_norm(x)
        for block in self.blocks:
            x = block(x, None, attend, read if block is self.blocks[-1] else None)
        return x

    def scores(self, batch: Batch, types: Tensor | None = None) -> Tensor:
        """[rows, outputs], read at each row's first token."""
        pooled = self.pooler(self(batch, batch.starts, types))
        return self.score(pooled.tanh() if self.config.pooler == "tanh" else pooled.relu())
