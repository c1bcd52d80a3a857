"""Defaults that depend on the model and the reward. The run says what each rule chose."""

import math
from collections.abc import Sequence
from dataclasses import fields
from statistics import median
from typing import Any

import torch

from minirlhf.common.console import UserError, say
from minirlhf.common.settings import LONGEST_ROW, LORA_RATE, RolloutSettings, TrainSettings
from minirlhf.data.dataset import Data, make_room
from minirlhf.data.encode import Query
from minirlhf.distributed import Workers, generator
from minirlhf.model import Transformer
from minirlhf.pretrained import check_companion, load_config, skeleton
from minirlhf.sampler import Sampling
from minirlhf.tokenizer import Tokenizer

SMALL, LARGE = 82e6, 7e9  # weights in distilgpt2, and in the models of published recipes
HIGHEST_RATE = 1e-3
LONGEST_RESPONSE = 1024
TRIALS = 64  # responses that are sampled to see how long the model's answers are


def learning_rate(weights: int, small: float, large: float) -> float:
    """The power of the model's size that passes through the rates for SMALL and for LARGE."""
    power = math.log(large / small) / math.log(LARGE / SMALL)
    return float(f"{min(small * (weights / SMALL) ** power, max(small, HIGHEST_RATE)):.2g}")


def suit_model(cfg: TrainSettings) -> None:
    """Choose --lr and --max-length, and check that the models fit together. No weights are read."""
    specs = {spec.name: spec.metadata for spec in fields(cfg)}
    if cfg.lr is None:
        weights = sum(map(torch.numel, skeleton(cfg.model).parameters()))
        rate = learning_rate(weights, *specs["lr"]["rates"]) * (LORA_RATE if cfg.lora_rank else 1)
        why = f"for {'LoRA on ' * bool(cfg.lora_rank)}a model of {weights:,} weights"
        cfg.choose("lr", float(f"{rate:.2g}"), why)
    if cfg.max_length is None:
        names = [getattr(cfg, key) for key in specs if specs[key].get("on_resume") == "model"]
        context = min(load_config(name, None).context for name in names if name)
        why = "all that the model can read" if context <= LONGEST_ROW else "the most by default"
        cfg.choose("max_length", min(context, LONGEST_ROW), why)
    if cfg.train_layers and cfg.train_layers > (layers := load_config(cfg.model, None).layers):
        raise UserError(
            f"--train-layers can be at most {layers}, as {cfg.model} has no more blocks"
        )
    if critic := getattr(cfg, "critic", None):
        check_companion("--critic", critic, "new score", cfg.model, cfg.max_length)
    if reference := getattr(cfg, "reference", None):
        check_companion("--reference", reference, "language", cfg.model, cfg.max_length)


def room_to_respond(prompts: Sequence[int], limit: int) -> int:
    """What prompts of these lengths all leave of `limit` or, if more, half of what most leave."""
    room = max(limit - max(prompts), int(limit - median(prompts)) // 2)
    return min(max(room, 1), LONGEST_RESPONSE)


def suit_answers(
    cfg: RolloutSettings,
    workers: Workers,
    data: Data[Query],
    tokenizer: Tokenizer,
    start: Transformer,
) -> None:
    """Choose PPO's --max-new-tokens: a quarter more than 95% of the starting answers need."""
    if cfg.max_new_tokens is not None:
        return
    limit = min(cfg.max_length, tokenizer.context)
    prompts = [data.items[number].ids for number in data.train]
    lengths = [len(ids) for ids in prompts + [query.ids for query in data.held_out]]
    room = room_to_respond([length for length in lengths if length < limit] or [limit], limit)
    needed = room
    if prompts := [ids for ids in prompts if len(ids) + room <= limit]:
        say("Sampling the starting model, to see how long its answers are.")
        draws = generator(cfg.seed, 0, 3)
        picks = torch.randint(len(prompts), (TRIALS,), generator=draws).tolist()
        sampling = Sampling(room, tokenizer.stop_ids, cfg.temperature, ended=tokenizer.ended)
        rows = workers.sample(start, [prompts[n] for n in picks], sampling, draws)
        needed = sorted(len(row.responses[0]) for row in rows)[math.ceil(0.95 * TRIALS) - 1]
    why = f"as 95% of its answers end within {needed} tokens"
    why = why if needed < room else "the most by default, as over 5% of its answers run longer"
    cfg.choose("max_new_tokens", new := min(needed + max(needed // 4, 4), room), why)
    make_room(data, cfg, tokenizer, new)


def suit_reward(cfg: Any, learned: bool, length: float) -> None:
    """Choose PPO's penalties. A model's opinion holds only near what it saw; a check, anywhere."""
    if learned:
        target = round(5.5 * math.sqrt(length / 16), 1)
        cfg.choose(
            "kl_target", target, f"for a learned reward and responses of {length:.0f} tokens"
        )
    cfg.choose("kl_target", 0.0, "which fixes beta, as the reward is a check")
    if cfg.kl_target:  # KL settles in proportion to 1 / beta^2, so this limits overshoot
        cfg.choose("kl_coef", 0.25 / math.sqrt(cfg.kl_target), "to start near that target")
    cfg.choose("kl_coef", *((0.1, "for a learned reward") if learned else (0.02, "for a check")))
    if learned and cfg.kl_target and cfg.kl_coef and not cfg.length_bonus:
        cfg.choose("hold_length", True, "as length is an easy way to move a learned reward")
    cfg.hold_length = bool(cfg.hold_length)
