import json
import random

import pytest
import torch
from helpers import (
    CHATML,
    copy_model,
    edit_json,
    failure,
    read_jsonl,
    reward_function,
    reward_model,
    tool,
    train,
    weights,
    words,
    write_jsonl,
)
from safetensors.torch import save_file
from torch.testing import assert_close

from minirlhf.commands import main
from minirlhf.common.console import UserError
from minirlhf.common.settings import Settings
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward, Sample

LOADER = Loader(Settings(device="cpu", precision="fp32"))
QUESTION = [{"role": "user", "content": "Tea?"}]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", r"raised KeyError at line \d+: 'no such thing'"),
        ("nan", "gave NaN for 'b'"),
        ("too_few", "gave 1 scores for 2 responses"),
        ("words", "must return a list of numbers"),
        ("missing", "a function's NAME"),
        ("answer_column", "wants `answer`, which is not a column"),
    ],
)
def test_a_bad_function_is_named(name, message):
    with pytest.raises(UserError, match=message):
        Reward(reward_function(name), LOADER)([Sample("a", "b"), Sample("a", "c")])


def test_a_function_gets_the_columns_that_it_asks_for():
    samples = [Sample("2+2=", text, {"Answer": "4", "id": 7}) for text in "45"]
    for name, scores in [("answer_column", [1, 0]), ("all_columns", [2, 2]), ("zero", [0, 0])]:
        assert Reward(reward_function(name), LOADER)(samples).tolist() == scores


def test_a_language_model_is_refused_as_a_reward(tiny):
    with pytest.raises(UserError, match="no trained score head"):
        Reward(str(tiny), LOADER)


def test_a_reward_model_with_permuted_ids_gives_the_same_scores(tiny, tmp_path):
    folder = reward_model(tiny, tmp_path / "a")
    other = copy_model(folder, tmp_path / "b")
    spec, state = json.loads((other / "tokenizer.json").read_text()), weights(folder)
    size = len(spec["model"]["vocab"])
    spec["model"]["vocab"] = {token: -n % size for token, n in spec["model"]["vocab"].items()}
    (other / "tokenizer.json").write_text(json.dumps(spec))
    state["transformer.wte.weight"][1:size] = state["transformer.wte.weight"][1:size].flip(0)
    save_file(state, other / "model.safetensors")
    samples = [Sample("a pear", " is good"), Sample(QUESTION, "naïve 茶"), Sample("long " * 99, "")]
    assert_close(*(Reward(str(name), LOADER)(samples) for name in (folder, other)))


@pytest.mark.parametrize("prompt", ["Tea?", QUESTION])
@pytest.mark.parametrize("template", [None, CHATML])
def test_scoring_gives_what_reward_training_saw(tiny, tmp_path, capsys, prompt, template):
    folder = reward_model(tiny, tmp_path / "rm")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "chosen": "Yes", "rejected": ""}])
    margin = train("rm", model=folder, data=data, out=tmp_path / "run")[0]["margin"]
    assert abs(margin) > 0.01
    assert tool(capsys, "score", reward=folder, data=data)[0]["margin"] == pytest.approx(
        margin, abs=1e-5
    )


def test_a_reward_model_gets_the_messages_and_not_the_policys_template(tiny, tmp_path, capsys):
    folder, policy = reward_model(tiny, tmp_path / "rm"), copy_model(tiny, tmp_path / "policy")
    edit_json(policy / "tokenizer_config.json", chat_template=CHATML)
    (line,) = tool(
        capsys, "sample", model=policy, prompt="Tea?", chat=True, reward=folder, jsonl=True
    )
    expected = Reward(str(folder), LOADER)([Sample(QUESTION, line["response"])])
    assert line["reward"] == pytest.approx(expected.item())


def test_a_constant_scorer_is_right_half_the_time(pairs, capsys):
    (summary,) = tool(capsys, "score", reward=reward_function("zero"), data=pairs)
    assert (summary["accuracy"], summary["pairs"]) == (0.5, 10)


def test_sampled_lines_can_be_scored_again(tiny, pairs, tmp_path, capsys):
    flags = {"reward": reward_model(tiny, tmp_path / "rm"), "max_new_tokens": 8, "jsonl": True}
    lines = tool(capsys, "sample", model=[tiny, tiny], data=pairs, n=2, **flags)
    assert len(lines) == 40 and lines[0] == lines[1] != lines[2]
    data = write_jsonl(tmp_path / "lines.jsonl", lines)
    again = tool(capsys, "score", reward=flags["reward"], data=data)
    assert_close(
        *(torch.tensor([x["reward"] for x in xs]) for xs in (lines, again)), atol=1e-4, rtol=0
    )


def test_sampled_pairs_train_dpo_and_never_overwrite_a_file(tiny, pairs, tmp_path, capsys):
    flags = {"model": tiny, "data": pairs, "reward": reward_function("vowels"), "max_new_tokens": 8}
    lines = tool(capsys, "sample", **flags, n=4, jsonl=True, pairs=tmp_path / "new.jsonl")
    for pair in read_jsonl(tmp_path / "new.jsonl"):
        scores = {x["response"]: x["reward"] for x in lines if x["prompt"] == pair["prompt"]}
        assert scores[pair["chosen"]] == max(scores.values()) > scores[pair["rejected"]]
        assert scores[pair["rejected"]] == min(scores.values())
    assert not all(pair["chosen_finished"] for pair in read_jsonl(tmp_path / "new.jsonl"))
    assert len(train("dpo", model=tiny, data=tmp_path / "new.jsonl", out=tmp_path / "run")) == 2
    assert "must be a new file" in failure(
        capsys, tool, capsys, "sample", **flags, n=2, pairs=pairs
    )


def test_scores_never_fall_out_of_line_with_their_rows(tmp_path, capsys):
    rows = [{"messages": QUESTION}, {"prompt": "a", "response": "b"}]
    flags = {"reward": reward_function("zero"), "data": write_jsonl(tmp_path / "a.jsonl", rows)}
    assert "line 1: the conversation has no answer" in failure(
        capsys, tool, capsys, "score", **flags
    )


def given_to(signature, tmp_path, sample):
    """What a function with these parameters is given."""
    (tmp_path / "f.py").write_text(
        f"def f({signature}):\n    f.given = dict(locals())\n    return [0]\n"
    )
    reward = Reward(f"{tmp_path}/f.py:f", LOADER)
    reward([sample])
    return reward.scorers[0].function.given


P, R, A = ["Tea?"], ["Yes"], ["4"]


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("responses, answer", {"responses": R, "answer": A}),
        ("responses, prompts", {"responses": R, "prompts": P}),
        ("completions, answer, **k", {"completions": R, "k": {"prompts": P, "response": ["old"]}}),
        ("p, r", {"p": P, "r": R}),
        ("p, r, /, answer", {"p": P, "r": R, "answer": A}),
        ("questions, responses", {"questions": P, "responses": R}),
        ("prompt, response", {"prompt": P, "response": R}),
        ("response, prompt", {"prompt": P, "response": R}),
        ("responses, response", {"responses": R, "response": ["old"]}),
        ("responses, scale=2, answer=None", {"responses": R, "scale": 2, "answer": A}),
        ("*, responses, messages, finished", {"messages": [QUESTION], "finished": [False]}),
        ("*args, **k", {"args": (P, R), "k": {"answer": A, "response": ["old"]}}),
    ],
)
def test_arguments_go_by_name(signature, expected, tmp_path):
    sample = Sample(QUESTION, "Yes", {"answer": "4", "response": "old"}, finished=False)
    given = given_to(signature, tmp_path, sample)
    assert {name: given[name] for name in expected} == expected


def test_an_annotation_may_name_what_only_a_type_checker_imports(tmp_path):
    given = given_to(
        "responses: Sequence[str], answer: Answers", tmp_path, Sample("a", "b", {"answer": "4"})
    )
    assert (given["responses"], given["answer"]) == (["b"], ["4"])


@pytest.mark.parametrize("signature", ["texts, answer", "texts", "prompts"])
def test_a_function_that_would_score_the_prompts_is_refused(signature, tmp_path):
    with pytest.raises(UserError, match="needs a parameter named `responses`"):
        given_to(signature, tmp_path, Sample("a", "b", {"answer": "4"}))


def test_a_reward_model_cuts_as_in_its_training_and_tells(tiny, tmp_path, capsys):
    rows = [{"prompt": "Q", "chosen": f"a{n}" + "x" * 30, "rejected": "b" * 20} for n in range(9)]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    flags = {"model": tiny, "data": data, "eval_data": data, "out": tmp_path / "run"}
    margin = train("rm", **flags, max_length=8)[-1]["eval_margin"]
    capsys.readouterr()
    main(["score", *words(reward=tmp_path / "run/model", data=data, precision="fp32")])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["margin"] == pytest.approx(margin, abs=1e-5)
    assert "18 of 18 texts were cut" in printed.err


@pytest.mark.parametrize(
    ("chosen", "rejected", "doubt"),
    [
        ("a{}", "b{}", ""),
        ("a{}", "bbbb{}", "better than length"),
        (None, None, "better than chance"),
    ],
)
def test_a_poor_reward_model_says_so_and_ppo_repeats_it(
    chosen, rejected, doubt, tiny, tmp_path, capsys
):
    draws = random.Random(0)
    texts = [(chosen, rejected) if chosen else draws.sample(["a{}", "b{}"], 2) for _ in range(200)]
    rows = [
        {"prompt": f"Q{n}", "chosen": good.format(n), "rejected": bad.format(n)}
        for n, (good, bad) in enumerate(texts)
    ]
    job = {"model": tiny, "data": write_jsonl(tmp_path / "a.jsonl", rows)}
    train("rm", **job, out=tmp_path / "rm", steps=30, batch_size=16, lr=3e-3, eval_fraction=0.2)
    first = capsys.readouterr().err
    train("ppo", **job, out=tmp_path / "ppo", reward=tmp_path / "rm/model")
    for told in (first, capsys.readouterr().err):
        assert ("Warning" in told) == bool(doubt) and doubt in told


def test_a_reward_that_fails_on_the_last_chunk_loses_no_sample(tiny, pairs, tmp_path, capsys):
    (tmp_path / "r.py").write_text(
        "def f(prompts, responses):\n    assert not prompts[0].startswith('Q8')\n"
        "    return list(range(len(responses)))\n"
    )
    flags = {"model": tiny, "data": pairs, "reward": f"{tmp_path}/r.py:f", "max_new_tokens": 2}
    with pytest.raises(SystemExit, match="2"):
        main(["sample", *words(**flags, n=32, pairs=tmp_path / "new.jsonl", jsonl=True)])
    scores = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
    assert len(scores) == 320 and scores.count(None) == 64
    assert len(read_jsonl(tmp_path / "new.jsonl")) == 8
