"""Text and conversations -> ids, in the same way for every stage.

A plain prompt is encoded alone, as for generation, so no token straddles its end. A conversation
has the ids of its template's whole text. A response ends with one stop token.

The special tokens that mark turns stay plain text where they are typed into a message, or into a
response that is being scored: nobody can forge the end of a turn. The others are ordinary.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from minirlhf.common import hub
from minirlhf.common.console import UserError
from minirlhf.tokenizer.chat import FALLBACK_TEMPLATE, ChatTemplate
from minirlhf.tokenizer.exchanges import (
    Encoded,
    Exchange,
    Written,
    has_read,
    trained_tokens,
    with_marks,
)
from minirlhf.tokenizer.files import TokenizerFiles, variant
from minirlhf.tokenizer.messages import Prompt, Response, is_open, plain_text
from minirlhf.tokenizer.turns import shared_length
from minirlhf.tokenizer.writer import MARKS, Writer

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


def _hidden(token: re.Match[str]) -> str:
    return token[0][0] + ESCAPE + token[0][1:]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Tokenizer:
    continues = True  # a response goes on from its prompt, in the same sequence

    def __init__(self, folder: Path, context: int, name: str = "") -> None:
        self.context = context  # the most tokens that the model can read
        self.files = files = TokenizerFiles(folder)
        base = files.tokenizer
        self.opening = variant(base, ESCAPE, continuing=False)
        self.special = {
            n: t.content for n, t in base.get_added_tokens_decoder().items() if t.special
        }
        self._specials = _any_of(self.special.values())
        # An ordinary token, to see what the tokenizer puts before a text and between two tokens.
        size = base.get_vocab_size()
        self._anchor = next(n for n in range(size) if base.decode([n]).strip())
        probe = base.encode(base.decode([self._anchor]))
        self.leading: list[int] = probe.ids[: probe.sequence_ids.index(0)]
        self._unknown = set(range(files.config.get("vocab_size", size), size))
        self.stop_texts: list[str] = []  # a sampled response also ends at any of these
        self._use_template(files.template, name or str(folder))

    def suit(self, template: str | None, stop: Sequence[str] = ()) -> None:
        """Apply --chat-template and --stop."""
        try:
            if template:
                self._use_template(hub.data_file(template).read_text("utf-8-sig"), template)
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"--chat-template {template} can't be read: {error}") from None
        if "" in stop:
            raise UserError(
                "--stop was given an empty text, which would end every response at once"
            )
        # A shell leaves \n as two characters, which may also be meant, as in \neq.
        self.stop_texts = [form for text in stop for form in (text, text.replace("\\n", "\n"))]

    def _use_template(self, source: str | None, name: str) -> None:
        files, base = self.files, self.files.tokenizer
        files.template = source
        self.uses_template = source is not None  # so the fallback is saved once used
        fallback = "{{ bos_token }}" * bool(self.leading) + FALLBACK_TEMPLATE
        named: dict[str, Any] = {"bos_token": self.show(self.leading)} | files.special
        self.template = template = ChatTemplate(source or fallback, named, name)

        # A base model may not list its template's end of turn among its stop ids.
        turn_ends = self._specials.findall(template.after_answer)
        ends = [files.special.get("eos_token", ""), *turn_ends[:1]]
        stops = [*map(base.token_to_id, ends), *files.configured_ids("eos_token_id")]
        known = range(base.get_vocab_size())
        self.stop_ids: list[int] = [n for n in dict.fromkeys(stops) if n is not None and n in known]
        self._stop_tokens = tuple(self.special[n] for n in self.stop_ids if n in self.special)
        template.stop = _any_of(self._stop_tokens)
        self._find_marks()
        self.writer = Writer(template, self.escape)

    def _find_marks(self) -> None:
        """The special tokens that mark a turn, or the start or end of a text."""
        base, template = self.files.tokenizer, self.template
        roles = "bos", "eos", "pad", "cls", "sep", "unk"
        texts = {self.files.special.get(f"{role}_token") for role in roles}
        texts |= {getattr(base.model, "unk_token", None), *base.encode("").tokens}
        texts |= {*self._stop_tokens, *self._specials.findall(template.frames)}
        texts -= {template.opening, template.closing}
        added = base.get_added_tokens_decoder()
        marks = {n: added[n] for n, text in self.special.items() if text in texts}
        self._marks = _any_of(token.content for token in marks.values())
        self._cuttable = _any_of(
            t.content for t in marks.values() if not (t.lstrip or t.single_word)
        )
        self._silent = {*self.stop_ids, *marks}

    @cached_property
    def continuing(self) -> tokenizers.Tokenizer:
        return variant(self.files.tokenizer, ESCAPE, continuing=True)

    @property
    def eos(self) -> int:
        if not self.stop_ids:
            raise UserError("the model names no EOS token: set eos_token_id in its config.json")
        return self.stop_ids[0]

    def escape(self, text: str, every: bool = False) -> str:
        """Make any marks of a turn in the text, or `every` special token, encode as characters."""
        text = text if text.isascii() else MARKS.sub("", text)
        return (self._specials if every else self._marks).sub(_hidden, text)

    def prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        self.uses_template |= not all(isinstance(prompt, str) for prompt in prompts)
        texts = [p if isinstance(p, str) else self.writer.prompt(p) for p in prompts]
        return list(map(self._opened, prompts, self._encode(self.opening, texts), strict=True))

    def responses(
        self, prompts: Sequence[Prompt], responses: Sequence[Response], scored: bool = False
    ) -> list[list[int]]:
        """Each response's ids, with its stop token. `scored` is for a reward model's input."""
        exchanges = [Exchange(p, [r]) for p, r in zip(prompts, responses, strict=True)]
        return [row.responses[0] for row in self.exchanges(exchanges, scored)]

    def exchanges(self, exchanges: Sequence[Exchange], scored: bool = False) -> list[Encoded]:
        """Each prompt's ids, which its responses share, and theirs."""
        written = [self._written(exchange, scored) for exchange in exchanges]
        heads = self._encode(self.opening, [text.head for text in written])
        encodings = {}
        for afresh in {text.afresh for text in written}:
            rests = [rest for text in written if text.afresh == afresh for rest in text.rests]
            encoder = self.opening if afresh else self.continuing
            offsets = any(map(has_read, rests))
            encodings[afresh] = self._encodings(encoder, list(map("".join, rests)), offsets)
        rows = []
        for (prompt, _, _), head, text in zip(exchanges, heads, written, strict=True):
            own = [(next(encodings[text.afresh]), pieces) for pieces in text.rests]
            responses, marks = [self._ended(prompt, *pair) for pair in own], None
            if any(map(has_read, text.rests)):
                pairs = zip(own, responses, strict=True)
                marks = [trained_tokens(*pair, len(ids)) for pair, ids in pairs]
                head, responses, marks = with_marks(head, responses, marks)
            rows.append(Encoded(self._opened(prompt, head), responses, marks))
        return rows

    def _written(self, exchange: Exchange, scored: bool) -> Written:
        prompt, responses, taught = exchange
        if isinstance(prompt, str):
            return Written(prompt, [["", self._plain(plain_text(r), scored)] for r in responses])
        self.uses_template = True
        each = self.writer.answers(prompt, responses, taught if self.continues else None)
        # A policy stops at its stop token. A reward model reads on, as it does in transformers.
        each = [[*pieces[:-2], pieces[-2] + pieces[-1] * scored] for pieces in each]
        reads = [pieces[0] for pieces in each]
        cut = shared_length(first := min(reads), max(reads))
        # Where transformers gives the ids, a token may straddle the cue. None straddles a mark.
        if afresh := self.continues and self.files.template is not None and not is_open(prompt):
            cut = self._last_mark(first, cut)
        return Written(first[:cut], [[pieces[0][cut:], *pieces[1:]] for pieces in each], afresh)

    def _plain(self, text: str, scored: bool) -> str:
        """A row may have been through a template already, and have its end of turn."""
        stop = ""
        if (trimmed := text.rstrip()).endswith(self._stop_tokens):
            stop = next(filter(trimmed.endswith, self._stop_tokens))
            text = trimmed.removesuffix(stop)
        return (self.escape(text) if scored else text) + stop

    def _ended(self, prompt: Prompt, encoding: tokenizers.Encoding, pieces: list[str]) -> list[int]:
        """A response's ids, with EOS if its last piece has no stop token."""
        ids = self._checked(encoding.ids)
        if isinstance(prompt, str):
            return ids if ids and ids[-1] in self.stop_ids else [*ids, self.eos]
        ended = self.template.stop.search(pieces[-1]) or (
            pieces[-1] and ids[-1:] and ids[-1] in self.stop_ids
        )
        return ids if ended else [*ids, self.eos]

    def _opened(self, prompt: Prompt, ids: list[int]) -> list[int]:
        if isinstance(prompt, str) and ids[: len(self.leading)] != self.leading:
            ids = self.leading + ids  # a template writes its own
        # A first token needs something before it to be predicted from.
        return ids or self.files.configured_ids("bos_token_id")[:1] or [self.eos]

    def as_text(self, prompt: Prompt, response: Response) -> tuple[str, str]:
        """The prompt, and the prompt with its response, for a reader that encodes them itself."""
        if isinstance(prompt, str):
            return prompt, prompt + self.escape(plain_text(response))
        (pieces,) = self.writer.answers(prompt, [response])
        return pieces[0], "".join(pieces)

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

    def decode(self, response: Sequence[int], prompt: Prompt = "") -> str:
        """The text that a response adds to its prompt, or its message, with no marks of a turn.

        It ends before any stop text. A message starts with the thought's tag if the cue opened one.
        """
        text = self._added([n for n in response if n not in self._silent])
        text = _any_of(self.stop_texts).split(text, 1)[0]
        return text if isinstance(prompt, str) else self.writer.message(prompt, text)

    def ended(self, response: Sequence[int]) -> int:
        """The response's length up to the token that completes a stop text, or 0 if it has none."""

        def has_stop(length: int) -> bool:
            text = self._added(response[:length])
            return any(stop in text for stop in self.stop_texts)

        if not (self.stop_texts and has_stop(len(response))):
            return 0
        return bisect_left(range(len(response)), True, key=has_stop)

    def _added(self, ids: Sequence[int]) -> str:
        text, anchor = self.show([self._anchor, *ids]), self.show([self._anchor])
        return text[shared_length(text, anchor) :]  # alone, it might lose its leading space

    def show(self, ids: Sequence[int]) -> str:
        return str(self.files.tokenizer.decode(list(ids), skip_special_tokens=False))

    def save(self, folder: Path, own_pad: bool = False) -> int | None:
        """Returns the pad token's id. With `own_pad` it is no stop token, and may be none."""
        base, pad = self.files.tokenizer, self.files.special.get("pad_token")
        if own_pad and base.token_to_id(pad or "") in (None, *self.stop_ids):
            pad = next(self._spare_tokens(), None)
        self.files.write(folder, self.template.source if self.uses_template else None, pad)
        return base.token_to_id(pad) if pad else None

    def _spare_tokens(self) -> Iterator[str]:
        """Those that can be named the padding with no change to how any text is read.

        After the special ones come those that are spelt with a mark for a space, as no text is.
        """
        base = self.files.tokenizer
        for number in (*self.special, *reversed(range(base.get_vocab_size()))):
            token = base.id_to_token(number) or ""
            unwritten = number in self.special or (len(token) > 2 and token[0] in "Ġ▁")
            if unwritten and number not in self.stop_ids and number not in self._unknown:
                yield token

    def generation_config(self) -> dict[str, Any]:
        """The starting model's, but with every id that we stop on."""
        kept = {k: v for k, v in self.files.generation.items() if k != "_from_model_config"}
        return kept | {"eos_token_id": self.stop_ids if len(self.stop_ids) > 1 else self.eos}

    def _encode(self, tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
        """A text that comes again is encoded once, and so are the turns that all start with."""
        distinct = list(dict.fromkeys(texts))
        first, last = min(distinct, default=""), max(distinct, default="")
        cut = self._last_mark(first, shared_length(first, last)) if distinct[1:] else 0
        parts = [first[:cut], *(text[cut:] for text in distinct)]
        start, *rests = (self._checked(e.ids) for e in self._encodings(tokenizer, parts, False))
        ids = dict(zip(distinct, rests, strict=True))
        return [start + ids[text] for text in texts]

    def _last_mark(self, text: str, end: int) -> int:
        """Where the last mark of a turn near the end starts, or 0. To cut there changes no id."""
        marks = self._cuttable.finditer(text, max(0, end - 200), end)
        return max((mark.start() for mark in marks), default=0)

    def _encodings(
        self, tokenizer: tokenizers.Tokenizer, texts: list[str], offsets: bool
    ) -> Iterator[tokenizers.Encoding]:
        encode = tokenizer.encode_batch if offsets else tokenizer.encode_batch_fast
        for some in in_batches(texts):
            try:
                encodings = encode(texts[some], add_special_tokens=False)
            except Exception as error:  # tokenizers raises plain Exceptions
                raise UserError(f"the model's tokenizer can't encode some text: {error}") from None
            yield from encodings

    def _checked(self, ids: list[int]) -> list[int]:
        if self._unknown and (unknown := self._unknown.intersection(ids)):
            raise UserError(
                f"the token {self.show([min(unknown)])!r} is not in the model's vocabulary"
            )
        return ids
