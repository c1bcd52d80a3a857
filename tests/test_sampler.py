import pytest
import torch
from helpers import DECODERS, all_logits, random_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.distributed import Workers, generator
from minirlhf.sampler import Sampling, decode, draw, generate, prefill

PROMPTS = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14, 15], [3]]


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_cached_logits_equal_plain_ones(name):
    model = random_model(name)
    (cache, *states), lengths = prefill(model, PROMPTS, 7), torch.tensor([2, 9, 1])
    more = [20, 21, 22, 23, 24, 25]
    states += [decode(model, cache, torch.full([3], n), lengths + t) for t, n in enumerate(more)]
    cached = torch.stack(states, dim=1) @ model.vocabulary_matrix().T
    for prompt, got in zip(PROMPTS, cached, strict=True):
        assert_close(got, all_logits(model, prompt + more)[len(prompt) - 1 :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("static", [False, True])
@given(seed=st.integers(0, 99), rows=st.integers(1, 3), group=st.integers(1, 3))
def test_the_loop_equals_uncached_sampling_of_each_response_alone(static, seed, rows, group):
    model, sampling = random_model("qwen2"), Sampling(20, stop_ids=range(30), temperature=0.8)
    uniform = torch.rand(rows, group, 20, generator=generator(seed))
    for row, numbers in zip(
        generate(model, PROMPTS[:rows], sampling, uniform, static), uniform, strict=True
    ):
        for response, own in zip(row.responses, numbers, strict=True):
            assert all(token >= 30 for token in response[:-1])
            assert response[-1] < 30 or len(response) == 20
            logits = all_logits(model, row.prompt + response)[len(row.prompt) - 1 : -1]
            assert draw(logits, own[: len(response)], sampling).tolist() == response


@pytest.mark.parametrize("name", ["mistral", "flan-t5"])
def test_a_cache_that_grows_gives_what_a_whole_one_does(name):
    job = (
        random_model(name),
        PROMPTS,
        Sampling(200, [0]),
        torch.rand(3, 2, 200, generator=generator(0)),
    )
    rows = generate(*job, static=False)
    assert rows == generate(*job, static=True)
    assert max(len(response) for row in rows for response in row.responses) == 200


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
