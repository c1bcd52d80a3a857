"""Run PPO with each of its departures from Ziegler et al. on and off.

    python benchmarks/departures.py --seeds 3

A cell is the mean over seeds, with their range. Figures are of the second half of a run, but for
the peak of KL, which is of means of five steps.
"""

import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import fmean

import guard
import torch

from minirlhf.common.flags import Flags, flag, parse

VARIANTS = {
    "all on": "",
    "no spring": "--kl-spring 0",
    "half the spring": "--kl-spring 2",
    "no value scaling": "--no-scale-value-loss",
    "no standardising": "--no-standardize-head",
    "no gain": "--head-gain 1",
    "no standardising, no gain": "--no-standardize-head --head-gain 1",
}
# All but the first start from a tiny model that says random words.
JOBS = {
    "film": "--steps 50 --train-layers 0",
    "easy to game": f"--reward {guard.__file__}:wells --kl-target 3 --steps 200",
    "rare success": f"--reward {__file__}:rare_success --steps 200 --lr 3e-4",
}


def rare_success(responses):
    """-11.6 and a little noise, until a response starts with two certain words."""
    draws = Random(" ".join(responses))
    return [5 if x.split()[:2] == ["well", "so"] else draws.gauss(-11.6, 0.006) for x in responses]


def trial(job: str, variant: str, seed: int, teacher: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    files = ["--model", teacher / "sft/model", "--data", teacher / "prompts.jsonl"]
    files = [] if job == "film" else [*files, "--precision", "fp32"]
    flags = f"{JOBS[job]} {VARIANTS[variant]} --seed {seed} --eval-fraction 0 --ema-decay 0"
    with tempfile.TemporaryDirectory() as out:
        guard.run("ppo", *files, *flags.split(), "--no-guard", "--out", out)
        lines = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    kl, late = [line["kl"] for line in lines], lines[len(lines) // 2 :]
    betas = [line["kl_coef"] for line in late]
    return {
        "Reward": fmean(line["reward"] for line in late),
        "KL": fmean(line["kl"] for line in late),
        "Peak KL": max(fmean(kl[n : n + 5]) for n in range(len(kl) - 4)),
        "Most beta / least": max(betas) / min(betas),
        "Explained variance": fmean(line["explained_variance"] for line in late),
    }


@dataclass(kw_only=True)
class Config(Flags):
    seeds: int = flag(3, "runs of each variant")
    jobs: list[str] = flag(list(JOBS), "to run")
    variants: list[str] = flag(list(VARIANTS), "to run")
    processes: int = flag(2, "runs at a time, of one thread each")


def main() -> None:
    cfg = parse(Config, None, __doc__, None)
    pool = ProcessPoolExecutor(cfg.processes, get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, pool:
        guard.teach(guard.TASKS["count one word"], teacher := Path(folder))
        rows = {
            (job, variant): [pool.submit(trial, job, variant, s, teacher) for s in range(cfg.seeds)]
            for job in cfg.jobs
            for variant in cfg.variants
        }
        for number, (cells, futures) in enumerate(rows.items()):
            runs = [future.result() for future in futures]
            if not number:
                print("| Job | Variant |", " | ".join(runs[0]), "|\n" + "|---" * 7 + "|")
            columns = [[run[key] for run in runs] for key in runs[0]]
            figures = [f"{fmean(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in columns]
            print("|", " | ".join([*cells, *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
