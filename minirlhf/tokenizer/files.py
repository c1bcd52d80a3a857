"""Read and write a Hugging Face folder's tokenizer, in its current form or its older ones."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer
from tokenizers.pre_tokenizers import Metaspace

from minirlhf.common import hub
from minirlhf.common.console import UserError

Json = dict[str, Any]


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self.config = hub.read_json(folder / "config.json")
        self.generation = hub.read_json(folder / "generation_config.json")
        self.settings = hub.read_json(folder / "special_tokens_map.json")
        self.settings |= hub.read_json(folder / "tokenizer_config.json")
        self.special: dict[str, str] = {  # as in {"eos_token": "</s>"}
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self.settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            self.tokenizer = self._read(folder)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise UserError(f"{folder}: the tokenizer can't be read: {error}") from None
        others = (folder / name for name in hub.SENTENCEPIECE_FILES)
        self.passed_on = {path.name: path.read_bytes() for path in others if path.is_file()}
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

        template = self.settings.pop("chat_template", None)
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if (folder / "chat_template.jinja").exists():
            template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        self.template: str | None = template

    def configured_ids(self, key: str) -> list[int]:
        """The ids that config.json and generation_config.json give for a key like eos_token_id."""
        values = [source.get(key) for source in (self.config, self.generation)]
        return [i for v in values for i in (v if isinstance(v, list) else [v]) if i is not None]

    def _read(self, folder: Path) -> Tokenizer:
        settings = self.settings
        if current := (folder / "tokenizer.json").exists():
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
            if llama and not settings.get("legacy") and "Prepend" in repr(tokenizer.normalizer):
                # The first Llama files put a space after every special token. transformers doesn't.
                tokenizer.normalizer = None
                tokenizer.pre_tokenizer = Metaspace(prepend_scheme="first", split=False)
        elif (folder / "vocab.json").exists():
            if self.config.get("model_type") not in ("gpt2", "opt", "roberta", "gpt_neox"):
                raise FileNotFoundError("this family splits words by a rule in its tokenizer.json")
            vocab, merges = str(folder / "vocab.json"), str(folder / "merges.txt")
            bpe = ByteLevelBPETokenizer(vocab, merges, settings.get("add_prefix_space", False))
            tokenizer = Tokenizer.from_str(bpe.to_str())
        elif (folder / "vocab.txt").exists():
            wordpiece = BertWordPieceTokenizer(
                str(folder / "vocab.txt"),
                lowercase=settings.get("do_lower_case", True),
                strip_accents=settings.get("strip_accents"),
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            )
            tokenizer = Tokenizer.from_str(wordpiece.to_str())
        else:
            raise FileNotFoundError("no tokenizer.json, vocab.json with merges.txt, or vocab.txt")

        added = {n: {"content": t} for t, n in hub.read_json(folder / "added_tokens.json").items()}
        added |= {int(n): token for n, token in settings.get("added_tokens_decoder", {}).items()}
        for number, token in sorted(added.items()):
            if number not in tokenizer.get_added_tokens_decoder():
                tokenizer.add_tokens(
                    [AddedToken(token["content"], special=token.get("special", False))]
                )
        for key in ("bos_token", "eos_token"):  # GPT-2 names these only by id, in its config
            names = [tokenizer.id_to_token(i) for i in self.configured_ids(f"{key}_id") if i >= 0]
            if names and names[0] is not None:
                self.special.setdefault(key, names[0])
        marked = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
        known = [t for t in self.special.values() if tokenizer.token_to_id(t) is not None]
        tokenizer.add_special_tokens([token for token in known if token not in marked])

        if not current and "bos_token" in self.special:  # the old files don't say what is added
            bos, eos = (
                (self.special[key], tokenizer.token_to_id(self.special[key]))
                for key in ("bos_token", "eos_token")
            )
            if self.config.get("model_type") == "roberta":
                tokenizer.post_processor = processors.RobertaProcessing(eos, bos)
            elif settings.get("add_bos_token"):
                tokenizer.post_processor = processors.TemplateProcessing(
                    single=f"{bos[0]} $A", special_tokens=[bos]
                )
        return tokenizer

    def write(self, folder: Path, template: str | None, pad: str | None) -> None:
        """Write the current form, and the files that only other tools read."""
        settings = self.settings | self.special
        if pad != self.special.get("pad_token"):
            settings["pad_token"] = pad
        settings.pop("auto_map", None)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        hub.write_json(folder / "tokenizer_config.json", settings)
        if template is not None:
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        for name, content in self.passed_on.items():
            (folder / name).write_bytes(content)


def variant(tokenizer: Tokenizer, escape: str, continuing: bool) -> Tokenizer:
    """A copy that deletes `escape` after it has looked for special tokens.

    If `continuing`, it also doesn't put a space before its text, as SentencePiece's kind do.
    """

    def edit(node: Json) -> Json:
        if node.get("special") is True:
            return node | {"normalized": False}
        if continuing and node.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        if continuing and node.get("type") == "Metaspace":
            node.pop("add_prefix_space", None)
            return node | {"prepend_scheme": "never"}
        if continuing and node.get("type") == "ByteLevel":
            return node | {"add_prefix_space": False}
        return node

    spec = json.loads(tokenizer.to_str(), object_hook=edit)
    steps = [{"type": "Replace", "pattern": {"String": escape}, "content": ""}, spec["normalizer"]]
    spec["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    return Tokenizer.from_str(json.dumps(spec))
