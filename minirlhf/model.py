"""One transformer. Its config says which family it is: GPT-2, OPT, Llama and the rest.

Tokens are one flat [tokens, width] tensor throughout, and only attention lets them meet:

    attention(q, k, v) = softmax(q k^T / sqrt(head_dim) + mask) v        for each head

The mask is 0 where a token may look: at itself and the earlier tokens of its sequence, as far back
as the layer's window. Elsewhere it is -inf. The caller knows the sequences and so brings this
function, and the same blocks run a packed batch (batch.py) or one step of decoding (sampler.py).

Trained weights, norms, embeddings and the residual stream are fp32. Only matrix products and
attention run in the model's `dtype`. There is no dropout.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minirlhf.batch import Batch
from minirlhf.kernels.compiling import region
from minirlhf.kernels.linear import linear
from minirlhf.kernels.shards import whole

# (q, k, v, window) -> each token's mix of values, [tokens, heads, head_dim]
Attention = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
Rope = tuple[Tensor, Tensor] | None  # the cosines and sines of each token's angles

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The defaults are GPT-2's."""

    vocab_size: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int  # fewer than `heads` where queries share keys and values
    head_dim: int
    mlp_width: int
    embed_width: int  # OPT-350m's is narrower than `width`

    activation: str = "gelu_tanh"
    gated: bool = False  # the MLP is down(activation(gate x) * up x)
    rms_norm: bool = False
    norm_eps: float = 1e-5
    post_norm: bool = False  # norm(x + f(x)), in place of x + f(norm(x)) and a final norm
    parallel: bool = False  # attention and MLP both read the block's input
    qk_norm: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    windows: tuple[int | None, ...] = ()  # for each layer, how far back it sees

    rope: tuple[float, ...] = ()  # radians per position for each pair of channels; () = learned
    position_offset: int = 0  # OPT leaves the first two learned positions unused

    outputs: int = 0  # 0 for a language model; else scores per sequence
    tied: bool = True  # the language model's head is its embedding

    source: dict[str, Any] = field(default_factory=dict, compare=False)  # config.json, for export


class Linear(nn.Module):
    """A linear layer that multiplies in `dtype`, however and wherever its matrix is stored."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.dtype = torch.float32

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return linear(x.to(self.dtype), self.weight.to(x.device, self.dtype), bias)


def embedding(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


def norm(config: ModelConfig, width: int) -> nn.Module:
    return (nn.RMSNorm if config.rms_norm else nn.LayerNorm)(width, eps=config.norm_eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: turn channels i and i + n by the i-th of n angles. Any further channels pass."""
    n = cos.shape[-1]
    a, b, rest = x.split([n, n, x.shape[-1] - 2 * n], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, window: int | None = None) -> None:
        super().__init__()
        self.config, self.window = (c := config), window
        self.attention_norm = norm(c, c.width)
        self.qkv = Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_dim, c.qkv_bias)
        if c.qk_norm:
            self.q_norm, self.k_norm = norm(c, c.head_dim), norm(c, c.head_dim)
        self.out = Linear(c.heads * c.head_dim, c.width, c.out_bias)
        self.mlp_norm = norm(c, c.width)
        self.up = Linear(c.width, c.mlp_width * (2 if c.gated else 1), c.mlp_bias)
        self.down = Linear(c.mlp_width, c.width, c.mlp_bias)

    def forward(self, x: Tensor, rope: Rope, attention: Attention, read: Tensor | None) -> Tensor:
        """x <- x + out(attention(qkv(norm(x)))), and then x <- x + mlp(norm(x))."""
        q, k, v = self.queries_keys_values(x, rope)
        mixed = attention(q, k, v, self.window).flatten(1)  # softmax(q k^T / sqrt(head_dim)) v
        if read is not None:  # only these tokens' results are wanted
            x, mixed = x.index_select(0, read), mixed.index_select(0, read)
        return self.add_attention_and_mlp(x, mixed)

    @region  # what torch.compile fuses: all that lies before attention, and all that lies after
    def queries_keys_values(self, x: Tensor, rope: Rope) -> tuple[Tensor, Tensor, Tensor]:
        c = self.config
        qkv = self.qkv(x if c.post_norm else self.attention_norm(x))
        heads = qkv.unflatten(-1, (-1, c.head_dim))  # [tokens, heads + 2 kv_heads, head_dim]
        q, k, v = heads.split([c.heads, c.kv_heads, c.kv_heads], dim=1)
        if c.qk_norm:
            q, k = self.q_norm(q.float()), self.k_norm(k.float())
        if rope is not None:
            q, k = rotate(q, *rope), rotate(k, *rope)
        return q.to(v.dtype), k.to(v.dtype), v

    @region
    def add_attention_and_mlp(self, x: Tensor, mixed: Tensor) -> Tensor:
        attended = x + self.out(mixed)  # [tokens, width]
        if self.config.post_norm:
            attended = self.attention_norm(attended)
            return self.mlp_norm(attended + self.mlp(attended))
        return attended + self.mlp(self.mlp_norm(x if self.config.parallel else attended))

    def mlp(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.config.activation]
        if self.config.gated:
            gate, up = self.up(x).chunk(2, dim=-1)
            return self.down(activation(gate) * up)
        return self.down(activation(self.up(x)))


class Transformer(nn.Module):
    """Its weights start unset: `load_model` loads them, or `initialize` draws them."""

    frequencies: Tensor
    causal = True  # a prompt's tokens don't see those after them
    sharded = False  # whether its large matrices are divided between processes

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = c = config
        self.dtype = torch.float32
        self.recompute = False  # keep only each block's input for the backward pass
        self.origin = ""  # the folder or hub name that it was loaded from
        self.embed = embedding(c.vocab_size, c.embed_width)
        if c.embed_width != c.width:
            self.project_in = Linear(c.embed_width, c.width, bias=False)
            self.project_out = Linear(c.width, c.embed_width, bias=False)
        if c.rope:
            self.register_buffer("frequencies", torch.tensor(c.rope), persistent=False)
        else:
            self.position_embed = embedding(c.context + c.position_offset, c.width)
        self.blocks = nn.ModuleList(Block(c, window) for window in c.windows or [None] * c.layers)
        if not c.post_norm:
            self.final_norm = norm(c, c.width)

        self.head = None if c.outputs or c.tied else Linear(c.embed_width, c.vocab_size, bias=False)
        if c.outputs:  # never in bf16, which would round scores to two or three digits
            self.score = nn.Linear(c.embed_width, c.outputs, bias=False)

    def forward(self, batch: Batch, read: Tensor) -> Tensor:
        """The final hidden states of the batch's tokens at the places `read`."""
        attention = [batch.attention] * len(self.blocks)
        return self.hidden_states(batch.ids, batch.positions, attention, read)

    def hidden_states(
        self,
        ids: Tensor,  # [tokens]
        positions: Tensor,  # [tokens]
        attention: Sequence[Attention],  # one for each layer
        read: Tensor | None = None,  # the tokens whose states are wanted; None for all
    ) -> Tensor:
        """Final hidden states, [read, embed_width]."""
        c = self.config
        x = self.embed(ids)
        if c.embed_width != c.width:
            x = self.project_in(x).float()
        rope = None
        if c.rope:
            angles = positions[:, None, None] * self.frequencies  # [tokens, 1, pairs], in fp32
            rope = angles.cos(), angles.sin()
        else:
            x = x + self.position_embed(positions + c.position_offset)
        for block, attend in zip(self.blocks, attention, strict=True):
            x = self.call(block, x, rope, attend, read if block is self.blocks[-1] else None)
        if not c.post_norm:
            x = self.final_norm(x)
        return self.project_out(x).float() if c.embed_width != c.width else x

    def call(self, block: nn.Module, *inputs: Any) -> Tensor:
        """With `recompute`, the backward pass runs the block again."""
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)

    def scores(self, batch: Batch) -> Tensor:
        """[responses, outputs], read at each response's last token."""
        return self.score(self(batch, batch.ends))

    def vocabulary_matrix(self) -> Tensor:
        """[vocab_size, embed_width] in `dtype`: logits are hidden states times its transpose."""
        weight = whole((self.head or self.embed).weight)
        if weight.dtype == self.dtype:
            return weight
        # Some models' logits all lie near 1,000, where bf16 counts in fours. Taking away the mean
        # row shifts a token's logits by a constant, which a softmax ignores.
        return (weight - weight.detach().mean(dim=0)).to(self.dtype)

    @property
    def device(self) -> torch.device:
        return next(self.blocks.parameters()).device

    def linears(self) -> dict[str, Linear]:
        """The blocks' linear layers, which hold nearly all the weights."""
        return {n: m for n, m in self.named_modules() if isinstance(m, Linear) and "." in n}

    def compute_in(self, dtype: torch.dtype) -> Transformer:
        for module in self.modules():
            if isinstance(module, Linear | Transformer):
                module.dtype = dtype
        return self

    def frozen(self, share: bool = False) -> Transformer:
        """A copy with no gradients that rounds exactly where this model does.

        Its matrices are cast to `dtype` once, and not at every use. With `share`, what needs no
        cast is this model's own memory, so the copy holds only until the next update.
        """
        matrices = {id(p) for layer in self.linears().values() for p in layer.parameters()}
        # Buffers never change, so they are always shared. Under LoRA that is nearly everything.
        replacements: dict[int, Any] = {id(x): x for x in (self.config, *self.buffers())}
        for p in self.parameters():
            dtype = self.dtype if id(p) in matrices else p.dtype
            replacements[id(p)] = nn.Parameter(p.detach().to(dtype, copy=not share), False)
        clone = copy.deepcopy(self, replacements)
        if not self.config.outputs and not self.sharded and (share or self.dtype != torch.float32):
            clone.head = Linear(0, 0, bias=False)
            clone.head.weight = nn.Parameter(self.vocabulary_matrix().detach(), False)
        return clone

    @torch.no_grad()
    def initialize(self, seed: int, std: float = 0.02) -> Transformer:
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, std, generator=generator)
            elif name.endswith("bias"):
                weight.zero_()
        return self
