"""FlashAttention's operators for sequences of varying length, written out for the CPU.

PyTorch's own `varlen_attn` and its gradient call them. They assert what the real kernel requires.
"""

from itertools import pairwise

import torch


def sequences(q, k, v, query_cuts, key_cuts, most_queries, most_keys, causal, options):
    """The scale and, for each sequence: its queries' places, its keys', and their probabilities."""
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.shape == (len(q), *k.shape[1:])
    assert query_cuts.dtype == key_cuts.dtype == torch.int32
    assert (query_cuts[-1], key_cuts[-1]) == (len(q), len(k))
    assert (query_cuts.diff().max(), key_cuts.diff().max()) == (most_queries, most_keys)
    for x in (q, k, v):
        assert x.stride(-1) == 1 and all(n % 8 == 0 for n in (*x.stride()[:-1], x.storage_offset()))
    reach = options.get("window_size_left"), 0 if causal else options.get("window_size_right")
    back, ahead = (torch.inf if n is None or n < 0 else n for n in reach)
    scale, found = options.get("scale") or q.shape[-1] ** -0.5, []
    for (a, b), (c, d) in zip(*(pairwise(x.tolist()) for x in (query_cuts, key_cuts)), strict=True):
        age = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)  # the ends line up
        scores = scale * torch.einsum("qhd,khd->hqk", q[a:b].float(), k[c:d].float())
        probs = scores.masked_fill((age > back) | (-age > ahead), -torch.inf).softmax(-1)
        found.append((slice(a, b), slice(c, d), probs))
    return scale, found


def forward(q, k, v, *rest, **options):
    _, found = sequences(q, k, v, *rest[:4], rest[5], options)
    mixed = torch.cat([torch.einsum("hqk,khd->qhd", p, v[keys].float()) for _, keys, p in found])
    return mixed.to(q.dtype), torch.zeros(q.shape[1], len(q)), *(torch.zeros(2) for _ in range(3))


def backward(grad, q, k, v, mixed, log_sums, *rest, **options):
    scale, found = sequences(q, k, v, *rest[:4], rest[5], options)
    grad, q, k, v = (x.float() for x in (grad, q, k, v))
    for_q, for_k, for_v = map(torch.zeros_like, (q, k, v))
    for queries, keys, probs in found:
        for_v[keys] = torch.einsum("hqk,qhd->khd", probs, grad[queries])
        for_probs = torch.einsum("qhd,khd->hqk", grad[queries], v[keys])
        for_scores = scale * probs * (for_probs - (for_probs * probs).sum(-1, keepdim=True))
        for_q[queries] = torch.einsum("hqk,khd->qhd", for_scores, k[keys])
        for_k[keys] = torch.einsum("hqk,qhd->khd", for_scores, q[queries])
    return for_q.bfloat16(), for_k.bfloat16(), for_v.bfloat16()


library = torch.library.Library("aten", "IMPL")
library.impl("_flash_attention_forward", forward, "CPU")
library.impl("_flash_attention_backward", backward, "CPU")
