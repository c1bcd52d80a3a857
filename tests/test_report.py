"""Seeing a run: the report, the trackers, progress and --help."""

import io
import json
import shutil
import sys
from html.parser import HTMLParser

import pytest
from helpers import ROOT, failure, interrupt, read_jsonl, train, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from minirlhf.commands import main
from minirlhf.common import console


class Page(HTMLParser):
    def __init__(self, *runs):
        pytest.importorskip("matplotlib")
        super().__init__()
        self.tags, self.text = [], ""
        main(["report", *map(str, runs)])
        self.feed((runs[0] / "report.html").read_text(encoding="utf-8"))
        self.charts = [attributes["alt"] for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored", tmp_path / "stored")


def test_each_stage_gets_its_own_curves(stored):
    assert Page(stored / "sft").charts == ["Loss", "Gradient norm"]
    assert {"Accuracy", "Longer wins"} <= set(Page(stored / "rm").charts)
    page = Page(stored / "dpo", stored / "ppo")
    assert {"Chosen log-prob", "Reward against KL"} <= set(page.charts)
    assert "beta" in page.text.partition("Differs")[2].partition("The same in all")[0]
    assert "seed" in page.text.partition("The same in all")[2]
    assert all(a.get("src", "data:").startswith("data:") and "href" not in a for _, a in page.tags)


def test_a_collapse_is_shown_with_its_samples(fragile, capsys):
    reward = f"{ROOT}/tests/reward_functions.py:short"
    failure(capsys, train, "ppo", **fragile, reward=reward, kl_coef=0, status=3)
    text = Page(fragile["out"]).text
    for part in ("stopped by the guard", "length collapse", "best/ holds", "has halved"):
        assert part in text
    assert text.index("start, step 0") < text.index("policy, step") < text.index("ema, step")


@settings(max_examples=10)
@given(st.text(st.sampled_from("<>&\"'/{}$=a茶"), min_size=1))
def test_text_stays_text(tmp_path_factory, text):
    run, text = tmp_path_factory.mktemp("run"), f"</div><script>{text}</script>"
    (run / "metrics.jsonl").touch()
    (run / "config.json").write_text(json.dumps({"model": text, "ppo_epochs": 1}))
    sample = {"step": 0, "model": "start", "prompt": text, "response": text, "reward": 1.0}
    write_jsonl(run / "samples.jsonl", [sample])
    write_jsonl(run / "events.jsonl", [{"step": 1, "kind": text, "text": text}])
    page = Page(run)
    assert page.text.count(text) == 5 and "script" not in dict(page.tags)


def test_a_line_half_written_is_left_out_and_a_broken_one_is_named(stored, capsys):
    log = stored / "sft/metrics.jsonl"
    log.write_text(log.read_text() + '{"step": 3, "loss": null}\n{"step": 4, "lo')
    assert "SFT, 3 steps, not finished" in Page(stored / "sft").text
    log.write_text(log.read_text() + "\n")
    assert "line 4" in failure(capsys, main, ["report", str(stored / "sft")])
    assert "no metrics.jsonl" in failure(capsys, main, ["report", str(stored / "model")])


def test_a_missing_extra_is_named_with_its_command(tiny, pairs, tmp_path, monkeypatch, capsys):
    for name in ("matplotlib", "tensorboard", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "pip install matplotlib" in failure(capsys, main, ["report", str(tmp_path)])
    for name in ("tensorboard", "wandb"):
        flags = {"model": tiny, "data": pairs, "out": tmp_path / "run", "log_to": name}
        assert f"pip install {name}" in failure(capsys, train, "sft", **flags)
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_every_step_once_across_a_resume(tiny, pairs, tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = {"model": tiny, "data": pairs, "out": tmp_path, "steps": 4, "log_to": "tensorboard"}
    interrupt(capsys, "sft", 2, **flags)
    lines = train("sft", **flags, resume=True)
    got = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(e.step, e.value) for e in got] == [
        (x["step"], pytest.approx(x["loss"])) for x in lines
    ]


def test_wandb_gets_the_metrics_and_none_of_the_data(tiny, pairs, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    lines = train("sft", model=tiny, data=pairs, out=tmp_path, log_to="wandb")
    wandb.teardown()
    (log,) = (tmp_path / "wandb").glob("offline-run-*/*.wandb")
    assert all(repr(line["loss"]).encode() in log.read_bytes() for line in lines)
    assert read_jsonl(pairs)[0]["chosen"].encode() not in log.read_bytes()


def test_in_a_file_progress_is_plain_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", file := io.StringIO())
    with console.progress(10, "step") as bar:
        for seconds in (20, 40):
            monkeypatch.setattr(bar, "_time", lambda now=bar.start_t + seconds: now)
            bar.update(4)
    assert file.getvalue().startswith("4/10 in 00:20, 00:30 left,  5.00s/step\n8/10 in 00:40")
    assert file.getvalue().replace("\n", "").isprintable()


def test_help_is_grouped_and_gives_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["dpo", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    order = ["inputs and outputs:", "--model TEXT", "training:", "--lr", "speed and memory:"]
    assert sorted(order, key=text.index) == order and "(default: 1e-05 at 82M" in text
