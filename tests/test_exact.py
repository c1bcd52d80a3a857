"""The real scripts against the true optimum."""

import json
import shlex

import pytest
import torch
from helpers import all_logits, failure, fixed_policy, slow

from minirlhf.commands import main
from minirlhf.commands.exact import recipes
from minirlhf.common.console import UserError
from minirlhf.exact import RESPONSES, ExactTask, noisy, reward
from minirlhf.pretrained import load_model


@pytest.mark.parametrize(
    "method", ["ppo", "rloo", "grpo", "dpo", *slow("ppo-critic", "rloo-noisy", "rm-ppo")]
)
def test_it_reaches_the_optimum(method, exact_folder):
    task = ExactTask(exact_folder)
    assert task.measure(exact_folder / "model").distance >= 0.4
    for name in ["rm"] * (method == "rm-ppo") + [method]:
        main(recipes(exact_folder)[name])
    assert task.measure(exact_folder / "runs" / method / "model").distance < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ppo", "dpo", "sft"])
def test_t5_reaches_the_optimum(method, tmp_path):
    task = ExactTask.write(tmp_path, t5=True)
    assert task.measure(tmp_path / "model").distance >= 0.4
    main(recipes(tmp_path)[method])
    assert task.measure(tmp_path / "runs" / method / "model").distance < 0.01


@pytest.mark.slow
def test_ppo_reaches_the_optimum_of_another_beta_and_temperature(exact_folder, tmp_path):
    changes = ["--kl-coef", "0.7", "--temperature", "0.6", "--out", str(tmp_path / "run")]
    main(recipes(exact_folder)["ppo"] + changes)
    task = ExactTask(exact_folder, beta=0.7, temperature=0.6)
    assert task.measure(tmp_path / "run/model").distance < 0.01


def test_the_objective_falls_short_by_beta_times_the_distance(exact_folder):
    task = ExactTask(exact_folder, beta=0.5)
    (best,) = task.frontier([0.5])
    assert len(RESPONSES) == 121 and best.distance == pytest.approx(0, abs=1e-12)
    for seed in range(5):
        table = torch.randn(2, 121, generator=torch.manual_seed(seed)).log_softmax(-1)
        other = task.measure(lambda prompts, responses, table=table: table.flatten())
        shortfall = (best.reward - 0.5 * best.kl) - (other.reward - 0.5 * other.kl)
        assert shortfall == pytest.approx(0.5 * other.distance) and shortfall > 0


def test_the_noisy_reward_passes_or_fails_with_the_same_mean():
    noisy_reward = noisy(seed=1)
    for prompt, text in (("a", "abab"), ("a", "cccc"), ("cab", "bab"), ("a", "")):
        scores = noisy_reward([prompt] * 20000, [text] * 20000)
        assert sum(scores) / 20000 == pytest.approx(reward([prompt], [text])[0], abs=0.05)
        assert {round(score, 6) for score in scores} <= {-1.2, 3.8}


def test_the_pad_token_is_its_own_and_is_never_written(exact_folder):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(exact_folder / "model")
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (0, 4)
    logits = all_logits(load_model(exact_folder / "model"), [4, 4, 3, 1, 2, 0, 4])
    assert logits.softmax(-1)[:, 4].max() < 1e-15


def test_a_task_with_no_pad_token_still_opens_and_each_prompt_has_its_distance(tmp_path):
    task = ExactTask(fixed_policy(tmp_path / "model", [0, 0, 0, 0]).parent)
    table = torch.stack([task.optimum()[0], task.reference[1]])
    found = task.measure(lambda prompts, responses: table.flatten())
    assert found.distance > 0.1
    assert found.distances == pytest.approx({"a": 0, "cab": 2 * found.distance})


def test_a_policy_can_be_a_function_but_must_be_a_distribution(exact_folder):
    task, model = ExactTask(exact_folder), load_model(exact_folder / "model")

    def policy(prompts, responses):
        return [
            all_logits(model, p + r).log_softmax(-1)[range(len(p) - 1, len(p + r) - 1), r].sum()
            for p, r in zip(prompts, responses, strict=True)
        ]

    assert task.measure(policy).kl == pytest.approx(0, abs=1e-6)
    with pytest.raises(UserError, match="not to 1"):
        task.measure(lambda prompts, responses: [-1.0] * len(prompts))


def test_the_printed_commands_run_and_sft_reaches_the_optimum(tmp_path, capsys):
    main(["exact", str(tmp_path / "a task")])
    for line in capsys.readouterr().out.splitlines()[-2:]:
        main(shlex.split(line)[1:])
    assert json.loads(capsys.readouterr().out)["distance"] < 0.01
    assert "not empty" in failure(capsys, main, ["exact", str(tmp_path)])
