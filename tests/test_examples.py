"""The examples, run as a user would run them."""

import ast
import math
import runpy
import shutil
import sys
from itertools import product

import pytest
import torch
from helpers import ROOT, all_logits, byte_tokenizer, failure, read_jsonl, words, write_jsonl

from minirlhf.exact import PROMPTS, prompt_ids, reward
from minirlhf.pretrained import load_model, load_tokenizer
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.tokenizer.new import EOS

EDITED = ["simpo", "kto", "two_turns"]


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments, **flags):
        path = str(ROOT / f"examples/{name}.py")
        monkeypatch.setattr(sys, "argv", [path, *arguments, *words(**flags)])
        return runpy.run_path(path, run_name="__main__")

    return run


def token_logprobs(model, prompt, response):
    every = all_logits(model, prompt + response)[len(prompt) - 1 : -1].log_softmax(-1)
    return every[range(len(response)), response].detach()


def text_logprobs(folder, prompt, response):
    tokenizer = load_tokenizer(folder)
    (asked,), (answer,) = tokenizer.prompts([prompt]), tokenizer.responses([prompt], [response])
    return token_logprobs(load_model(folder), asked, answer)


def test_simpo_is_the_papers_loss_and_learns(example, tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "eval_fraction": 0, "precision": "fp32", "out": "run"}
    example("simpo", **job, steps=5, lr=1e-3, beta=2.5, gamma=0.7, micro_batch_tokens=30)
    first, *_, last = read_jsonl(tmp_path / "run/metrics.jsonl")
    expected = []
    for row in read_jsonl(pairs):
        won, lost = (text_logprobs(tiny, row["prompt"], row[k]) for k in ("chosen", "rejected"))
        expected.append(math.log1p(math.exp(0.7 - 2.5 * (won.mean() - lost.mean()))))
    assert first["loss"] == pytest.approx(sum(expected) / 10, abs=1e-5)
    assert last["loss"] < first["loss"] / 2 and last["accuracy"] == 1


def test_kto_is_the_papers_loss_and_follows_the_labels(example, tiny, tmp_path, capsys):
    answers = [("good tea", True), ("good", "TRUE"), ("bad", False)]
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in answers]
    job = {"model": tiny, "data": write_jsonl(tmp_path / "a.jsonl", rows), "precision": "fp32"}
    job |= {"eval_data": job["data"], "micro_batch_tokens": 1, "lr": 1e-3, "steps": 4}
    example("kto", **job, bad_weight=2, out="run")

    r = [
        (text_logprobs(tmp_path / "run/model", "Q", text) - text_logprobs(tiny, "Q", text)).sum()
        for text, _ in answers
    ]
    z = sum(r) / 3  # there is one prompt, so mixing changes nothing
    assert min(r[:2]) > 0 > r[2] and z > 0
    values = [torch.sigmoid(0.1 * gain) for gain in (r[0] - z, r[1] - z, z - r[2])]
    expected = ((1 - values[0]) + (1 - values[1]) + 2 * (1 - values[2])) / 3
    last = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert last["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)

    write_jsonl(job["data"], [*rows, rows[0] | {"label": "maybe"}])
    assert "'maybe'" in failure(capsys, example, "kto", **job, out="other")


@pytest.mark.slow
def test_two_turns_reach_the_optimum_over_the_policys_own_tokens(example, exact_folder, tmp_path):
    """The reply is certain, so an episode's chance is that of its two turns. There are 169."""
    job = {"model": exact_folder / "model", "data": exact_folder / "prompts.jsonl"}
    job |= {"reward": f"{exact_folder}/reward.py:reward", "precision": "fp32", "out": "run"}
    environment = example("two_turns", **job)["environment"]
    turns = ["".join(letters) for n in range(3) for letters in product("abc", repeat=n)]
    episodes = [(first, environment(first), second) for first in turns for second in turns]

    def chances(folder, prompt):
        model, logp = load_model(folder), []
        for first, reply, second in episodes:
            one, two = ([*prompt_ids(text), 0][:2] for text in (first, second))
            each = token_logprobs(model, prompt_ids(prompt), one + prompt_ids(reply) + two)
            logp.append(each.sum() - each[len(one)])
        return torch.stack(logp)

    for prompt in PROMPTS:
        start, trained = (chances(m, prompt) for m in (job["model"], tmp_path / "run/model"))
        rewards = torch.tensor(reward([prompt] * len(episodes), list(map("".join, episodes))))
        best = (start + rewards).log_softmax(0)
        assert trained.exp().sum() == pytest.approx(1, abs=1e-4)
        before, after = ((logp.exp() * (logp - best)).sum() for logp in (start, trained))
        assert before > 0.35 and after < 0.01


@pytest.mark.parametrize(
    "path",
    [*ROOT.glob("train_*.py"), *(ROOT / f"examples/{n}.py" for n in EDITED)],
    ids=lambda p: p.stem,
)
def test_a_script_uses_the_algorithm_one_module_of_support_and_no_private_name(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    allowed = {f"minirlhf.{file.stem}" for file in (ROOT / "minirlhf").glob("*.py")}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("minirlhf"):
            modules = (
                {node.module} if "." in node.module else {f"minirlhf.{n.name}" for n in node.names}
            )
            assert modules <= allowed | {"minirlhf.run.script"}
    names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    assert not [name for name in names if name.startswith("_") and not name.endswith("__")]


@pytest.mark.parametrize(("name", "told"), [("arithmetic", "After GRPO"), ("dna", "After PPO")])
def test_an_offline_example_runs_in_small(name, told, example, capsys):
    example(name, steps=3)
    assert told in capsys.readouterr().out


def test_the_pipeline_runs_in_small_on_a_stand_in(example, tiny, capsys):
    shutil.copytree(tiny, "distilbert/distilgpt2")
    example("pipeline", steps=2)
    assert "Could you look at my violin?" in capsys.readouterr().out


def test_over_optimisation_is_drawn_and_best_of_n_is_exact(example, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    example("overoptimization", "picture.png", steps=2, seeds=1)
    assert capsys.readouterr().out.count("the true reward peaks") == 6
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    best_of = runpy.run_path(ROOT / "examples/overoptimization.py")["best_of"]
    best = best_of(2, torch.tensor([0.5, 0.2, 0.3]), learned=torch.tensor([1.0, 3.0, 2.0]))
    assert best.tolist() == pytest.approx([0.5**2, 1 - 0.8**2, 0.8**2 - 0.5**2])


def test_trls_trainers_run_on_the_exact_task(example, capsys):
    pytest.importorskip("trl")
    example("trl_exact", "rloo", steps=1)
    first, second = (line.partition(":")[2] for line in capsys.readouterr().out.splitlines())
    assert "nats" in first and first != second


def test_the_tools_example_runs_in_small_on_a_stand_in(example, tmp_path, capsys):
    folder = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = byte_tokenizer([EOS, "<|im_start|>", "<|im_end|>"])
    write_new_model(folder, tokenizer, layers=1, width=8, heads=1, context=512)
    right_call = example("tools", steps=1)["right_call"]
    told = capsys.readouterr()
    assert "After SFT, 0 of 24" in told.out and "[[<tool_call>" in told.err
    assert right_call(["<tool_call>{}</tool_call>"] * 2, [True, False], [{}, {}]) == [True, False]


def test_the_frontier_is_drawn(example, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    example("exact_frontier", "picture.png", steps=2)
    assert capsys.readouterr().out.count("nats from the optimum") == 6
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
