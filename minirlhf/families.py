"""Hugging Face's configs and weight names <-> ours: one table entry for each family."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from minirlhf.console import UserError
from minirlhf.model import ModelConfig

Json = dict[str, Any]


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


def family_of(source: Json) -> Family:
    kind = source.get("model_type")
    if kind not in FAMILIES:
        raise UserError(f"the architecture {kind!r} is not supported; use {', '.join(FAMILIES)}")
    return FAMILIES[kind]


def read_config(source: Json, outputs: int = 0) -> ModelConfig:
    """Our config from config.json. An option that would change the result is never ignored."""
    family = family_of(source)
    _require(source, quantization_config=None, add_cross_attention=False, pruned_heads={})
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
    return ModelConfig(**options, outputs=outputs, source=source)


def _require(source: Json, **implemented: Any) -> None:
    for key, value in implemented.items():
        if source.get(key) not in (None, value):
            raise UserError(f"config.json has {key}={source[key]!r}, which is not implemented")


def _activation(source: Json, key: str, default: str) -> str:
    names = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
    names |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
    if (name := source.get(key, default)) not in names:
        raise UserError(f"config.json has {key}={name!r}, which is not implemented")
    return names[name]


def _sizes(source: Json, mlp_width: str = "intermediate_size") -> Json:
    return {
        "context": source["max_position_embeddings"],
        "layers": source["num_hidden_layers"],
        "width": source["hidden_size"],
        "heads": source["num_attention_heads"],
        "mlp_width": source[mlp_width],
    }


def _rope(source: Json, head_dim: int, share: float = 1.0) -> tuple[float, ...]:
    """RoPE's frequencies, from `rope_parameters` or from the older keys that it replaced."""
    rope: Json = {"rope_theta": source.get("rope_theta", source.get("rotary_emb_base", 10000.0))}
    rope["partial_rotary_factor"] = source.get("partial_rotary_factor", share)
    rope |= source.get("rope_scaling") or source.get("rope_parameters") or {}
    channels = int(head_dim * rope["partial_rotary_factor"])
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, channels, 2).float() / channels)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":  # slow the long waves by `factor`, keep the short, and blend between
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    elif kind != "default":
        raise UserError(f"config.json has rope_type={kind!r} scaling, which is not implemented")
    return tuple(frequencies.tolist())


def _gpt2(source: Json) -> Json:
    _require(source, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    return {
        "context": source["n_positions"],
        "layers": source["n_layer"],
        "width": source["n_embd"],
        "heads": source["n_head"],
        "mlp_width": source.get("n_inner") or 4 * source["n_embd"],
        "activation": _activation(source, "activation_function", "gelu_new"),
        "norm_eps": source.get("layer_norm_epsilon", 1e-5),
    }


def _opt(source: Json) -> Json:
    _require(source, layer_norm_elementwise_affine=True, _remove_final_layer_norm=False)
    return _sizes(source, mlp_width="ffn_dim") | {
        "embed_width": source.get("word_embed_proj_dim") or source["hidden_size"],
        "activation": _activation(source, "activation_function", "relu"),
        "post_norm": not source.get("do_layer_norm_before", True),
        "position_offset": 2,
        **dict.fromkeys(["qkv_bias", "out_bias", "mlp_bias"], source.get("enable_bias", True)),
    }


def _neox(source: Json) -> Json:
    head_dim = source["hidden_size"] // source["num_attention_heads"]
    return _sizes(source) | {
        "activation": _activation(source, "hidden_act", "gelu"),
        "norm_eps": source.get("layer_norm_eps", 1e-5),
        "parallel": source.get("use_parallel_residual", True),
        "rope": _rope(source, head_dim, share=source.get("rotary_pct", 0.25)),
        "tied": False,
        **dict.fromkeys(["qkv_bias", "out_bias"], source.get("attention_bias", True)),
    }


def _llama(source: Json) -> Json:
    head_dim = source.get("head_dim") or source["hidden_size"] // source["num_attention_heads"]
    return _sizes(source) | {
        "kv_heads": source.get("num_key_value_heads") or source["num_attention_heads"],
        "head_dim": head_dim,
        "activation": _activation(source, "hidden_act", "silu"),
        "gated": True,
        "rms_norm": True,
        "norm_eps": source.get("rms_norm_eps", 1e-6),
        "rope": _rope(source, head_dim),
        "tied": False,
        "mlp_bias": source.get("mlp_bias", False),
        **dict.fromkeys(["qkv_bias", "out_bias"], source.get("attention_bias", False)),
    }


def _mistral(source: Json) -> Json:
    windows = (source.get("sliding_window", 4096),) * source["num_hidden_layers"]
    return _llama(source) | {"windows": windows}


def _qwen_windows(source: Json) -> tuple[int | None, ...]:
    window = source.get("sliding_window", 4096) if source.get("use_sliding_window") else None
    if source.get("layer_types"):
        return tuple(window if t == "sliding_attention" else None for t in source["layer_types"])
    first = source.get("max_window_layers", 28)
    return tuple(window if i >= first else None for i in range(source["num_hidden_layers"]))


def _qwen2(source: Json) -> Json:
    return _llama(source) | {"qkv_bias": True, "out_bias": False, "windows": _qwen_windows(source)}


def _qwen3(source: Json) -> Json:
    return _llama({"head_dim": 128} | source) | {"qk_norm": True, "windows": _qwen_windows(source)}


def _bert(source: Json) -> Json:
    _require(source, position_embedding_type="absolute", is_decoder=False)
    return _sizes(source) | {
        "activation": _activation(source, "hidden_act", "gelu"),
        "norm_eps": source.get("layer_norm_eps", 1e-12),
        "token_types": source.get("type_vocab_size", 2),
        "causal": False,
        "post_norm": True,
        "pooler": "tanh",
    }


def _roberta(source: Json) -> Json:
    offset = source.get("pad_token_id", 1) + 1
    context = source["max_position_embeddings"] - offset
    return _bert(source) | {"position_offset": offset, "context": context}


def _distilbert(source: Json) -> Json:
    return {
        "context": source["max_position_embeddings"],
        "layers": source["n_layers"],
        "width": source["dim"],
        "heads": source["n_heads"],
        "mlp_width": source["hidden_dim"],
        "activation": _activation(source, "activation", "gelu"),
        "norm_eps": 1e-12,
        "causal": False,
        "post_norm": True,
        "pooler": "relu",
    }


def _t5(source: Json) -> Json:
    kind = source.get("feed_forward_proj", "relu")
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return {
        "context": 2048,  # its positions are relative, so only memory sets a limit
        "layers": source.get("num_decoder_layers") or source["num_layers"],
        "width": source["d_model"],
        "heads": source["num_heads"],
        "head_dim": source["d_kv"],
        "mlp_width": source["d_ff"],
        "activation": _activation({}, "feed_forward_proj", name),
        "gated": kind.startswith("gated-"),
        "rms_norm": True,
        "norm_eps": source.get("layer_norm_epsilon", 1e-6),
        **dict.fromkeys(["qkv_bias", "out_bias", "mlp_bias"], False),
    }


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
        _gpt2,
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
        _opt,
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
        _neox,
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
    "llama": _llama_family(_llama, "Llama"),
    "mistral": _llama_family(_mistral, "Mistral"),
    "qwen2": _llama_family(_qwen2, "Qwen2"),
    "qwen3": _llama_family(_qwen3, "Qwen3"),
    "t5": Family(
        _t5,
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
        _bert,
        prefix="bert.",
        trunk=_BERT_TRUNK | {"pooler": "pooler.dense"},
        layers="encoder.layer",
        block=_BERT_BLOCK,
        heads={"score": "classifier"},
        classifier="BertForSequenceClassification",
    ),
    "roberta": Family(
        _roberta,
        prefix="roberta.",
        trunk=_BERT_TRUNK,
        layers="encoder.layer",
        block=_BERT_BLOCK,
        heads={"pooler": "classifier.dense", "score": "classifier.out_proj"},
        classifier="RobertaForSequenceClassification",
    ),
    "distilbert": Family(
        _distilbert,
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
