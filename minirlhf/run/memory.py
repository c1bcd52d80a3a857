"""The least memory that a run needs, worked out from its flags and its models' configs.

Activations, the sampler's cache and PyTorch itself come on top. docs/memory.md has the formula.
"""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from minirlhf import distributed
from minirlhf.common.console import UserError, say
from minirlhf.common.flags import option
from minirlhf.common.settings import TrainSettings
from minirlhf.pretrained import hardware, labels, large_weights, skeleton
from minirlhf.pretrained.freezing import top
from minirlhf.rewards.reward import model_in

ROOMY = 0.75  # of the memory: what a machine's shares may take if machines are to hold a copy each
MENDS: list[dict[str, Any]] = [
    {"shard_optimizer": True},
    {"shard_model": True},
    {"shard_model": True, "ema_decay": 0},
    {"lora_rank": 16},
    {"lora_rank": 16, "shard_model": True},
]


@dataclass
class Size:
    """A model's weights, counted."""

    matrices: int = 0  # of its blocks
    vocabulary: int = 0  # the embedding and the head
    experts: int = 0  # which only the sampler holds in the compute precision
    rest: int = 0  # what is never sharded

    def bytes(self, matrix: int, other: int, shards: int) -> float:
        large = matrix * self.matrices + other * (self.vocabulary + self.experts)
        return large / shards + other * self.rest


def sizes(name: str, rank: int = 0, layers: int = 0, scores: bool = False) -> tuple[Size, Size]:
    """What would be trained, and what frozen."""
    model = skeleton(name)
    chosen, large, trained, frozen = top(model, layers), large_weights(model), Size(), Size()
    for path, weight in model.named_parameters():
        if path == "head.weight" and (scores or labels(model.config)):
            continue
        at_top = model.get_submodule(path.rpartition(".")[0]) in chosen
        kind = "rest" if path not in large else "matrices" if path.count(".") > 1 else "vocabulary"
        kind = "experts" if kind == "matrices" and weight.ndim == 3 else kind
        vars(trained if at_top and not rank else frozen)[kind] += weight.numel()
        if at_top and kind == "matrices":
            trained.rest += rank * sum(weight.shape)
    return trained, frozen


def needed(flags: dict[str, Any], compute: int, processes: int, shards: int) -> float:
    """Bytes in each process. `compute` is the bytes of a number in matrix products."""
    how = flags["lora_rank"], flags["train_layers"]
    trained, frozen = sizes(flags["model"], *how)
    learners = [(trained, frozen)]
    if flags.get("critic"):
        learners.append(sizes(flags["critic"], *how, scores=True))
    adam = 8 // processes if flags["shard_optimizer"] and shards == 1 else 8
    total = sum(
        t.bytes(8 + adam, 8 + adam, shards) + f.bytes(compute, 4, shards) for t, f in learners
    )

    run_only = [model_in(spec) for spec in flags.get("reward", [])] + [flags.get("reference")]
    total += sum(sizes(name)[0].bytes(compute, 4, shards) for name in run_only if name)
    # The start is copied for PPO's monitor, and as the reference unless another is named.
    if "ema_decay" in flags or (flags.get("reference", "") is None and flags.get("kl_coef") != 0):
        total += trained.bytes(compute, 4, shards)
    if flags.get("ema_decay"):
        total += trained.bytes(4, 4, shards)
    if "max_new_tokens" in flags and shards > 1:  # the sampler's copy
        total += trained.bytes(compute, 4, 1) + frozen.bytes(compute, 4, 1)
        total -= (4 - compute) * (trained.experts + frozen.experts)
    return total


def plan(cfg: TrainSettings, device: torch.device, folder: Path) -> int:
    """Refuse a run that can't fit. Returns the processes to shard models over, or 0 for none."""
    processes = distributed.world_size()
    local = distributed.gather(int(os.environ.get("LOCAL_WORLD_SIZE", processes)))
    memory = min(distributed.gather(1e9 * (cfg.memory_gb or 0) or _memory(device)))
    bf16 = cfg.precision == "bf16" or (cfg.precision == "auto" and hardware.has_bf16(device))
    compute, flags = distributed.gather(2 if bf16 else 4)[0], vars(cfg)

    def layout(flags: dict[str, Any]) -> tuple[int, float]:
        """Within each machine if that leaves room, and else over them all."""
        if not flags["shard_model"]:
            return 1, needed(flags, compute, processes, 1)
        need = needed(flags, compute, processes, local[0])
        if len(set(local)) == 1 and local[0] > 1 and need <= ROOMY * memory:
            return local[0], need
        return processes, needed(flags, compute, processes, processes)

    shards, need = layout(flags)
    if need > memory:
        fitting: list[tuple[dict[str, Any], float]] = []
        for mend in (mend for mend in MENDS if mend.keys() <= flags.keys()):
            new = {name: value for name, value in mend.items() if flags[name] != value}
            more = all(not known.items() <= new.items() for known, _ in fitting)
            if more and (less := layout(flags | new)[1]) <= ROOMY * memory:
                fitting.append((new, less))
        for count in (2**n for n in range(processes.bit_length(), 11)):
            if (less := needed(flags, compute, count, count)) <= ROOMY * memory:
                fitting.append(({"shard_model": True, "": f"on {count} processes"}, less))
                break
        ways = [f"{_typed(new)} ({less / 1e9:.3g} GB)" for new, less in fitting]
        raise UserError(
            f"this run needs at least {need / 1e9:.3g} GB in each process, before any activations, "
            f"and each has {memory / 1e9:.3g} GB. "
            + (f"It would fit with {', or '.join(ways)}. " if ways else "Try a smaller model. ")
            + "If there is more memory than that, give --memory-gb.",
            everywhere=True,
        )
    if not cfg.shard_model or not torch.distributed.is_initialized():
        if cfg.shard_model:
            say("--shard-model has no effect on one process: start several with torchrun.")
        return 0
    if shards > local[0] and not _all_see(folder):
        raise UserError(
            f"each machine will write its own shards of a checkpoint, so all must see "
            f"--out {folder}: put it on a shared disk",
            everywhere=True,
        )
    copies = f", in each of {processes // shards} machines" * (shards < processes)
    say(f"Sharding over {shards} processes{copies}. Each needs {need / 1e9:.3g} GB for weights.")
    return shards


def _all_see(folder: Path) -> bool:
    """The very same folder, and not a copy of it."""
    token = folder / distributed.gather(f".{uuid.uuid4().hex}")[0]
    if first := distributed.rank() == 0:
        token.touch()
    distributed.gather(None)
    seen = all(distributed.gather(token.exists()))
    if first:
        token.unlink()
    return seen


def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):  # Windows
        return float("inf")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return machine / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _typed(flags: dict[str, Any]) -> str:
    words = [
        x if not name else option(name) + f" {x}" * (x is not True) for name, x in flags.items()
    ]
    return " ".join(words)
