"""Sampling with a KV cache: prefill, one decode step, and the loop. It sees only token ids.

A token's keys and values never change, so they are made once and kept. To the cache, each sequence
is a `Text`, and a branch of a text sees all that came before it without a copy. So a prompt is run
and held once for all its responses, and so is a start that all prompts share.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, singledispatch
from itertools import chain, islice

import torch
from torch import Tensor

from minirlhf.batch import Row, fill
from minirlhf.kernels.attention import soft_cap
from minirlhf.kernels.cache import Cache, Prefill, Step, Text
from minirlhf.kernels.chunks import logit_cap
from minirlhf.kernels.compiling import compiled
from minirlhf.kernels.cuda import integers
from minirlhf.kernels.decoding import Decoding
from minirlhf.kernels.linear import linear
from minirlhf.kernels.search import quantile
from minirlhf.model import Transformer

ASK_EVERY = 16  # tokens between looks for a stop text
AHEAD = 16  # tokens that a GPU draws before the host waits to read them


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int] = ()
    temperature: float = 1.0  # 0 is greedy
    # For inference only. PPO's KL and ratios assume that rollouts come from the full softmax.
    top_k: int = 0
    top_p: float = 1.0
    # A response's length at a stop text, or 0 while it has none. It is asked now and then.
    ended: Callable[[Sequence[int]], int] = lambda response: 0

    def over(self, response: Sequence[int]) -> bool:
        stopped = response[-1] in self.stop_ids or len(response) == self.max_new_tokens
        return stopped or (len(response) % ASK_EVERY == 0 and self.ended(response) > 0)


@singledispatch  # another kind of model may bring its own prefill and decode
def prefill(
    model: Transformer, cache: Cache, start: Text, prompts: Sequence[Sequence[int]]
) -> list[Text]:
    """Run prompts that begin with `start`, in one pass. `decode` will run their last tokens."""
    texts = [cache.branch(start, next_id=prompt[-1]) for prompt in prompts]
    rests = [prompt[start.length : -1] for prompt in prompts]
    if ids := list(chain(*rests)):
        run = Prefill(cache, start, texts, list(map(len, rests)))
        attention = [partial(run.attention, layer) for layer in range(model.config.layers)]
        first = integers([0], model.device)  # only keys and values are wanted
        model.hidden_states(integers(ids, model.device), run.positions, attention, read=first)
    return texts


@singledispatch
def decode(model: Transformer, run: Step, ids: Tensor) -> Tensor:
    """Run one more token of each text. Returns their states, [rows, width]."""
    attention = [partial(run.attention, layer) for layer in range(model.config.layers)]
    return model.hidden_states(ids, run.positions, attention)


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling) -> Tensor:
    """[rows, vocabulary] logits and [rows] numbers in [0, 1) -> one id for each row."""
    if sampling.temperature == 0:
        return logits.argmax(-1)
    logits = logits.float() if sampling.temperature == 1 else logits.float() / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        least = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -torch.inf)
    probs = logits.softmax(-1)
    if sampling.top_p < 1:  # keep the fewest likeliest tokens whose mass reaches top_p
        ranked, order = probs.sort(descending=True)
        probs = probs.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < sampling.top_p))
    return quantile(probs, 1 - uniform)  # the token at which the cumulative sum passes that


def step(
    model: Transformer,
    cache: Cache,
    sampling: Sampling,
    table: Tensor,
    ids: Tensor,
    uniform: Tensor,
) -> Tensor:
    """Each text's last id -> its next. On a GPU, all of this is one CUDA graph."""
    hidden, matrix = decode(model, Step(cache, table), ids), model.vocabulary_matrix()
    logits = soft_cap(linear(hidden.to(matrix.dtype), matrix), logit_cap(model))
    return draw(logits, uniform, sampling)


@torch.no_grad()
def generate(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    uniform: Tensor,
    pass_tokens: int = 2048,
    decoding: Decoding | None = None,
) -> list[Row]:
    """Each prompt with its sampled responses. A response that stopped ends with its stop id.

    `uniform` is all the randomness: `torch.rand(prompts, responses to each, max_new_tokens)`, from
    a generator of yours. A response depends on its own numbers only, whatever else is in the batch.
    """
    group, limit, lengths = uniform.shape[1], sampling.max_new_tokens, list(map(len, prompts))
    if not min(lengths) or max(lengths) + limit > model.config.context:
        raise ValueError(f"a prompt needs from 1 to {model.config.context - limit} tokens")
    decoder = (decoding or Decoding()).prepare(model, step, sampling, prompts, group, pass_tokens)
    copy, cache, on_cpu = decoder.model, decoder.cache, model.device.type == "cpu"
    uniform = uniform.flatten(0, 1).cpu()  # [responses, limit]
    responses: list[list[int]] = [[] for _ in uniform]
    waiting = iter(range(len(prompts)))
    texts: dict[int, Text] = {}  # of each unfinished response whose prompt has been run

    with compiled(False) if on_cpu else nullcontext():  # the compiler can't read prepacked weights
        start = Text()
        if decoder.shared:  # run as a prompt, whose last token is left
            (start,) = prefill(copy, cache, start, [prompts[0][: decoder.shared + 1]])
        costs = [length - start.length for length in lengths]
        while True:
            # 1. Finished responses give their rows to waiting prompts, once a pass is worth it.
            free = decoder.rows - len(texts)
            joining = islice(waiting, math.ceil(free / group) if free >= decoder.rows / 4 else 0)
            for part in fill(list(joining), costs, pass_tokens):
                prefilled = prefill(copy, cache, start, [prompts[p] for p in part])
                for p, prompt in zip(part, prefilled, strict=True):
                    for n in range(p * group, (p + 1) * group):
                        texts[n] = cache.branch(prompt, prompt.next_id)
                    cache.release(prompt)
            live = list(texts)[: decoder.rows]  # the oldest; some of the last group may still wait
            if not live:
                break

            # 2. Draw a token for each row or, on a GPU, several.
            so_far = torch.tensor([len(responses[n]) for n in live])
            drawn = [integers([texts[n].next_id for n in live], model.device)]
            for t in range(1 if on_cpu else min(AHEAD, limit - int(so_far.max()))):
                table = cache.advance([texts[n] for n in live])
                drawn.append(decoder.step(table, drawn[-1], uniform[live, so_far + t]))

            # 3. Add them to the responses, up to the end of each.
            for n, ids in zip(live, torch.stack(drawn[1:], dim=1).tolist(), strict=True):
                texts[n].next_id = ids[-1]
                for token in ids:
                    responses[n].append(token)
                    if sampling.over(responses[n]):
                        cache.release(texts.pop(n))
                        break

    responses = [ids[: sampling.ended(ids) or None] for ids in responses]
    return [Row(p, responses[i * group : (i + 1) * group]) for i, p in enumerate(prompts)]
