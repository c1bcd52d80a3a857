"""A run's data: what is held out, and which rows each step gets."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from minirlhf.batch import Row
from minirlhf.console import UserError, say
from minirlhf.data.encode import Query, Rows, encode_queries, encode_rows
from minirlhf.data.records import Need, read_records
from minirlhf.flags import TrainSettings
from minirlhf.tokenizer import Tokenizer

HELD_OUT_ROWS, HELD_OUT_PROMPTS = 512, 64  # caps, which keep evaluation a small share of a run

T = TypeVar("T", covariant=True)
Keys = tuple[int, ...]  # hashes of ever more of a row: its opening, its prompt, all of it


class Items(Protocol[T]):
    def __len__(self) -> int: ...
    def __getitem__(self, number: int, /) -> T: ...


@dataclass
class Data(Generic[T]):
    items: Items[T]
    train: Sequence[int]  # the numbers of the items to train on
    held_out: Sequence[T]
    batch_size: int
    seed: int
    always_full: bool = False  # else an epoch ends with a smaller batch, and not with repeats
    steps: int = 0  # in the run
    step_tokens: float = 0  # trained on in a step, roughly
    eval_cost: float = 0  # an evaluation's time in steps, roughly

    def numbers(self, step: int) -> list[int]:
        """The items of a step (from 1): a function of the seed and the step alone."""
        rows, size = len(self.train), self.batch_size
        if self.always_full:
            places = [divmod(i, rows) for i in range((step - 1) * size, step * size)]
        else:
            epoch, batch = divmod(step - 1, math.ceil(rows / size))
            places = [(epoch, i) for i in range(batch * size, min(rows, (batch + 1) * size))]
        return [self.train[_order(self.seed, epoch, rows)[i]] for epoch, i in places]

    def batch(self, step: int) -> list[T]:
        return [self.items[number] for number in self.numbers(step)]


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def load_rows(
    cfg: TrainSettings, tokenizer: Tokenizer, need: Need, scored: bool = False
) -> Data[Row]:
    """Completions or pairs, from --data and --eval-data. `scored` is for a reward model."""

    def keys(rows: Rows) -> Iterator[Keys]:
        for number, topic in enumerate(rows.topics):
            row = rows[number]
            prompt = tuple(row.prompt)
            yield topic, hash(prompt), hash((prompt, *sorted(map(tuple, row.responses))))

    def read(files: Sequence[str]) -> Rows:
        return _read_rows(files, cfg.columns, cfg.max_length, tokenizer, need, scored)

    data: Data[Row] = _load(cfg, read, keys, HELD_OUT_ROWS)
    per_epoch = math.ceil(len(data.train) / cfg.batch_size)
    data.steps = cfg.steps or math.ceil((cfg.epochs or 1) * per_epoch)
    data.step_tokens = sum(row.tokens for row in data.batch(1))
    data.eval_cost = len(data.held_out) / cfg.batch_size / 3
    say(_example(data.batch(1)[0], tokenizer))
    return data


def load_queries(cfg: TrainSettings, tokenizer: Tokenizer, new: int, group: int) -> Data[Query]:
    """Prompts, from --data and --eval-data, that each get `group` responses of `new` tokens."""

    def read(files: Sequence[str]) -> list[Query]:
        notes: Counter[str] = Counter()
        records = read_records(files, "prompt", cfg.columns, notes)
        queries = encode_queries(records, tokenizer, cfg.max_length, new, notes)
        report(files, len(queries), notes)
        return queries

    def keys(queries: list[Query]) -> Iterator[Keys]:
        return ((hash(query.record.opening), hash(tuple(query.ids))) for query in queries)

    data: Data[Query] = _load(cfg, read, keys, HELD_OUT_PROMPTS)
    data.batch_size, data.always_full = cfg.batch_size // group, True
    data.steps = cfg.steps or math.ceil((cfg.epochs or 1) * len(data.train) / data.batch_size)
    data.step_tokens = sum(len(query.ids) + group * new for query in data.batch(1))
    data.eval_cost = HELD_OUT_PROMPTS / cfg.batch_size
    say(_example(Row(data.batch(1)[0].ids), tokenizer) + "[[the sampled response]]")
    return data


def load_texts(
    files: Sequence[str], cfg: TrainSettings, tokenizer: Tokenizer, tokens: float
) -> Data[Row] | None:
    """Rows for a second loss, if any, in batches of about so many tokens."""
    if not files:
        return None
    rows = _read_rows(files, [], cfg.max_length, tokenizer, "completion", scored=False)
    size = math.ceil(tokens * len(rows) / len(rows.ids))
    return Data(rows, range(len(rows)), [], size, cfg.seed, always_full=True)


def _read_rows(
    files: Sequence[str],
    columns: Sequence[str],
    max_length: int,
    tokenizer: Tokenizer,
    need: Need,
    scored: bool,
) -> Rows:
    notes: Counter[str] = Counter()
    records = read_records(files, need, columns, notes)
    rows = Rows(encode_rows(records, tokenizer, min(max_length, tokenizer.context), scored, notes))
    report(files, len(rows), notes)
    return rows


def report(files: Sequence[str], rows: int, notes: Counter[str]) -> None:
    told = f"{', '.join(files)}: {rows:,} rows"
    told += "".join(f"; {count:,} {note}" for note, count in notes.items() if count)
    if not rows:
        raise UserError(f"nothing is left to use in {told}")
    say(told)


def split(keys: Sequence[Keys], fraction: float, cap: int, seed: int) -> list[int]:
    """The rows to hold out: whole groups, by the first key of which there are enough values."""
    wanted = min(math.ceil(fraction * len(keys)), cap, len(keys) - 1)
    for level in range(len(keys[0])):
        groups = defaultdict(list)
        for number, key in enumerate(keys):
            groups[key[level]].append(number)
        members = list(groups.values())
        shuffled = [members[i] for i in np.random.default_rng(seed).permutation(len(members))]
        held: list[int] = []
        for group in shuffled[1:]:  # one group is always left to train on
            if len(held) < wanted and len(held) + len(group) <= 2 * wanted:
                held += group
        if 2 * len(held) >= wanted:
            break
    if held and level == 2:
        say("There are too few prompts to hold whole ones out, so the split is by distinct row.")
    return held


def _load(
    cfg: TrainSettings,
    read: Callable[[Sequence[str]], Items[T]],
    keys_of: Callable[[Any], Iterator[Keys]],
    cap: int,
) -> Data[T]:
    items = source = read(cfg.data)
    keys = list(keys_of(items))
    train: Sequence[int] = range(len(items))
    if cfg.eval_data:
        source = read(cfg.eval_data)
        held = _order(cfg.seed, 0, len(source)).tolist()
        seen = {key[-1] for key in keys}
        if shared := sum(key[-1] in seen for key in keys_of(source)):
            say(f"Warning: {shared:,} rows of --eval-data are also in --data, which flatters it.")
    else:
        held = split(keys, cfg.eval_fraction, cap, cfg.seed)
        train = np.setdiff1d(train, held).tolist()
        if cfg.eval_fraction and not held:
            say("Too few distinct rows to hold any out: give --eval-data to evaluate.")
    held_out = [source[i] for i in held[:cap]]
    say(f"Training on {len(train):,} rows, evaluating on {len(held_out):,}.")
    return Data(items, train, held_out, cfg.batch_size, cfg.seed)


def _example(row: Row, tokenizer: Tokenizer) -> str:
    """A row as the model sees it, with the trained part marked."""
    pieces = [tokenizer.show(row.prompt)]
    for number, response in enumerate(row.responses):
        if len(row.responses) == 2:
            pieces.append(("\n  chosen: ", "\n  rejected: ")[number])
        marks = zip(response, row.trained or [True] * len(response), strict=True)
        for trained, run in groupby(marks, key=lambda pair: pair[1]):
            text = tokenizer.show([token for token, _ in run])
            pieces.append(f"[[{text}]]" if trained else text)
    pieces = [text if len(text) < 700 else f"{text[:300]} ... {text[-300:]}" for text in pieces]
    return "One row as the model sees it, with the trained part in [[ ]]:\n" + "".join(pieces)
