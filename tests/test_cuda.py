"""The GPU path. Tests that take `gpu` run on the pretend one, and on a real one if there is any."""

import gc
import json
import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from helpers import failure, layouts, random_model, random_rows, reward_model, tool, train
from hypothesis import given
from hypothesis import strategies as st
from pretend_gpu import pretend_gpu, record
from torch.testing import assert_close

from minirlhf.batch import pack
from minirlhf.common.settings import Settings, TrainSettings
from minirlhf.distributed import Workers, generator
from minirlhf.kernels import decoding
from minirlhf.kernels.cuda import has_flash
from minirlhf.logits import logprobs
from minirlhf.pretrained import build, hardware
from minirlhf.pretrained.loader import Loader
from minirlhf.sampler import Sampling, generate, step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
on_both = pytest.mark.parametrize(
    "gpu", [pytest.param(pretend_gpu, id="pretend"), pytest.param(nullcontext, marks=needs_gpu)]
)
PROMPTS = [[9] * 33 + [5, 6], [9] * 45, [9] * 34]


def test_the_pretence_refuses_what_cuda_would():
    with pretend_gpu():
        x = torch.ones(2, device="cuda")
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(2)
        with pytest.raises(RuntimeError, match="recorded"), record(torch.cuda.CUDAGraph()):
            x.sum().item()


@on_both
@given(layouts, st.sampled_from([(None, True), (5, True), (None, False)]))
def test_flash_attention_and_its_gradients_equal_the_cpus(gpu, layout, rule):
    layout, results = layout if rule[1] else [row[:2] for row in layout], []
    drawn = [torch.randn(sum(map(sum, layout)), n, 8, generator=generator(n)) for n in (4, 2, 2)]
    with gpu():
        for device, dtype in [("cpu", torch.float32), ("cuda", torch.bfloat16)]:
            heads = [x.bfloat16().to(device, dtype).requires_grad_() for x in drawn]
            mixed = pack(random_rows(layout), device).attention(*heads, *rule)
            gradients = torch.autograd.grad(mixed.sum(), heads)
            results.append([x.float().cpu() for x in (mixed, *gradients)])
        assert has_flash(heads[0]) == torch.cuda.is_bf16_supported(including_emulation=False)
    assert_close(*results, atol=0.1, rtol=0.05)


def test_no_call_of_flash_attention_is_one_that_torch_would_give_to_cudnn(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "torch.nn.attention.varlen.varlen_attn",
        lambda q, *rest, window_size: asked.append(window_size) or q,
    )
    with pretend_gpu():
        q = torch.zeros(9, 1, 8, dtype=torch.bfloat16, device="cuda")
        pack(random_rows([[4, 5]]), "cuda").attention(q, q, q, None, causal=False)
    assert asked == [(9, -1)]  # and not (-1, -1)


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "flan-t5"])
def test_no_pass_waits_for_the_device(name):
    with pretend_gpu() as gpu:
        model = random_model(name).compute_in(torch.bfloat16).cuda()
        before = gpu.waits
        logprobs(model, pack(random_rows([[9, 4, 5], [3, 2]]), "cuda")).sum().backward()
        assert model.embed.weight.grad.is_cuda and gpu.waits == before


@on_both
@pytest.mark.parametrize("name", ["gpt2", "qwen2", "flan-t5"])
def test_graphed_decoding_equals_the_cpus_as_rows_come_and_go(gpu, name):
    job = PROMPTS, Sampling(36, range(8)), torch.rand(3, 2, 36, generator=generator(0))
    expected = generate(random_model(name), *job)
    assert len({len(response) for row in expected for response in row.responses}) > 1
    with gpu():
        assert generate(random_model(name).cuda(), *job, pass_tokens=24) == expected


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kept_graphs_see_each_update_and_each_model(gpu, dtype):
    sampling, seen = Sampling(3, temperature=0), []
    with gpu():
        workers = Workers(torch.device("cuda"))
        model, other = (random_model("qwen3", seed=n).compute_in(dtype).cuda() for n in (0, 1))
        for asked in (model, model, other, model):
            rows = workers.sample(asked, PROMPTS, sampling, generator(0))
            assert rows == generate(asked, PROMPTS, sampling, torch.zeros(3, 1, 3))
            model.load_state_dict(random_model("qwen3", seed=2 + len(seen)).state_dict())
            assert rows not in seen
            seen.append(rows)


def test_a_later_step_records_no_graph_and_a_token_takes_few_launches_and_no_wait():
    costs = []
    with pretend_gpu() as gpu:
        model, workers = random_model().cuda(), Workers(torch.device("cuda"))
        for limit, prompts in [(8, PROMPTS), (8, PROMPTS[::-1]), (16, PROMPTS), (16, PROMPTS)]:
            before = torch.tensor([gpu.graphs, gpu.waits, gpu.launches, gpu.replays])
            workers.sample(model, prompts, Sampling(limit), generator(0), group=4)
            costs.append(torch.tensor([gpu.graphs, gpu.waits, gpu.launches, gpu.replays]) - before)
    assert costs[0][0] == 1 and costs[1][:2].tolist() == [0, 1]
    graphs, waits, launches, replays = ((costs[3] - costs[1]) / 8).tolist()  # for each token
    assert (graphs, waits, replays) == (0, 0, 1) and launches <= 5


@pytest.mark.parametrize(("free", "rows"), [(64e9, 190), (8e9, 28)])
def test_the_cache_is_sized_by_its_bytes_and_the_free_memory(free, rows, monkeypatch):
    """Mistral-7B's takes 131 kB a token, and a row here has 1,024 tokens."""
    shape = {"layers": 32, "width": 4096, "kv_heads": 8, "head_dim": 128, "windows": ()}
    config = replace(random_model("mistral").config, **shape)
    with torch.device("meta"):
        model = build(config).compute_in(torch.bfloat16)
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr(
        decoding, "_new_decoder", lambda *job: decoding.Decoder(None, job[-1], step)
    )
    with pretend_gpu(memory=80 * 10**9):
        tokens = hardware.micro_batch_tokens(model.config, model.device)
    prompts, limits = [[n] * 512 for n in range(999)], decoding.Decoding(int(free) // 2)
    decoder = limits.prepare(model, step, Sampling(512), prompts, 1, tokens)
    copies = 2 ** (rows - 1).bit_length() * 1024 * 131072 / 32
    assert decoder.rows == rows and decoder.cache * 32 * 131072 + copies <= free / 2


def test_a_cache_is_freed_as_soon_as_another_model_is_sampled_or_loaded(tiny):
    gc.disable()
    try:
        with pretend_gpu():
            loader, caches = Loader(Settings(device="cuda")), []
            for model in [loader.load(tiny) for _ in range(2)]:
                loader.workers.sample(model, PROMPTS, Sampling(2), generator(0))
                caches.append(weakref.ref(loader.workers.decoding._kept[2].cache))
            assert [cache() is None for cache in caches] == [True, False]
            loader.load(tiny)
            assert caches[1]() is None
    finally:
        gc.enable()


def test_the_cache_leaves_room_for_what_is_trained(tiny):
    sizes = []
    for rank in (0, 2):
        with pretend_gpu():
            loader = Loader(TrainSettings(model="", data=[], device="cuda", lora_rank=rank))
            trained = sum(map(torch.numel, loader.load(tiny).parameters()))
            sizes.append(loader.workers.decoding.cache_bytes)
            assert sizes[-1] == (80 * 2**30 - 20 * trained) // 2
    assert sizes[0] < sizes[1]


def test_tf32_is_on_only_while_it_suits_every_model(tiny, monkeypatch, capsys):
    errors = {"bf16": 1, "tf32": 0}
    monkeypatch.setattr(hardware, "rounding_error", lambda model, precision: errors[precision])
    with pretend_gpu():
        Loader(Settings(device="cuda", precision="fp32")).load(tiny)
        assert not torch.backends.cuda.matmul.allow_tf32
        loader = Loader(Settings(device="cuda"))
        loader.load_reference(tiny, loader.load(tiny, role="policy"))
        assert torch.backends.cuda.matmul.allow_tf32
        errors["tf32"] = 1
        loader.load(tiny, role="critic")
        assert not torch.backends.cuda.matmul.allow_tf32
    assert "critic runs on cuda in fp32, and so now do those in tf32" in capsys.readouterr().err


def test_a_gpu_that_this_build_has_no_kernels_for_is_named(tiny, capsys):
    with pretend_gpu(capability=(7, 0)):
        message = failure(capsys, tool, capsys, "sample", model=tiny, prompt="a", device="cuda")
    assert "pretend GPU (compute capability 7.0)" in message and "from source" in message


@on_both
@pytest.mark.parametrize("command", ["sft", "rm", "dpo", "ppo", "grpo"])
@pytest.mark.parametrize("more", [{}, {"lora_rank": 2, "recompute": True}, {"train_layers": 1}])
def test_every_trainer_starts_as_on_the_cpu(gpu, command, more, tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "compile": False} | more
    cpu = train(command, **job, out=tmp_path / "cpu")[0]
    with gpu():
        job |= {"compile": gpu is nullcontext, "device": "cuda", "precision": "bf16"}
        first = train(command, **job, out=tmp_path / "gpu")[0]
    if command in ("ppo", "grpo"):  # rounding changes its samples, and so its gradient
        assert first["kl"] == pytest.approx(0, abs=0.02)
        assert first["entropy"] == pytest.approx(cpu["entropy"], rel=0.1)
    else:
        assert first["loss"] == pytest.approx(cpu["loss"], abs=0.02)
        assert first["grad_norm"] == pytest.approx(cpu["grad_norm"], rel=0.05)


@on_both
def test_ppo_with_every_model_is_the_cpus_run_and_resumes(gpu, tiny, pairs, tmp_path):
    scorer = reward_model(tiny, tmp_path / "reward")
    job = {"model": tiny, "data": pairs, "reward": scorer, "critic": scorer, "eval_data": pairs}
    job |= {"minibatches": 1, "max_new_tokens": 3, "ptx_data": pairs, "steps": 1}
    lines = {}
    for device in ("cpu", "cuda"):
        with gpu() if device == "cuda" else nullcontext():
            train("ppo", **job, device=device, out=(out := tmp_path / device))
            lines[device] = train("ppo", **job | {"steps": 2}, device=device, out=out, resume=True)
    assert json.loads((out / "config.json").read_text())["device"] == "cuda"
    for name in ("loss", "reward", "kl", "eval_reward"):
        assert lines["cuda"][1][name] == pytest.approx(lines["cpu"][1][name], abs=1e-3)


@needs_gpu
@pytest.mark.parametrize(
    ("command", "more"), [("dpo", {"compile": True}), ("ppo", {}), ("ppo", {"lora_rank": 2})]
)
def test_a_sharded_model_on_nccl_starts_as_a_whole_one_and_resumes(
    command, more, tiny, pairs, tmp_path
):
    """One process is a mesh too. It has FSDP's streams and casts, but sends nothing."""
    job = {
        "model": tiny,
        "data": pairs,
        "device": "cuda",
        "precision": "bf16",
        "recompute": True,
    } | more
    whole = train(command, **job, out=tmp_path / "whole")[0]
    for steps in (2, 3):
        store = torch.distributed.FileStore(str(tmp_path / f"store{steps}"), 1)
        torch.distributed.init_process_group(
            "cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1
        )
        lines = train(
            command, **job, out=tmp_path / "run", shard_model=True, resume=True, steps=steps
        )
    assert len(lines) == 3 and lines[0]["loss"] == pytest.approx(whole["loss"], abs=1e-3)
    assert lines[0]["grad_norm"] == pytest.approx(whole["grad_norm"], rel=0.02)
