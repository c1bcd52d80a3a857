"""Conversations -> text, through a model's chat template. Templates run in Jinja's sandbox."""

import json
import re
from bisect import bisect_left
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minirlhf.common.console import UserError

Messages = list[dict[str, str]]  # each has a "role" and a "content"
Prompt = str | Messages

HOLE = "\ufdd1"  # a non-character that stands in for an answer, to find where a template puts it

# For a model with no template of its own: HH-RLHF's layout, with EOS after the last answer.
FALLBACK_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '\\n\\n' + ('Human' if message.role == 'user' else message.role | capitalize) + ':' }}"
    "{{ ' ' + message.content if message.content else '' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}"
    "{% elif messages[-1].role == 'assistant' %}{{ eos_token }}{% endif %}"
)


def plain_text(prompt: Prompt) -> str:
    """A prompt for readers that take no messages: a lone question as it is, else a transcript."""
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return prompt[0]["content"]
    return "\n\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in prompt)


def as_messages(prompt: Prompt) -> Messages:
    """A copy of the conversation. A plain prompt is a user's message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else deepcopy(prompt)


def shared_length(a: str, b: str) -> int:
    """How many characters the two texts have in common from their start."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda n: a[: n + 1] != b[: n + 1])


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        self.source, self.variables = source, variables

    @cached_property
    def _template(self) -> Template:
        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        def to_json(value: Any, **options: Any) -> str:
            return json.dumps(value, **{"ensure_ascii": False, **options})

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = to_json
        jinja.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        # transformers' {% generation %} blocks only mark text, so they become plain blocks.
        return jinja.from_string(re.sub(r"({%-?\s*(?:end)?)generation\b", r"\1with", self.source))

    def render(self, messages: Messages, cue: bool) -> str:
        """With `cue`, the text ends where the assistant's next answer would begin."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=cue, tools=None, **self.variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"the model's chat template failed: {error}") from None

    def answer(self, messages: Messages, content: str) -> str:
        """The text that follows the cue when the assistant says `content`."""
        prompt = self.render(messages, cue=True)
        whole = self.render([*messages, {"role": "assistant", "content": content}], cue=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # This template writes the prompt differently once it is answered, as Mistral's does.
        frame = self.render([*messages, {"role": "assistant", "content": HOLE}], cue=False)
        head, _, tail = frame.rpartition(HOLE)
        space = " " * (head.endswith(" ") and not prompt.endswith(" "))
        return space + (whole[len(head) :] if whole.startswith(head) else content + tail)

    def pieces(self, messages: Messages, separator: str) -> list[str]:
        """The text with its cue, cut into: the first prompt, an answer, what follows, an answer...

        `separator` is what the template puts between a cue and an answer, whose part it is.
        """
        whole = self.render(messages, cue=True)
        hollow = [m | {"content": HOLE} if m["role"] == "assistant" else m for m in messages]
        hollow[0] = messages[0]  # a greeting answers nothing
        *frames, last = self.render(hollow, cue=True).split(HOLE)
        pieces, at = [], 0
        for frame in [*(frame.removesuffix(separator) for frame in frames), last]:
            if (start := whole.find(frame, at)) < 0:
                raise UserError("the model's chat template hides where its answers are")
            pieces += [whole[at:start], frame]
            at = start + len(frame)
        return pieces[1:]
