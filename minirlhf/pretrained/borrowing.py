"""Reading, through transformers, a model that we have not written by hand, and checking it.

Only classes that transformers itself ships are used, and never a repository's own code.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minirlhf.batch import Batch, Row, pack
from minirlhf.common.console import UserError, say
from minirlhf.common.errors import import_extra
from minirlhf.kernels.attention import soft_cap
from minirlhf.kernels.chunks import logit_cap
from minirlhf.model import ModelConfig, Transformer
from minirlhf.pretrained.adapters import EMBEDDING
from minirlhf.pretrained.architectures import Json
from minirlhf.pretrained.bert import Bert, BertConfig
from minirlhf.pretrained.families import family_of, labels
from minirlhf.pretrained.weights import StoredWeights

TOLERANCE = 1e-3  # of the logits' spread; rounding gives about 1e-6


@dataclass(frozen=True, kw_only=True)
class BorrowedConfig(ModelConfig):
    classes: tuple[str, str]  # transformers' language model and classifier
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # logits are cap tanh(logits / cap); 0 is none


@dataclass(frozen=True, kw_only=True)
class ClassifierConfig(BertConfig):
    classes: tuple[str, str]


class Classifier(Bert):
    """Any other sequence classifier, as a reward. transformers runs all of it, on padded rows."""

    def __init__(self, config: ClassifierConfig, theirs: Any) -> None:
        nn.Module.__init__(self)
        self.config, self.theirs, self.dtype, self.origin = config, theirs, torch.float32, ""
        self.blocks = nn.ModuleList()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def scores(self, batch: Batch, types: Tensor | None = None) -> Tensor:
        def padded(values: Tensor, fill: int = 0) -> Tensor:
            rows = values.split([row.tokens for row in batch.rows])
            return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=fill)

        inputs = {"attention_mask": padded(torch.ones_like(batch.ids))}
        inputs |= {} if types is None else {"token_type_ids": padded(types)}
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            ids = padded(batch.ids, self.theirs.config.pad_token_id or 0)
            return self.theirs(input_ids=ids, **inputs).logits.float()


def _their_config(source: Json) -> Any:
    """Without the settings that name kernels, which transformers would fetch and run."""
    from transformers import AutoConfig

    dropped = re.compile(r"^_|implementation|kernel_config|^auto_map$|dtype$|^model_type$")
    settings = {key: value for key, value in source.items() if not dropped.search(key)}
    return AutoConfig.for_model(source["model_type"], **settings)


def read_config(source: Json, why: str) -> ModelConfig:
    """`why` is the reason that it is not one of ours."""
    import_extra("transformers", "transformers", f"{why}, so it")
    from transformers.models.auto import modeling_auto as auto

    if isinstance(text := source.get("text_config"), dict):
        kept = re.compile(r"_token_id$|^(architectures|id2label|tie_word_embeddings)$")
        source = text | {key: value for key, value in source.items() if kept.search(key)}
    kind = source.get("model_type")
    language = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(kind), "")
    classifier = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(str(kind), "")
    if not language and not classifier:
        raise UserError(f"{why}, and transformers has no such language model or classifier")
    with _refusing(source):
        c = _their_config(source)
        heads, context = c.num_attention_heads, getattr(c, "max_position_embeddings", 2048)
        sizes: Json = {"vocab_size": c.vocab_size, "layers": c.num_hidden_layers, "heads": heads}
        sizes |= {"width": c.hidden_size, "embed_width": c.hidden_size, "mlp_width": 0}
        sizes["kv_heads"] = getattr(c, "num_key_value_heads", None) or heads
        sizes["head_dim"] = getattr(c, "head_dim", None) or c.hidden_size // heads
        made_up = re.sub("(For|LMHead).*", "ForSequenceClassification", language)
        sizes |= {"source": source, "classes": (language, classifier or made_up)}
        if not language or kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or c.is_encoder_decoder:
            context -= 2 * (context % 8 == 2)  # RoBERTa's kind leave two positions unused
            types = getattr(c, "type_vocab_size", 0)
            return ClassifierConfig(**sizes, context=context, token_types=types, pooler="")

        window = (hasattr(type(c), "sliding_window") and c.sliding_window) or None
        kinds = getattr(c, "layer_types", None) or ["sliding_attention"] * c.num_hidden_layers
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"layers of the kind {min(others)}")
        # Past this, every token's angles would depend on the longest row of its batch.
        if (rope := getattr(c, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            context = rope["original_max_position_embeddings"]
        return BorrowedConfig(
            **sizes,
            context=context,
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            logit_scale=(getattr(c, "logit_scale", None) or 1) / getattr(c, "logits_scaling", 1),
            logit_cap=getattr(c, "final_logit_softcapping", None) or 0.0,
        )


def transformers_has(name: str) -> bool:
    import transformers

    return hasattr(transformers, name)


def build(config: BorrowedConfig | ClassifierConfig, name: str | Path | None = None) -> Transformer:
    """With `name`, its weights are that model's, and its blocks' are in the type that was saved."""
    import transformers

    from minirlhf.pretrained.borrowed import Borrowed

    is_decoder = isinstance(config, BorrowedConfig)
    with _refusing(config.source):
        kind, score = getattr(transformers, config.classes[not is_decoder]), None
        if name is None:
            theirs = kind(_their_config(config.source))
        else:
            theirs, score = _read(kind, config, name)
        if isinstance(config, ClassifierConfig):
            return Classifier(config, theirs.eval().float())
        model = Borrowed(config, theirs.eval())
    if config.outputs:  # a new head, unless the checkpoint has one of this size
        head = model.score.weight.detach()
        head.copy_(score) if score is not None and score.shape == head.shape else head.zero_()
    return model


def _read(kind: Any, config: ModelConfig, name: str | Path) -> tuple[Any, Tensor | None]:
    """Their model, and a decoder's score head. The files are read as strictly as any others."""
    stored = StoredWeights(name, replace(family_of(config.source), prefix=""))
    settings, embeddings = _their_config(config.source), filter(EMBEDDING.search, stored.places)
    if stored.is_part:
        say(f"Only the language model of {name} is used, and only that is exported.")
    if stored.adapter and not config.outputs and settings.tie_word_embeddings:
        settings.tie_word_embeddings = stored.are_one(next(embeddings), "lm_head.weight")
    changed = set(stored.changes)
    weights = {key: stored.take(key) for key in list(stored.places)}
    is_decoder = isinstance(config, BorrowedConfig)
    score = weights.pop("score.weight", None) if is_decoder else None
    if is_decoder and config.outputs and score is None and labels(config):
        raise UserError(f"{name} lacks the weight score.weight: is the checkpoint whole?")
    types = {weight.dtype for weight in weights.values() if weight.is_floating_point()}
    options = {"dtype": types.pop() if len(types) == 1 else torch.float32, "state_dict": weights}
    options["use_kernels"] = False  # or it replaces layers with code that it fetches from the hub
    theirs, report = kind.from_pretrained(
        None, config=settings, output_loading_info=True, **options
    )
    missing = [key for key in report["missing_keys"] if not (config.outputs and "lm_head" in key)]
    if missing:
        raise UserError(f"{name} lacks the weight {min(missing)}: is the checkpoint whole?")
    unexpected = set(report["unexpected_keys"])
    if changed and not is_decoder:  # a classifier's adapter has no use for its base's own head
        unexpected &= changed
    if unknown := sorted(unexpected | stored.changes.keys()):
        raise UserError(f"{name} has weights that config.json has no place for: {unknown[:3]}")
    return theirs, score


@torch.no_grad()
def check(model: Transformer) -> None:
    """Refuse a decoder whose packed rows don't give what transformers gives for each alone."""
    c, draws = model.config, torch.Generator().manual_seed(0)
    a, b, x, y, z = torch.randint(
        c.vocab_size, (5, min(6, c.context // 2)), generator=draws
    ).tolist()
    batch = pack([Row(a, [x, y]), Row(b, [z])], model.device)
    attend, calls = batch.attention, list[None]()

    def counted(*inputs: Any, **options: Any) -> Tensor:
        calls.append(None)
        return attend(*inputs, **options)

    vars(batch)["attention"], windows = counted, c.windows
    vars(c)["windows"] = tuple(window and 3 for window in windows)  # or short rows would miss them
    allowed, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, False
    with _refusing(c.source):
        ours = model(batch, batch.states)
        if len(calls) != c.layers:
            raise NotImplementedError("layers that don't use transformers' AttentionInterface")
        if not c.outputs:
            ours = soft_cap(ours @ model.vocabulary_matrix().T, logit_cap(model))
        alone = (pack([Row(ids)], model.device) for ids in (a + x, a + y, b + z))
        theirs = torch.cat([model(row, None)[len(a) - 1 : -1] for row in alone])
        error = (ours - theirs).norm() / (theirs - theirs.mean(-1, keepdim=True)).norm()
        if error > TOLERANCE:
            raise NotImplementedError(f"results that differ from transformers' own, by {error:.1%}")
    torch.backends.cuda.matmul.allow_tf32, vars(c)["windows"] = allowed, windows


@contextmanager
def _refusing(source: Json) -> Iterator[None]:
    """Whatever their code can't do here is told by the architecture's name, and nothing else is."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except UserError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"it has {error}" if type(error) is NotImplementedError else repr(error)[:200]
        raise UserError(
            f"the architecture {source.get('model_type')!r} can't be run on packed rows: {cause}"
        ) from None
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
