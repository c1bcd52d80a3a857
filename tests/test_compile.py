import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, random_model, read_jsonl, train_flags
from torch._dynamo.utils import counters
from torch.testing import assert_close

from minirlhf import ppo
from minirlhf.batch import Row, pack
from minirlhf.kernels import compiling
from minirlhf.logits import logprobs
from minirlhf.model import Linear
from minirlhf.sampler import Sampling, generate


def compiled_or_skip():
    if why := compiling.obstacle(torch.device("cpu")):
        pytest.skip(why)
    return compiling.compiled()


def test_compiled_equals_plain_and_new_lengths_need_no_new_graphs():
    model = random_model("qwen3")

    def work(length, kl_coef):
        batch = pack([Row([1, 2], [list(range(length)), [4, 5]])])
        logp = logprobs(model, batch)
        loss = ppo.token_rewards(torch.ones(2), logp, 0 * logp, batch.mask, kl_coef).mean()
        uniform = torch.rand(1 + length % 3, 1, 4, generator=torch.manual_seed(0))
        job = [[7] * length, [1], [2, 3]][: len(uniform)], Sampling(4), uniform
        rows = generate(model, *job)
        return logp, torch.autograd.grad(loss, model.embed.weight), [r.responses for r in rows]

    warm_up, later = [3, 4, 5], [6, 17, 64, 130, 200]
    plain = [work(length, 1 / length) for length in warm_up + later]
    with compiled_or_skip():
        before = counters["stats"]["unique_graphs"]
        compiled = [work(length, 1 / length) for length in warm_up]
        graphs = counters["stats"]["unique_graphs"]
        compiled += [work(length, 1 / length) for length in later]
    logprobs(random_model("opt"), pack([Row([1], [[2]])]))  # outside the scope, so not compiled
    assert counters["stats"]["unique_graphs"] == graphs > before
    assert_close(compiled, plain, atol=1e-4, rtol=1e-4)


def test_compiled_in_bf16_the_policy_and_its_reference_agree():
    policy = random_model("gpt2").compute_in(torch.bfloat16)
    batch = pack([Row([1, 2], [list(range(30)), [4, 5]])])
    with compiled_or_skip():
        with torch.no_grad():
            reference = logprobs(policy.frozen(), batch)
        assert_close(logprobs(policy, batch), reference, atol=1e-4, rtol=0)


def test_compiled_products_of_large_matrices_and_their_gradients_equal_plain_ones():
    layer, x = Linear(256, 256, bias=True), torch.randn(5, 256, requires_grad=True)
    torch.nn.init.normal_(layer.weight, std=0.1)

    @compiling.region
    def loss(x):
        return layer(x).tanh().sum()

    plain = torch.autograd.grad(loss(x), [x, *layer.parameters()])
    with compiled_or_skip():
        assert_close(torch.autograd.grad(loss(x), [x, *layer.parameters()]), plain)


def test_with_no_compiler_a_run_works_and_says_so(tiny, pairs, tmp_path):
    flags = train_flags("sft", model=tiny, data=pairs, out=tmp_path / "run", compile=True)
    env = os.environ | {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    done = subprocess.run(
        [sys.executable, ROOT / "train_sft.py", *flags], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Running uncompiled" in done.stderr
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 2
