"""That the benchmark runs. No time is asserted."""

import subprocess
import sys

import pytest
from helpers import ROOT, read_jsonl


@pytest.mark.slow
def test_both_sides_run_and_the_table_has_their_ratio(tmp_path):
    pytest.importorskip("trl")
    pytest.importorskip("peft")
    flags = "--model tiny --tasks dpo --lengths 6 4 --batch 2 --steps 1 --repeats 1"
    flags += " --peer-micro-batch 2 --precision fp32 --no-compile"
    line = [sys.executable, ROOT / "benchmarks/compare.py", *flags.split(), "--releases", ""]
    done = subprocess.run([*line, "--log", tmp_path / "log"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    runs = {run["key"][0]: run for run in read_jsonl(tmp_path / "log")}
    assert set(runs) == {"ours", "peer"}, done.stderr
    assert f"| {runs['peer']['seconds'] / runs['ours']['seconds']:.2f}x |" in done.stdout
    assert runs["ours"]["flop"] > 0
