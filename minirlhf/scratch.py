"""New, untrained models."""

from pathlib import Path

import tokenizers

from minirlhf import hub
from minirlhf.model import Transformer
from minirlhf.pretrained import load_config, load_tokenizer, save_model

EOS = "<|endoftext|>"


def letter_tokenizer(letters: str) -> tokenizers.Tokenizer:
    """EOS is id 0, and the letters follow."""
    vocabulary = {token: number for number, token in enumerate([EOS, *letters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([EOS])
    return tokenizer


def write_new_model(
    folder: Path,
    tokenizer: tokenizers.Tokenizer,
    *,
    layers: int,
    width: int,
    heads: int,
    context: int,
    seed: int = 0,
    std: float = 0.02,
) -> None:
    """A GPT-2 with random weights, as a Hugging Face folder."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    hub.write_json(folder / "tokenizer_config.json", settings)
    config = {
        "model_type": "gpt2",
        "vocab_size": tokenizer.get_vocab_size(),
        "n_layer": layers,
        "n_embd": width,
        "n_head": heads,
        "n_positions": context,
        **dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.token_to_id(EOS)),
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    }
    hub.write_json(folder / "config.json", config)
    model = Transformer(load_config(folder)).initialize(seed, std)
    save_model(model, load_tokenizer(folder), folder)
