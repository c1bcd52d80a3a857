"""Load a Hugging Face model into our transformer, and export ours as a Hugging Face folder."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from minirlhf import hub
from minirlhf.console import UserError
from minirlhf.families import family_of, read_config
from minirlhf.model import ModelConfig, Transformer
from minirlhf.tokenizer import Tokenizer

# "language": a language model. "scores": a reward model or classifier, as it was trained.
# "new score": a decoder with one output, which is new unless the checkpoint has one.
Head = Literal["language", "scores", "new score"]

# Constants that old checkpoints stored, and a pooler that RoBERTa's classifier never reads.
_UNUSED = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$|^roberta\.pooler\."
)


def labels(config: ModelConfig) -> list[str]:
    """The names of a checkpoint's outputs. A language model has none."""
    source = config.source
    if not any("SequenceClassification" in name for name in source.get("architectures") or []):
        return []
    if names := source.get("id2label"):
        return [str(names[key]) for key in sorted(names, key=int)]
    return [f"LABEL_{i}" for i in range(source.get("num_labels", 2))]


def load_config(name: str | Path, head: Head | None = "language") -> ModelConfig:
    """The model's config, checked for the use that `head` names. No weights are read."""
    source = hub.read_json(hub.model_folder(name) / "config.json")
    try:
        config = read_config(source)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    if head is None:
        return config
    outputs = len(labels(config))
    if head == "scores" and not outputs:
        raise UserError(
            f"{name} has no trained score head, so its scores would be random. "
            "Give a reward model or a classifier; `minirlhf rm` trains one."
        )
    if head != "scores" and not config.causal:
        raise UserError(f"{name} is an encoder, which can only be a --reward: give a decoder")
    if head == "language" and outputs:
        raise UserError(f"{name} is a reward model or classifier: give a language model")
    return replace(config, outputs={"language": 0, "scores": outputs, "new score": 1}[head])


def load_tokenizer(name: str | Path, head: Head | None = None) -> Tokenizer:
    """With `head`, the model is first checked for that use, before time goes on any data."""
    return Tokenizer(hub.model_folder(name), load_config(name, head).context)


def load_any_tokenizer(name: str | Path) -> Tokenizer:
    """The tokenizer of a model that runs elsewhere, which may be of any family."""
    folder = hub.model_folder(name, needs_config=False)
    known = hub.read_json(folder / "tokenizer_config.json") | hub.read_json(folder / "config.json")
    keys = ("n_positions", "max_position_embeddings", "model_max_length")
    return Tokenizer(folder, int(min([2**20, *(known[key] for key in keys if known.get(key))])))


@torch.no_grad()
def load_model(name: str | Path, head: Head = "language") -> Transformer:
    """The model in fp32 on the CPU. A missing, unknown or misshapen weight is an error."""
    config = load_config(name, head)
    family = family_of(config.source)
    stored = _read_weights(name)

    def find(key: str) -> str:
        return key if key in stored else key.removeprefix(family.prefix)

    language_head = family.heads.get("head", "lm_head") + ".weight"
    if config.tied and not config.outputs and language_head in stored:
        embedding = find(f"{family.prefix}{family.trunk['embed']}.weight")
        stored.setdefault(embedding, stored[language_head])  # either name may be the one saved
        config = replace(config, tied=torch.equal(stored[embedding], stored[language_head]))
    model = Transformer(config)
    new_score = head == "new score" and len(labels(config)) != 1
    for key, ours in _their_weights(model):
        if new_score and key == "score.weight":
            stored.pop(key, None)
            ours.zero_()
            continue
        if find(key) not in stored:
            raise UserError(f"{name} lacks the weight {key}: is the checkpoint whole?")
        theirs = stored.pop(find(key))
        if theirs.shape != _as_stored(ours).shape:
            raise UserError(f"{name}: {key} has shape {list(theirs.shape)}, unlike config.json")
        if not theirs.isfinite().all():
            raise UserError(f"{name}: {key} holds NaN or infinity, so the checkpoint is damaged")
        ours.copy_(theirs.view(ours.shape))
    if unknown := [key for key in stored if key != language_head and not _UNUSED.search(key)]:
        raise UserError(f"{name} has weights that config.json has no place for: {unknown[:3]}")
    return model


def save_model(model: Transformer, tokenizer: Tokenizer, folder: str | Path) -> None:
    """Write a folder that transformers loads as it is, in fp32."""
    config, folder = model.config, Path(folder)
    family = family_of(config.source)
    folder.mkdir(parents=True, exist_ok=True)
    weights = {key: _as_stored(view).contiguous().cpu() for key, view in _their_weights(model)}
    dropped = ("auto_map", "_name_or_path", "torch_dtype", "_num_labels", "num_labels")
    source = {key: value for key, value in config.source.items() if key not in dropped}
    source |= {"dtype": "float32", "tie_word_embeddings": config.tied}

    # transformers reads a decoder's score at the last id that is not padding. For that to be the
    # EOS where we read it, padding has to be some other token.
    pad_id = tokenizer.save(folder, own_pad=bool(config.outputs) and config.causal)
    if config.outputs:
        source["architectures"] = [family.classifier]
        if len(labels(config)) != config.outputs:
            source |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
            source.pop("problem_type", None)
        if pad_id is not None:
            key = f"{family.prefix}{family.trunk['embed']}.weight"
            source |= {"pad_token_id": pad_id, "vocab_size": max(config.vocab_size, pad_id + 1)}
            more = source["vocab_size"] - config.vocab_size
            weights[key] = torch.nn.functional.pad(weights[key], (0, 0, 0, more))
    else:
        source["architectures"] = [family.language_model]
        hub.write_json(folder / "generation_config.json", tokenizer.generation_config())
    hub.write_json(folder / "config.json", source)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def _their_weights(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """Each of their weights by name, as a view of ours with its elements in their order."""
    c, family = model.config, family_of(model.config.source)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        *path, module, kind = name.split(".")  # as in blocks.3.qkv.weight
        if not path:
            theirs = family.heads.get(module) or family.prefix + family.trunk[module]
            yield f"{theirs}.{kind}", weight
            continue
        names = family.block[module].split()
        if len(names) == 3:
            pieces = weight.split([n * c.head_dim for n in (c.heads, c.kv_heads, c.kv_heads)])
        else:
            pieces = weight.chunk(len(names))
        for theirs, piece in zip(names, pieces, strict=True):
            if family.transposed:
                piece = piece.t()
            if family.interleaved and module == "qkv":
                piece = piece.unflatten(0, (3, c.heads, c.head_dim)).transpose(0, 1)
            yield f"{family.prefix}{family.layers}.{path[1]}.{theirs}.{kind}", piece


def _as_stored(view: Tensor) -> Tensor:
    """An interleaved view is [heads, 3, head_dim, ...], and its file has those three as one."""
    return view.flatten(0, 2) if view.ndim > 2 else view


def _read_weights(name: str | Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in hub.weight_files(name):
        try:
            if path.suffix == ".safetensors":
                weights |= load_file(path)
            else:  # a pickle: weights_only refuses any that would run code
                weights |= torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise UserError(
                f"{path} is missing, damaged, or holds more than tensors ({type(error).__name__})"
            ) from None
    # The first BERT checkpoints have other names for a norm's weight and bias.
    return {
        key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): weight
        for key, weight in weights.items()
    }
