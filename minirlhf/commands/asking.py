"""What `sample` and `compare` share: putting the same prompts to several models."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from minirlhf.common.console import progress
from minirlhf.common.flags import CHOSEN, REQUIRED, flag
from minirlhf.common.settings import (
    CHAT_HELP,
    LONGEST_ROW,
    REWARD_HELP,
    STOP_HELP,
    TEMPLATE_HELP,
    RewardSettings,
)
from minirlhf.data.dataset import report, watch_template
from minirlhf.data.encode import Query, cut_middle, encode_queries, prompt_room
from minirlhf.data.records import Record
from minirlhf.distributed import Workers
from minirlhf.model import Transformer
from minirlhf.pretrained import load_tokenizer
from minirlhf.run.defaults import room_to_respond
from minirlhf.run.rollout import Rollout
from minirlhf.sampler import Sampling
from minirlhf.tokenizer import Tokenizer

CHUNK = 128  # responses between updates of the progress bar


@dataclass(kw_only=True)
class AskSettings(RewardSettings):
    model: list[str] = flag(REQUIRED, "folders or hub names")
    chat: bool = flag(False, CHAT_HELP)
    chat_template: str | None = flag(None, TEMPLATE_HELP)
    data: list[str] = flag([], "files of prompts")
    columns: list[str] = flag([], "other column names, as in prompt=question")
    reward: list[str] = flag([], REWARD_HELP)
    max_new_tokens: int = flag(
        CHOSEN, "the longest response (default: 64; in a conversation, up to 1,024)", above=0
    )
    max_length: int = flag(LONGEST_ROW, "tokens in a prompt and its response together", at_least=2)
    stop: list[str] = flag([], STOP_HELP)
    seed: int = flag(0, "fixes the sampling", at_least=0)


@dataclass
class Job:
    """A model, and the prompts as its tokenizer has them."""

    name: str
    tokenizer: Tokenizer
    queries: list[Query]

    def respond(
        self,
        workers: Workers,
        model: Transformer,
        sampling: Sampling,
        draws: torch.Generator,
        n: int,
    ) -> Iterator[tuple[int, Rollout]]:
        """`n` responses to each prompt, a chunk at a time, with the number of its first prompt."""
        size = max(1, CHUNK // n)
        with progress(len(self.queries), "prompt") as bar:
            for start in range(0, len(self.queries), size):
                chunk = self.queries[start : start + size]
                rows = workers.sample(model, [query.ids for query in chunk], sampling, draws, n)
                yield start, Rollout.of(chunk, rows, self.tokenizer)
                bar.update(len(chunk))


def prepare(cfg: AskSettings, records: list[Record], notes: Counter[str]) -> list[Job]:
    """Each model's prompts, which are all checked before any weights are read."""
    jobs, rooms = [], []
    for name in cfg.model:
        tokenizer = load_tokenizer(name, "language")
        tokenizer.suit(cfg.chat_template, cfg.stop)
        queries = encode_queries(watch_template(records, name, tokenizer), tokenizer)
        limit = min(cfg.max_length, tokenizer.context)
        rooms.append(room_to_respond([min(len(q.ids), limit // 2) for q in queries] or [0], limit))
        jobs.append(Job(name, tokenizer, queries))
    if cfg.max_new_tokens is None:  # a plain prompt's continuation may never end
        plain = all(isinstance(record.prompt, str) for record in records)
        cfg.max_new_tokens = min(rooms + [64] * plain)
    tell = True
    for job in jobs:
        room, told = prompt_room(job.tokenizer, cfg.max_length, cfg.max_new_tokens), notes.copy()
        cut = told[f"truncated to {room} tokens"] = sum(len(q.ids) > room for q in job.queries)
        job.queries = [Query(cut_middle(query.ids, room), query.record) for query in job.queries]
        if cut or (tell and (cfg.data or told.total())):
            report(cfg.data or ["--prompt"], len(job.queries), told)
        tell = False
    return jobs
