"""Filling in page.html. Jinja escapes every value, and the page may load and run nothing."""

import json
from base64 import b64encode
from importlib.resources import files
from typing import Any

from jinja2 import Environment

from minirlhf.commands.report.charts import colour, draw_all
from minirlhf.commands.report.runs import RunLog
from minirlhf.common import comparison
from minirlhf.common.console import printable
from minirlhf.tokenizer.messages import plain_text

NOT_SETTINGS = ("out", "resume", "directory", "finished", "versions", "choices", "fingerprints")
HEADLINES = ("reward", "kl", "accuracy", "loss")


def render(runs: list[RunLog]) -> str:
    names = dict.fromkeys(n for run in runs for n in run.settings if n not in NOT_SETTINGS)
    settings = {name: [_text(run.settings.get(name)) for run in runs] for name in names}
    jinja = Environment(autoescape=True, finalize=_shown, trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    return template.render(
        runs=runs,
        colour=colour,
        headline=_headline,
        plain_text=plain_text,
        comparison=comparison,
        charts=[(chart, b64encode(svg).decode()) for chart, svg in draw_all(runs)],
        differing={name: values for name, values in settings.items() if len(set(values)) > 1},
        common={name: values[0] for name, values in settings.items() if len(set(values)) == 1},
    )


def _shown(value: Any) -> str:
    return printable(f"{value:+.2f}" if isinstance(value, float) else str(value))


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value)) or "-"
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)


def _headline(run: RunLog) -> str:
    """The last held-out figures or, with none yet, the last step's."""
    prefix = "eval_" if run.curve("eval_loss") or run.curve("eval_reward") else ""
    names = HEADLINES[:2] if run.online else HEADLINES[2:]
    last = {name: run.curve(prefix + name)[-1:] for name in names}
    return ", ".join(f"{prefix}{name} {point[0][1]:.3g}" for name, point in last.items() if point)
