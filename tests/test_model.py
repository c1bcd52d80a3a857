"""The packed batch and the transformer, against plain formulae and against themselves."""

import math

import pytest
import torch
from helpers import DECODERS, all_logits, layouts, random_model, random_rows
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.logits import logprobs
from minirlhf.pretrained import hardware


def test_the_layout_of_a_batch():
    batch = pack([Row([10, 11, 12], [[20, 21], [30, 31, 32]]), Row([40, 41], [[50]])])
    assert batch.ids.tolist() == [10, 11, 12, 20, 21, 30, 31, 32, 40, 41, 50]
    assert batch.positions.tolist() == [0, 1, 2, 3, 4, 3, 4, 5, 0, 1, 2]
    assert batch.ids[batch.states].tolist() == [12, 20, 12, 30, 31, 41]
    assert batch.unpack(batch.targets).tolist() == [[20, 21, 0], [30, 31, 32], [50, 0, 0]]
    assert batch.ids[batch.ends].tolist() == [21, 32, 50]


@given(layouts, st.sampled_from([None, 3, 100]), st.sampled_from([1, 4]))
def test_attention_equals_the_formula(layout, window, kv_heads):
    tokens, generator = sum(map(sum, layout)), torch.manual_seed(0)
    q, k, v = (torch.randn(tokens, h, 8, generator=generator) for h in (4, kv_heads, kv_heads))
    got = pack(random_rows(layout)).attention(q, k, v, window)

    start = 0
    for prompt, *responses in layout:
        shared, start = list(range(start, start + prompt)), start + prompt
        for length in responses:
            own, start = shared + list(range(start, start + length)), start + length
            keys, values = (x[own].repeat_interleave(4 // kv_heads, dim=1) for x in (k, v))
            scores = torch.einsum("ihd,jhd->hij", q[own], keys) / math.sqrt(8)
            back = torch.arange(len(own))[:, None] - torch.arange(len(own))
            scores[:, (back < 0) | (back >= (window or math.inf))] = -math.inf
            assert_close(got[own], torch.einsum("hij,jhd->ihd", scores.softmax(-1), values))


@given(layouts, st.sampled_from(list(DECODERS)))
def test_packed_equals_one_by_one(layout, name):
    model, rows = random_model(name), random_rows(layout)
    packed = logprobs(model, pack(rows), temperature=0.7)
    alone = torch.zeros_like(packed)
    for i, (prompt, response) in enumerate((r.prompt, x) for r in rows for x in r.responses):
        logp = (all_logits(model, prompt + response)[len(prompt) - 1 : -1] / 0.7).log_softmax(-1)
        alone[i, : len(response)] = logp[range(len(response)), response]
    assert_close(packed, alone, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(x.mean(), model.embed.weight)[0] for x in (packed, alone)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_pad_id_is_attended_to_and_trained_on():
    model, batch = random_model(), pack([Row([9, 8], [[2, 7, 2]]), Row([9], [[2]])])
    assert batch.targets.tolist() == [2, 7, 2, 2]
    expected = all_logits(model, [9, 8, 2, 7, 2]).log_softmax(-1)[[1, 2, 3], [2, 7, 2]]
    assert_close(logprobs(model, batch)[0], expected)


def test_a_score_is_read_at_the_last_token_whatever_its_id():
    model = random_model("opt", outputs=1)
    batch = pack([Row([2, 11], [[12, 2], [2, 5, 6, 2]])])
    for score, ids in zip(model.scores(batch), ([2, 11, 12, 2], [2, 11, 2, 5, 6, 2]), strict=True):
        assert_close(score, model.score(model(pack([Row(ids)]), torch.arange(len(ids)))[-1]))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_copy_rounds_exactly_as_its_model_and_then_stays_put(name, dtype):
    model, batch = random_model(name).compute_in(dtype), pack(random_rows([[2, 5], [9, 3, 4]]))
    frozen, before = model.frozen(), logprobs(model, batch)
    for weight in model.parameters():
        weight.data += 1
    assert torch.equal(logprobs(frozen, batch), before)


def test_bf16_is_not_spoilt_by_an_offset_common_to_all_logits():
    model = random_model("neox")
    before = hardware.rounding_error(model)
    model.head.weight.data += 100
    assert 0 < hardware.rounding_error(model) < 1.5 * before


def test_auto_takes_bf16_only_on_hardware_and_models_that_suit_it(monkeypatch):
    mild, sharp = random_model().initialize(0, std=0.02), random_model().initialize(0, std=3)
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    assert [hardware.choose_precision(model) for model in (mild, sharp)] == ["bf16", "fp32"]
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)
    assert hardware.choose_precision(mild) == "fp32"


def test_auto_looks_past_a_new_score_head_of_zeros():
    model = random_model(outputs=1)
    model.score.weight.data.zero_()
    assert hardware.rounding_error(model) > 0
