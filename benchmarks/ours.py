"""minirlhf's side: the real scripts, timed between their steps. One more may be profiled."""

import importlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path

from torch.profiler import profile
from work import EPOCHS, GROUP, ONLINE, Clock, Work

from minirlhf.common.settings import Settings
from minirlhf.data.dataset import Data
from minirlhf.distributed import generator
from minirlhf.kernels.decoding import make_ready
from minirlhf.pretrained import load_tokenizer
from minirlhf.pretrained.loader import Loader
from minirlhf.run import Run
from minirlhf.sampler import Sampling

PRODUCTS = ["aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise"]
ATTENTION = "attention", "attn", "embedding_bag"  # the last is the sampler's, on a CPU


def timed(work: Work, steps: Iterable[int]) -> Iterator[int]:
    """Ends the process after the profile, so that no time goes on saving."""
    clock = Clock(work)
    for step in steps:
        if step > work.steps:
            with profile(record_shapes=True) as profiler:
                yield step
            clock.report(**summary(profiler, work.device))
            os._exit(0)
        yield step
        clock.tick()
        if step == work.steps and not work.profile:
            clock.report()
            os._exit(0)


def summary(profiler: profile, device: str) -> dict[str, object]:
    """The FLOP in matrix products, and each kind of operation's share of the time."""
    flop, times = 0, Counter()
    for event in profiler.key_averages(group_by_input_shape=True):
        if event.key in PRODUCTS:
            first, second = event.input_shapes[event.key.startswith("aten::addmm") :][:2]
            flop += 2 * prod(first) * prod(second) // first[1] * event.count
        kind = "matrix products" if event.key in PRODUCTS else event.key
        kind = "attention" if any(word in kind for word in ATTENTION) else kind
        kind = "compiled kernels" if "Compiled" in kind else kind
        if device == "cpu" or event.device_type.name == "CPU":  # kernels count under their callers
            spent = event.self_cpu_time_total if device == "cpu" else event.self_device_time_total
            times[kind] += spent
    total = times.total() or 1  # a profiler may see none of a GPU's kernels
    shares = {kind: round(time / total, 3) for kind, time in times.most_common(12)}
    return {"flop": flop, "profile": shares}


def sample(work: Work, settings: dict[str, object]) -> None:
    loader, tokenizer = Loader(Settings(**settings)), load_tokenizer(work.model)
    model = make_ready(loader.load_frozen(work.model))  # as the `sample` command has it
    prompts = tokenizer.prompts([row["prompt"] for row in work.rows()])
    for step in timed(work, range(1, work.steps + 2)):
        batch = prompts[(step - 1) * work.batch : step * work.batch]
        loader.workers.sample(
            model, batch, Sampling(work.new_tokens, tokenizer.stop_ids), generator(step)
        )


def train(work: Work, settings: dict[str, object]) -> None:
    # Undo the trainer's shuffle, so that each step gets the rows that the peer's does.
    rows, data = work.rows(), Path(work.folder) / "unshuffled.jsonl"
    order = Data(rows, range(len(rows)), [], len(rows), seed=0).numbers(1)
    data.write_text(
        "".join(json.dumps(rows[i]) + "\n" for i in sorted(order, key=order.__getitem__))
    )
    settings |= {"model": work.model, "data": [str(data)], "out": f"{work.folder}/run"}
    settings |= {"steps": work.steps + 1, "batch_size": work.batch, "lr": 1e-6, "eval_fraction": 0}
    settings |= {"compile": work.compile, "lora_rank": work.lora_rank, "max_length": 2048}
    settings |= {"save_every": work.steps + 2}
    if work.task in ONLINE:
        settings |= {"reward": [work.reward], "max_new_tokens": work.new_tokens}
        settings |= {"ppo_epochs": EPOCHS, "minibatches": 1}
        if work.task == "ppo":
            settings |= {"critic": work.reward, "ema_decay": 0, "hold_length": False}
        else:
            settings |= {"recipe": work.task, "group_size": GROUP, "kl_coef": 0.05}

    class TimedRun(Run):
        def steps(self) -> Iterator[int]:
            return timed(work, super().steps())

    script = importlib.import_module(f"train_{work.task.replace('rloo', 'grpo')}")
    with TimedRun(cfg := script.Config(**settings)) as run:
        script.train(cfg, run)


if __name__ == "__main__":
    work = Work.given()
    settings = {"device": work.device, "precision": work.precision}
    settings |= {"micro_batch_tokens": work.micro_batch} if work.micro_batch else {}
    (sample if work.task == "sample" else train)(work, settings)
