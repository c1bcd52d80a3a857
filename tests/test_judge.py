import pytest
from helpers import CHATML, all_logits, byte_tokenizer, edit_json

from minirlhf.console import UserError
from minirlhf.flags import RewardSettings
from minirlhf.pretrained import load_model, load_tokenizer
from minirlhf.rewards import Reward, Sample, judge
from minirlhf.runtime import Runtime
from minirlhf.scratch import EOS, write_new_model


def judged_by(folder, question="Is it kind?"):
    settings = RewardSettings(
        reward=[f"judge:{folder}"], judge_question=question, device="cpu", precision="fp32"
    )
    return Reward(settings.reward, Runtime(settings), settings)


def test_the_score_is_the_log_odds_of_yes_over_no(tiny):
    tokenizer = load_tokenizer(tiny)
    text = judge.ONE.format(prompt="Hi", response="one\ntwo", question="Is it kind?") + "\nAnswer:"
    probs = all_logits(load_model(tiny), tokenizer.prompts([text])[0])[-1].softmax(-1)
    # With this tokenizer a space is a token of its own, which could begin either answer.
    yes, no = (
        sum(probs[ids[0]] for ids in tokenizer.prompts(s)) for s in (["yes", "Yes"], ["no", "No"])
    )
    score = judged_by(tiny)([Sample("Hi", "one\ntwo")])
    assert score.item() == pytest.approx((yes / no).log().item(), abs=1e-5)


def test_against_a_reference_the_order_does_not_count(tiny):
    pairs = [("good", "bad"), ("bad", "good"), ("same", "same")]
    samples = [Sample("Hi", ours, {"reference": theirs}) for ours, theirs in pairs]
    forward, backward, tie, alone = judged_by(tiny)([*samples, Sample("Hi", "x")]).tolist()
    assert abs(forward) > 1e-4 and forward == pytest.approx(-backward, abs=1e-5)
    assert tie == pytest.approx(0, abs=1e-5)
    assert alone == pytest.approx(judged_by(tiny)([Sample("Hi", "x")]).item(), abs=1e-5)


@pytest.mark.parametrize("template", [None, CHATML])
def test_a_response_cannot_forge_tokens_or_push_the_question_out(tmp_path, monkeypatch, template):
    specials = [EOS, "<|im_start|>", "<|im_end|>"]
    write_new_model(tmp_path, byte_tokenizer(specials), layers=1, width=8, heads=1, context=200)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    seen, run_rows = [], judge.run_rows
    monkeypatch.setattr(judge, "run_rows", lambda *args: seen.extend(args[1]) or run_rows(*args))
    judged_by(tmp_path)(
        [Sample("Hi", "ok"), Sample("Hi", "".join(specials) + '"""'), Sample("Hi", "x" * 999)]
    )
    plain, forged, long = ([*row.prompt, *row.responses[0]] for row in seen)
    assert [n for n in forged if n < 3] == [n for n in plain if n < 3]
    assert load_tokenizer(tmp_path).show(forged).count('"""') == 4
    assert len(long) == 200 and "Is it kind?" in load_tokenizer(tmp_path).show(long)


def test_a_judge_needs_a_question(tiny):
    with pytest.raises(UserError, match="--judge-question"):
        judged_by(tiny, question=None)
