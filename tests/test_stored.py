"""What a release stored must open in every later one.

stored/ has a run of each trainer that was stopped after step 2 of 4, in checkpoint format 1, two
that were sharded over two processes, in format 2, and the losses that each logged when it went on.
Never remake these files: migrate instead.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, failure, read_jsonl, train

from minirlhf.commands import main
from minirlhf.common.hub import OPENINGS

STORED = ROOT / "tests/stored"
CASES = {
    k: v for f in sorted(STORED.glob("cases*.json")) for k, v in json.loads(f.read_text()).items()
}


@pytest.mark.parametrize("command", ["sft", "rm", "dpo", "ppo", "grpo"])
def test_a_stored_run_resumes(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    case = CASES[command]
    lines = train(command, **case["flags"], out=tmp_path / "stored" / command, resume=True)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert [line["loss"] for line in lines] == pytest.approx(case["losses"], abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_stored_run_needs_no_flags_to_resume(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    main([name.partition("-")[0], "--out", name, "--resume"])
    lines = read_jsonl(tmp_path / "stored" / name / "metrics.jsonl")
    assert [line["loss"] for line in lines] == pytest.approx(CASES[name]["losses"], abs=1e-4)


def test_a_film_run_resumes_from_an_installation_that_is_gone(tiny, tmp_path):
    """Its config.json has the path of the openings that came with that installation."""
    old = tmp_path / "site-packages/minirlhf/openings.txt"
    old.parent.mkdir(parents=True)
    train("ppo", model=tiny, data=shutil.copy(OPENINGS, old), out=tmp_path / "run")
    old.unlink()
    main(["ppo", "--out", str(tmp_path / "run"), "--resume", "--steps", "3"])
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 3


def test_a_stored_run_can_be_resumed_again_before_it_has_saved(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    again = ["ppo", "--out", "ppo-defaults", "--resume"]
    (spec,) = json.loads(Path("ppo-defaults/config.json").read_text())["reward"]
    file, name = Path(spec.partition(":")[0]), spec.partition(":")[2]
    whole = file.read_text()
    file.write_text(  # it scores the starting samples, and fails in the first step
        f"{whole}\nreal, calls = {name}, [0]\n"
        f"def {name}(prompts, responses): return calls.pop() or real(prompts, responses)\n"
    )
    assert "IndexError" in failure(capsys, main, again)
    file.write_text(whole)
    main(again)
    losses = [line["loss"] for line in read_jsonl(Path("ppo-defaults/metrics.jsonl"))]
    assert losses == pytest.approx(CASES["ppo-defaults"]["losses"], abs=1e-4)


def test_a_stored_run_goes_on_with_its_rows_as_they_are_read_now(tmp_path, monkeypatch, capsys):
    """It dropped one of its five rows for a user's weight of 0, and passed over their context."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    again = ["dpo", "--out", "dpo-marked", "--resume", "--steps", "4"]
    assert "--columns context=" in failure(capsys, main, again)
    main([*again, "--columns", "context="])
    assert "Training on 5 rows" in capsys.readouterr().err
    first, second, third, _ = (
        line["loss"] for line in read_jsonl(Path("dpo-marked/metrics.jsonl"))
    )
    assert first > second > third
