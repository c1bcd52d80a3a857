"""train_ppo.py, whole, against the plain step in plain_ppo.py."""

import json
from types import SimpleNamespace

import pytest
import torch
from helpers import reward_function, reward_model, train, write_jsonl
from plain_ppo import ppo_step, states
from torch.testing import assert_close

from minirlhf.data.dataset import Data
from minirlhf.distributed import generator
from minirlhf.exact import prompt_ids
from minirlhf.pretrained import load_model

PROMPTS = ["a", "cab", "bb", "abcab"] * 4
JOB = {"steps": 2, "batch_size": 16, "ppo_epochs": 2, "minibatches": 2, "max_new_tokens": 7}
JOB |= {"lr": 3e-3, "lr_decay": "none", "kl_coef": 0.3, "normalize_reward": False, "guard": False}
OTHERS = {"clip": 0.07, "gamma": 0.9, "lam": 0.6, "value_coef": 0.7, "ema_decay": 0.5}
OTHERS |= {"temperature": 0.8, "micro_batch_tokens": 20, "scale_value_loss": False}


def head_critic(policy, run):
    """Its inputs' means and spreads are fixed before step 1, so they are taken from the run."""
    saved = torch.load(run / "checkpoint/state.pt")["state"]["optimizer"]["models"]
    weight, bias = torch.zeros(32, requires_grad=True), torch.zeros((), requires_grad=True)
    center, spread = saved["1.center"], saved["1.spread"]
    return [weight, bias], lambda ids: 5 * ((states(policy, ids) - center) / spread @ weight + bias)


def model_critic(folder):
    model, bias = load_model(folder, "scores"), torch.zeros((), requires_grad=True)
    return [*model.parameters(), bias], lambda ids: model.score(states(model, ids))[..., 0] + bias


@pytest.mark.parametrize("separate", [False, True], ids=["head", "critic"])
@pytest.mark.parametrize("flags", [{}, OTHERS], ids=["defaults", "others"])
def test_the_script_reaches_the_plain_steps_weights(separate, flags, exact_folder, tmp_path):
    start, run = exact_folder / "model", tmp_path / "run"
    flags = JOB | flags | ({"critic": reward_model(start, tmp_path / "rm")} if separate else {})
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    lines = train(
        "ppo", model=start, data=data, reward=reward_function("one_letter"), out=run, **flags
    )
    assert all(line["clip_fraction"] > 0.05 for line in lines) and lines[1]["kl"] != lines[0]["kl"]

    cfg = SimpleNamespace(**json.loads((run / "config.json").read_text()))
    policy, reference = load_model(start), load_model(start)
    weights, critic = model_critic(cfg.critic) if separate else head_critic(policy, run)
    adam = torch.optim.Adam([*policy.parameters(), *weights], cfg.lr, eps=cfg.adam_eps)
    order, history = Data(PROMPTS, range(16), [], 16, cfg.seed, always_full=True), []
    for step in (1, 2):
        prompts, draws = list(map(prompt_ids, order.batch(step))), generator(cfg.seed, step)
        ppo_step(cfg, policy, critic, reference, adam, prompts, lambda ids: ids.count(1), draws)
        history.append({name: weight.clone() for name, weight in policy.state_dict().items()})

    (first, last), d = history, cfg.ema_decay
    average = {name: (d * first[name] + last[name]) / (d + 1) for name in last}
    assert_close(load_model(run / "model").state_dict(), last, atol=2e-5, rtol=0)
    assert_close(load_model(run / "ema").state_dict(), average, atol=2e-5, rtol=0)
