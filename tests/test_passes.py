"""No pass is run whose result is known or unused, and none is reused wrongly."""

from functools import partial

import pytest
import torch
from helpers import random_model, random_rows, train_watched, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.batch import Row
from minirlhf.distributed import Workers
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.optim import Optimizer
from minirlhf.run.script import Passes

ROWS = random_rows([[3, 4, 2], [2, 5, 1], [4, 1, 3]])


def parts(tokens):
    model = random_model()
    optimizer = Optimizer([model], Workers(model.device, tokens), lambda step: 0.01, eps=1e-5)
    return model, optimizer, partial(logprobs, model)


def loss_of(forward):
    return lambda batch: {"loss": -forward(batch)}


@given(
    st.lists(st.sampled_from(["infer", "update", "part", "other rows", "edit"]), max_size=6),
    st.sampled_from([1, 99]),
)
def test_whatever_a_script_does_it_trains_as_it_would_with_no_reuse(script, tokens):
    ends, others = [], [Row(row.prompt[::-1], row.responses) for row in ROWS]
    for reusing in (False, True):
        model, optimizer, forward = parts(tokens)
        infer = partial(optimizer.workers.infer, forward)
        if reusing:
            forward = Passes(forward, optimizer)
            infer = forward.infer
        seen = []
        for action in ["infer", *script, "update"]:
            if action == "infer":
                seen.append(infer(ROWS))
            elif action == "edit":
                with torch.no_grad():
                    model.final_norm.weight *= 2
            else:
                rows, part = others if action == "other rows" else ROWS, [1] * (action == "part")
                seen.append(optimizer.update(1, loss_of(forward), rows, part or None)["loss"])
        ends.append((seen, model.state_dict()))
    assert_close(*ends, atol=0, rtol=0)


def test_recall_gives_the_results_from_before_an_update_on_all_rows_or_refuses():
    _, optimizer, function = parts(tokens=1)
    forward, before = Passes(function, optimizer), optimizer.workers.infer(function, ROWS)
    optimizer.update(1, loss_of(forward), ROWS)
    assert torch.equal(forward.recall(ROWS), before)
    optimizer.update(2, loss_of(forward), ROWS, [0])
    with pytest.raises(ValueError, match="each of the 6 responses"):
        forward.recall(ROWS)


@pytest.fixture
def passes(monkeypatch):
    """The rows of each pass outside the sampler."""
    seen, real = [], Transformer.forward

    def counted(model, batch, read):
        seen.append(len(batch.rows))
        return real(model, batch, read)

    monkeypatch.setattr(Transformer, "forward", counted)
    return seen


@pytest.mark.parametrize(
    ("command", "flags", "times"),
    [
        ("ppo", {}, 3),  # the reference, the old policy, and the updates
        ("ppo", {"minibatches": 1}, 2),
        ("ppo", {"minibatches": 1, "ppo_epochs": 2}, 3),
        ("grpo", {"micro_batch_tokens": 1}, 2),
        ("grpo", {"micro_batch_tokens": 1, "kl_coef": 0}, 1),
        ("grpo", {"micro_batch_tokens": 1, "kl_coef": 0, "recipe": "rloo"}, 1),
        ("grpo", {"recipe": "rloo"}, 2),
    ],
)
def test_how_often_a_step_runs_each_row(command, flags, times, passes, tiny, pairs, tmp_path):
    job = {"model": tiny, "data": pairs, "out": tmp_path, "batch_size": 8, "group_size": 4}
    so_far = []
    train_watched(command, lambda run: so_far.append(sum(passes)), **job, **flags)
    assert so_far[1] - so_far[0] == 2 * times


def test_before_its_first_step_ppo_runs_few_long_prompts(passes, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("minirlhf.run.monitor.FEW_TOKENS", 0)
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{n} " + "x" * 200} for n in range(40)])
    job = {"model": tiny, "data": data, "out": tmp_path / "run", "batch_size": 2, "steps": 1}
    so_far = []
    train_watched("ppo", lambda run: so_far.append(sum(passes)), **job)
    assert so_far == [2]  # for the critic's scale
