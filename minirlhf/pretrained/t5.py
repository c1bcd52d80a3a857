"""T5 and FLAN-T5 (Raffel et al. 2020), behind the same methods as the decoder.

The encoder reads a row's prompt, once. The decoder reads a start token and then each response, so
its own packed batch is the caller's with every prompt shrunk to that one token:

    caller's   p0 p1 p2 a0 a1 b0 b1        encoder's   p0 p1 p2        decoder's   S a0 a1 b0 b1

There are no position embeddings. Each head adds to its attention scores a learned bias, which
depends on how far apart the two tokens are.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minirlhf import sampler
from minirlhf.batch import Batch, Row, pack
from minirlhf.kernels.attention import PackedAttention
from minirlhf.kernels.cache import Cache, Step, Text
from minirlhf.kernels.compiling import region
from minirlhf.kernels.cuda import integers
from minirlhf.model import Block, Linear, ModelConfig, Transformer, embedding, norm

# (layer, q, k, v) and (layer, q) -> [tokens, heads, head_dim]
SelfAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
CrossAttention = Callable[[int, Tensor], Tensor]


def biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attention with T5's unscaled scores.

    Written out, since PyTorch picks another kernel for a bias that is trained, and the policy would
    then round unlike its reference.
    """
    return (q @ k.mT).add_(bias).softmax(-1) @ v


class DecoderBlock(Block):
    """A block that also attends to the prompt, between its own attention and its MLP."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        inner = config.heads * config.head_dim
        self.cross_norm = norm(config, config.width)
        self.cross_q = Linear(config.width, inner, bias=False)
        self.cross_kv = Linear(config.width, 2 * inner, bias=False)
        self.cross_out = Linear(inner, config.width, bias=False)

    def forward(  # type: ignore[override]
        self, x: Tensor, own: Callable[..., Tensor], cross: Callable[[Tensor], Tensor]
    ) -> Tensor:
        x, q = self.before_cross(x, own(*self.queries_keys_values(x, None)).flatten(1))
        return self.after_cross(x, cross(q).flatten(1))

    def memory(self, encoded: Tensor) -> Tensor:
        """The prompt's keys and values, [tokens, 2, heads, head_dim]."""
        return self.cross_kv(encoded).unflatten(-1, (2, self.config.heads, -1))

    @region
    def before_cross(self, x: Tensor, mixed: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.out(mixed)
        return x, self.cross_q(self.cross_norm(x)).unflatten(-1, (self.config.heads, -1))

    @region
    def after_cross(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.cross_out(mixed)
        return x + self.mlp(self.mlp_norm(x))


class T5(Transformer):
    causal = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        c, source = config, config.source
        del self.position_embed
        self.blocks = nn.ModuleList(DecoderBlock(c) for _ in range(c.layers))
        self.encoder = nn.ModuleList(Block(c) for _ in range(source["num_layers"]))
        self.encoder_norm = norm(c, c.width)
        buckets = source.get("relative_attention_num_buckets", 32)
        self.encoder_bias = embedding(buckets, c.heads)
        self.decoder_bias = embedding(buckets, c.heads)
        self.start_id = source.get("decoder_start_token_id") or 0
        # The first T5s shrink their last states. Noted in the source, so that an export says so.
        shrunk = source.setdefault("scale_decoder_outputs", source.get("tie_word_embeddings", True))
        self.output_scale = c.width**-0.5 if shrunk else 1.0

    def forward(self, batch: Batch, read: Tensor) -> Tensor:
        """`read` may name response tokens, and each prompt's last, which stands for the start."""
        layout = batch.attention.layout
        rows = [Row([0], [[0] * n for n in responses]) for _, *responses in layout]
        positions, attention = self.lay_out(rows)
        # For each of the caller's tokens, its place in the decoder's batch.
        steps = np.concatenate([[1] + [0] * (p - 1) + [1] * sum(rest) for p, *rest in layout])
        places = integers(steps.cumsum() - 1, self.device)
        ids = batch.ids[integers(np.flatnonzero(steps), self.device)]
        ids = ids.masked_fill(positions == 0, self.start_id)

        lengths = [prompt for prompt, *_ in layout]
        in_prompt = np.concatenate([[1] * p + [0] * sum(rest) for p, *rest in layout])
        encoded = self.encode(batch.ids[integers(np.flatnonzero(in_prompt), self.device)], lengths)
        masks = self.biases(attention, causal=True)

        def cross(layer: int, q: Tensor) -> Tensor:
            memory = self.blocks[layer].memory(encoded).split(lengths)  # type: ignore[operator]
            mixed = []
            for queries, prompt in zip(q.split([row.tokens for row in rows]), memory, strict=True):
                k, v = prompt.permute(1, 2, 0, 3)[:, None]  # each [1, heads, tokens, head_dim]
                one = F.scaled_dot_product_attention(queries.transpose(0, 1)[None], k, v, scale=1)
                mixed.append(one[0].transpose(0, 1))
            return torch.cat(mixed)

        def own(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attention.by_span(biased, q, k, v, masks)

        return self.decode(ids, own, cross).index_select(0, places[read])

    def encode(self, ids: Tensor, lengths: list[int]) -> Tensor:
        """The states of prompts that lie end to end, [tokens, width]."""
        _, attention = self.lay_out([Row([0] * n) for n in lengths])
        masks = self.biases(attention, causal=False)

        def attend(q: Tensor, k: Tensor, v: Tensor, window: None) -> Tensor:
            return attention.by_span(biased, q, k, v, masks)

        x = self.embed(ids)
        for block in self.encoder:
            x = self.call(block, x, None, attend, None)
        return self.encoder_norm(x)

    def decode(self, ids: Tensor, own: SelfAttention, cross: CrossAttention) -> Tensor:
        x = self.embed(ids)
        for layer, block in enumerate(self.blocks):
            x = self.call(block, x, partial(own, layer), partial(cross, layer))
        return self.final_norm(x) * self.output_scale

    def lay_out(self, rows: list[Row]) -> tuple[Tensor, PackedAttention]:
        """Positions, and spans that are short on any device, since their scores are all kept."""
        batch = pack(rows, self.device)
        return batch.positions, PackedAttention(batch.attention.layout, batch.positions, limit=128)

    def biases(self, attention: PackedAttention, causal: bool) -> list[Tensor]:
        """For each span, [1, heads, queries, keys] to add to its scores, in every layer."""
        biases = []
        for span in attention.spans:
            keys = torch.cat([attention.places[i] for i in span.sees])[:, 2]
            bias = self.bias(attention.places[span.sees[-1]][:, 2, None] - keys, causal)
            biases.append(bias.masked_fill(~attention.visible(span, causal, None), -math.inf)[None])
        return biases

    def bias(self, age: Tensor, causal: bool) -> Tensor:
        """[heads, ...] for how far back each key lies. Far keys share ever wider buckets."""
        table = (self.decoder_bias if causal else self.encoder_bias).weight
        buckets = len(table) if causal else len(table) // 2  # the other half is for keys ahead
        exact, farthest = (
            buckets // 2,
            self.config.source.get("relative_attention_max_distance", 128),
        )
        distance = age.abs()
        far = (distance.clamp(min=exact) / exact).log() / math.log(farthest / exact)
        far = (exact + (far * (buckets - exact)).long()).clamp(max=buckets - 1)
        bucket = distance.where(distance < exact, far) + (0 if causal else buckets * (age < 0))
        return F.embedding(bucket, table).movedim(-1, 0).contiguous().to(self.dtype)


@sampler.prefill.register
def prefill(model: T5, cache: Cache, start: Text, prompts: Sequence[Sequence[int]]) -> list[Text]:
    """A prompt's keys and values for cross-attention take the positions before 0."""
    lengths = [len(prompt) for prompt in prompts]
    texts = [Text(model.start_id, length=-n) for n in lengths]
    slots = cache.reserve(texts, lengths)
    encoded = model.encode(integers(np.concatenate(prompts), model.device), lengths)
    for layer, block in enumerate(model.blocks):
        cache.write(layer, slots, *block.memory(encoded).unbind(1))  # type: ignore[operator]
    return texts


@sampler.decode.register
def decode(model: T5, run: Step, ids: Tensor) -> Tensor:
    heads, in_prompt = model.config.heads, run.age > run.positions[:, None]
    bias = model.bias(run.age, causal=True).transpose(0, 1)  # [rows, heads, slots]
    read_own = run.reader((run.age >= 0) & ~in_prompt, heads, scale=1, bias=bias)

    def own(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        run.cache.write(layer, run.slots, k, v)
        return read_own(layer, q)

    return model.decode(ids, own, run.reader(in_prompt, heads, scale=1))
