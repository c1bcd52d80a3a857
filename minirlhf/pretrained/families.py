"""Hugging Face's configs and weight names <-> ours: one table entry for each family."""

from collections.abc import Callable
from dataclasses import dataclass

from minirlhf.common.console import UserError
from minirlhf.model import ModelConfig
from minirlhf.pretrained import architectures
from minirlhf.pretrained.architectures import Json, NotOurs
from minirlhf.pretrained.bert import BertConfig


@dataclass(frozen=True)
class Family:
    options: Callable[[Json], Json]  # config.json -> ModelConfig's fields
    prefix: str  # of the names in `trunk` and `block`; a bare model's checkpoint has none
    trunk: dict[str, str]  # our module -> theirs
    layers: str
    block: dict[str, str]  # several names, with spaces between, are stacked into one of ours
    heads: dict[str, str]
    classifier: str | None  # transformers' classes
    language_model: str | None = None
    transposed: bool = False  # GPT-2 stores its blocks' matrices as [inputs, outputs]
    interleaved: bool = False  # GPT-NeoX stores q, k and v head by head
    encoder: dict[str, str] | None = None  # for an encoder-decoder: like `block`


# For a family that transformers runs: its names are not changed.
UNWRITTEN = Family(dict, prefix="", trunk={}, layers="", block={}, heads={}, classifier=None)


def family_of(source: Json) -> Family:
    return FAMILIES.get(str(source.get("model_type")), UNWRITTEN)


def labels(config: ModelConfig) -> list[str]:
    """The names of a checkpoint's outputs. A language model has none."""
    source = config.source
    if not any("SequenceClassification" in name for name in source.get("architectures") or []):
        return []
    if names := source.get("id2label"):
        return [str(names[key]) for key in sorted(names, key=int)]
    return [f"LABEL_{i}" for i in range(source.get("num_labels", 2))]


def read_config(source: Json, outputs: int = 0) -> ModelConfig:
    """Our config from config.json. An option that would change the result is never ignored."""
    family = family_of(source)
    for key in ("quantization_config", "add_cross_attention", "pruned_heads"):
        if source.get(key):
            raise UserError(f"config.json has {key}={source[key]!r}, which is not implemented")
    if family is UNWRITTEN:
        raise NotOurs(f"the architecture {source.get('model_type')!r} is not written by hand here")
    try:
        options = family.options(source)
        defaults = {
            "vocab_size": source["vocab_size"],
            "kv_heads": options["heads"],
            "head_dim": options["width"] // options["heads"],
            "embed_width": options["width"],
        }
    except KeyError as error:
        raise UserError(f"config.json lacks {error}") from None
    options = defaults | options
    options["tied"] = source.get("tie_word_embeddings", options.get("tied", True))
    kind = BertConfig if "pooler" in options else ModelConfig
    return kind(**options, outputs=outputs, source=source)


def _t5_block(mlp: int) -> dict[str, str]:
    return {
        "attention_norm": "layer.0.layer_norm",
        "qkv": " ".join(f"layer.0.SelfAttention.{part}" for part in "qkv"),
        "out": "layer.0.SelfAttention.o",
        "cross_norm": "layer.1.layer_norm",
        "cross_q": "layer.1.EncDecAttention.q",
        "cross_kv": "layer.1.EncDecAttention.k layer.1.EncDecAttention.v",
        "cross_out": "layer.1.EncDecAttention.o",
        "mlp_norm": f"layer.{mlp}.layer_norm",
        "up": f"layer.{mlp}.DenseReluDense.wi",
        "gated up": f"layer.{mlp}.DenseReluDense.wi_0 layer.{mlp}.DenseReluDense.wi_1",
        "down": f"layer.{mlp}.DenseReluDense.wo",
    }


def _llama_family(options: Callable[[Json], Json], name: str) -> Family:
    return Family(
        options,
        prefix="model.",
        trunk={"embed": "embed_tokens", "final_norm": "norm"},
        layers="layers",
        block={
            "attention_norm": "input_layernorm",
            "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "q_norm": "self_attn.q_norm",
            "k_norm": "self_attn.k_norm",
            "out": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "up": "mlp.gate_proj mlp.up_proj",
            "down": "mlp.down_proj",
        },
        heads={"head": "lm_head", "score": "score"},
        classifier=f"{name}ForSequenceClassification",
        language_model=f"{name}ForCausalLM",
    )


_BERT_TRUNK = {
    "embed": "embeddings.word_embeddings",
    "position_embed": "embeddings.position_embeddings",
    "type_embed": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
}
_BERT_BLOCK = {
    "qkv": "attention.self.query attention.self.key attention.self.value",
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}

FAMILIES = {
    "gpt2": Family(
        architectures.gpt2,
        prefix="transformer.",
        trunk={"embed": "wte", "position_embed": "wpe", "final_norm": "ln_f"},
        layers="h",
        block={
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        },
        heads={"head": "lm_head", "score": "score"},
        classifier="GPT2ForSequenceClassification",
        language_model="GPT2LMHeadModel",
        transposed=True,
    ),
    "opt": Family(
        architectures.opt,
        prefix="model.",
        trunk={
            "embed": "decoder.embed_tokens",
            "position_embed": "decoder.embed_positions",
            "project_in": "decoder.project_in",
            "project_out": "decoder.project_out",
            "final_norm": "decoder.final_layer_norm",
        },
        layers="decoder.layers",
        block={
            "attention_norm": "self_attn_layer_norm",
            "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "out": "self_attn.out_proj",
            "mlp_norm": "final_layer_norm",
            "up": "fc1",
            "down": "fc2",
        },
        heads={"head": "lm_head", "score": "score"},
        classifier="OPTForSequenceClassification",
        language_model="OPTForCausalLM",
    ),
    "gpt_neox": Family(
        architectures.neox,
        prefix="gpt_neox.",
        trunk={"embed": "embed_in", "final_norm": "final_layer_norm"},
        layers="layers",
        block={
            "attention_norm": "input_layernorm",
            "qkv": "attention.query_key_value",
            "out": "attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
        },
        heads={"head": "embed_out", "score": "score"},
        classifier="GPTNeoXForSequenceClassification",
        language_model="GPTNeoXForCausalLM",
        interleaved=True,
    ),
    "llama": _llama_family(architectures.llama, "Llama"),
    "mistral": _llama_family(architectures.mistral, "Mistral"),
    "qwen2": _llama_family(architectures.qwen2, "Qwen2"),
    "qwen3": _llama_family(architectures.qwen3, "Qwen3"),
    "t5": Family(
        architectures.t5,
        prefix="",
        trunk={
            "embed": "shared",
            "encoder_bias": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
            "decoder_bias": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
            "encoder_norm": "encoder.final_layer_norm",
            "final_norm": "decoder.final_layer_norm",
        },
        layers="decoder.block",
        block=_t5_block(mlp=2),
        heads={"head": "lm_head"},
        classifier=None,
        language_model="T5ForConditionalGeneration",
        encoder=_t5_block(mlp=1),
    ),
    "bert": Family(
        architectures.bert,
        prefix="bert.",
        trunk=_BERT_TRUNK | {"pooler": "pooler.dense"},
        layers="encoder.layer",
        block=_BERT_BLOCK,
        heads={"score": "classifier"},
        classifier="BertForSequenceClassification",
    ),
    "roberta": Family(
        architectures.roberta,
        prefix="roberta.",
        trunk=_BERT_TRUNK,
        layers="encoder.layer",
        block=_BERT_BLOCK,
        heads={"pooler": "classifier.dense", "score": "classifier.out_proj"},
        classifier="RobertaForSequenceClassification",
    ),
    "distilbert": Family(
        architectures.distilbert,
        prefix="distilbert.",
        trunk=_BERT_TRUNK,
        layers="transformer.layer",
        block={
            "qkv": "attention.q_lin attention.k_lin attention.v_lin",
            "out": "attention.out_lin",
            "attention_norm": "sa_layer_norm",
            "up": "ffn.lin1",
            "down": "ffn.lin2",
            "mlp_norm": "output_layer_norm",
        },
        heads={"pooler": "pre_classifier", "score": "classifier"},
        classifier="DistilBertForSequenceClassification",
    ),
}
