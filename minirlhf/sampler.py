"""Sampling with a KV cache: prefill, one decode step, and the loop. It sees only token ids."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minirlhf.batch import Row, pack
from minirlhf.logits import project
from minirlhf.model import Transformer


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int] = ()
    temperature: float = 1.0  # 0 is greedy
    # For inference only. PPO's KL and ratios assume that rollouts come from the full softmax.
    top_k: int = 0
    top_p: float = 1.0


class Cache:
    """Every layer's keys and values, [layers, rows, kv_heads, slots, head_dim]. Slot = position."""

    def __init__(self, model: Transformer, rows: int, slots: int) -> None:
        c = model.config
        shape = (c.layers, rows, c.kv_heads, slots, c.head_dim)
        self.keys = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.values = torch.zeros_like(self.keys)

    def write(self, layer: int, rows: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        self.keys[layer][rows, :, positions] = k
        self.values[layer][rows, :, positions] = v

    def select(self, rows: Tensor) -> None:
        self.keys, self.values = self.keys[:, rows], self.values[:, rows]


def prefill(model: Transformer, cache: Cache, prompts: Sequence[Sequence[int]]) -> Tensor:
    """Run the prompts, packed, and fill the cache. Returns each one's last state, [rows, width]."""
    batch = pack([Row(prompt) for prompt in prompts], model.device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=model.device)
    rows = torch.repeat_interleave(lengths)  # [tokens]: the row of each

    def attend(
        layer: int, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None
    ) -> Tensor:
        cache.write(layer, rows, batch.positions, k, v)
        return batch.attention(q, k, v, causal, window)

    attention = [partial(attend, layer) for layer in range(model.config.layers)]
    return model.run(batch.ids, batch.positions, attention, read=batch.starts + lengths - 1)


def decode(model: Transformer, cache: Cache, ids: Tensor, positions: Tensor) -> Tensor:
    """Run one more token for each row. Returns the new states, [rows, width]."""
    rows = torch.arange(len(ids), device=ids.device)
    slots = torch.arange(cache.keys.shape[3], device=ids.device)
    age = (positions[:, None] - slots)[:, None, None]  # [rows, 1, 1, slots]; < 0 where unwritten

    def attend(
        layer: int, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None
    ) -> Tensor:
        cache.write(layer, rows, positions, k, v)
        visible = age >= 0 if window is None else (age >= 0) & (age < window)
        # The heads that share a key head take the place of a sequence of queries.
        grouped = q.unflatten(1, (k.shape[1], -1))  # [rows, kv_heads, heads / kv_heads, head_dim]
        keys, values = cache.keys[layer], cache.values[layer]
        return F.scaled_dot_product_attention(grouped, keys, values, visible).flatten(1, 2)

    return model.run(ids, positions, [partial(attend, n) for n in range(model.config.layers)])


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """[rows, vocabulary] logits and [rows] numbers in [0, 1) -> one id for each row."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    logits = logits.float() / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        least = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -torch.inf)
    probs = logits.softmax(-1)
    if sampling.top_p < 1:  # keep the fewest likeliest tokens whose mass reaches top_p
        ranked, order = probs.sort(descending=True)
        probs = probs.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < sampling.top_p))
    # Invert the cumulative sum. A point in (0, total] can't land on a token of probability 0.
    cumulative = probs.cumsum(-1)
    point = (1 - uniform[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point).squeeze(-1).clamp(max=logits.shape[-1] - 1)


@torch.no_grad()
def generate(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    uniform: Tensor,
    static: bool | None = None,
) -> list[Row]:
    """Each prompt with its sampled responses. A response that stopped ends with its stop id.

    `uniform` is all the randomness: `torch.rand(prompts, responses to each, max_new_tokens)`, from
    a generator of yours. A response depends on its own numbers only, whatever else is in the batch.

    With `static`, the default on a GPU, shapes never change and the host seldom waits for the
    device. Without it, finished rows are dropped, which suits a CPU.
    """
    device, group, limit = model.device, uniform.shape[1], sampling.max_new_tokens
    static = device.type != "cpu" if static is None else static
    slots = max(map(len, prompts)) + limit
    if slots > model.config.context:
        raise ValueError(f"{slots} tokens do not fit a context of {model.config.context}")
    model = model.frozen(share=True)
    matrix = model.vocabulary_matrix()
    stop_ids = torch.tensor(list(sampling.stop_ids), dtype=torch.long, device=device)
    uniform = uniform.flatten(0, 1).to(device)  # [responses, limit]

    cache = Cache(model, len(prompts), slots)
    hidden = prefill(model, cache, prompts)
    positions = torch.tensor([len(prompt) for prompt in prompts], device=device)
    if group > 1:  # each prompt was run once; now its responses part ways
        owners = torch.arange(len(prompts), device=device).repeat_interleave(group)
        cache.select(owners)
        hidden, positions = hidden[owners], positions[owners]

    sampled = torch.full(uniform.shape, -1, device=device)  # -1 after a response's end
    live = torch.arange(len(uniform), device=device)  # the response in each row of the cache
    done = torch.zeros_like(live, dtype=torch.bool)
    for t in range(limit):
        ids = draw(project(hidden, matrix), uniform[live, t], sampling)
        sampled[live, t] = ids.masked_fill(done, -1)
        done = done | torch.isin(ids, stop_ids)
        if t == limit - 1 or ((not static or t % 16 == 15) and done.all()):
            break
        if not static and 4 * done.sum() >= len(done):  # enough to pay for copying the cache
            keep = (~done).nonzero().squeeze(-1)
            cache.select(keep)
            ids, positions, live, done = ids[keep], positions[keep], live[keep], done[keep]
        hidden = decode(model, cache, ids, positions + t)

    responses = [[token for token in line if token >= 0] for line in sampled.tolist()]
    return [Row(p, responses[i * group : (i + 1) * group]) for i, p in enumerate(prompts)]
