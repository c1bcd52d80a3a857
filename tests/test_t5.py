import pytest
import torch
from helpers import (
    ENCODER_DECODERS,
    failure,
    largest_difference,
    layouts,
    random_model,
    random_rows,
    stored_model,
    tool,
    train,
    write_jsonl,
)
from hypothesis import given
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.data.encode import Query
from minirlhf.data.records import Record
from minirlhf.logits import logprobs
from minirlhf.pretrained import load_model, load_tokenizer
from minirlhf.rewards.judge import ONE
from minirlhf.run.rollout import Rollout


@pytest.fixture(scope="module")
def flan(tmp_path_factory):
    return stored_model("flan-t5", tmp_path_factory.mktemp("t5") / "model")


def logits_of(model, row):
    batch = pack([row])
    return model(batch, batch.states) @ model.vocabulary_matrix().T


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_logits_match_transformers_however_the_folder_was_saved(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    ours, resaved = stored_model(name, tmp_path / "ours"), tmp_path / "resaved"
    theirs, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        ours, output_loading_info=True
    )
    assert not any(report.values()), report
    theirs.save_pretrained(resaved)
    (row,) = random_rows([[60, 45]])
    expected = theirs(torch.tensor([row.prompt]), labels=torch.tensor(row.responses)).logits[0]
    for model in (random_model(name), load_model(ours), load_model(resaved)):
        assert_close(logits_of(model, row), expected, atol=1e-4, rtol=0)


@given(layouts)
def test_packed_equals_one_by_one(layout):
    model, rows = random_model("flan-t5"), random_rows(layout)
    packed = logprobs(model, pack(rows))
    alone = [logprobs(model, pack([Row(r.prompt, [x])]))[0] for r in rows for x in r.responses]
    alone = torch.nn.utils.rnn.pad_sequence(alone, batch_first=True)
    assert_close(packed, alone, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(x.mean(), list(model.parameters())) for x in (packed, alone)]
    assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_a_prompt_gets_one_closing_token_and_a_response_stands_apart(flan):
    tokenizer = load_tokenizer(flan)
    plain, closed, empty = tokenizer.prompts(["a pear", "a pear<|endoftext|>", ""])
    assert plain == closed and plain[-1] == 0 != plain[-2] and empty == [0]
    row = Row(plain, tokenizer.responses(["a pear"], ["good"]))
    (sample,) = Rollout.of([Query(plain, Record("a pear"))], [row], tokenizer).samples
    assert (sample.response, sample.text) == ("good", "a pear\n\ngood")


@pytest.mark.parametrize("command", ["sft", "dpo", "ppo"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_trains(command, precision, flan, pairs, tmp_path):
    lines = train(command, model=flan, data=pairs, out=tmp_path, lr=1e-3, precision=precision)
    assert largest_difference(flan, tmp_path / "model") > 1e-4
    assert command != "dpo" or lines[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert command != "ppo" or lines[0]["kl"] == 0


def test_earlier_turns_go_to_the_encoder(flan, tmp_path, capsys):
    turns = [{"role": r, "content": f"turn{n}"} for n, r in enumerate(["user", "assistant"] * 2)]
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}])
    train("sft", model=flan, data=data, out=tmp_path / "run")
    assert "turn2\n\nAssistant:<|endoftext|>[[ turn3<|endoftext|>]]" in capsys.readouterr().err


def test_it_judges_by_its_first_tokens_odds(flan, tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Hi", "response": "a pear"}])
    (line,) = tool(capsys, "score", reward=f"judge:{flan}", judge_question="Good?", data=data)

    model, tokenizer = load_model(flan), load_tokenizer(flan)
    (asked,) = tokenizer.prompts(
        [ONE.format(prompt="Hi", response="a pear", question="Good?") + "\nAnswer:"]
    )
    firsts = [ids[:1] for ids in tokenizer.responses([""] * 4, ["yes", "Yes", "no", "No"])]
    yes, no = logprobs(model, pack([Row(asked, firsts)])).view(2, 2).logsumexp(-1)
    assert line["reward"] == pytest.approx((yes - no).item(), abs=1e-4)


def test_what_it_cannot_do_is_refused(flan, pairs, tmp_path, capsys):
    job = {"model": flan, "out": tmp_path / "run"}
    assert "encoder-decoder" in failure(capsys, train, "rm", **job, data=pairs)
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": "a pear"}])
    assert "plain text" in failure(capsys, train, "sft", **job, data=text)
