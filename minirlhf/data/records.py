"""Rows of every common shape -> one kind of record."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from minirlhf.common.console import UserError
from minirlhf.data.fields import (
    PROMPT_KEYS,
    BadField,
    Fields,
    Unusable,
    check_messages,
    check_text,
    read_renames,
)
from minirlhf.data.files import read_rows
from minirlhf.tokenizer.chat import Messages, Prompt, as_messages, shared_length

# What the reader wants of each row. "any" is a pair if the row has one, and else a completion.
Need = Literal["prompt", "completion", "pair", "any"]

MARKER = "\n\nAssistant:"
EMPTY = "the row is empty"


@dataclass
class Record:
    prompt: Prompt
    responses: tuple[str, ...] = ()  # none, a completion, or (chosen, rejected)
    finished: tuple[bool, ...] = ()  # False for a response that the row marks as cut off
    columns: dict[str, Any] = field(default_factory=dict)  # the fields that are not the prompt
    document: bool = False  # plain text to model: there is no prompt, and it is the one response
    where: str = "--prompt"  # the file and line

    @property
    def opening(self) -> str:
        """The first thing asked. Rows that are turns of one conversation have it in common."""
        if isinstance(self.prompt, str):
            return self.prompt.partition(MARKER)[0]
        return next((m["content"] for m in self.prompt if m["role"] == "user"), "")

    def as_chat(self) -> "Record":
        """A plain prompt becomes a user's message."""
        if not self.document:
            self.prompt = as_messages(self.prompt)
        return self


def read_records(
    files: Sequence[str],
    need: Need,
    columns: Sequence[str] = (),
    notes: Counter[str] | None = None,
    chat: bool = False,
) -> Iterator[Record]:
    """`columns` are words like prompt=question. `notes` counts the rows that were dropped."""
    renames = read_renames(columns)
    for name in files:
        empty = True
        for where, row in read_rows(name, whole_text=need == "completion"):
            empty = False
            try:
                record = to_record(row, need, renames)
                record.where = where
                yield record.as_chat() if chat else record
            except BadField as error:
                raise UserError(f"{where}: {error}") from None
            except Unusable as reason:
                if notes is not None:
                    notes[f"dropped: {reason}"] += 1
                elif str(reason) != EMPTY:
                    raise UserError(f"{where}: {reason}") from None
        if empty:
            raise UserError(f"{name} has no rows")


def to_record(row: dict[str, Any], need: Need, renames: dict[str, str] | None = None) -> Record:
    blank = all(value in (None, "") for value in row.values())
    if blank and need != "any":
        raise Unusable(EMPTY)
    if not row:
        return Record("", ("",), (True,))
    fields = Fields(row, renames or {})
    pair = need == "pair" or (need == "any" and "rejected" in fields)
    if blank and pair:  # a lone response is still scored, so that scores line up with rows
        raise Unusable(EMPTY)
    keys = (
        ["chosen", "rejected"] if pair else [k for k in ("completion", "chosen") if k in fields][:1]
    )
    prompt = _prompt(fields)

    if prompt is None and "text" in fields and not keys:
        text = fields.text("text", math.inf) if need == "completion" else fields.text("text")
        if need == "prompt":
            return Record(text, columns=fields.others("text"))
        return Record("", (text,), (True,), fields.others("text"), document=True)

    responses: list[str] = []
    if isinstance(prompt, list) and need != "prompt" and not keys:
        answers = [n for n, message in enumerate(prompt) if n and message["role"] == "assistant"]
        if not answers:
            raise Unusable("the conversation has no answer")
        prompt = prompt[: answers[-1] + 1]  # a last question that nobody answered teaches nothing
    if isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt, responses = prompt[:-1], [prompt[-1]["content"]]
    if need == "prompt" and prompt is not None and not isinstance(fields.get("chosen"), list):
        pass  # the responses don't matter, and tell nothing of the prompt
    elif keys and not all(isinstance(fields.require(key), str) for key in keys):
        prompt, responses = _split_conversations(prompt, fields, keys)
    elif prompt is None:
        prompt, responses = _split_transcripts(fields, keys)
    elif keys:
        responses = [fields.text(key) for key in keys]
    elif not responses:
        raise fields.missing("completion")

    if need == "prompt":
        return Record(prompt, columns=fields.others(*PROMPT_KEYS))
    marks = [f"{key}_finished" for key in keys] if "chosen" in keys else ["finished"]
    finished = [str(fields.get(mark)).lower() not in ("false", "0") for mark in marks]
    responses = responses[: len(marks)]
    others = fields.others(*PROMPT_KEYS, *keys)
    return Record(prompt, tuple(responses), tuple(finished), others)


def _prompt(fields: Fields) -> Prompt | None:
    given = fields.get("input")
    if isinstance(given, dict):  # OpenAI's DPO shape
        return check_messages(given.get("messages"), "input.messages")
    if fields.get("messages"):
        messages = fields.messages("messages")
    elif "instruction" in fields and "prompt" not in fields:
        messages = []
        history = fields.get("history") or []
        for turn in history if isinstance(history, list) else [history]:
            if not isinstance(turn, list) or len(turn) != 2:
                raise BadField('"history" must be a list of [question, answer]')
            for role, text in zip(("user", "assistant"), turn, strict=True):
                messages.append({"role": role, "content": check_text(text, "history")})
        parts = [fields.text("instruction"), fields.text("input") if given else ""]
        messages.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
    elif isinstance(fields.get("prompt"), list):
        messages = fields.messages("prompt")
    elif "prompt" not in fields:
        return None
    elif isinstance(fields.get("chosen") or fields.get("completion"), list | dict):
        messages = [{"role": "user", "content": fields.text("prompt")}]
    else:
        name = fields.names["prompt"]
        for key in ["system"] + ["input"] * (name.lower() == "instruction"):
            if fields.get(key):
                raise BadField(
                    f'a plain prompt has no place for "{fields.names[key]}". Give --columns '
                    f"instruction={name} to use it in a conversation, or {key}= to leave it out"
                )
        return fields.text("prompt")
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": fields.text("system")})
    return messages


def _split_conversations(
    prompt: Prompt | None, fields: Fields, keys: list[str]
) -> tuple[Messages, list[str]]:
    """Each response is a list of messages, which may or may not repeat the prompt."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
    prompts, responses = [], []
    for key in keys:
        *before, last = fields.messages(key)
        if last["role"] != "assistant":
            raise BadField(f'"{key}" must end with a message from the assistant')
        whole = before and before[0]["role"] != "assistant"
        if whole and given and given[0]["role"] == "system" and before[0]["role"] != "system":
            before = given[:1] + before
        prompts.append(before if whole else given + before)
        responses.append(last["content"])
    if not prompts[0]:
        raise fields.missing("prompt")
    if prompts[0] != prompts[-1]:
        raise Unusable("the two conversations differ before their last message")
    return prompts[0], responses


def _split_transcripts(fields: Fields, keys: list[str]) -> tuple[str, list[str]]:
    """HH-RLHF. A response may itself hold the marker, so look only in what both texts share."""
    texts = [
        fields.text(key) for key in dict.fromkeys([*keys, "chosen", "rejected"]) if key in fields
    ]
    shared = min((shared_length(texts[0], text) for text in texts), default=0)
    start = texts[0].rfind(MARKER, 0, shared) if texts else -1
    if start < 0:
        raise fields.missing("prompt")
    end = start + len(MARKER)
    return texts[0][:end], [text[end:] for text in texts]
