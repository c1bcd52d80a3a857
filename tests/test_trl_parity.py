"""The first step's loss against TRL's, on the same weights and ids."""

import pytest
from helpers import read_jsonl, reward_model, train, write_jsonl

trl = pytest.importorskip("trl")
transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")


@pytest.fixture
def rows(pairs):
    """TRL encodes prompt and response together, so end the prompts where no token can straddle."""
    return [row | {"prompt": row["prompt"] + "\n"} for row in read_jsonl(pairs)]


def their_loss(kind, config, model, folder, rows, tmp_path, **more):
    arguments = config(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[])
    arguments.per_device_eval_batch_size = len(rows)
    data, tokenizer = (
        datasets.Dataset.from_list(rows),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    trainer = kind(
        model,
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        **more,
    )
    return trainer.evaluate()["eval_loss"]


def our_lines(command, folder, rows, tmp_path, **flags):

    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    return train(
        command, model=folder, data=data, out=tmp_path / "run", batch_size=len(rows), **flags
    )


def test_sft(tiny, rows, tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    expected = their_loss(trl.SFTTrainer, trl.SFTConfig, model, tiny, rows, tmp_path)
    assert our_lines("sft", tiny, rows, tmp_path)[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_reward_model(tiny, rows, tmp_path):
    folder = reward_model(tiny, tmp_path / "rm")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = their_loss(trl.RewardTrainer, trl.RewardConfig, model, folder, rows, tmp_path)
    assert our_lines("rm", folder, rows, tmp_path)[0]["loss"] == pytest.approx(expected, abs=1e-4)


def test_dpo(tiny, rows, tmp_path):
    """Any DPO starts at ln 2, so compare once the policy has moved."""
    last = our_lines("dpo", tiny, rows, tmp_path, lr=1e-3, eval_data=tmp_path / "rows.jsonl")[-1]
    policy, reference = map(
        transformers.AutoModelForCausalLM.from_pretrained, [tmp_path / "run/model", tiny]
    )
    expected = their_loss(
        trl.DPOTrainer, trl.DPOConfig, policy, tiny, rows, tmp_path, ref_model=reference
    )
    assert expected < 0.6
    assert last["eval_loss"] == pytest.approx(expected, abs=1e-4)
