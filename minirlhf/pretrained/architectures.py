"""Each family's config.json -> ModelConfig's fields. The defaults are transformers'."""

import math
from typing import Any

import torch

from minirlhf.common.console import UserError

Json = dict[str, Any]


class NotOurs(UserError):
    """A family or an option that only transformers has."""


def require(source: Json, **implemented: Any) -> None:
    for key, value in implemented.items():
        if source.get(key) not in (None, value):
            raise NotOurs(
                f"config.json has {key}={source[key]!r}, which is not written by hand here"
            )


def _activation(source: Json, key: str, default: str) -> str:
    names = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
    names |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
    if (name := source.get(key, default)) not in names:
        raise NotOurs(f"config.json has {key}={name!r}, which is not written by hand here")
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
        raise NotOurs(
            f"config.json has rope_type={kind!r} scaling, which is not written by hand here"
        )
    return tuple(frequencies.tolist())


def gpt2(source: Json) -> Json:
    require(source, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    return {
        "context": source["n_positions"],
        "layers": source["n_layer"],
        "width": source["n_embd"],
        "heads": source["n_head"],
        "mlp_width": source.get("n_inner") or 4 * source["n_embd"],
        "activation": _activation(source, "activation_function", "gelu_new"),
        "norm_eps": source.get("layer_norm_epsilon", 1e-5),
    }


def opt(source: Json) -> Json:
    require(source, layer_norm_elementwise_affine=True, _remove_final_layer_norm=False)
    return _sizes(source, mlp_width="ffn_dim") | {
        "embed_width": source.get("word_embed_proj_dim") or source["hidden_size"],
        "activation": _activation(source, "activation_function", "relu"),
        "post_norm": not source.get("do_layer_norm_before", True),
        "position_offset": 2,
        **dict.fromkeys(["qkv_bias", "out_bias", "mlp_bias"], source.get("enable_bias", True)),
    }


def neox(source: Json) -> Json:
    head_dim = source["hidden_size"] // source["num_attention_heads"]
    return _sizes(source) | {
        "activation": _activation(source, "hidden_act", "gelu"),
        "norm_eps": source.get("layer_norm_eps", 1e-5),
        "parallel": source.get("use_parallel_residual", True),
        "rope": _rope(source, head_dim, share=source.get("rotary_pct", 0.25)),
        "tied": False,
        **dict.fromkeys(["qkv_bias", "out_bias"], source.get("attention_bias", True)),
    }


def llama(source: Json) -> Json:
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


def mistral(source: Json) -> Json:
    windows = (source.get("sliding_window", 4096),) * source["num_hidden_layers"]
    return llama(source) | {"windows": windows}


def _qwen_windows(source: Json) -> tuple[int | None, ...]:
    window = source.get("sliding_window", 4096) if source.get("use_sliding_window") else None
    if source.get("layer_types"):
        return tuple(window if t == "sliding_attention" else None for t in source["layer_types"])
    first = source.get("max_window_layers", 28)
    return tuple(window if i >= first else None for i in range(source["num_hidden_layers"]))


def qwen2(source: Json) -> Json:
    return llama(source) | {"qkv_bias": True, "out_bias": False, "windows": _qwen_windows(source)}


def qwen3(source: Json) -> Json:
    return llama({"head_dim": 128} | source) | {"qk_norm": True, "windows": _qwen_windows(source)}


def bert(source: Json) -> Json:
    require(source, position_embedding_type="absolute", is_decoder=False)
    return _sizes(source) | {
        "activation": _activation(source, "hidden_act", "gelu"),
        "norm_eps": source.get("layer_norm_eps", 1e-12),
        "token_types": source.get("type_vocab_size", 2),
        "pooler": "tanh",
    }


def roberta(source: Json) -> Json:
    offset = source.get("pad_token_id", 1) + 1
    context = source["max_position_embeddings"] - offset
    return bert(source) | {"position_offset": offset, "context": context}


def distilbert(source: Json) -> Json:
    return {
        "context": source["max_position_embeddings"],
        "layers": source["n_layers"],
        "width": source["dim"],
        "heads": source["n_heads"],
        "mlp_width": source["hidden_dim"],
        "activation": _activation(source, "activation", "gelu"),
        "norm_eps": 1e-12,
        "pooler": "relu",
    }


def t5(source: Json) -> Json:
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
