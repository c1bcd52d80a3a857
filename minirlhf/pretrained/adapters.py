"""Reading a peft adapter's folder as the model that it makes of its base."""

import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from minirlhf.common import hub
from minirlhf.common.console import UserError

RECORD = "minirlhf.json"  # what our own adapters add to their base's config.json
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|embed_in|shared|word_embeddings)\.weight$")
# Options under which an adapter is more than W + s B A.
UNMERGEABLE = "use_dora use_qalora lora_bias layer_replication target_parameters"
UNMERGEABLE += " alora_invocation_tokens arrow_config use_bdlora"
# A key's ending -> what its tensor does to the weight of the module before that.
PARTS = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_embedding_A": "a of rows",
    ".lora_embedding_B": "b of rows",
    ".token_adapter.trainable_tokens_delta": "rows",
}


class Adapter:
    def __init__(self, name: str | Path, settings: dict[str, Any]) -> None:
        self.name, self.settings = name, settings
        refused = [key for key in UNMERGEABLE.split() if settings.get(key)]
        refused += ["peft_type"] * (settings.get("peft_type") != "LORA")
        # PiSSA and its like train against a base that they have changed.
        plain = (True, False, "gaussian", "eva", "orthogonal")
        refused += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in plain)
        if refused:
            raise UserError(
                f"{name} is an adapter with {refused[0]}={settings.get(refused[0])!r}, which is "
                "not implemented: merge it with peft's merge_and_unload, and give the result"
            )
        patterns = settings.get("alpha_pattern") or {}
        alphas = [*patterns.values()] if isinstance(patterns, dict) else [patterns]
        for alpha in (settings.get("lora_alpha", 8), *alphas):
            if not isinstance(alpha, int | float):
                raise UserError(f"{name}: adapter_config.json's alpha {alpha!r} is not a number")
        self.base = str(settings.get("base_model_name_or_path") or "")
        self.file = hub.weight_files(name, ("adapter_model", "adapter_model"))[0]

    def changes(self) -> dict[str, dict[str, Tensor]]:
        """For each of the base's weights that it changes, by name: its tensors for that one."""
        with hub.readable(self.file):
            if self.file.suffix == ".safetensors":
                tensors = load_file(self.file)
            else:
                tensors = torch.load(self.file, "cpu", weights_only=True)
        changes: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            key = key.removeprefix("base_model.model.")
            if end := next((end for end in PARTS if key.endswith(end)), ""):
                key = key.removesuffix(end) + ".weight"
            key = re.sub(r"(\.token_adapter)?\.base_layer\.", ".", key)
            changes.setdefault(key, {})[PARTS.get(end, "whole")] = tensor
        return changes

    def applied(
        self, key: str, parts: dict[str, Tensor], weight: Tensor, transposed: bool
    ) -> Tensor:
        """The weight in fp32, changed. GPT-2's blocks, but not its head, are `transposed`."""
        weight, module = weight.to(torch.float32, copy=True), key.removesuffix(".weight")
        try:
            if "a" in parts or "b" in parts:
                change = self._product(module, parts["a"], parts["b"])
                weight += change.T if transposed and ".h." in f".{key}" else change
            if "a of rows" in parts:
                weight += self._product(module, parts["a of rows"], parts["b of rows"]).T
            if "rows" in parts:
                ids = self.settings["trainable_token_indices"]
                ids = (
                    next(ids[k] for k in ids if module.endswith(k))
                    if isinstance(ids, dict)
                    else ids
                )
                weight[ids] = parts["rows"].float()
        except KeyError, IndexError, RuntimeError, StopIteration:
            raise UserError(
                f"{self.name}: its {module} does not fit its base, {self.base}"
            ) from None
        return weight

    def _product(self, module: str, a: Tensor, b: Tensor) -> Tensor:
        own = (self.settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in own if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(alphas, self.settings.get("lora_alpha", 8))
        return (
            alpha
            / len(a) ** (0.5 if self.settings.get("use_rslora") else 1)
            * b.float()
            @ a.float()
        )


def is_adapter(name: str | Path) -> bool:
    """Whether the folder is there, and holds an adapter in place of a model."""
    try:
        folder = hub.model_folder(name, needs_config=False)
    except UserError:
        return False
    return (folder / "adapter_config.json").exists() and not hub.has_weights(folder)


def can_be_base(name: str | Path) -> bool:
    """Whether peft could put our adapter on it: not if it is one, or has more than we trained."""
    try:
        return not is_adapter(name) and "text_config" not in hub.read_json(
            hub.model_folder(name) / "config.json"
        )
    except UserError:  # it has gone, so only a merged model is of any use
        return False


def adapter_in(name: str | Path) -> Adapter | None:
    if not is_adapter(name):
        return None
    adapter = Adapter(name, hub.read_json(hub.model_folder(name, False) / "adapter_config.json"))
    try:
        if not adapter.base:
            raise UserError("it names none")
        hub.model_folder(adapter.base, needs_config=False)
    except UserError as error:
        raise UserError(
            f"{name} is an adapter: set base_model_name_or_path in its adapter_config.json to "
            f"where its base is now ({error})"
        ) from None
    if is_adapter(adapter.base):
        raise UserError(f"{name} is an adapter of another adapter, {adapter.base}: merge that one")
    return adapter


def model_folder(name: str | Path) -> Path:
    """A folder with the model's config and tokenizer."""
    if adapter := adapter_in(name):
        version = adapter.base, adapter.file.resolve(), adapter.file.stat().st_mtime_ns
        return Path(_overlay(name, version).name)
    return hub.model_folder(name)


def weight_files(name: str | Path) -> list[Path]:
    if adapter := adapter_in(name):
        return [*hub.weight_files(adapter.base), adapter.file]
    return hub.weight_files(name)


@cache
def _overlay(name: str | Path, version: object) -> tempfile.TemporaryDirectory[str]:
    """The base's small files, but for what the adapter brings or implies. It lasts until exit."""
    adapter, overlay = adapter_in(name), tempfile.TemporaryDirectory(prefix="minirlhf-")
    assert adapter
    own, base, folder = (
        hub.model_folder(name, False),
        hub.model_folder(adapter.base),
        Path(overlay.name),
    )
    has_words = any((own / file).exists() for file in ("tokenizer.json", "vocab.json", "vocab.txt"))
    for file in {*hub.SMALL_FILES, *hub.SENTENCEPIECE_FILES} - {"config.json"}:
        is_own = (own / file).exists() or (has_words and file in hub.TOKENIZER_FILES)
        if (path := (own if is_own else base) / file).exists():
            (folder / file).write_bytes(path.read_bytes())

    source = hub.read_json(base / "config.json") | hub.read_json(own / RECORD)
    for key, parts in adapter.changes().items():
        rows = len(parts.get("whole", ()))
        if rows and EMBEDDING.search(key):
            source["vocab_size"] = rows
        if rows and re.fullmatch(r"(score|classifier(\.out_proj)?)\.weight", key):
            source["architectures"] = ["ForSequenceClassification"]
            if len(source.get("id2label") or ()) != rows:
                source["id2label"] = {str(n): f"LABEL_{n}" for n in range(rows)}
                source["label2id"] = {f"LABEL_{n}": n for n in range(rows)}
    hub.write_json(folder / "config.json", source)
    return overlay
