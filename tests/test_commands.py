"""The `minirlhf` command, in processes of its own."""

import os
import resource
import subprocess
import sys

import pytest
from helpers import ROOT, reward_function, words


def command(*line, **options):
    line = [sys.executable, "-B", "-m", "minirlhf", *map(str, line)]
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}} | options
    return subprocess.run(line, stderr=subprocess.PIPE, text=True, **options)


def test_an_edited_script_in_the_working_folder_is_not_run(tmp_path):
    (tmp_path / "train_dpo.py").write_text("raise SystemExit('the copy')")
    assert "--label-smoothing" in command("dpo", "--help", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("name", "size"), [("init", 100), ("init", 10**5), ("exact", 10**6), ("sample", 100)]
)
def test_a_disk_that_takes_no_more_is_named(name, size, tiny, pairs, tmp_path):
    out = tmp_path / "out"
    flags = {
        "init": words(data=pairs, out=out),
        "exact": [out],
        "sample": words(model=tiny, data=pairs, reward=reward_function("vowels"), n=2, pairs=out),
    }[name]
    done = command(
        name, *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert f"{out} could not be written" in done.stderr and "too large" in done.stderr
    assert name == "sample" or not any(out.iterdir())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_is_named(tiny):
    with open("/dev/full", "w") as full:
        done = command("sample", "--model", tiny, "--prompt", "a", "--jsonl", stdout=full)
    assert done.returncode == 2 and done.stderr.endswith("No space left on device\n")
