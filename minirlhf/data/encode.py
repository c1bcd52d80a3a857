"""Records -> rows of ids that fit a length limit, stored compactly."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from minirlhf.batch import Row
from minirlhf.common.console import UserError
from minirlhf.data.records import Record
from minirlhf.data.split import Keys, digest
from minirlhf.tokenizer import AT_ONCE, Tokenizer
from minirlhf.tokenizer.exchanges import Exchange
from minirlhf.tokenizer.messages import plain_text


@dataclass(frozen=True)
class Query:
    """A prompt to sample from: its ids for the policy, and its record for the reward."""

    ids: Sequence[int]
    record: Record


class Rows:
    """A list of rows, kept as one array of ids: 4 bytes a token, where lists would take 36."""

    def __init__(self, rows: Iterable[tuple[Row, Keys]]) -> None:
        self.ids = array("i")
        self.cuts = array("q", [0])  # where each prompt and each response ends in `ids`
        self.firsts = array("q", [0])  # where each row's cuts begin
        self.trained: dict[int, list[bytes]] = {}
        self.columns: list[Mapping[str, Any] | None] = []
        self.keys: list[Keys] = []
        for number, (row, keys) in enumerate(rows):
            self.keys.append(keys)
            self.columns.append(row.columns or None)
            for part in (row.prompt, *row.responses):
                self.ids.fromlist(list(part))
                self.cuts.append(len(self.ids))
            self.firsts.append(len(self.cuts) - 1)
            if row.trained is not None:
                self.trained[number] = list(map(bytes, row.trained))

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def __getitem__(self, number: int) -> Row:
        cuts = self.cuts[self.firsts[number] : self.firsts[number + 1] + 1]
        prompt, *responses = (self.ids[start:end].tolist() for start, end in pairwise(cuts))
        trained = [list(map(bool, marks)) for marks in self.trained.get(number, [])]
        return Row(prompt, responses, trained or None, self.columns[number] or {})


def keys_of(record: Record) -> Keys:
    """From its text, and from none that only some trainers read."""
    opening = record.opening
    first = digest(opening)
    stripped = first if opening == opening.strip() else digest(opening.strip())
    prompt = first if opening == record.prompt else digest(record.prompt)
    return (
        stripped,
        first,
        prompt,
        digest(record.prompt, *record.responses[:1]) if record.responses else prompt,
    )


def cut_middle(ids: Sequence[int], length: int) -> Sequence[int]:
    """A prompt's start has its BOS and instruction, and its end has the cue: keep both."""
    if len(ids) <= length:
        return ids
    head = length // 2
    return [*ids[:head], *ids[len(ids) - (length - head) :]]


def fit(row: Row, limit: int, scored: bool = False) -> Row:
    """Shorten the prompt, to no less than half the limit, and only then the responses.

    A shortened response has not ended, so it loses its stop token, unless it is to be `scored`
    there. A row that fits is returned as it is.
    """
    longest = max(map(len, row.responses))
    if len(row.prompt) + longest <= limit:
        return row
    prompt = cut_middle(row.prompt, max(limit - longest, limit // 2))
    room = limit - len(prompt)
    responses = [
        [*r[: room - 1], r[-1]] if scored and len(r) > room else r[:room] for r in row.responses
    ]
    return Row(prompt, responses, row.trained and [m[:room] for m in row.trained], row.columns)


def encode_rows(
    records: Iterable[Record], tokenizer: Tokenizer, limit: int, scored: bool, notes: Counter[str]
) -> Iterator[tuple[Row, Keys]]:
    """Rows to train on, each with its keys for the split. `notes` counts cuts and drops."""
    for chunk in _chunks(records):
        rows = _located(chunk, lambda some: list(_encode(some, tokenizer, scored)))
        for record, row in zip(chunk, rows, strict=True):
            if record.document:  # in windows that overlap by the one token that isn't predicted
                for start in range(0, len(row.prompt) - 1, limit - 1):
                    window = list(row.prompt[start : start + limit])
                    yield Row(window[:1], [window[1:]], None, record.columns), (digest(window),) * 4
                continue
            fitted = fit(row, limit, scored)
            if len(row.responses) == 2 and fitted.responses[0] == fitted.responses[1]:
                when = "" if row.responses[0] == row.responses[1] else f" within {limit} tokens"
                notes[f"dropped: chosen and rejected are identical{when}"] += 1
            elif not all(map(len, row.responses)):
                notes["dropped: a response is both empty and marked as cut off"] += 1
            elif fitted.trained and not all(map(any, fitted.trained)):
                notes[f"dropped: nothing is trained within {limit} tokens"] += 1
            else:
                notes[f"truncated to {limit} tokens"] += fitted is not row
                yield fitted, keys_of(record)


def prompt_room(tokenizer: Tokenizer, max_length: int, new: int) -> int:
    """The longest prompt that leaves room for `new` tokens."""
    context = tokenizer.context
    if new >= min(max_length, context):
        limit = (
            f"the model's context of {context}" if new >= context else f"--max-length {max_length}"
        )
        raise UserError(f"--max-new-tokens {new} leaves no room for a prompt in {limit}: lower it")
    return min(max_length, context) - new


def encode_queries(records: Iterable[Record], tokenizer: Tokenizer) -> list[Query]:
    queries: list[Query] = []
    for chunk in _chunks(records):
        prompts = _located(chunk, lambda some: tokenizer.prompts([r.prompt for r in some]))
        queries += (Query(array("i", ids), r) for r, ids in zip(chunk, prompts, strict=True))
    names = dict.fromkeys(name for query in queries for name in query.record.columns)
    for query in queries:  # so that a reward gets the same columns with every batch
        query.record.columns = names | query.record.columns
    return queries


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    """The tokenizer uses every core on a list of texts."""
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += sum(len(plain_text(part)) for part in (record.prompt, *record.responses))
        if len(chunk) == 512 or size > 4 * AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _located[T](records: list[Record], encode: Callable[[list[Record]], T]) -> T:
    """Encode them all at once and, only if that fails, one by one to find the line."""
    try:
        return encode(records)
    except UserError:
        for record in records:
            try:
                encode([record])
            except UserError as error:
                raise UserError(f"{record.where}: {error}") from None
        raise


def _encode(records: list[Record], tokenizer: Tokenizer, scored: bool) -> Iterator[Row]:
    """A document's row is all prompt."""
    asked = [
        Exchange(r.prompt, r.responses, r.taught if len(r.responses) == 1 and not scored else None)
        for r in records
        if not r.document
    ]
    encoded = iter(tokenizer.exchanges(asked, scored))
    for record in records:
        if record.document and not tokenizer.continues:
            raise UserError("an encoder-decoder can't train on plain text: give each row a prompt")
        if record.document:
            yield Row(tokenizer.document(plain_text(record.responses[0])))
            continue
        prompt, responses, marks = next(encoded)
        if not scored:  # a response that was cut off has no stop token
            ends = [None if finished else -1 for finished in record.finished]
            responses = [ids[:end] for ids, end in zip(responses, ends, strict=True)]
            marks = marks and [line[:end] for line, end in zip(marks, ends, strict=True)]
        yield Row(prompt, responses, marks, record.columns)
