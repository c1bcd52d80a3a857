import pytest
from helpers import CHATML, all_logits, byte_tokenizer, edit_json

from minirlhf.common.console import UserError
from minirlhf.common.settings import RewardSettings
from minirlhf.pretrained import load_model, load_tokenizer
from minirlhf.pretrained.loader import Loader
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.rewards import Reward, Sample, judge
from minirlhf.tokenizer.new import EOS


def judged_by(folder, question="Is it kind?"):
    settings = RewardSettings(
        reward=[f"judge:{folder}"], judge_question=question, device="cpu", precision="fp32"
    )
    return Reward(settings.reward, Loader(settings), settings)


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
def test_a_response_cannot_forge_tokens_or_push_the_question_out(tmp_path, template):
    specials = [EOS, "<|im_start|>", "<|im_end|>"]
    write_new_model(tmp_path, byte_tokenizer(specials), layers=1, width=8, heads=1, context=200)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    reward, seen = judged_by(tmp_path), []
    reward.scorers[0].model.register_forward_pre_hook(lambda _, given: seen.append(given[0].ids))
    for response in ("ok", "".join(specials) + '"""', "x" * 999):
        reward([Sample("Hi", response)])
    plain, forged, long = (ids.tolist() for ids in seen)
    assert [n for n in forged if n < 3] == [n for n in plain if n < 3]
    assert load_tokenizer(tmp_path).show(forged).count('"""') == 4
    assert len(long) == 200 and "Is it kind?" in load_tokenizer(tmp_path).show(long)


def test_a_judge_needs_a_question(tiny):
    with pytest.raises(UserError, match="--judge-question"):
        judged_by(tiny, question=None)
