"""Show models' responses side by side, or turn them into preference pairs.

minirlhf sample --model distilbert/distilgpt2 runs/a/model --prompt "The film is"
minirlhf sample --model runs/sft/model --data prompts.jsonl --reward R --n 4 --pairs out.jsonl
"""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.commands.asking import AskSettings, Job, prepare
from minirlhf.common.console import UserError, print_side_by_side, say
from minirlhf.common.flags import flag, parse
from minirlhf.data.fields import ALIASES, KEYS
from minirlhf.data.records import CONTEXT, Record, read_records
from minirlhf.distributed import generator
from minirlhf.kernels.decoding import make_ready
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward, Sample
from minirlhf.sampler import Sampling
from minirlhf.tokenizer.messages import Prompt, as_messages, plain_text, settings_of


@dataclass(kw_only=True)
class Config(AskSettings):
    prompt: list[str] = flag([], "text to continue, in place of --data")
    n: int = flag(1, "responses to each prompt, from each model", above=0)
    temperature: float = flag(1.0, "0 is greedy", at_least=0)
    top_k: int = flag(0, "draw from this many likeliest tokens; 0 is all", at_least=0)
    top_p: float = flag(1.0, "draw from the likeliest tokens with this mass", above=0, at_most=1)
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
    reward: float | None = None


def main(argv: Sequence[str]) -> None:
    cfg = parse(Config, argv, __doc__, "minirlhf sample")
    loader = Loader(cfg)
    notes: Counter[str] = Counter()
    records = [Record(as_messages(text) if cfg.chat else text) for text in cfg.prompt]
    records += read_records(cfg.data, "prompt", cfg.columns, notes, cfg.chat)
    jobs = prepare(cfg, records, notes)
    reward = Reward(cfg.reward, loader, cfg) if cfg.reward else None

    output = Output(cfg, records)
    try:
        for place, job in enumerate(jobs, start=1):
            for start, samples in respond(cfg, loader, job):
                answers = [Answer(job.name, s.response, s.finished) for s in samples]
                output.add(start, answers)  # first, since scoring may fail
                for answer, score in zip(answers, reward(samples) if reward else [], strict=False):
                    answer.reward = score.item()
                if place == len(jobs):
                    output.flush()
    finally:
        output.flush(everything=True)
        output.tell()
    if reward:
        reward.tell_cuts()
    if cfg.pairs and not output.pairs:
        raise UserError("each prompt's responses all scored the same, so there are no pairs")


def respond(cfg: Config, loader: Loader, job: Job) -> Iterator[tuple[int, list[Sample]]]:
    """All models get the same random draws."""
    model = make_ready(loader.load_frozen(job.name, role=f"model {job.name}"))
    stop_ids, ended = job.tokenizer.stop_ids, job.tokenizer.ended
    sampling = Sampling(cfg.max_new_tokens, stop_ids, cfg.temperature, cfg.top_k, cfg.top_p, ended)
    for start, rollout in job.respond(loader.workers, model, sampling, generator(cfg.seed), cfg.n):
        yield start, rollout.samples


class Output:
    """Holds each prompt's answers until they are written, which a failure doesn't prevent."""

    def __init__(self, cfg: Config, records: list[Record]) -> None:
        self.cfg, self.records = cfg, records
        self.waiting: dict[int, list[list[Answer]]] = {}  # for a prompt, each model's
        self.latest = self.prompts = self.pairs = self.responses = self.cut = 0

    def add(self, start: int, answers: list[Answer]) -> None:
        for number, first in enumerate(range(0, len(answers), self.cfg.n), start):
            self.waiting.setdefault(number, []).append(answers[first : first + self.cfg.n])
            self.latest = number
        self.responses += len(answers)
        self.cut += sum(not answer.finished for answer in answers)

    def flush(self, everything: bool = False) -> None:
        """Write the prompts up to the one that was last answered, or all."""
        for number in [n for n in self.waiting if everything or n <= self.latest]:
            by_model, record = self.waiting.pop(number), self.records[number]
            answers = [answer for turn in zip(*by_model, strict=True) for answer in turn]
            scored = [answer for answer in answers if answer.reward is not None]
            if self.cfg.pairs and scored:
                self.prompts += 1
                for pair in best_and_worst(record, scored):
                    self._write(self.cfg.pairs, pair)
            if self.cfg.jsonl or not self.cfg.pairs or len(scored) < len(answers):
                show(self.cfg, record.prompt, answers, len(by_model))

    def tell(self) -> None:
        if self.cut:
            limit = f"--max-new-tokens {self.cfg.max_new_tokens}"
            say(f"{self.cut:,} of {self.responses:,} responses were cut off at {limit}.")
        if self.pairs:
            ties = self.prompts - self.pairs
            say(f"{self.cfg.pairs}: {self.pairs:,} pairs; {ties:,} ties left out")

    def _write(self, name: str, pair: dict[str, Any]) -> None:
        try:
            with open(name, "a") as file:
                file.write(json.dumps(pair, default=str) + "\n")
        except OSError as error:
            raise UserError(f"--pairs {name} could not be written: {error}") from None
        self.pairs += 1


def best_and_worst(record: Record, answers: list[Answer]) -> list[dict[str, Any]]:
    """One preference pair, or none if the scores tie."""
    ranked = sorted(answers, key=lambda answer: answer.reward or 0.0)
    if ranked[0].reward == ranked[-1].reward:
        return []
    replaced = {*KEYS, *CONTEXT} - {"label"}
    pair = {
        k: v for k, v in record.columns.items() if ALIASES.get(k.lower(), k.lower()) not in replaced
    }
    pair["prompt"], settings = record.prompt, dict(settings_of(record.prompt))
    given = {"tools": settings.pop("tools", None), "chat_template_kwargs": settings}
    pair |= {key: value for key, value in given.items() if value}
    for key, one in (("chosen", ranked[-1]), ("rejected", ranked[0])):
        pair |= {key: one.text, f"{key}_finished": one.finished, f"{key}_reward": one.reward}
    return [pair]


def show(cfg: Config, prompt: Prompt, answers: list[Answer], models: int) -> None:
    if cfg.jsonl:
        for a in answers:
            line = {"model": a.model, "prompt": prompt, "response": a.text, "reward": a.reward}
            print(json.dumps(line))
        return
    cells = [
        (a.model + ("" if a.reward is None else f" ({a.reward:+.2f})"), a.text) for a in answers
    ]
    for start in range(0, len(cells), models):
        print_side_by_side(plain_text(prompt), cells[start : start + models])
