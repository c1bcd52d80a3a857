"""Show models' responses side by side, or turn them into preference pairs.

minirlhf sample --model distilbert/distilgpt2 runs/a/model --prompt "The film is"
minirlhf sample --model runs/sft/model --data prompts.jsonl --reward R --n 4 --pairs out.jsonl
"""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.chat import Prompt, plain_text
from minirlhf.console import UserError, print_side_by_side, progress, say
from minirlhf.data.dataset import report
from minirlhf.data.encode import Query, encode_queries
from minirlhf.data.fields import ALIASES, KEYS
from minirlhf.data.records import Record, read_records
from minirlhf.flags import REQUIRED, REWARD_HELP, RewardSettings, flag, parse
from minirlhf.pretrained import load_tokenizer
from minirlhf.rewards import Reward
from minirlhf.rollout import as_text
from minirlhf.runtime import Runtime, generator
from minirlhf.sampler import Sampling
from minirlhf.tokenizer import Tokenizer

CHUNK = 128  # responses between updates of the progress bar


@dataclass(kw_only=True)
class Config(RewardSettings):
    model: list[str] = flag(REQUIRED, "folders or hub names")
    prompt: list[str] = flag([], "text to continue")
    chat: bool = flag(False, "send --prompt as a user's message, through the chat template")
    data: list[str] = flag([], "files of prompts, in place of --prompt")
    columns: list[str] = flag([], "other column names, as in prompt=question")
    reward: list[str] = flag([], REWARD_HELP)
    n: int = flag(1, "responses to each prompt, from each model", above=0)
    max_new_tokens: int = flag(64, "the longest response", above=0)
    max_length: int = flag(1024, "tokens in a prompt and its response together", at_least=2)
    temperature: float = flag(1.0, "0 is greedy", at_least=0)
    top_k: int = flag(0, "draw from this many likeliest tokens; 0 is all", at_least=0)
    top_p: float = flag(1.0, "draw from the likeliest tokens with this mass", above=0, at_most=1)
    seed: int = flag(0, "fixes the sampling", at_least=0)
    jsonl: bool = flag(False, "print a line of JSON for each response")
    pairs: str | None = flag(None, "write each prompt's best and worst response to this new file")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.prompt) == bool(self.data):
            raise UserError("give either --prompt TEXT or --data FILE")
        if self.pairs and (not self.reward or self.n * len(self.model) < 2):
            raise UserError("--pairs needs a --reward, and --n 2 or more")
        if self.pairs and (
            Path(self.pairs).exists() or not os.access(Path(self.pairs).parent, os.W_OK)
        ):
            raise UserError(
                f"--pairs {self.pairs} must be a new file in a folder that you can write to"
            )


@dataclass
class Answer:
    model: str
    text: str
    finished: bool
    reward: float | None


def main(argv: Sequence[str]) -> None:
    cfg = parse(Config, argv, __doc__, "minirlhf sample")
    runtime = Runtime(cfg)
    notes: Counter[str] = Counter()
    records = [Record(text) for text in cfg.prompt]
    records += read_records(cfg.data, "prompt", cfg.columns, notes)
    for record in records:
        if cfg.chat and isinstance(record.prompt, str):
            record.prompt = [{"role": "user", "content": record.prompt}]

    jobs = []  # every model's prompts are checked before any weights are read
    for name in cfg.model:
        tokenizer, told = load_tokenizer(name, "language"), notes.copy()
        queries = encode_queries(records, tokenizer, cfg.max_length, cfg.max_new_tokens, told)
        if cfg.data or told.total():
            report(cfg.data or ["--prompt"], len(queries), told)
        if cfg.prompt and tokenizer.uses_template and not cfg.chat:
            say(f"{name} has a chat template: add --chat to ask it a question.")
        jobs.append((name, tokenizer, queries))
    reward = Reward(cfg.reward, runtime, cfg) if cfg.reward else None
    by_model = [answer(cfg, runtime, reward, *job) for job in jobs]

    pairs = []
    for number, record in enumerate(records):
        answers = [each[number * cfg.n + i] for i in range(cfg.n) for each in by_model]
        if cfg.pairs:
            pairs += best_and_worst(record, answers)
        if cfg.jsonl or not cfg.pairs:
            show(cfg, record.prompt, answers)
    if cfg.pairs:
        lines = "".join(json.dumps(pair, default=str) + "\n" for pair in pairs)
        if not lines:
            raise UserError("each prompt's responses all scored the same, so there are no pairs")
        Path(cfg.pairs).write_text(lines)
        say(f"{cfg.pairs}: {len(pairs):,} pairs; {len(records) - len(pairs):,} ties left out")


def answer(
    cfg: Config,
    runtime: Runtime,
    reward: Reward | None,
    name: str,
    tokenizer: Tokenizer,
    queries: list[Query],
) -> list[Answer]:
    """One model's `n` answers to each prompt in turn. All models get the same random draws."""
    model = runtime.load_frozen(name, role=f"model {name}")
    sampling = Sampling(
        cfg.max_new_tokens, tokenizer.stop_ids, cfg.temperature, cfg.top_k, cfg.top_p
    )
    draws, size = generator(cfg.seed), max(1, CHUNK // cfg.n)
    answers: list[Answer] = []
    with progress(len(queries), "prompt") as bar:
        for start in range(0, len(queries), size):
            chunk = queries[start : start + size]
            rows = runtime.sample(model, [query.ids for query in chunk], sampling, draws, cfg.n)
            samples = as_text(chunk, rows, tokenizer)
            scores = reward(samples).tolist() if reward else [None] * len(samples)
            ends = [
                response[-1] in tokenizer.stop_ids for row in rows for response in row.responses
            ]
            for sample, finished, score in zip(samples, ends, scores, strict=True):
                answers.append(Answer(name, sample.response, finished, score))
            bar.update(len(chunk))
    return answers


def best_and_worst(record: Record, answers: list[Answer]) -> list[dict[str, Any]]:
    """One preference pair, or none if the scores tie."""
    ranked = sorted(answers, key=lambda answer: answer.reward or 0.0)
    if ranked[0].reward == ranked[-1].reward:
        return []
    pair = {k: v for k, v in record.columns.items() if k.lower() not in (*KEYS, *ALIASES)}
    pair["prompt"] = record.prompt
    for key, one in (("chosen", ranked[-1]), ("rejected", ranked[0])):
        pair |= {key: one.text, f"{key}_finished": one.finished, f"{key}_reward": one.reward}
    return [pair]


def show(cfg: Config, prompt: Prompt, answers: list[Answer]) -> None:
    if cfg.jsonl:
        for a in answers:
            line = {"model": a.model, "prompt": prompt, "response": a.text, "reward": a.reward}
            print(json.dumps(line))
        return
    cells = [
        (a.model + ("" if a.reward is None else f" ({a.reward:+.2f})"), a.text) for a in answers
    ]
    for start in range(0, len(cells), len(cfg.model)):
        print_side_by_side(plain_text(prompt), cells[start : start + len(cfg.model)])
