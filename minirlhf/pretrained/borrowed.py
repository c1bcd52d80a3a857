"""A decoder that we have not written by hand: transformers' own blocks, over our packed batch.

Their layers do everything to a token but attend. For that they call a function of ours, which knows
the rows. Their modules are held under our names (embed, blocks, final_norm, head), so that the
sampler, LoRA, sharding and exports take this model as they take any other.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.core_model_loading import revert_weight_conversion

from minirlhf.batch import Batch
from minirlhf.kernels.shards import whole
from minirlhf.model import Linear, Transformer, embedding
from minirlhf.pretrained.borrowing import BorrowedConfig

FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm")
_PASS: ContextVar[Any] = ContextVar("packed")


def _within(packed: Any, function: Any, /, *inputs: Any, **options: Any) -> Any:
    """Call their code with our attention at hand, as not every family passes arguments on."""
    token = _PASS.set(packed)
    try:
        return function(*inputs, **options)
    finally:
        _PASS.reset(token)


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **given: Any) -> Any:
    """Theirs are [1, heads, tokens, head_dim], and ours [tokens, heads, head_dim]."""
    (model, attention), number = _PASS.get(), layer.layer_idx
    c, scale = model.config, given.get("scaling") or q.shape[-1] ** -0.5
    if given.get("s_aux") is not None:
        raise NotImplementedError("attention sinks")
    if attention_mask is not None:
        raise NotImplementedError("masks of its own")
    if any(x.shape[1::2] != (c.kv_heads, c.head_dim) for x in (k, v)):
        raise NotImplementedError("keys and values of unlike sizes")
    if scale != c.head_dim**-0.5:  # which is the scale of ours
        q = q.float() * (scale * c.head_dim**0.5)
    q, k, v = (x[0].transpose(0, 1).to(model.dtype) for x in (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        cap = given.get("softcap") or 0.0
        return attention[number](q, k, v, c.windows[number], cap=cap)[None], None


AttentionInterface.register("minirlhf", _attend)


class Borrowed(Transformer):
    config: BorrowedConfig
    graphed = False  # their code may wait for the device, which a CUDA graph can't

    def __init__(self, config: BorrowedConfig, theirs: Any) -> None:
        """`theirs` is the language model, which gives up its weights."""
        nn.Module.__init__(self)
        self.dtype, self.recompute, self.origin = torch.float32, False, ""
        self.logit_cap = config.logit_cap
        paths = {module: path for path, module in theirs.named_modules()}
        stacks = (m for m in paths if isinstance(m, nn.ModuleList) and len(m) == config.layers)
        layers, embed, head = (
            next(stacks),
            theirs.get_input_embeddings(),
            theirs.get_output_embeddings(),
        )
        trunk = theirs.get_submodule(paths[layers].rpartition(".")[0])
        self.config = replace(config, tied=head.weight is embed.weight)
        self.shell = theirs, trunk  # in a tuple, so that their modules are not ours twice over
        self.names = {"score": "score", "head": paths[head], "head_bias": paths[head]}
        self.names["embed"], keys = paths[embed], set(theirs.state_dict())

        self.embed, self.embed_scale = embedding(0, 0), getattr(embed, "scalar_embed_scale", 1.0)
        self.embed.weight, self.head = embed.weight, None
        for name, child in trunk.named_children():
            if child is not embed:
                ours = (
                    "blocks" if child is layers else "final_norm" if name in FINAL_NORMS else name
                )
                self.add_module(ours, child)
                self.names[ours] = paths[child]
        for name, layer in list(self.blocks.named_modules()):
            if type(layer) is nn.Linear:
                self.blocks.set_submodule(name, _linear(layer.weight, layer.bias))
        self.head_bias: Any = nn.Module()
        self.head_bias.register_parameter("bias", None if config.outputs else head.bias)
        if config.outputs:
            self.score = nn.Linear(config.width, config.outputs, bias=False)
        elif not self.config.tied:
            self.head = _linear(head.weight, None)
        if self.head_bias.bias is not None:  # see vocabulary_matrix
            self.config = replace(self.config, embed_width=config.width + 8)
        embed.weight = head.weight = head.bias = None
        self.saved = {path for path in self.state_dict() if self.their_name(path) in keys}
        theirs.config._attn_implementation = "minirlhf"

    def forward(self, batch: Batch, read: Tensor | None) -> Tensor:
        """With no `read`, the logits that transformers by itself gives for a batch of one row."""
        return self._own_pass(batch.ids) if read is None else super().forward(batch, read)

    def hidden_states(
        self, ids: Tensor, positions: Tensor, attention: Sequence[Any], read: Tensor | None = None
    ) -> Tensor:
        c, (_, trunk), x = self.config, self.shell, self.embed(ids) * self.embed_scale
        within = partial(_within, (self, attention))
        for block in self.blocks if self.recompute and torch.is_grad_enabled() else []:
            once = partial(within, type(block).forward, block)
            vars(block)["forward"] = partial(checkpoint, once, use_reentrant=False)
        given = {"inputs_embeds": x[None], "position_ids": positions[None], "use_cache": False}
        with torch.autocast(ids.device.type, torch.bfloat16, self.dtype == torch.bfloat16, False):
            x = within(trunk, **given).last_hidden_state[0].float()
        for block in self.blocks:
            vars(block).pop("forward", None)
        x = x if read is None else x.index_select(0, read)
        if c.embed_width > c.width:
            x = F.pad(F.pad(x, (0, 1), value=1), (0, 7))
        return x if c.outputs else x * c.logit_scale

    def vocabulary_matrix(self) -> Tensor:
        """A bias is one more column, for a channel that is always 1. Seven more keep it aligned."""
        weight = whole((self.head or self.embed).weight)
        if weight.shape[1] < self.config.embed_width:
            weight = torch.cat([weight, F.pad(self.head_bias.bias[:, None], (0, 7))], 1)
        if (
            weight.dtype != self.dtype and not self.logit_cap
        ):  # a cap, unlike a softmax, sees a shift
            weight = weight - weight.detach().mean(dim=0)
        return weight.to(self.dtype)

    def _own_pass(self, ids: Tensor) -> Tensor:
        """Their attention, embedding and head. For a model with a score head, the last states."""
        theirs, trunk = self.shell
        embed, head = theirs.get_input_embeddings(), theirs.get_output_embeddings()
        if any(self.config.windows):  # as the check has narrowed it
            theirs.config.sliding_window = max(filter(None, self.config.windows))
        embed.weight = nn.Parameter(whole(self.embed.weight), False)
        if hasattr(embed, "scalar_embed_scale"):  # it was rounded to the type that was saved
            embed.embed_scale = embed.weight.new_tensor(embed.scalar_embed_scale)
        head.weight = nn.Parameter(whole(self.head.weight), False) if self.head else embed.weight
        head.bias, theirs.config._attn_implementation = self.head_bias.bias, "eager"
        result = (trunk if self.config.outputs else theirs)(input_ids=ids[None], use_cache=False)
        embed.weight = head.weight = head.bias = None
        theirs.config._attn_implementation = "minirlhf"
        return result[0][0]

    def their_name(self, path: str) -> str:
        first, _, rest = path.partition(".")
        return f"{self.names[first]}.{rest}"

    def as_saved(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """As checkpoints have them, a module at a time: for one, each expert is stored apart."""
        for _, group in groupby(weights, lambda item: item[0].rpartition(".")[0]):
            for key, weight in revert_weight_conversion(self.shell[0], dict(group)).items():
                yield key, weight.clone()


def _linear(weight: Any, bias: Any) -> Linear:
    layer = Linear(0, 0, bias=False)
    layer.weight, layer.bias = weight, bias
    return layer
