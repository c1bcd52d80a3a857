"""Load a Hugging Face model into our transformer, and export ours as a Hugging Face folder."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from minirlhf.common import hub
from minirlhf.common.console import UserError, progress, say
from minirlhf.kernels.shards import is_sharded, share_of, whole
from minirlhf.model import ModelConfig, Transformer
from minirlhf.pretrained import adapters, borrowing, lora
from minirlhf.pretrained.architectures import NotOurs
from minirlhf.pretrained.bert import Bert, BertConfig
from minirlhf.pretrained.borrowing import BorrowedConfig, ClassifierConfig
from minirlhf.pretrained.families import family_of, read_config
from minirlhf.pretrained.families import labels as labels
from minirlhf.pretrained.t5 import T5
from minirlhf.pretrained.weights import (
    StoredWeights,
    as_stored,
    link_weights,
    their_pieces,
    write_weights,
)
from minirlhf.tokenizer import Tokenizer
from minirlhf.tokenizer.t5 import T5Tokenizer
lazy from minirlhf.pretrained.sharded import GatheringForward  # slow to import

# "language": a language model. "scores": a reward model or classifier, as it was trained.
# "new score": a decoder with one output, which is new unless the checkpoint has one.
Head = Literal["language", "scores", "new score"]

# Constants and copies that old checkpoints stored, and weights that nothing ever reads.
_UNUSED = re.compile(
    r"\.(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$|^roberta\.pooler\."
    r"|^(en|de)coder\.embed_tokens\.|EncDecAttention\.relative_attention_bias"
)


def load_config(name: str | Path, head: Head | None = "language") -> ModelConfig:
    """The model's config, checked for the use that `head` names. No weights are read."""
    source = hub.read_json(adapters.model_folder(name) / "config.json")
    try:
        try:
            config = read_config(source)
        except NotOurs as why:
            config = borrowing.read_config(source, str(why))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    if head is None:
        return config
    outputs = len(labels(config))
    if head != "language" and family_of(source).encoder:
        raise UserError(
            f"{name} is an encoder-decoder, which can be a policy or a judge (judge:{name}), but "
            "not a reward model or a --critic"
        )
    if head == "scores" and not outputs:
        raise UserError(
            f"{name} has no trained score head, so its scores would be random. "
            "Give a reward model or a classifier; `minirlhf rm` trains one."
        )
    if head != "scores" and isinstance(config, BertConfig):
        raise UserError(f"{name} is not a decoder, so it can only be a --reward: give a decoder")
    if head == "language" and outputs:
        raise UserError(f"{name} is a reward model or classifier: give a language model")
    return replace(config, outputs={"language": 0, "scores": outputs, "new score": 1}[head])


def load_tokenizer(name: str | Path, head: Head | None = None) -> Tokenizer:
    """With `head`, the model is first checked for that use, before time goes on any data."""
    config = load_config(name, head)
    kind = T5Tokenizer if family_of(config.source).encoder else Tokenizer
    return kind(adapters.model_folder(name), config.context, str(name))


def check_companion(flag: str, name: str, head: Head, policy: str, max_length: int) -> None:
    """A critic or a reference is given the policy's ids, and must read them as the policy does."""
    config, ours = load_config(name, head), load_config(policy)
    theirs, known = (load_tokenizer(n) for n in (name, policy))
    same = known.files.tokenizer.get_vocab().items() <= theirs.files.tokenizer.get_vocab().items()
    if not same or config.vocab_size < ours.vocab_size:
        raise UserError(f"{flag} {name} needs the policy's vocabulary: give another, or none")
    if head == "language" and theirs.continues != known.continues:
        raise UserError(f"{flag} {name} and the policy must both be decoders, or both T5s")
    if config.context < min(max_length, ours.context):
        raise UserError(f"{flag} {name} reads {config.context} tokens: set --max-length to that")


def load_any_tokenizer(name: str | Path) -> Tokenizer:
    """The tokenizer of a model that runs elsewhere, which may be of any family."""
    folder = hub.model_folder(name, needs_config=False)
    known = hub.read_json(folder / "tokenizer_config.json") | hub.read_json(folder / "config.json")
    keys = ("n_positions", "max_position_embeddings", "model_max_length")
    return Tokenizer(folder, int(min([2**20, *(known[key] for key in keys if known.get(key))])))


def build(config: ModelConfig) -> Transformer:
    """A model whose weights are still unset."""
    if isinstance(config, BorrowedConfig | ClassifierConfig):
        return borrowing.build(config)
    if isinstance(config, BertConfig):
        return Bert(config)
    return T5(config) if family_of(config.source).encoder else Transformer(config)


def skeleton(name: str | Path) -> Transformer:
    """The model's modules and shapes, which take no memory."""
    config = load_config(name, None)
    with torch.device("meta"):
        return build(config)


@torch.no_grad()
def load_model(
    name: str | Path, head: Head = "language", compact: bool = False, mesh: Any = None
) -> Transformer:
    """The model in fp32 on the CPU. A missing, unknown or misshapen weight is an error.

    With `compact`, the blocks' matrices stay in the type that they were saved in. With a `mesh`,
    this process keeps only its share of each large matrix, on the mesh's device.
    """
    config = load_config(name, head)
    if isinstance(config, BorrowedConfig | ClassifierConfig):
        model = borrowing.build(config, name)
        filled: Iterable[tuple[str, Tensor]] = list(model.named_parameters())
    else:
        model, filled = _read(name, config, head)
    is_folder = (folder := Path(name).expanduser()).is_dir()
    model.origin = str(folder.resolve() if is_folder else name)
    large, matrices = large_weights(model), {f"{name}.weight" for name in model.linears()}
    for path, weight in filled:
        if not (compact and path in matrices):
            weight.data = weight.data.float()
        if mesh is not None and path in large:
            owner, _, kind = path.rpartition(".")
            shard = nn.Parameter(share_of(weight, mesh), requires_grad=path not in matrices)
            setattr(model.get_submodule(owner), kind, shard)
            weight.data = torch.empty(0)
    if mesh is not None:
        vars(model).update(forward=GatheringForward(model, mesh), sharded=True)
        for small in (x for x in (*model.parameters(), *model.buffers()) if not is_sharded(x)):
            small.data = small.data.to(mesh.device_type)
    if isinstance(config, BorrowedConfig):
        borrowing.check(model)
    return model


def _read(
    name: str | Path, config: ModelConfig, head: Head
) -> tuple[Transformer, Iterator[tuple[str, Tensor]]]:
    """One of our families, and its weights. Each is filled only as it is asked for."""
    family = family_of(config.source)
    stored = StoredWeights(name, family)
    embedding = f"{family.prefix}{family.trunk['embed']}.weight"
    language_head = family.heads.get("head", "lm_head") + ".weight"
    if config.tied and not config.outputs and not stored.are_one(embedding, language_head):
        config = replace(config, tied=False)
    model = build(config)

    def filled() -> Iterator[tuple[str, Tensor]]:
        for path, weight in _with_progress(model.named_parameters(), "Loading"):
            if path == "score.weight" and head == "new score" and len(labels(config)) != 1:
                stored.places.pop(path, None)
                stored.changes.pop(path, None)
                weight.zero_()
                continue
            theirs = {key: stored.take(key) for key in their_pieces(model, path, weight)}
            if len(types := {piece.dtype for piece in theirs.values()}) == 1:
                weight.data = torch.empty_like(weight, dtype=types.pop())
            for key, piece in their_pieces(model, path, weight).items():
                if theirs[key].shape != as_stored(piece).shape:
                    shape = list(theirs[key].shape)
                    raise UserError(f"{name}: {key} has shape {shape}, unlike config.json")
                piece.copy_(theirs[key].view(piece.shape))
            yield path, weight
        left = [*stored.places, *stored.changes]
        if unknown := [key for key in left if key != language_head and not _UNUSED.search(key)]:
            raise UserError(f"{name} has weights that config.json has no place for: {unknown[:3]}")

    return model, filled()


def large_weights(model: Transformer) -> set[str]:
    """The names of those that --shard-model divides. Experts are stacks of matrices."""
    names = {f"{name}.weight" for name in ("embed", "head", *model.linears())}
    return {
        path
        for path, weight in model.named_parameters()
        if path in names or (weight.ndim == 3 and path.startswith("blocks."))
    }


def save_model(
    model: Transformer, tokenizer: Tokenizer, folder: str | Path, twin: Path | None = None
) -> None:
    """Write a folder that transformers loads as it is, in fp32, with any adapters merged in.

    If the model is sharded, the other processes must meanwhile call `help_save`. `twin` is an
    export of these very weights, whose files are then linked to, and not written again.
    """
    config, folder = model.config, Path(folder)
    family = family_of(config.source)
    language, classifier = getattr(config, "classes", (family.language_model, family.classifier))
    folder.mkdir(parents=True, exist_ok=True)
    dropped = ("auto_map", "_name_or_path", "torch_dtype", "_num_labels", "num_labels")
    source = {key: value for key, value in config.source.items() if key not in dropped}
    source |= {"dtype": "float32", "tie_word_embeddings": config.tied}

    # transformers reads a decoder's score at the last id that is not padding. For that to be the
    # EOS where we read it, padding has to be some other token.
    pad_id = tokenizer.save(folder, own_pad=bool(config.outputs) and not isinstance(model, Bert))
    if config.outputs:
        source["architectures"] = [classifier]
        if isinstance(config, BorrowedConfig) and not borrowing.transformers_has(str(classifier)):
            say(f"transformers has no {classifier}, so only minirlhf can load this reward model.")
        if len(labels(config)) != config.outputs:
            source |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
            source.pop("problem_type", None)
        if pad_id is not None or not isinstance(model, Bert):
            source["pad_token_id"] = pad_id
    else:
        source["architectures"] = [language]
        hub.write_json(folder / "generation_config.json", tokenizer.generation_config())
    hub.write_json(folder / "config.json", source)
    if twin:
        return link_weights(twin, folder)
    size = 4 * sum(map(torch.numel, (*model.parameters(), *model.buffers())))
    # A file is held whole while it is written, so a sharded model's are a small part of it.
    most = max(size // 16, 2**27) if model.sharded else math.inf
    write_weights(folder, getattr(model, "as_saved", iter)(_exported(model)), most)


def help_save(model: Transformer) -> None:
    for _ in _gathered(model):
        pass


def _gathered(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """The weights and biases, frozen or not, each whole in its turn."""
    everything = [*model.named_parameters(), *model.named_buffers()]
    for path, weight in _with_progress(everything, "Saving"):
        module, _, kind = path.rpartition(".")
        if isinstance(rows := model.get_submodule(module), lora.Rows) and kind == "base":
            yield f"{module}.weight", rows.weight.detach()
        elif kind in ("weight", "bias") or path in getattr(model, "saved", ()):
            yield path, whole(weight.detach())


def _exported(model: Transformer) -> Iterator[tuple[str, Tensor]]:
    """Their weights one at a time, so that no second copy of the model is ever whole."""
    config, adapted, stored = model.config, lora.adapters(model), None
    interleaved = family_of(config.source).interleaved
    if any(layer.weight.dtype != torch.float32 for layer in model.linears().values()):
        with suppress(UserError):
            stored = StoredWeights(model.origin, family_of(config.source))
    for path, weight in _gathered(model):
        module, _, kind = path.rpartition(".")
        merging = module in adapted and kind == "weight"
        changes = their_pieces(model, path, adapted[module].change()) if merging else {}
        for key, piece in their_pieces(model, path, weight).items():
            held = (as_stored(piece) if interleaved else piece).cpu()
            held = held if held.dtype == torch.float32 else _unrounded(held, stored, key).float()
            yield key, held + as_stored(changes[key]) if merging else held


def _unrounded(held: Tensor, stored: StoredWeights | None, key: str) -> Tensor:
    """A frozen matrix as it was before it was rounded to bf16, if its file is still the same."""
    with suppress(UserError):
        if stored and torch.equal((original := stored.take(key)).to(held.dtype), held):
            return original
    return held


def _with_progress(named: Iterable[tuple[str, Tensor]], job: str) -> Iterator[tuple[str, Tensor]]:
    weights = dict(named)
    with progress(len(weights), "tensor", name=job) as bar:
        for item in weights.items():
            yield item
            bar.update()
