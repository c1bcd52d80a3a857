"""What a run chooses when the user says nothing."""

import json
import math

import pytest
import torch
from helpers import (
    CHATML,
    DECODERS,
    ENCODER_DECODERS,
    byte_tokenizer,
    copy_model,
    edit_json,
    failure,
    fixed_policy,
    read_jsonl,
    reward_function,
    reward_model,
    slow,
    stored_model,
    train,
    weights,
    words,
    write_jsonl,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import train_ppo
from minirlhf.commands import main
from minirlhf.common.hub import OPENINGS
from minirlhf.common.settings import SENTIMENT
from minirlhf.pretrained import load_model, load_tokenizer, save_model
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.run.defaults import learning_rate, room_to_respond


def ppo(out, **flags):
    """A run with no flags but these, and the settings that it ended up with."""
    main(["ppo", *words(**{"steps": 1, "out": out, "precision": "fp32"} | flags)])
    return json.loads((out / "config.json").read_text())


def test_the_film_jobs_own_settings_reach_no_other_job_and_yield_to_flags():
    def chosen(**flags):
        cfg = train_ppo.Config(**flags)
        return cfg.train_layers, cfg.steps, cfg.lr, cfg.kl_coef

    assert chosen() == chosen(seed=1) == (3, 70, 2e-4, 0.06)
    assert chosen(epochs=1, lr=1e-5, kl_target=2) == (3, None, 1e-5, None)
    others = [{"model": "m"}, {"data": ["d"], "reward": ["r"]}, {"max_new_tokens": 64}]
    for flags in [*others, {"lora_rank": 8}, {"train_layers": 0}]:
        assert chosen(**flags) == (0, 100, None, None)


def test_film_reviews_are_all_or_nothing(tiny, pairs, capsys):
    cfg = train_ppo.Config(model="another")
    assert (cfg.data, cfg.reward) == ([OPENINGS], [SENTIMENT])
    assert cfg.max_new_tokens == 16
    assert train_ppo.Config(data=["a"], reward=["b"]).max_new_tokens is None
    for flags, missing in (({"data": pairs}, "--reward"), ({"reward": "r.py:f"}, "--data")):
        assert f"{missing} is required" in failure(
            capsys, main, ["ppo", *words(model=tiny, **flags)]
        )


@pytest.mark.parametrize("mean", [3, 40])
def test_the_response_limit_lets_nearly_all_answers_end(mean, letters, tmp_path, capsys):
    model = fixed_policy(tmp_path / "m", [math.log(3 / (mean - 1)), 0, 0, 0], context=512)
    cfg = ppo(tmp_path / "run", model=model, data=letters, reward=reward_function("vowels"))
    cut = (1 - 1 / mean) ** cfg["max_new_tokens"]
    assert 1e-4 < cut < 0.07
    samples = {3: 128, 40: 32}[mean]  # fewer, if they are long
    assert f" of {samples} samples of the starting model were cut off" in capsys.readouterr().err


def test_a_model_that_never_ends_gets_the_room_that_there_is(letters, tmp_path, capsys):
    model = fixed_policy(tmp_path / "m", [-99, 0, 0, 0])
    cfg = ppo(tmp_path / "run", model=model, data=letters, reward=reward_function("vowels"))
    assert cfg["max_new_tokens"] == 30 and "128 of 128" in capsys.readouterr().err


@given(st.lists(st.integers(1, 1999), min_size=1))
def test_half_of_the_prompts_always_fit_the_room(lengths):
    room = room_to_respond(lengths, 2000)
    assert 1 <= room <= 1024 and 2 * sum(n + room <= 2000 for n in lengths) >= len(lengths)


def test_a_prompt_with_no_room_is_dropped_and_counted(tiny, tmp_path, capsys):
    (tmp_path / "r.py").write_text(
        "def f(prompts, responses):\n    return [1 / (len(p) < 9) for p in prompts]"
    )
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * n} for n in (3, 253, 999)])
    job = {"model": tiny, "data": data, "reward": f"{tmp_path}/r.py:f"}
    train("ppo", **job, out=tmp_path / "a")
    assert "2 prompts dropped: they are over 250 tokens" in capsys.readouterr().err
    message = failure(capsys, train, "ppo", **job, out=tmp_path / "b", long_prompts="cut")
    assert "2 prompts truncated" in message and "ZeroDivisionError" in message


def test_a_row_that_the_model_can_read_is_not_truncated(tmp_path, capsys):
    write_new_model(tmp_path / "m", byte_tokenizer(), layers=1, width=4, heads=1, context=4096)
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "x" * 1500, "completion": "y" * 1500}])
    train("sft", model=tmp_path / "m", data=data, out=tmp_path / "run", steps=1)
    told = capsys.readouterr().err
    assert "--max-length 4096" in told and "truncated" not in told


def test_the_rate_falls_with_size_between_its_two_recipes():
    rates = [learning_rate(size, 1e-5, 5e-7) for size in (1e3, 82e6, 1e9, 7e9, 70e9)]
    assert rates == [1e-3, 1e-5, 1.9e-6, 5e-7, 1.1e-7]


@pytest.mark.parametrize("name", [*DECODERS, *ENCODER_DECODERS])
def test_every_family_runs_with_the_defaults(name, pairs, tmp_path, capsys):
    model = stored_model(name, tmp_path / "m")
    main(["dpo", *words(model=model, data=pairs, out=tmp_path / "run")])
    count = sum(weight.numel() for weight in weights(model).values())
    assert f"for a model of {count:,} weights" in capsys.readouterr().err


def test_the_penalties_suit_the_reward(tiny, pairs, tmp_path):
    job, model = {"model": tiny, "data": pairs}, reward_model(tiny, tmp_path / "rm")
    short, long, fixed, check = (
        ppo(tmp_path / str(n), **job, **{"reward": model, "max_new_tokens": 16} | flags)
        for n, flags in enumerate(
            [{}, {"max_new_tokens": 64}, {"kl_target": 0}, {"reward": reward_function("vowels")}]
        )
    )
    assert (short["kl_target"], long["kl_target"]) == pytest.approx((5.5, 11), rel=0.1)
    assert check["kl_target"] == 0 and check["kl_coef"] == 0.02
    assert [cfg["hold_length"] for cfg in (short, fixed, check)] == [True, False, False]


@pytest.mark.parametrize("reward", ["short", *slow("one_letter")])
def test_one_switch_holds_the_length_either_way(reward, letters, tmp_path):
    job = {"model": fixed_policy(tmp_path / "m", [-0.7, 0, 0, 0]), "data": letters, "guard": False}
    job |= {"reward": reward_function(reward), "max_new_tokens": 28, "batch_size": 64, "lr": 1e-2}
    ends = {}
    for hold in (True, False):
        lines = train("ppo", **job, steps=120, hold_length=hold, out=tmp_path / str(hold))
        ends[hold] = sum(line["length"] for line in lines[-20:]) / 20
    assert ends[True] == pytest.approx(7, rel=0.25) and ends[False] != pytest.approx(7, rel=0.5)


def test_plain_prompts_on_a_chat_model_are_told_with_the_flag(tiny, pairs, tmp_path, capsys):
    model = copy_model(tiny, tmp_path / "m")
    edit_json(model / "tokenizer_config.json", chat_template=CHATML)
    for command in ("sft", "ppo"):
        for chat in (False, True):
            train(command, model=model, data=pairs, chat=chat, out=tmp_path / f"{command}{chat}")
            told = capsys.readouterr().err
            assert ("--chat applies it" in told, "<|im_start|>user\nQ" in told) == (not chat, chat)


def test_the_closing_table_has_errors_names_the_best_and_knows_log_odds(
    tiny, pairs, tmp_path, capsys
):
    model = load_model(tiny, "new score")
    save_model(model, load_tokenizer(tiny), classifier := tmp_path / "classifier")
    edit_json(classifier / "config.json", id2label={"0": "good", "1": "bad"})
    head = {"score.weight": torch.randn(2, 32, generator=torch.manual_seed(0))}
    save_file(weights(classifier) | head, classifier / "model.safetensors")
    for n, reward in enumerate([reward_function("vowels"), f"{classifier}:good"]):
        ppo(out := tmp_path / str(n), model=tiny, data=pairs, reward=reward, max_new_tokens=4)
        table = " ".join(capsys.readouterr().out.split())
        assert "best/ holds the " in table and "+-" in table and ("above 0" in table) == bool(n)
        (line,) = read_jsonl(out / "metrics.jsonl")
        figures = [name for name in line if name.startswith("eval_") and "_error" not in name]
        assert "eval_ema_kl" in figures and all(f"{name}_error" in line for name in figures)


def test_kl_is_measured_from_the_reference(letters, tmp_path, capsys):
    chances = [0.5, 0.3, 0.15, 0.05]
    policy = fixed_policy(tmp_path / "a", list(map(math.log, chances)))
    job = {"model": policy, "data": letters, "max_new_tokens": 1, "batch_size": 4000, "steps": 1}
    (line,) = train(
        "ppo", **job, reference=fixed_policy(tmp_path / "b", [0] * 4), out=tmp_path / "c"
    )
    assert line["kl"] == pytest.approx(sum(p * math.log(4 * p) for p in chances), abs=0.03)

    write_new_model(tmp_path / "d", byte_tokenizer(), layers=1, width=4, heads=1, context=32)
    message = failure(capsys, train, "ppo", **job, reference=tmp_path / "d", out=tmp_path / "e")
    assert "needs the policy's vocabulary" in message and "runs on" not in message


@pytest.mark.parametrize(("rows", "steps"), [(10, 30), (30, 60), (60, 60)])
def test_a_small_file_gets_more_epochs(rows, steps, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * rows)
    flags = words(model=fixed_policy(tmp_path / "m", [0] * 4), data=data, out=tmp_path / "run")
    main(["sft", *flags, "--batch-size", "1"])
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == steps


@pytest.mark.parametrize(
    ("flags", "rows"), [({}, 5), ({"max_length": 2048}, 3), ({"window": 513}, 10)]
)
def test_a_text_file_is_cut_into_short_windows_however_long_the_context(
    flags, rows, tmp_path, capsys
):
    model = fixed_policy(tmp_path / "m", [0] * 4, context=8192)
    (tmp_path / "a.txt").write_text("abc" * 1700)
    train("sft", model=model, data=tmp_path / "a.txt", out=tmp_path / "run", steps=1, **flags)
    assert f"a.txt: {rows} rows" in capsys.readouterr().err


def test_the_response_limit_leaves_room_for_the_held_out_prompts_too(letters, tmp_path):
    job = {"model": fixed_policy(tmp_path / "m", [-99, 0, 0, 0]), "data": letters}
    job["eval_data"] = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "abcab"}])
    assert ppo(tmp_path / "run", **job, reward=reward_function("vowels"))["max_new_tokens"] == 27
    assert (tmp_path / "run/best").exists()
