"""Text and conversations -> ids, in the same way for every stage.

A prompt is encoded alone, as for generation, so no token straddles its end. A response is encoded
as a continuation, and ends with one stop token. Special tokens typed into a message, or into a
response that is being scored, stay plain text: nobody can forge the end of a turn.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from minirlhf.common.console import UserError
from minirlhf.tokenizer.chat import FALLBACK_TEMPLATE, ChatTemplate, Messages, Prompt, shared_length
from minirlhf.tokenizer.files import TokenizerFiles, variant

ESCAPE = "\ufdd0"  # a non-character: put inside a special token's text, it hides the token
AT_ONCE = 2**18  # characters that are encoded together, at some 130 bytes of memory each
# A stretch that ends where no token goes on: after a word, or after a line.
_PIECE = re.compile(
    rf".{{{AT_ONCE // 4},{AT_ONCE}}}?(?:\w(?= \w)|\S\n(?=\S))|.{{1,{AT_ONCE}}}", re.S
)


def in_batches(texts: Sequence[str]) -> Iterator[slice]:
    """Runs of the texts that are small enough to encode together."""
    start = size = 0
    for end, text in enumerate(texts, start=1):
        size += len(text)
        if size >= AT_ONCE or end == len(texts):
            yield slice(start, end)
            start, size = end, 0


class Tokenizer:
    continues = True  # a response goes on from its prompt, in the same sequence

    def __init__(self, folder: Path, context: int) -> None:
        self.context = context  # the most tokens that the model can read
        self.files = files = TokenizerFiles(folder)
        base = files.tokenizer
        self.opening = variant(base, ESCAPE, continuing=False)
        self.special = {
            n: t.content for n, t in base.get_added_tokens_decoder().items() if t.special
        }
        longest_first = sorted(self.special.values(), key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        # An ordinary token, to see what the tokenizer puts before a text and between two tokens.
        self._anchor = next(n for n in range(base.get_vocab_size()) if base.decode([n]).strip())
        probe = base.encode(base.decode([self._anchor]))
        self.leading: list[int] = probe.ids[: probe.sequence_ids.index(0)]

        fallback = "{{ bos_token }}" * bool(self.leading) + FALLBACK_TEMPLATE
        special: dict[str, Any] = {"bos_token": self.show(self.leading)} | files.special
        self.template = ChatTemplate(files.template or fallback, special)
        self.uses_template = files.template is not None  # so the fallback is saved once used

        before = after = ""  # what the template puts around an answer
        with suppress(UserError):  # a broken template matters only to those who use it
            answer = self.template.answer([{"role": "user", "content": "?"}], "!")
            before, _, after = answer.rpartition("!")
        self._before_answer = before
        # A base model may not list its template's end of turn among its stop ids.
        ends = [files.special.get("eos_token", ""), *self._special_text.findall(after)[:1]]
        stops = [*map(base.token_to_id, ends), *files.configured_ids("eos_token_id")]
        known = range(base.get_vocab_size())
        self.stop_ids: list[int] = [n for n in dict.fromkeys(stops) if n is not None and n in known]

    @cached_property
    def continuing(self) -> tokenizers.Tokenizer:
        return variant(self.files.tokenizer, ESCAPE, continuing=True)

    @property
    def eos(self) -> int:
        if not self.stop_ids:
            raise UserError("the model names no EOS token: set eos_token_id in its config.json")
        return self.stop_ids[0]

    def escape(self, text: str) -> str:
        """Make any special tokens in the text encode as ordinary characters."""
        return self._special_text.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)

    def prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        texts = [p if isinstance(p, str) else self._render(p, cue=True) for p in prompts]
        encoded = []
        for prompt, ids in zip(prompts, self._encode(self.opening, texts), strict=True):
            if isinstance(prompt, str) and ids[: len(self.leading)] != self.leading:
                ids = self.leading + ids  # a template writes its own
            # A first token needs something before it to be predicted from.
            encoded.append(ids or self.files.configured_ids("bos_token_id")[:1] or [self.eos])
        return encoded

    def responses(
        self, prompts: Sequence[Prompt], responses: Sequence[str], scored: bool = False
    ) -> list[list[int]]:
        """Each response's ids, with its stop token. `scored` is for a reward model's input."""
        texts = []
        for prompt, text in zip(prompts, responses, strict=True):
            if not isinstance(prompt, str):
                text = self.template.answer(self._escaped(prompt), self.escape(text))
                if text.startswith(self._before_answer + "<think>"):  # cut off while thinking
                    text = re.sub(r"^<think>\s*</think>\s*", "", text)
            elif scored:
                text = self.escape(text.removesuffix(self.special.get(self.eos, "")))
            texts.append(text)
        encoded = []
        for prompt, ids in zip(prompts, self._encode(self.continuing, texts), strict=True):
            if isinstance(prompt, str):
                ended = bool(ids) and ids[-1] in self.stop_ids
            elif (ended := bool(stop := self._after_stop(ids))) and not scored:
                # A policy stops there. A reward model reads any newline that its template adds,
                # as it does in transformers.
                ids = ids[:stop]
            encoded.append(ids if ended else [*ids, self.eos])
        return encoded

    def as_text(self, prompt: Prompt, response: str) -> tuple[str, str]:
        """The prompt, and the prompt with its response, for a reader that encodes them itself."""
        if isinstance(prompt, str):
            return prompt, prompt + self.escape(response)
        whole = [*prompt, {"role": "assistant", "content": response}]
        return self._render(prompt, cue=True), self._render(whole, cue=False)

    def document(self, text: str) -> Sequence[int]:
        """Plain text of any length, with one EOS. It is encoded in pieces, to bound the memory."""
        pieces = (match[0] for match in _PIECE.finditer(text))
        ids = array("i", self.prompts([next(pieces, "")])[0])
        for piece in pieces:
            ids.extend(self._encode(self.continuing, [piece])[0])
        if len(ids) > 1 and ids[-1] in self.stop_ids:
            ids.pop()
        ids.append(self.eos)
        return ids

    def conversation(self, messages: Messages) -> tuple[list[int], list[int], list[bool]]:
        """The prompt of the first answer, all that follows it, and which of that is answers."""
        *history, last = messages
        self.uses_template = True
        first, *rest = self.template.pieces(self._escaped(history), self._before_answer)
        ids: list[int] = []
        trained: list[bool] = []
        for answer, between in zip(rest[::2], rest[1::2], strict=True):
            # Cut at the end of the turn: what follows a special token is encoded as in a prompt.
            cut = end.start() if (end := self._special_text.search(between)) else len(between)
            ahead, alone = self._encode(self.continuing, [answer + between[:cut], answer])
            stretch = ahead + self._encode(self.opening, [between[cut:]])[0]
            length = self._after_stop(stretch[: len(ahead) + 1]) or len(alone)
            ids += stretch
            trained += [i < length for i in range(len(stretch))]
        (final,) = self.responses([history], [last["content"]])
        return self._encode(self.opening, [first])[0], ids + final, trained + [True] * len(final)

    def decode(self, response: Sequence[int], prompt: Prompt = "") -> str:
        """The text that a response adds to its prompt, or its message, without special tokens."""
        decode = self.files.tokenizer.decode
        ids = [self._anchor, *(n for n in response if n not in self.stop_ids)]
        text, anchor = decode(ids), decode(ids[:1])  # alone, it might lose its leading space
        added: str = text[shared_length(text, anchor) :]
        return added if isinstance(prompt, str) else added.removeprefix(self._before_answer)

    def show(self, ids: Sequence[int]) -> str:
        return str(self.files.tokenizer.decode(list(ids), skip_special_tokens=False))

    def save(self, folder: Path, own_pad: bool = False, pad: str | None = None) -> int | None:
        """Returns the pad token's id. `own_pad` makes sure of one that is not a stop token."""
        now = self.files.tokenizer.token_to_id(self.files.special.get("pad_token", ""))
        if own_pad and (now is None or now in self.stop_ids):
            pad = "<|pad|>"
        return self.files.write(folder, self.template.source if self.uses_template else None, pad)

    def generation_config(self) -> dict[str, Any]:
        """The starting model's, but with every id that we stop on."""
        kept = {k: v for k, v in self.files.generation.items() if k != "_from_model_config"}
        return kept | {"eos_token_id": self.stop_ids if len(self.stop_ids) > 1 else self.eos}

    def _escaped(self, messages: Messages) -> Messages:
        return [{key: self.escape(text) for key, text in message.items()} for message in messages]

    def _render(self, messages: Messages, cue: bool) -> str:
        self.uses_template = True
        return self.template.render(self._escaped(messages), cue)

    def _after_stop(self, ids: Sequence[int]) -> int:
        """The length up to and including the first stop token, or 0 if there is none."""
        return next((i + 1 for i, n in enumerate(ids) if n in self.stop_ids), 0)

    def _encode(self, tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
        try:
            encoded = [
                encoding.ids
                for some in in_batches(texts)
                for encoding in tokenizer.encode_batch_fast(texts[some], add_special_tokens=False)
            ]
        except Exception as error:  # tokenizers raises plain Exceptions
            raise UserError(f"the model's tokenizer can't encode some text: {error}") from None
        top = max(map(max, filter(None, encoded)), default=0)
        if top >= self.files.config.get("vocab_size", top + 1):
            raise UserError(f"the token {self.show([top])!r} is not in the model's vocabulary")
        return encoded
