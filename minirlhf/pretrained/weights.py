"""Hugging Face's weight files, read and written a piece at a time, and our weights' names there."""

import math
import re
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from minirlhf.common import hub
from minirlhf.common.console import UserError
from minirlhf.model import Transformer
from minirlhf.pretrained.adapters import adapter_in
from minirlhf.pretrained.families import Family, family_of

SHARD_BYTES = 2 * 10**9
_OTHER_SENSES = re.compile(r"^(model\.)?(vision|visual|audio|multi_modal|embed_(vision|audio))")
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")  # as we write them


def their_pieces(model: Transformer, path: str, weight: Tensor) -> dict[str, Tensor]:
    """One of our weights as theirs, by name. Each is a view, with its elements in their order."""
    c, family, weight = model.config, family_of(model.config.source), weight.detach()
    if their_name := getattr(model, "their_name", None):  # its blocks are transformers' own
        return {their_name(path): weight}
    *place, module, kind = path.split(".")  # as in blocks.3.qkv.weight
    if not place:
        return {
            f"{family.heads.get(module) or family.prefix + family.trunk[module]}.{kind}": weight
        }
    stack, block = family.prefix + family.layers, family.block
    if family.encoder and place[0] == "encoder":
        stack, block = "encoder.block", family.encoder
    names = ((c.gated and block.get(f"gated {module}")) or block[module]).split()
    if len(names) == 3:
        pieces = weight.split([n * c.head_dim for n in (c.heads, c.kv_heads, c.kv_heads)])
    else:
        pieces = weight.chunk(len(names))
    if family.transposed:
        pieces = (weight.t(),)
    if family.interleaved and module == "qkv":
        pieces = (weight.unflatten(0, (3, c.heads, c.head_dim)).transpose(0, 1),)
    return {f"{stack}.{place[1]}.{n}.{kind}": p for n, p in zip(names, pieces, strict=True)}


def as_stored(view: Tensor) -> Tensor:
    """An interleaved view is [heads, 3, head_dim, ...], and its file has those three as one."""
    return view.flatten(0, 2) if view.ndim > 2 else view


class StoredWeights:
    """A model's weights by name. One that has been taken is no longer held in memory."""

    def __init__(self, name: str | Path, family: Family) -> None:
        self.name, self.prefix, self.transposed = name, family.prefix, family.transposed
        self.places: dict[str, Tensor | tuple[Path, str]] = {}
        self.adapter = adapter_in(name)
        for path in hub.weight_files(self.adapter.base if self.adapter else name):
            with hub.readable(path):
                if path.suffix == ".safetensors":
                    keys = safe_open(path, "pt").keys()
                    self.places |= {self._plain(key): (path, key) for key in keys}
                else:  # a pickle: weights_only refuses any that would run code
                    mappable = zipfile.is_zipfile(path)  # as all are since torch 1.6
                    content = torch.load(path, "cpu", weights_only=True, mmap=mappable)
                    self.places |= {self._plain(key): weight for key, weight in content.items()}
        self._bases, self.changes = dict(self.places) if self.adapter else {}, {}
        for key, parts in (self.adapter.changes() if self.adapter else {}).items():
            self.changes[self._plain(key)] = key, parts
            if "whole" in parts:
                self.places[self._plain(key)] = parts["whole"]
        others = [key for key in (*self.places, *self.changes) if _OTHER_SENSES.search(key)]
        self.is_part = bool(others)  # whether the language model is only a part of what is stored
        for key in others:
            self.places.pop(key, None)
            self.changes.pop(key, None)

    def _plain(self, key: str) -> str:
        """A bare model's names have no prefix, and the first BERTs' norms have other names.

        So has a language model that is part of one that also sees or hears.
        """
        key = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        key = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", key)
        return key.replace("model.lm_head.", "lm_head.").removeprefix(self.prefix)

    def __contains__(self, key: str) -> bool:
        return self._plain(key) in self.places

    def are_one(self, embedding: str, head: str) -> bool:
        """Whether two weights that the config ties are the same. Either may be the one saved."""
        names = self._plain(embedding), self._plain(head)
        if self.adapter:  # it changes one alone, unless all it trains is a few tokens' rows
            apart = any({"rows"} != self.changes[n][1].keys() for n in names if n in self.changes)
            saved = [self._bases[n] for n in names if n in self._bases]
            self.places |= {n: saved[0] for n in names if saved and n not in self.places}
            if not apart:
                self.places.pop(names[1], None)
                self.changes.pop(names[1], None)
        if head in self and embedding not in self:
            self.places[names[0]] = self.places.pop(names[1])
        if head in self and not torch.equal(self.read(embedding), self.read(head)):
            return False
        self.changes.pop(names[1], None)
        return True

    def read(self, key: str) -> Tensor:
        if key not in self:
            raise UserError(f"{self.name} lacks the weight {key}: is the checkpoint whole?")
        if isinstance(place := self.places[self._plain(key)], tuple):
            with hub.readable(place[0]):  # mapped afresh, so that its pages go when the tensor does
                place = safe_open(place[0], "pt").get_tensor(place[1])
        if self.adapter and (change := self.changes.get(self._plain(key))):
            return self.adapter.applied(*change, place, self.transposed)
        return place

    def take(self, key: str) -> Tensor:
        weight = self.read(key)
        if weight.numel() and not all(end.isfinite() for end in weight.aminmax()):
            raise UserError(
                f"{self.name}: {key} holds NaN or infinity, so the checkpoint is damaged"
            )
        del self.places[self._plain(key)]
        self.changes.pop(self._plain(key), None)
        return weight


def write_weights(
    folder: Path, weights: Iterable[tuple[str, Tensor]], most: float = math.inf
) -> None:
    """model.safetensors or, past SHARD_BYTES or `most`, several files and their index."""
    shard: dict[str, Tensor] = {}
    written: list[list[str]] = []  # the keys of each file
    total = room = 0

    def flush() -> None:
        save_file(shard, folder / f"{len(written)}.part", metadata={"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for key, weight in weights:
        if weight.nbytes > room:
            if shard:
                flush()
            room = int(min(SHARD_BYTES, most))
        shard[key] = weight.contiguous().cpu()
        total, room = total + weight.nbytes, room - weight.nbytes
    flush()

    count = len(written)  # only now are the names known
    names = [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]
    for number, name in enumerate(names if count > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / name)
    if count > 1:
        files = {key: name for name, keys in zip(names, written, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": files}
        hub.write_json(folder / "model.safetensors.index.json", index)


def link_weights(source: Path, folder: Path) -> None:
    """Hard links, so that either folder may be moved or deleted by itself."""
    for path in (path for path in source.iterdir() if WEIGHT_FILE.fullmatch(path.name)):
        try:
            (folder / path.name).hardlink_to(path)
        except OSError:  # not every file system has them
            shutil.copyfile(path, folder / path.name)
