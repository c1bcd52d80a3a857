"""A model's files, from a folder or the Hugging Face hub."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from glob import glob
from pathlib import Path
from typing import Any

from minirlhf.common.console import UserError

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
]
SENTENCEPIECE_FILES = ["spiece.model", "tokenizer.model", "spm.model", "sentencepiece.bpe.model"]
SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES]
OPENINGS = str(Path(__file__).parents[1] / "data" / "openings.txt")  # of film reviews


def model_folder(name: str | Path, needs_config: bool = True) -> Path:
    """The folder with the model's config and tokenizer. No weights are downloaded yet."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or str(name).startswith((".", "/", "~")) or len(folder.parts) > 2:
            raise UserError(f"{name} is not a folder: give a model's folder or its hub name")
        folder = _download(
            str(name), (*SMALL_FILES, *SENTENCEPIECE_FILES, "adapter_config.json", "minirlhf.json")
        )
    if (folder / "metrics.jsonl").exists() and not read_json(folder / "config.json").get(
        "model_type"
    ):
        raise UserError(f"{name} is a run folder: its result is {folder / 'model'}")
    if needs_config and not (folder / "config.json").exists():
        raise UserError(f"{name} has no config.json, so it is not a Hugging Face model")
    return folder


def has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def weight_files(
    name: str | Path, stems: tuple[str, str] = ("model", "pytorch_model")
) -> list[Path]:
    folder = model_folder(name, needs_config=False)
    for stem, suffix in zip(stems, (".safetensors", ".bin"), strict=True):
        if not Path(name).expanduser().is_dir():
            patterns = (f"{stem}{suffix}", f"{stem}{suffix}.index.json", f"{stem}-*{suffix}")
            folder = _download(str(name), patterns)
        if (folder / f"{stem}{suffix}").exists():
            return [folder / f"{stem}{suffix}"]
        if shards := read_json(folder / f"{stem}{suffix}.index.json").get("weight_map"):
            return [folder / Path(shard).name for shard in sorted(set(shards.values()))]
    raise UserError(f"{name} has neither {stems[0]}.safetensors nor {stems[1]}.bin")


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Around the reading of a file of weights."""
    try:
        yield
    except Exception as error:
        raise UserError(
            f"{path} is missing, damaged, or holds more than tensors ({type(error).__name__})"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in the file, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, default=os.fspath) + "\n")


def data_names(patterns: Iterable[str | Path]) -> list[str]:
    """The files that these name, with any wildcards expanded in sorted order."""
    names = []
    for name in map(str, patterns):
        if not re.search(r"[*?[]", name) or Path(name).expanduser().is_file():
            found = [name]
        elif name.startswith("hf://"):
            from huggingface_hub import HfFileSystem

            with _hub_errors(f"{name} could not be listed"):
                entries: Any = HfFileSystem().glob(name, detail=True)
            found = [f"hf://{path}" for path, about in entries.items() if about["type"] == "file"]
        else:
            found = [*filter(os.path.isfile, glob(os.path.expanduser(name), recursive=True))]
        if not found:
            raise UserError(f"{name}: no file matches")
        names += sorted(found)
    return names


def data_file(name: str | Path) -> Path:
    """A local path, or an hf:// one downloaded."""
    if not str(name).startswith("hf://"):
        if not Path(name).expanduser().is_file():
            raise UserError(f"{name}: there is no such file")
        return Path(name).expanduser()
    from huggingface_hub import hf_hub_download, parse_hf_uri

    with _hub_errors(f"{name} could not be downloaded"):
        uri = parse_hf_uri(str(name))  # the file system's parser, which needs no connection
        file = hf_hub_download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
    return Path(file)


@cache
def _download(repo: str, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():  # the hub's bars have no plain form
        disable_progress_bars()
    with _hub_errors(f"{repo} is not a folder here, and could not be downloaded"):
        return Path(snapshot_download(repo, allow_patterns=list(patterns)))


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors have no one base class
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"{what} from the hub. Check the name and the connection, or give a local copy. "
            f"({type(error).__name__}: {cause})"
        ) from None
