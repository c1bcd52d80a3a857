"""Models of well-known shapes with random weights, so that nothing need be downloaded."""

from pathlib import Path

import tokenizers
import torch
import transformers
from work import WORDS

from minirlhf.tokenizer.new import EOS, UNKNOWN


def _llama(width: int, mlp: int, layers: int, kv_heads: int) -> transformers.PreTrainedConfig:
    return transformers.MistralConfig(
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_key_value_heads=kv_heads,
    )


SHAPES = {
    "tiny": transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2),
    "gpt2-124m": transformers.GPT2Config(),
    "opt-1.3b": transformers.OPTConfig(
        hidden_size=2048, ffn_dim=8192, num_hidden_layers=24, num_attention_heads=32
    ),
    "llama-400m": _llama(1024, 4096, 22, kv_heads=8),
    "llama-1.1b": _llama(2048, 5632, 22, kv_heads=4),
    "mistral-7b": _llama(4096, 14336, 32, kv_heads=8),
}


def write_shape(name: str, folder: Path, device: str, dtype: torch.dtype = torch.bfloat16) -> None:
    config = SHAPES[name]
    config.bos_token_id = config.eos_token_id = 0
    config.pad_token_id = None
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder)
    vocabulary = [EOS, UNKNOWN, *WORDS]
    vocabulary += [f"w{n}" for n in range(config.vocab_size - len(vocabulary))]
    numbers = {word: number for number, word in enumerate(vocabulary)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, UNKNOWN))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=EOS)
    tokenizer.save_pretrained(folder)
