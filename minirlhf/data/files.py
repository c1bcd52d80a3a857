"""A data file -> its rows, each a dict, with the line that it starts on."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from minirlhf.common import hub
from minirlhf.common.console import UserError, progress
from minirlhf.common.errors import import_extra

Rows = Iterator[tuple[int, Any]]
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
LONGEST_LINE = 2**24  # characters


class BrokenRow(Exception):
    """Raised with the line and what is wrong there."""


def format_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def read_rows(name: str, whole_text: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields ("file, line N", row). A .txt file is a row per line, or one if `whole_text`."""
    path = hub.data_file(name)
    kind = format_of(name)
    if kind not in FORMATS:
        raise UserError(f"{name}: a data file's name must end in one of {', '.join(FORMATS)}")
    unit = "row" if kind == ".parquet" else "line"
    try:
        for line, row in _parquet(path) if kind == ".parquet" else _text(path, kind, whole_text):
            if not isinstance(row, dict):
                raise BrokenRow(line, f"a row must be a JSON object, not {type(row).__name__}")
            yield f"{name}, {unit} {line}", row
    except BrokenRow as error:
        raise UserError(f"{name}, {unit} {error.args[0]}: {error.args[1]}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{name} is nested more than about 1,000 levels deep") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{name} can't be read: {error}") from None


def _text(path: Path, kind: str, whole_text: bool) -> Rows:
    with (
        path.open("rb") as raw,
        gzip.open(raw) if path.suffix.lower() == ".gz" else raw as unzipped,
        io.TextIOWrapper(unzipped, encoding="utf-8-sig") as file,
        progress(path.stat().st_size, "B", name=path.name) as bar,
    ):
        for number, row in enumerate(_parse(file, kind, whole_text)):
            if number % 64 == 0:
                bar.update(raw.tell() - bar.n)
            yield row


def _parse(file: IO[str], kind: str, whole_text: bool) -> Rows:
    if kind == ".txt":
        stripped = ((number, text.rstrip("\n")) for number, text in _lines(file))
        texts = [(1, file.read())] if whole_text else stripped
        yield from ((n, {"text": text}) for n, text in texts if text.strip())
        return
    table = kind in (".csv", ".tsv")
    lines = _lines(file, array=not table)
    if first := next(((n, text) for n, text in lines if text.strip(" \t\n,;")), None):
        yield from (_table if table else _json)(file, *first)


def _lines(file: IO[str], start: int = 1, array: bool = False) -> Iterator[tuple[int, str]]:
    """Numbered lines. One that opens an `array` may hold all the rows, and has no limit."""
    for number, text in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), start):
        if len(text) > LONGEST_LINE and not (array and text.lstrip().startswith("[")):
            raise BrokenRow(number, f"a line may have at most {LONGEST_LINE:,} characters")
        yield number, text


def _json(file: IO[str], start: int, first: str) -> Rows:
    """JSON Lines, which are streamed; or an array, or objects one after another."""
    decoder = json.JSONDecoder()
    if first.strip().startswith("{") and first.strip().endswith("}"):
        for line, text in chain([(start, first)], _lines(file, start + 1)):
            yield from _json_values(decoder, line, text)
    else:
        yield from _json_values(decoder, start, first + file.read())


def _json_values(decoder: json.JSONDecoder, start: int, text: str) -> Rows:
    end = len(text.rstrip())
    at = len(text) - len(text.lstrip())
    if text.startswith("[", at):
        if text[end - 1] != "]":
            raise BrokenRow(start + text.count("\n", 0, end), "the array does not end with ]")
        at, end = at + 1, end - 1
    line, counted, content = start, 0, re.compile(r"[^\s,]")
    while found := content.search(text, at, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, at = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            where = start + text.count("\n", 0, min(error.pos, end))
            raise BrokenRow(where, f"not valid JSON ({error.msg})") from None
        yield line, value


def _table(file: IO[str], start: int, first: str) -> Rows:
    csv.field_size_limit(2**31 - 1)
    delimiter = max(",;\t", key=lambda mark: len(next(csv.reader([first], delimiter=mark))))
    # A response's leading space matters, so spaces are dropped only if the header has them too.
    spaced = first.count(delimiter + " ") == first.count(delimiter) > 0
    lines = chain([first], (text for _, text in _lines(file, start + 1)))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line, blanks = start, []  # rows of empty cells count only where a real row follows them
    try:
        header = [name.strip() for name in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise BrokenRow(line, f'there are two columns named "{twice[0]}"')
        line = start + reader.line_num
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                blanks += [line] * (len(cells) >= len(header))
            else:
                yield from ((blank, dict.fromkeys(filter(None, header), "")) for blank in blanks)
                blanks.clear()
                if len(cells) < len(header) and header[len(cells)]:
                    raise BrokenRow(line, f'the row ends before "{header[len(cells)]}"')
                if any(cells[len(header) :]):
                    raise BrokenRow(line, f"more cells than columns: quote any {delimiter!r}")
                yield line, {k: _cell(v, line) for k, v in zip(header, cells, strict=False) if k}
            line = start + reader.line_num
    except csv.Error as error:
        raise BrokenRow(line, f"a quotation mark is out of place ({error})") from None


def _cell(text: str, line: int) -> Any:
    """A cell's text or, if it holds messages, those."""
    if not re.match(r"""\[?\s*\{\s*["'](role|content|from|value)["']\s*:""", text):
        return text
    if not re.search(r"""["'](role|from)["']\s*:""", text) or not re.search("content|value", text):
        return text
    try:
        return json.loads(text)
    except ValueError:
        raise BrokenRow(line, "messages in a cell must be JSON, with double quotes") from None


def _parquet(path: Path) -> Rows:
    parquet = import_extra("pyarrow.parquet", "parquet", f"{path.name}, a Parquet file,")
    batches = parquet.ParquetFile(path).iter_batches(batch_size=1024)
    return enumerate((row for batch in batches for row in batch.to_pylist()), 1)
