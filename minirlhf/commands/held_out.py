"""The prompts that a run held out, found again from its config.json."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import fields
from typing import Any

from minirlhf.common import previous
from minirlhf.common.console import UserError, say
from minirlhf.common.settings import RolloutSettings, TrainSettings
from minirlhf.data.dataset import HELD_OUT_ROWS, load_queries, load_rows
from minirlhf.data.encode import keys_of
from minirlhf.data.records import Record, read_records
from minirlhf.pretrained import load_tokenizer
from minirlhf.run.identity import fingerprint

PATHS = ("model", "data", "eval_data", "chat_template", "reward", "reward_tokenizer")


def stored_flags(folder: str) -> dict[str, Any]:
    """The run's settings, with its paths as they must be typed here."""
    stored = previous.read_config(folder)
    return stored | {k: previous.located(stored[k], stored, folder) for k in PATHS if k in stored}


def held_out_prompts(folder: str, columns: Sequence[str] = ()) -> list[Record]:
    if not (stored := stored_flags(folder)):
        raise UserError(f"{folder} is not a run's folder")
    stored["columns"] = list(columns) or stored["columns"]
    for name in ("data", "eval_data"):
        if fingerprint("files", stored[name]) != stored["fingerprints"][name]:
            raise UserError(
                f"{', '.join(stored[name])} has changed since {folder} was trained, so what it "
                "held out is no longer known: give --data"
            )
    with redirect_stderr(io.StringIO()):  # which would tell of training
        records = _sampled(stored) if "max_new_tokens" in stored else _given(stored)
    if not records:
        raise UserError(f"{folder} held out no prompts: give --data, with some that it never saw")
    say(f"Using the {len(records):,} prompts that {folder} was evaluated on.")
    return records


def _settings(kind: Any, stored: dict[str, Any]) -> Any:
    names = {spec.name for spec in fields(kind)} & stored.keys()
    return kind(**{name: stored[name] for name in names} | {"resume": False})


def _sampled(stored: dict[str, Any]) -> list[Record]:
    """PPO's and GRPO's."""
    data = load_queries(_settings(RolloutSettings, stored), load_tokenizer(stored["model"]))
    return [query.record for query in data.held_out]


def _given(stored: dict[str, Any]) -> list[Record]:
    """SFT's and DPO's: the prompts of held-out rows, but for those that training rows had too."""
    cfg, notes = _settings(TrainSettings, stored), Counter[str]()
    records = list(read_records(cfg.eval_data or cfg.data, "prompt", cfg.columns, notes, cfg.chat))
    if cfg.eval_data:
        return records[:HELD_OUT_ROWS]
    need: Any = "pair" if "beta" in stored else "completion"
    data: Any = load_rows(cfg, load_tokenizer(cfg.model), need)
    unseen = {key[1] for key in data.items.keys} - {data.items.keys[n][1] for n in data.train}
    return [record for record in records if keys_of(record)[1] in unseen][:HELD_OUT_ROWS]
