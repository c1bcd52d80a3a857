"""Peak memory and the time of a step on CPU processes, alone, with DDP and with --shard-model.

    python benchmarks/sharding.py

The model has random weights, stored in fp32. Each run is the real command from start to end, so
its peak includes loading, a checkpoint and the exports.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from minirlhf import commands
from minirlhf.common.flags import flag, parse

REWARD = "def length(responses):\n    return [len(text) for text in responses]\n"


@dataclass(kw_only=True)
class Config:
    model: str = flag("llama-400m", "a shape in shapes.py")
    tasks: list[str] = flag(["dpo", "ppo"], "to run")
    layouts: list[str] = flag(["1", "4-sharded"], "processes, as 2 or 2-sharded")
    precision: Literal["fp32", "bf16"] = flag("fp32", "of products")
    steps: int = flag(3, "in a run; the first is not timed")
    batch: int = flag(8, "rows in a step")
    lengths: list[int] = flag([32, 16], "of every prompt and response")


def one_process(peaks: str, *words: str) -> None:
    commands.main(words)
    status = Path("/proc/self/status").read_text()
    with open(peaks, "a") as file:
        print(1024 * int(status.partition("VmHWM:")[2].split()[0]), file=file)


def measure(cfg: Config, folder: Path, task: str, layout: str) -> str:
    """A line of the table."""
    from minirlhf.run import memory

    count, sharded = int(layout.partition("-")[0]), layout.endswith("sharded")
    out, peaks = folder / "run", folder / "peaks"
    words = f"{task} --device cpu --precision {cfg.precision} --no-compile --eval-fraction 0"
    words += f" --steps {cfg.steps} --batch-size {cfg.batch}" + " --shard-model" * sharded
    line = [*words.split(), "--model", folder / "model", "--data", folder / "rows.jsonl"]
    if task == "ppo":
        line += ["--reward", f"{folder}/reward.py:length", "--max-new-tokens", str(cfg.lengths[1])]
    launch = f"-m torch.distributed.run --standalone --nproc-per-node {count}".split() * (count > 1)
    line = [sys.executable, *launch, __file__, "process", peaks, *line, "--out", out]
    subprocess.run(line, check=True, stdout=sys.stderr)

    steps = [json.loads(text) for text in (out / "metrics.jsonl").read_text().splitlines()]
    seconds = sum(step["seconds"] for step in steps[1:]) / (len(steps) - 1)
    peak = max(map(int, peaks.read_text().split()))
    flags, compute = json.loads((out / "config.json").read_text()), {"fp32": 4, "bf16": 2}
    least = memory.needed(flags, compute[cfg.precision], count, count if sharded else 1)
    shutil.rmtree(out)
    peaks.unlink()
    return f"| {task} | {layout} | {peak / 1e9:.2f} | {least / 1e9:.2f} | {seconds:.1f} |"


def main() -> None:
    import numpy as np
    import torch
    from shapes import write_shape
    from work import WORDS

    cfg, draws = parse(Config, None, __doc__, None), np.random.default_rng(0)
    sizes = {"prompt": cfg.lengths[0], "chosen": cfg.lengths[1], "rejected": cfg.lengths[1]}
    with tempfile.TemporaryDirectory() as name:
        write_shape(cfg.model, (folder := Path(name)) / "model", "cpu", torch.float32)
        (folder / "reward.py").write_text(REWARD)
        with (folder / "rows.jsonl").open("w") as file:
            for _ in range(cfg.steps * cfg.batch):
                row = {key: " " + " ".join(draws.choice(WORDS, n)) for key, n in sizes.items()}
                print(json.dumps(row), file=file)
        print(
            "| Task | Processes | Largest peak, GB | Formula, GB | Step, s |\n" + "|---" * 5 + "|"
        )
        for task in cfg.tasks:
            for layout in cfg.layouts:
                print(measure(cfg, folder, task, layout), flush=True)


if __name__ == "__main__":
    one_process(*sys.argv[2:]) if sys.argv[1:2] == ["process"] else main()
