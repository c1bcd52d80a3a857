"""A run's data: what is held out, and which rows each step gets."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from minirlhf.batch import Row
from minirlhf.common import hub
from minirlhf.common.console import UserError, say
from minirlhf.common.settings import RolloutSettings, TrainSettings
from minirlhf.data.encode import (
    Query,
    Rows,
    cut_middle,
    encode_queries,
    encode_rows,
    keys_of,
    prompt_room,
)
from minirlhf.data.files import format_of
from minirlhf.data.records import EMPTY, Need, Record, read_records
from minirlhf.data.split import Keys, share_for, split_by_shuffle, split_by_text
from minirlhf.tokenizer import Tokenizer

HELD_OUT_ROWS, HELD_OUT_PROMPTS = 512, 64  # caps, which keep evaluation a small share of a run
FEW_PROMPTS = 20  # of fewer, a held-out fifth would tell little, and might never be learnt
FEW_STEPS, MOST_EPOCHS = 50, 3  # by default, a small file is passed over until it gives so many


class Items[T](Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, number: int, /) -> T: ...


@dataclass
class Data[T]:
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

    def batch(self, step: int, again: int = 0) -> list[T]:
        """A step that needs more may ask `again`, from 1, for batches of other shuffles."""
        return [self.items[number] for number in self.numbers(step + again * 2**32)]


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def load_rows(
    cfg: TrainSettings, tokenizer: Tokenizer, need: Need, scored: bool = False
) -> Data[Row]:
    """Completions or pairs, from --data and --eval-data. `scored` is for a reward model."""
    tokenizer.suit(cfg.chat_template)

    def read(files: Sequence[str], notes: Counter[str]) -> Rows:
        records = partial(_records, need=need, cfg=cfg, tokenizer=tokenizer, notes=notes)
        return _encoded(files, records, cfg, tokenizer, scored, notes)

    def ids(rows: Rows) -> Iterator[Keys]:
        for number in range(len(rows)):
            row = rows[number]
            prompt = tuple(row.prompt)
            yield hash(prompt), hash((prompt, *sorted(map(tuple, row.responses))))

    data: Data[Row] = _load(cfg, read, lambda rows: rows.keys, ids)
    per_epoch = math.ceil(len(data.train) / cfg.batch_size)
    if not cfg.steps:
        passes = min(math.ceil(FEW_STEPS / per_epoch), MOST_EPOCHS)
        cfg.choose("epochs", passes, f"as an epoch is {per_epoch:,} steps")
    data.steps = cfg.steps or math.ceil((cfg.epochs or 1) * per_epoch)
    data.step_tokens = sum(row.tokens for row in data.batch(1))
    data.eval_cost = len(data.held_out) / cfg.batch_size / 3
    say(f"Training on {len(data.train):,} rows, evaluating on {len(data.held_out):,}.")
    say(_example(data.batch(1)[0], tokenizer))
    return data


def load_queries(cfg: RolloutSettings, tokenizer: Tokenizer, group: int = 1) -> Data[Query]:
    """Prompts, from --data and --eval-data, that each get `group` responses.

    If --max-new-tokens is not known yet, call `make_room` once it is.
    """
    tokenizer.suit(cfg.chat_template, cfg.stop)
    new = cfg.max_new_tokens
    room = prompt_room(tokenizer, _limit(cfg, tokenizer), new or 1)

    def read(files: Sequence[str], notes: Counter[str]) -> list[Query]:
        return encode_queries(_records(files, "prompt", cfg, tokenizer, notes), tokenizer)

    def keys(queries: list[Query]) -> list[Keys]:
        return [keys_of(query.record)[:3] for query in queries]

    def ids(queries: list[Query]) -> Iterator[Keys]:
        return ((hash(tuple(cut_middle(query.ids, room))),) for query in queries)

    data: Data[Query] = _load(cfg, read, keys, ids, prompts=True)
    data.batch_size, data.always_full = cfg.batch_size // group, True
    data.eval_cost = HELD_OUT_PROMPTS / cfg.batch_size
    if new:
        make_room(data, cfg, tokenizer, new)
    return data


def make_room(data: Data[Query], cfg: RolloutSettings, tokenizer: Tokenizer, new: int) -> None:
    """Drop the prompts with no room for `new` tokens: without its middle, a question is another."""
    room, cut = prompt_room(tokenizer, _limit(cfg, tokenizer), new), cfg.long_prompts == "cut"
    queries = [data.items[number] for number in range(len(data.items))]
    used = {id(query): query for query in (*(queries[n] for n in data.train), *data.held_out)}
    if long := sum(len(query.ids) > room for query in used.values()):
        fate = f"truncated to {room} tokens" if cut else f"dropped: they are over {room} tokens"
        say(f"{long:,} prompts {fate}, to leave room for --max-new-tokens {new}.")
    if cut:
        data.items, data.held_out = (
            [Query(cut_middle(query.ids, room), query.record) for query in some]
            for some in (queries, data.held_out)
        )
    else:
        data.train = [number for number in data.train if len(queries[number].ids) <= room]
        data.held_out = [query for query in data.held_out if len(query.ids) <= room]
    if not data.train:
        raise UserError(
            f"no prompt leaves room for --max-new-tokens {new} within {room + new} tokens: "
            "lower that, or give --long-prompts cut"
        )
    data.steps = cfg.steps or math.ceil((cfg.epochs or 1) * len(data.train) / data.batch_size)
    data.step_tokens = sum(len(query.ids) for query in data.batch(1)) + cfg.batch_size * new
    say(f"Training on {len(data.train):,} rows, evaluating on {len(data.held_out):,}.")
    say(_example(Row(data.batch(1)[0].ids), tokenizer) + "[[the sampled response]]")


def load_texts(
    files: Sequence[str], cfg: TrainSettings, tokenizer: Tokenizer, tokens: float
) -> Data[Row] | None:
    """Rows for a second loss, if any, in batches of about so many tokens."""
    if not files:
        return None
    notes: Counter[str] = Counter()
    records = partial(read_records, need="completion", notes=notes)
    rows = _encoded(files, records, cfg, tokenizer, False, notes)
    report(files, len(rows), notes)
    size = math.ceil(tokens * len(rows) / len(rows.ids))
    return Data(rows, range(len(rows)), [], size, cfg.seed, always_full=True)


def _limit(cfg: TrainSettings, tokenizer: Tokenizer) -> int:
    return min(cfg.max_length or tokenizer.context, tokenizer.context)


def _encoded(
    files: Sequence[str],
    records: Callable[[Sequence[str]], Iterator[Record]],
    cfg: TrainSettings,
    tokenizer: Tokenizer,
    scored: bool,
    notes: Counter[str],
) -> Rows:
    def limit_of(name: str) -> int:
        return min(_limit(cfg, tokenizer), cfg.window if format_of(name) == ".txt" else 2**62)

    return Rows(
        row
        for limit, names in groupby(hub.data_names(files), limit_of)
        for row in encode_rows(records(list(names)), tokenizer, limit, scored, notes)
    )


def _records(
    files: Sequence[str], need: Need, cfg: TrainSettings, tokenizer: Tokenizer, notes: Counter[str]
) -> Iterator[Record]:
    return watch_template(
        read_records(files, need, cfg.columns, notes, cfg.chat), cfg.model, tokenizer
    )


def watch_template(records: Iterable[Record], model: str, tokenizer: Tokenizer) -> Iterator[Record]:
    """Pass the records on, and tell once if a model with a chat template gets a plain prompt."""
    told = tokenizer.files.template is None
    for record in records:
        plain = isinstance(record.prompt, str) and not record.document
        # One that holds special tokens or turns has been through a template already.
        if not told and plain and tokenizer.escape(record.opening) == record.prompt:
            say(f"{model} has a chat template, which plain prompts don't get: --chat applies it.")
            told = True
        yield record


def report(files: Sequence[str], rows: int, notes: Counter[str]) -> None:
    told = f"{', '.join(files)}: {rows:,} rows"
    told += "".join(f"; {count:,} {note}" for note, count in notes.items() if count)
    if not rows:
        raise UserError(f"nothing is left to use in {told}")
    say(told)


def _load[T](
    cfg: TrainSettings,
    read: Callable[[Sequence[str], Counter[str]], Items[T]],
    keys_in: Callable[[Any], list[Keys]],  # of each item's text
    ids_in: Callable[[Any], Iterator[Keys]],  # hashes of its ids, the last being of them all
    prompts: bool = False,
) -> Data[T]:
    def checked(files: Sequence[str]) -> tuple[Items[T], int]:
        notes: Counter[str] = Counter()
        gc.freeze()  # or each collection goes through all of torch's objects, a seventh of the time
        try:
            items = read(files, notes)
        finally:
            gc.unfreeze()
        report(files, len(items), notes)
        dropped = (
            n for note, n in notes.items() if note.startswith("dropped") and EMPTY not in note
        )
        return items, len(items) + sum(dropped)

    items, rows = checked(cfg.data)
    keys, cap = keys_in(items), HELD_OUT_PROMPTS if prompts else HELD_OUT_ROWS
    data = Data(items, range(len(items)), [], cfg.batch_size, cfg.seed)
    if cfg.eval_data:
        source, _ = checked(cfg.eval_data)
        seen = {key[-1] for key in ids_in(items)}
        if shared := sum(key[-1] in seen for key in ids_in(source)):
            say(f"Warning: {shared:,} rows of --eval-data are also in --data, which flatters it.")
        data.held_out = [source[n] for n in _order(cfg.seed, 0, len(source))[:cap].tolist()]
        return data
    if prompts and cfg.eval_fraction is None and len(set(keys)) < FEW_PROMPTS:
        say("There are too few prompts to hold any out, so evaluation samples them all afresh.")
        data.held_out = [items[n] for n in {key: n for n, key in enumerate(keys)}.values()]
        return data

    share = min(0.2, share_for(HELD_OUT_ROWS // 2, rows))
    cfg.choose("eval_fraction", share, f"for {rows:,} rows")
    if not cfg.eval_fraction:
        return data
    if cfg.split == "text":
        held = split_by_text(keys, min(cfg.eval_fraction, share_for(HELD_OUT_ROWS, rows)), cfg.seed)
        if prompts:  # no later stage evaluates on the rest, so they may be trained on
            used = {keys[n][0] for n in held[:cap]}
            held = [n for n in held if keys[n][0] in used]
    else:
        by_ids = [(key[1], *ids) for key, ids in zip(keys, ids_in(items), strict=True)]
        held = split_by_shuffle(by_ids, cfg.eval_fraction, cap, cfg.seed)
    data.train = np.setdiff1d(data.train, held).tolist()
    data.held_out = [items[n] for n in held[:cap]]
    if not held:
        say("Too few distinct rows to hold any out: give --eval-data to evaluate.")
    elif {keys[n][2] for n in held} & {keys[n][2] for n in data.train}:
        say("There are too few prompts to hold whole ones out, so the split is by distinct row.")
    return data


def _example(row: Row, tokenizer: Tokenizer) -> str:
    """A row as the model sees it, with the trained part marked."""
    pieces = [tokenizer.show(row.prompt)]
    for number, response in enumerate(row.responses):
        if len(row.responses) == 2:
            pieces.append(("\n  chosen: ", "\n  rejected: ")[number])
        marks = zip(response, row.marks[number], strict=True)
        for trained, run in groupby(marks, key=lambda pair: pair[1]):
            text = tokenizer.show([token for token, _ in run])
            pieces.append(f"[[{text}]]" if trained else text)
    pieces = [text if len(text) < 700 else f"{text[:300]} ... {text[-300:]}" for text in pieces]
    return "One row as the model sees it, with the trained part in [[ ]]:\n" + "".join(pieces)
