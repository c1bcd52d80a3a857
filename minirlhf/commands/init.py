"""Train a tokenizer on your data, and make an untrained GPT that uses it.

minirlhf init --data sequences.txt --out models/new --layers 4 --width 128
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from minirlhf.console import UserError, say
from minirlhf.data.files import read_rows
from minirlhf.scratch import make_empty_folder, train_tokenizer, write_new_model

SIZES = {"vocab_size": 4096, "layers": 4, "width": 128, "heads": 4, "context": 512}


def texts(value: Any) -> Iterator[str]:
    """All the text in a row, whatever its shape."""
    if isinstance(value, str):
        yield value.encode(errors="replace").decode()  # JSON allows half a surrogate pair
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from texts(part)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "minirlhf init", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", nargs="+", required=True, metavar="FILE", help="to learn tokens from"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--words", action="store_true", help="whole words as tokens, and not BPE")
    for name, size in (SIZES | {"seed": 0}).items():
        option = "--" + name.replace("_", "-")
        parser.add_argument(option, type=int, default=size, metavar="N", help=f"(default: {size})")
    sizes = vars(parser.parse_args(argv))
    data, out, words, seed = (sizes.pop(key) for key in ("data", "out", "words", "seed"))
    if min(sizes.values()) < 1 or sizes["width"] % sizes["heads"]:
        raise UserError("sizes must be above 0, and --width a multiple of --heads")

    corpus = [text for file in data for _, row in read_rows(file) for text in texts(row)]
    if not any(map(str.strip, corpus)):
        raise UserError(f"{', '.join(data)} holds no text")
    make_empty_folder(out)
    tokenizer = train_tokenizer(corpus, sizes.pop("vocab_size"), words)
    write_new_model(out, tokenizer, **sizes, seed=seed)
    say(f"{out} is a model of {tokenizer.get_vocab_size():,} tokens. `minirlhf sft` trains it.")
