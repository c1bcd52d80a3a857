"""Finding a row's fields under their many names, and checking what they hold."""

from collections.abc import Sequence
from typing import Any

from minirlhf.common.console import UserError
from minirlhf.tokenizer.chat import Messages

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "observation": "tool",
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "bot"], "assistant"),
}
ALIASES = {
    "response": "completion",
    "output": "completion",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
    "conversations": "messages",
    "conversation": "messages",
    "context": "input",
}
LONGEST_TEXT = 2**20  # characters in a prompt, response or message; a document has no limit
PROMPT_KEYS = ("prompt", "messages", "instruction")
KEYS = (*PROMPT_KEYS, "input", "system", "text", "completion", "chosen", "rejected")


class BadField(Exception):
    pass


class Unusable(Exception):
    """A well-formed row that can't be trained on. It is dropped and counted."""


class Fields:
    """A row whose keys are found in any case, and under their other names."""

    def __init__(self, row: dict[str, Any], renames: dict[str, str]) -> None:
        self.row = row
        lower: dict[str, str] = {}
        for key in row:
            if lower.setdefault(name := key.strip().lower(), key) != key and name in KEYS:
                raise BadField(f'both "{lower[name]}" and "{key}" are here: keep one')
        for ours, theirs in renames.items():
            if theirs and theirs not in lower:
                raise BadField(f"--columns {ours}={theirs}, but the keys are {', '.join(row)}")
        rest = {k: key for k, key in lower.items() if k not in renames.values()}
        if any(map(renames.get, PROMPT_KEYS)):  # the user has said where the prompt is
            rest = {k: key for k, key in rest.items() if ALIASES.get(k, k) not in PROMPT_KEYS}
        self.names = {ALIASES[k]: key for k, key in rest.items() if k in ALIASES} | rest
        self.names = {ours: key for ours, key in self.names.items() if ours not in renames}
        self.names |= {ours: lower[theirs] for ours, theirs in renames.items() if theirs}

    def get(self, key: str) -> Any:
        return self.row[self.names[key]] if key in self.names else None

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def missing(self, key: str) -> BadField:
        if key in self.names:
            return BadField(f'"{self.names[key]}" is null')
        return BadField(
            f'there is no "{key}" among the keys {", ".join(self.row)[:200]}. '
            f"If it has another name, give --columns {key}=NAME"
        )

    def require(self, key: str) -> Any:
        if key not in self:
            raise self.missing(key)
        return self.get(key)

    def text(self, key: str, longest: float = LONGEST_TEXT) -> str:
        return check_text(self.require(key), self.names[key], longest)

    def messages(self, key: str) -> Messages:
        return check_messages(self.require(key), self.names[key])

    def others(self, *used: str) -> dict[str, Any]:
        taken = {self.names.get(key) for key in used}
        return {key: value for key, value in self.row.items() if key not in taken}


def read_renames(columns: Sequence[str]) -> dict[str, str]:
    renames = {}
    for word in (word for words in columns for word in words.split(",")):
        ours, equals, theirs = (part.strip().lower() for part in word.partition("="))
        if ALIASES.get(ours, ours) not in KEYS or not equals:
            raise UserError(f"--columns {word}: write KEY=NAME, KEY being one of {', '.join(KEYS)}")
        renames[ALIASES.get(ours, ours)] = theirs
    return renames


def check_text(value: Any, key: str, longest: float = LONGEST_TEXT) -> str:
    if not isinstance(value, str):
        raise BadField(f'"{key}" must be text, not {repr(value)[:60]}')
    if len(value) > longest:
        raise BadField(f'"{key}" has {len(value):,} characters, and may have at most {longest:,}')
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadField(f'"{key}" holds half of a surrogate pair, which is no character') from None
    return value


def check_messages(value: Any, key: str) -> Messages:
    entries = [value] if isinstance(value, dict) else value
    if not (isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries)):
        raise BadField(f'"{key}" must be text or a list of messages, not {repr(value)[:60]}')
    messages = []
    for entry in entries:
        entry = {name.lower(): part for name, part in entry.items()}
        role = check_text(entry.get("role", entry.get("from")), f"{key}.role").lower()
        if entry.get("tool_calls") or role == "function_call" or entry.get("reasoning_content"):
            raise Unusable("tool calls and reasoning are read only as part of a message's text")
        if entry.get("weight") == 0:
            raise Unusable("a message has weight 0, and all answers are trained on")
        if role not in ROLES:
            raise BadField(f'"{key}" has the role "{role}": use system, user, assistant or tool')
        content = entry.get("content", entry.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(
                check_text(part.get("text"), f"{key}.content.text") for part in content
            )
        messages.append({"role": ROLES[role], "content": check_text(content, f"{key}.content")})
    if sum(len(message["content"]) for message in messages) > LONGEST_TEXT:
        raise BadField(f'"{key}" may have at most {LONGEST_TEXT:,} characters in all')
    return messages
