"""What an edited script relies on: rollouts, masks, columns, and the slicing of tensors."""

from functools import partial

import pytest
import torch
from helpers import (
    failure,
    layouts,
    random_model,
    random_rows,
    read_jsonl,
    train_watched,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.distributed import Workers
from minirlhf.logits import logprobs
from minirlhf.optim import Optimizer
from minirlhf.rewards import Sample
from minirlhf.run.script import Rollout, TrainSettings, evaluate, load_rows, load_tokenizer

WORKERS = Workers(torch.device("cpu"), micro_batch_tokens=100)


def marked(layout):
    """Rows in which only odd ids are trained."""
    return [
        Row(row.prompt, row.responses, [[t % 2 == 1 for t in r] for r in row.responses], {"n": n})
        for n, row in enumerate(random_rows(layout))
    ]


def scored(rows):
    samples = [Sample("", str(response), row.columns) for row in rows for response in row.responses]
    scores = torch.tensor([float(sum(r)) for row in rows for r in row.responses])
    return Rollout(rows, samples, {"reward": scores})


@given(layouts, st.randoms(use_true_random=False))
def test_filtering_and_joining_keep_all_of_a_response_together(layout, draws):
    whole = scored(marked(layout))
    keep = torch.tensor([draws.random() < 0.5 for _ in whole.samples])
    joined = Rollout([], []) + whole.filter(keep) + whole.filter(~keep)
    order = torch.argsort(~keep, stable=True).tolist()
    assert joined.responses == [whole.responses[n] for n in order]
    assert torch.equal(joined.mask, whole.mask[order])
    again = scored(joined.rows)
    assert joined.samples == again.samples and torch.equal(joined.scores, again.scores)


def test_a_filter_or_a_join_that_would_mix_things_up_is_refused():
    rollout = scored(marked([[1, 2, 3]]))
    for keep in ([0, 1], [True]):
        with pytest.raises(ValueError, match="True or False for each"):
            rollout.filter(keep)
    with pytest.raises(ValueError, match="score both"):
        rollout + Rollout(rollout.rows, rollout.samples)
    with pytest.raises(ValueError, match="a list for each response"):
        pack([Row([1], [[2, 3], [4, 5]], [[True, False]])])


@given(layouts)
def test_each_response_has_its_own_mask_and_it_is_the_rollouts(layout):
    rollout, model = scored(marked(layout)), random_model()
    assert torch.equal(rollout.mask, pack(rollout.rows).mask)
    every = logprobs(model, pack(random_rows(layout)))
    got = WORKERS.infer(partial(logprobs, model), rollout.rows)
    assert_close(got, every * rollout.mask, atol=1e-4, rtol=0)


@given(layouts, st.randoms(use_true_random=False))
def test_a_loss_gets_its_own_part_of_every_tensor(layout, draws):
    rows, model = random_rows(layout), torch.nn.Linear(1, 1)
    ids, seen = pack(rows).unpack(pack(rows).targets), []

    def loss(batch, ids, sums):
        assert torch.equal(ids, batch.unpack(batch.targets)) and torch.equal(sums, ids.sum(-1))
        seen.extend(sums.tolist())
        return {"loss": model.bias * sums}

    part = draws.sample(range(len(rows)), draws.randint(1, len(rows)))
    optimizer = Optimizer([model], WORKERS, lambda step: 0.1)
    optimizer.update(1, loss, rows, part, ids=ids, sums=ids.sum(-1))
    order = sorted(part) if len(part) == len(rows) else part
    assert seen == [sum(response) for n in order for response in rows[n].responses]
    assert evaluate(WORKERS, loss, rows, ids=ids, sums=ids.sum(-1))["loss"] == pytest.approx(
        (model.bias * ids.sum(-1)).mean().item(), rel=1e-5
    )
    for wrong in (ids[1:], ids[:, 1:], ids.sum()):
        with pytest.raises(ValueError, match="`ids` must be"):
            optimizer.update(1, loss, rows, ids=wrong)


def test_rows_keep_their_other_columns_when_they_are_cut(tiny, tmp_path):
    rows = [{"prompt": "x" * 50 * n, "completion": "y", "weight": n, "tags": [n]} for n in (1, 9)]
    cfg = TrainSettings(
        model=tiny, data=[str(write_jsonl(tmp_path / "a.jsonl", rows))], eval_fraction=0
    )
    items = load_rows(cfg, load_tokenizer(tiny), "completion").items
    assert [items[n].columns for n in (0, 1)] == [{"weight": n, "tags": [n]} for n in (1, 9)]
    assert items[1].tokens == 256


@pytest.mark.parametrize("name", ["entropy", "kl_coef", "seconds"])
def test_a_metric_cannot_take_anothers_name(name, tiny, pairs, tmp_path, capsys):
    job = {"model": tiny, "data": pairs, "out": tmp_path}
    message = failure(
        capsys, train_watched, "ppo", lambda run: run.log({name: 1}, mean=True), **job
    )
    assert f"{name!r} is logged already" in message


def test_a_metric_of_several_updates_is_their_mean(tiny, pairs, tmp_path):
    def log(run):
        for value in (1, 2, 6 * run.step):
            run.log({"mine": value}, mean=True)

    train_watched("sft", log, model=tiny, data=pairs, out=tmp_path)
    assert [line["mine"] for line in read_jsonl(tmp_path / "metrics.jsonl")] == [3, 5]
