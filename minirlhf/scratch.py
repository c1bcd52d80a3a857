"""New, untrained models."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tokenizers

from minirlhf import hub
from minirlhf.console import UserError
from minirlhf.errors import system_error
from minirlhf.pretrained import build, load_config, load_tokenizer, save_model

EOS, UNKNOWN = "<|endoftext|>", "<|unknown|>"


def make_empty_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} can't be made: {error}") from None
    if any(folder.iterdir()):
        raise UserError(f"{folder} is not empty: choose a new folder")


@contextmanager
def new_folder(folder: Path) -> Iterator[None]:
    """Fill an empty folder. If that fails it is emptied again, so that the command can be rerun."""
    make_empty_folder(folder)
    try:
        yield
    except BaseException as error:
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if cause := system_error(error):
            raise UserError(f"{folder} could not be written: {cause}") from None
        raise


def letter_tokenizer(letters: str) -> tokenizers.Tokenizer:
    """EOS is id 0, and the letters follow."""
    vocabulary = {token: number for number, token in enumerate([EOS, *letters])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([EOS])
    return tokenizer


def train_tokenizer(texts: Sequence[str], size: int, words: bool = False) -> tokenizers.Tokenizer:
    """Byte-level BPE, which can spell any text; or whole words, with the rest as one unknown."""
    if words:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        trainer = tokenizers.trainers.WordLevelTrainer(
            vocab_size=size, special_tokens=[EOS, UNKNOWN], show_progress=False
        )
    else:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
        )
    # BPE's time is quadratic in a word's length, and a genome is one word.
    pieces = (piece for text in texts for piece in re.findall(r"\s*\S{1,256}|\s+", text))
    tokenizer.train_from_iterator(pieces, trainer)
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
    t5: bool = False,
) -> None:
    """A GPT-2, or a T5, with random weights, as a Hugging Face folder."""
    make_empty_folder(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS}
    hub.write_json(folder / "tokenizer_config.json", settings)
    eos = tokenizer.token_to_id(EOS)
    config = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": eos}
    if t5:
        config |= {"model_type": "t5", "num_layers": layers, "d_model": width, "num_heads": heads}
        config |= {"d_kv": width // heads, "d_ff": 4 * width, "feed_forward_proj": "gated-gelu"}
        config |= {"decoder_start_token_id": eos, "tie_word_embeddings": False, "dropout_rate": 0.0}
    else:
        config |= {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": heads}
        config |= {"n_positions": context, "bos_token_id": eos}
        config |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    hub.write_json(folder / "config.json", config)
    model = build(load_config(folder)).initialize(seed, std)
    save_model(model, load_tokenizer(folder), folder)
