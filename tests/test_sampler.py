import copy

import pytest
import torch
from helpers import DECODERS, all_logits, random_model, random_rows
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.distributed import Workers, generator
from minirlhf.kernels.cache import PAGE, Cache, Step, Text
from minirlhf.kernels.decoding import TOKENS_PER_ROW, Decoding, make_ready
from minirlhf.kernels.search import quantile
from minirlhf.model import Transformer
from minirlhf.sampler import Sampling, decode, draw, generate, prefill

PROMPTS = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14, 15], [3]]


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("shared", [0, 2 * PAGE])
@torch.no_grad()
def test_cached_logits_equal_plain_ones(name, shared):
    model, opening, more = random_model(name), list(range(shared)), list(range(20, 22 + PAGE))
    c, prompts = model.config, [opening + prompt for prompt in PROMPTS]
    cache = Cache(12, (c.layers, c.kv_heads, c.head_dim), model.dtype, model.device)
    (start,) = prefill(model, cache, Text(), [[*opening, 0]])
    texts = prefill(model, cache, start, prompts)
    given = [torch.tensor([text.next_id for text in texts]), *(torch.full([3], n) for n in more)]
    states = [decode(model, Step(cache, cache.advance(texts)), ids) for ids in given]
    cached = torch.stack(states, dim=1) @ model.vocabulary_matrix().T
    for prompt, got in zip(prompts, cached, strict=True):
        assert_close(got, all_logits(model, prompt + more)[len(prompt) - 1 :], atol=1e-4, rtol=0)


@given(
    name=st.sampled_from(["qwen2", "flan-t5"]),
    seed=st.integers(0, 99),
    shared=st.sampled_from([0, PAGE - 1, PAGE, PAGE + 5]),
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    group=st.integers(1, 3),
    rows=st.sampled_from([1, 2, 5, 99]),
)
def test_the_loop_equals_uncached_sampling_of_each_response_alone(
    name, seed, shared, lengths, group, rows
):
    model, sampling = random_model(name), Sampling(40, stop_ids=range(15), temperature=0.8)
    prompts = [[7] * shared + row.prompt for row in random_rows([[n] for n in lengths])]
    uniform = torch.rand(len(prompts), group, 40, generator=generator(seed))
    sampled = generate(model, prompts, sampling, uniform, pass_tokens=TOKENS_PER_ROW * rows)
    for row, numbers in zip(sampled, uniform, strict=True):
        for response, own in zip(row.responses, numbers, strict=True):
            assert all(token >= 15 for token in response[:-1])
            assert response[-1] < 15 or len(response) == 40
            batch = pack([Row(row.prompt, [response])])
            logits = model(batch, batch.states) @ model.vocabulary_matrix().T
            assert draw(logits, own[: len(response)], sampling).tolist() == response


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass through a model."""
    seen, real = [], Transformer.hidden_states

    def counted(model, ids, *rest, **more):
        seen.append(len(ids))
        return real(model, ids, *rest, **more)

    monkeypatch.setattr(Transformer, "hidden_states", counted)
    return seen


def test_a_shared_start_and_a_groups_prompt_are_run_and_held_once(passes, monkeypatch):
    held, real = [], Cache.advance

    def advance(cache, texts):
        table = real(cache, texts)
        held.append(cache.filled[cache.users > 0].sum())
        return table

    monkeypatch.setattr(Cache, "advance", advance)
    prompts = [[1] * 2 * PAGE + [n] * 11 for n in (2, 3, 4)]
    generate(random_model(), prompts, Sampling(2), torch.rand(3, 5, 2))
    assert passes == [2 * PAGE, 3 * 10, 15, 15]
    assert held == [2 * PAGE + 3 * 10 + 15 * n for n in (1, 2)]


def test_finished_rows_go_to_waiting_responses(passes):
    uniform, prompts = torch.rand(64, 1, 60, generator=generator(0)), [[n] for n in range(64)]
    rows = generate(random_model(), prompts, Sampling(60, range(30)), uniform, 8 * TOKENS_PER_ROW)
    lengths = torch.tensor([len(row.responses[0]) for row in rows])
    assert sum(passes) == lengths.sum() and max(passes) == 8
    assert len(passes) < 0.7 * lengths.view(-1, 8).amax(-1).sum()  # as batches of 8 would take


def test_a_small_cache_limits_the_rows_and_changes_no_sample(passes):
    job = random_model(), [[n] for n in range(9)], Sampling(40, [0]), torch.rand(9, 2, 40)
    page = PAGE * 2 * 32 * 8  # layers x width x the bytes of a key and a value
    tight = generate(*job, decoding=Decoding(cache_bytes=10 * page))
    assert max(passes) == 3 and tight == generate(*job)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepacked_weights_give_the_same_samples_and_leave_the_model_alone(dtype, monkeypatch):
    model, uniform = random_model("llama").compute_in(dtype), torch.rand(3, 2, 40)
    job = model, PROMPTS, Sampling(40, temperature=0), uniform
    plain, before = generate(*job), copy.deepcopy(model.state_dict())
    monkeypatch.setattr("minirlhf.kernels.linear.LARGE", 1)
    length = 40 if dtype == torch.float32 else 2  # in bf16, a near tie may fall the other way
    for rows in (generate(*job), generate(make_ready(model.frozen(share=True)), *job[1:])):
        assert [r.responses[0][:length] for r in rows] == [r.responses[0][:length] for r in plain]
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@given(st.integers(0, 99), st.sampled_from([5, 1024, 1025, 1281, 2048, 5000]))
def test_a_quantile_is_that_of_the_cumulative_sum_and_never_has_weight_0(seed, size):
    weights, kept = torch.rand(2, 40, size, generator=generator(seed), dtype=torch.float64)
    weights = weights * (kept < kept[:, :1].clamp(min=kept.amin(-1, keepdim=True)) + 1e-9)
    share = 1 - torch.rand(40, generator=generator(seed, 1), dtype=torch.float64)
    sums = weights.cumsum(-1)
    expected = torch.searchsorted(sums, share[:, None] * sums[:, -1:]).squeeze(-1)
    assert torch.equal(quantile(weights, share), expected)
    for extreme in (1.0, 2**-24):
        places = quantile(weights.float(), torch.full([40], extreme))
        assert weights.gather(-1, places[:, None]).all()


def test_the_sampler_sees_an_update():
    model, greedy, uniform = random_model(), Sampling(1, temperature=0), torch.zeros(1, 1, 1)
    seen = []
    for seed in (1, 2):
        model.initialize(seed, std=0.5)
        seen += generate(model, [[5, 6]], greedy, uniform)[0].responses[0]
        assert seen[-1] == all_logits(model, [5, 6])[-1].argmax()
    assert seen[0] != seen[1]


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"top_p": 0.9}, [0.15 / 0.95, 0.5 / 0.95, 0, 0.3 / 0.95]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [p**2 / 0.365 for p in (0.15, 0.5, 0.05, 0.3)]),
    ],
)
def test_tokens_are_drawn_at_their_rates(options, rates):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(2000, 4)
    drawn = draw(logits, torch.arange(2000) / 2000, Sampling(1, **options))
    assert (drawn.bincount(minlength=4) / 2000).tolist() == pytest.approx(rates, abs=1e-3)
    assert all(rates[token] for token in drawn.unique())


def test_samples_do_not_depend_on_the_memory_limit():
    workers = [Workers(torch.device("cpu"), micro_batch_tokens=n) for n in (1, 999)]
    small, large = (
        w.sample(random_model(), PROMPTS, Sampling(8), generator(0), 2) for w in workers
    )
    assert small == large
    assert small[0].responses[0] != small[0].responses[1]
