"""Run minirlhf and the peer in turn on the same work, and print the ratios of their medians.

    pip install -e ".[dev]" && pip install --no-deps --target .trl-1.12 trl==1.12.0
    python benchmarks/compare.py --model distilbert/distilgpt2 --data hh.jsonl
    python benchmarks/compare.py --model gpt2-124m opt-1.3b    # random weights; no downloads

Each run is a process of its own. The peer is tried in every release and at growing micro-batch
sizes until it slows down, and its fastest setting is the one that is repeated.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal

import torch
from shapes import SHAPES, write_shape
from work import ONLINE, Work, write_rows

from minirlhf.common.console import say
from minirlhf.common.flags import flag, parse
from minirlhf.kernels.linear import KERNEL_CACHES, linear
from minirlhf.pretrained import hardware, load_model, load_tokenizer, save_model

HERE = Path(__file__).resolve().parent
Result = dict[str, Any]


@dataclass(kw_only=True)
class Config:
    model: list[str] = flag(["gpt2-124m"], f"folders, hub names, or {', '.join(SHAPES)}")
    tasks: list[str] = flag(["ppo", "dpo", "sft", "rm", "sample"], "these, rloo or grpo")
    data: str | None = flag(None, "a file of pairs (default: random words)")
    lengths: list[int] = flag([], "of every prompt and response, in random words")
    batch: int | None = flag(None, "rows in a step (default: 16 prompts, or 8 other rows)")
    new_tokens: int = flag(48, "sampled for each prompt")
    lora_rank: int = flag(0, "on both sides")
    steps: int = flag(3, "timed in each run, after one to warm up")
    repeats: int = flag(3, "runs of each side")
    precision: Literal["fp32", "bf16"] | None = flag(None, "(default: bf16 if in hardware)")
    compile: bool = flag(True, "our trainers, as a long run's are")
    profile: bool = flag(True, "one more of our steps, for its FLOP and where its time goes")
    micro_batch_tokens: int = flag(0, "ours (default: the trainers')")
    peer_micro_batch: list[int] = flag([], "rows to try (default: 1, 2, 4...; on a GPU, all)")
    releases: list[str] = flag([".trl-1.12", ""], "folders that hold TRL; '' is the installed one")
    sides: list[str] = flag(["ours", "peer"], "to run")
    log: str | None = flag(None, "a file that keeps every run; those in it are not run again")


class Runner:
    def __init__(self, cfg: Config) -> None:
        self.log = cfg.log and Path(cfg.log)
        lines = self.log.read_text().splitlines() if self.log and self.log.exists() else []
        self.known = {json.dumps(line["key"]): line for line in map(json.loads, lines)}

    def __call__(self, key: list[Any], side: str, work: Work, release: str = "") -> Result | None:
        key = [side, *key, work.micro_batch, work.compile, release]
        if json.dumps(key) in self.known:
            return self.known[json.dumps(key)]
        shutil.rmtree(Path(work.folder) / "run", ignore_errors=True)
        paths = os.pathsep.join(filter(None, [release, str(HERE.parent)]))
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # the peer would take all
        env = {name: x for name, x in os.environ.items() if name not in KERNEL_CACHES}  # ours alone
        start = time.time()
        done = subprocess.run(
            [sys.executable, HERE / f"{side}.py", json.dumps(asdict(work))],
            env=env | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": gpu},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            say(f"{key} failed: {done.stderr[-(400 if side == 'peer' else 4000) :]}")
            return None
        result = json.loads((Path(work.folder) / "result.json").read_text())
        ends = result.pop("ends")
        result |= {"key": key, "first": ends[0] - start, "micro_batch": work.micro_batch}
        result["seconds"] = (ends[-1] - ends[0]) / (len(ends) - 1)
        self.known[json.dumps(key)] = result
        say(json.dumps(result))
        if self.log:
            with self.log.open("a") as file:
                file.write(json.dumps(result) + "\n")
        return result


def best_peer(cfg: Config, run: Runner, key: list[Any], work: Work) -> tuple[Work, str] | None:
    sizes = [2**n for n in range(work.batch.bit_length()) if work.batch % 2**n == 0]
    sizes = cfg.peer_micro_batch or (sizes if work.device == "cpu" else sizes[::-1])
    best: tuple[float, Work, str] | None = None
    for release in [""] if work.task == "sample" else cfg.releases:
        last = float("inf")
        for size in [work.batch] if work.task == "sample" else sizes:
            trial = replace(work, micro_batch=size)
            if result := run([*key, 0], "peer", trial, release):
                if result["seconds"] > last:
                    break
                last = result["seconds"]
                best = best if best and best[0] <= last else (last, trial, release)
            elif work.device == "cpu":  # on a GPU it may fit at the next, smaller size
                break
    return best and best[1:]


def compare(cfg: Config, run: Runner, key: list[Any], work: Work, rate: float) -> list[str]:
    """A line of the table."""
    peer = best_peer(cfg, run, key, work) if "peer" in cfg.sides else None
    mine = replace(work, micro_batch=cfg.micro_batch_tokens, compile=cfg.compile)
    pairs = [
        (
            "ours" in cfg.sides
            and run([*key, repeat], "ours", replace(mine, profile=cfg.profile and not repeat)),
            peer and run([*key, repeat], "peer", *peer),
        )
        for repeat in range(cfg.repeats)
    ]

    def middle(name: str) -> list[float]:
        sides = ([r[name] for r in side if r] for side in zip(*pairs, strict=True))
        return [median(values or [float("nan")]) for values in sides]

    seconds, peak, first = middle("seconds"), middle("peak"), middle("first")
    ours, theirs = (result or {} for result in pairs[0])
    graphed = work.device == "cuda" and work.task in ONLINE  # a profile can't count those products
    return [
        work.task,
        f"{work.batch / seconds[0]:.3g} / {work.batch / seconds[1]:.3g}",
        f"{seconds[1] / seconds[0]:.2f}x",
        f"{peak[0] / 1e9:.1f} / {peak[1] / 1e9:.1f} = {peak[0] / peak[1]:.2f}",
        f"{first[0]:.0f} / {first[1]:.0f}",
        f"{ours['flop'] / seconds[0] / rate:.0%}" if "flop" in ours and not graphed else "",
        f"{theirs.get('version')}, {theirs.get('micro_batch')}",
    ]


def product_rate(device: str, precision: str) -> float:
    """FLOP a second in the best of several large matrix products."""
    size, dtype = (2048 if device == "cpu" else 8192), torch.bfloat16
    x = torch.randn(size, size, device=device, dtype=dtype if precision == "bf16" else None)
    times: list[float] = []
    while len(times) < 10 and sum(times) < 5:  # emulated bf16 is very slow
        start = time.perf_counter()
        linear(x, x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def write_reward_model(model: str, folder: Path) -> str:
    scorer = load_model(model, "new score")
    scorer.score.weight.data.normal_(0, 0.01, generator=torch.manual_seed(0))
    save_model(scorer, load_tokenizer(model), folder)
    return str(folder)


def main() -> None:
    cfg = parse(Config, None, __doc__, None)
    hardware.use_huge_pages()  # through the environment, so both sides get it
    device = hardware.find_device("auto")
    precision = cfg.precision or ("bf16" if hardware.has_bf16(device) else "fp32")
    run, rate = Runner(cfg), product_rate(device.type, precision)
    for name in cfg.model:
        print(f"\n{name} on {device.type} in {precision}, at up to {rate / 1e9:,.0f} GFLOP/s\n")
        print("| Task | Rows/s, ours / peer | Ratio | Peak GB | First step, s | Of peak | Peer |")
        print("|---" * 7 + "|")
        with tempfile.TemporaryDirectory() as folder:
            model, reward = name, ""
            if name in SHAPES:
                write_shape(name, Path(model := f"{folder}/model"), device.type)
            if set(cfg.tasks) & {"ppo", "rloo", "grpo", "rm"}:
                reward = write_reward_model(model, Path(folder) / "reward")
            torch.cuda.empty_cache()
            for task in cfg.tasks:
                batch = cfg.batch or (16 if task in ONLINE else 8)
                sizes = [cfg.steps + 1, batch, cfg.new_tokens, cfg.lora_rank]
                scorer = "" if task in ("sft", "dpo", "sample") else reward
                work = Work(task, folder, model, scorer, *sizes, device.type, precision)
                write_rows(work, cfg.data, cfg.lengths, limit=128 if task in ONLINE else 512)
                key = [task, name, cfg.data, cfg.lengths, *sizes, device.type, precision]
                print("|", " | ".join(compare(cfg, run, key, work, rate)), "|", flush=True)


if __name__ == "__main__":
    main()
