"""Time the first command, and TRL's PPO on the same job, and judge both results by the same code.

    pip install -e ".[dev]" && pip install --no-deps --target .trl-1.12 trl==1.12.0
    python benchmarks/film.py --seeds 0 1 2
    python benchmarks/film.py --side peer --flags "--steps 100"

A time is a whole process's, in fp32. A result is judged on 8 samples for each held-out opening.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from minirlhf import ppo
from minirlhf.common.flags import flag, parse
from minirlhf.common.settings import RolloutSettings
from minirlhf.distributed import generator
from minirlhf.logits import logprobs
from minirlhf.pretrained.loader import Loader
from minirlhf.run.script import Reward, Rollout, load_queries, load_tokenizer
from minirlhf.sampler import Sampling

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = {"ours": "train_ppo.py --precision fp32", "peer": "benchmarks/film_peer.py"}


@dataclass(kw_only=True)
class Config:
    side: Literal["ours", "peer"] = flag("ours", "to run")
    seeds: list[int] = flag([0], "a run for each")
    flags: str = flag("", "more flags for the run")
    keep: str | None = flag(None, "a folder for the runs (default: they are deleted)")


def judge(folder: Path, seed: int) -> list[str]:
    """The share of positive continuations, and KL from the starting model."""
    cfg = RolloutSettings(seed=seed, precision="fp32", max_length=1024)
    loader, tokenizer = Loader(cfg), load_tokenizer(cfg.model)
    queries, workers = load_queries(cfg, tokenizer).held_out, loader.workers
    model, start = loader.load_frozen(str(folder)), loader.load_frozen(cfg.model)
    sampling = Sampling(cfg.max_new_tokens, tokenizer.stop_ids)
    rows = workers.sample(model, [query.ids for query in queries], sampling, generator(999), 8)
    rollout = Rollout.of(queries, rows, tokenizer)
    scores = Reward(cfg.reward, loader, cfg)(rollout.samples)
    logp, ref_logp = (workers.infer(partial(logprobs, m), rows).cpu() for m in (model, start))
    kl = ppo.response_kl(logp, ref_logp, rollout.mask).mean()
    return [f"{(scores > 0).double().mean():.1%} of {len(scores)}", f"{kl:.1f}"]


def main() -> None:
    cfg = parse(Config, None, __doc__, None)
    print("| Seed | Seconds | Positive | KL | GB in the folder |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for seed in cfg.seeds:
            out, start = Path(cfg.keep or folder).resolve() / f"seed-{seed}", time.time()
            words = [*f"{SCRIPTS[cfg.side]} {cfg.flags} --seed {seed}".split(), "--out", out]
            env = os.environ | {"PYTHONPATH": os.pathsep.join([".trl-1.12", "."])}
            subprocess.run([sys.executable, *words], cwd=ROOT, env=env, check=True, stdout=2)
            seconds, size = time.time() - start, sum(p.stat().st_size for p in out.rglob("*"))
            cells = [seed, f"{seconds:.0f}", *judge(out / "model", seed), f"{size / 1e9:.1f}"]
            print("|", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
