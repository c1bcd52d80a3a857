"""The GPU path: first what a CPU can check of it, and then what needs the real thing."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from helpers import layouts, random_model, random_rows, train
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.batch import pack
from minirlhf.distributed import generator
from minirlhf.kernels.cuda import FlashAttention, has_flash
from minirlhf.logits import logprobs
from minirlhf.sampler import Sampling, decode, draw, generate, prefill

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def varlen_by_its_rules(q, k, v, query_cuts, key_cuts, most_queries, most_keys, *, window_size):
    assert (query_cuts.diff().max(), key_cuts.diff().max()) == (most_queries, most_keys)
    assert query_cuts.dtype == key_cuts.dtype == torch.int32
    back, ahead = (torch.inf if reach < 0 else reach for reach in window_size)
    mixed = []
    for (a, b), (c, d) in zip(pairwise(query_cuts), pairwise(key_cuts), strict=True):
        age = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)  # the ends line up
        parts = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        mixed.append(F.scaled_dot_product_attention(*parts, (age <= back) & (-age <= ahead)))
    return torch.cat(mixed, dim=1).transpose(0, 1)


def random_heads(layout):
    draws = torch.manual_seed(0)
    return [torch.randn(sum(map(sum, layout)), h, 8, generator=draws) for h in (4, 2, 2)]


@given(layouts, st.sampled_from([(None, True), (5, True), (None, False)]))
def test_the_single_call_asks_for_the_right_attention(layout, rule):
    layout = layout if rule[1] else [row[:2] for row in layout]
    heads = random_heads(layout)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_by_its_rules)
        got = FlashAttention(layout, torch.device("cpu"))(*heads, *rule)
    assert_close(got, pack(random_rows(layout)).attention(*heads, *rule))


@pytest.mark.parametrize("name", ["gpt2", "mistral", "flan-t5"])
def test_no_pass_waits_for_a_value_from_the_device(name):
    """The meta device has shapes and no values, so reading one there is an error."""
    model = random_model(name).compute_in(torch.bfloat16).to("meta")
    logprobs(model, pack(random_rows([[9, 4, 5], [3, 2]]), "meta")).sum().backward()
    assert model.embed.weight.grad.is_meta
    cache, hidden = prefill(model, [[1, 2, 3], [4]], 5)
    ids = draw(hidden, hidden[:, 0], Sampling(5))
    assert decode(model, cache, ids, cache.lengths).shape == hidden.shape


@needs_gpu
@given(layouts, st.sampled_from([None, 5]))
def test_flash_attention_and_its_gradients_equal_the_cpus(layout, window):
    results = []
    for device, dtype in [("cpu", torch.float32), ("cuda", torch.bfloat16)]:
        heads = [x.bfloat16().to(device, dtype).requires_grad_() for x in random_heads(layout)]
        mixed = pack(random_rows(layout), device).attention(*heads, window)
        results.append([x.float().cpu() for x in (mixed, *torch.autograd.grad(mixed.sum(), heads))])
    assert has_flash(heads[0]) == torch.cuda.is_bf16_supported(including_emulation=False)
    assert_close(*results, atol=0.1, rtol=0.05)


@needs_gpu
@pytest.mark.parametrize("name", ["gpt2", "mistral", "flan-t5"])
def test_graphed_decoding_equals_the_cpus(name):
    job = [[5, 6], [7] * 9], Sampling(20, range(10)), torch.rand(2, 2, 20, generator=generator(0))
    assert generate(random_model(name).cuda(), *job) == generate(random_model(name), *job)


@needs_gpu
@pytest.mark.parametrize("name", ["gpt2", "mistral", "flan-t5"])
@torch.no_grad()
def test_decoding_in_bf16_equals_the_cpus(name):
    states = []
    for device in ("cpu", "cuda"):
        model = random_model(name).compute_in(torch.bfloat16).to(device)
        cache, _ = prefill(model, [[1, 2, 3], [4]], 5)
        states.append(decode(model, cache, torch.tensor([5, 6]).to(device), cache.lengths).cpu())
    assert (states[1] - states[0]).norm() < 0.05 * states[0].norm()


@needs_gpu
@pytest.mark.parametrize("command", ["sft", "rm", "dpo", "ppo"])
@pytest.mark.parametrize("more", [{}, {"compile": True}, {"lora_rank": 2, "recompute": True}])
def test_every_trainer_starts_as_on_the_cpu(command, more, tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs} | more
    cpu = train(command, **job | {"compile": False}, out=tmp_path / "cpu")[0]
    gpu = train(command, **job, out=tmp_path / "gpu", device="cuda", precision="bf16")[0]
    if command == "ppo":  # rounding changes its samples, and so its gradient
        assert gpu["kl"] == pytest.approx(0, abs=0.02)
        assert gpu["entropy"] == pytest.approx(cpu["entropy"], rel=0.1)
    else:
        assert gpu["loss"] == pytest.approx(cpu["loss"], abs=0.02)
        assert gpu["grad_norm"] == pytest.approx(cpu["grad_norm"], rel=0.05)
