"""Reading what a run has written so far."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minirlhf.common import hub
from minirlhf.common.console import UserError

Line = dict[str, Any]
# For each stage, a setting that no later one has. A reward model is told by its metrics.
STAGES = {"recipe": "GRPO", "ppo_epochs": "PPO", "beta": "DPO"}
ONLINE = ("PPO", "GRPO")


@dataclass
class RunLog:
    folder: Path
    settings: Line
    metrics: list[Line]
    samples: list[Line]
    events: list[Line]
    comparison: list[Line]

    @classmethod
    def read(cls, folder: Path) -> RunLog:
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl: give a trainer's --out folder")
        names = "metrics", "samples", "events", "comparison"
        logs = (_lines(folder / f"{name}.jsonl") for name in names)
        return cls(folder, hub.read_json(folder / "config.json"), *logs)

    @property
    def stage(self) -> str:
        other = "Reward model" if self.curve("accuracy") else "SFT" if self.metrics else "Starting"
        return next((name for key, name in STAGES.items() if key in self.settings), other)

    @property
    def online(self) -> bool:
        return self.stage in ONLINE

    @property
    def status(self) -> str:
        if (self.folder / "model").is_dir():
            return "finished"
        stopped = self.events and self.events[-1].get("kind") == "stopped"
        return "stopped by the guard" if stopped else "not finished"

    def curve(self, y: str, x: str = "step") -> list[tuple[float, float]]:
        lines = (line for line in self.metrics if _finite(line.get(x)) and _finite(line.get(y)))
        return [(line[x], line[y]) for line in lines]

    def latest_samples(self) -> dict[str, list[Line]]:
        """Each model's last evaluation. They all answer the same prompts, in the same order."""
        steps = {line.get("model"): line["step"] for line in self.samples}
        return {
            name: [x for x in self.samples if (x.get("model"), x["step"]) == (name, steps[name])]
            for name in ("start", "policy", "ema")
            if name in steps
        }


def _finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _lines(path: Path) -> list[Line]:
    lines = []
    texts = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, text in enumerate(texts, start=1):
        try:
            if text.strip():
                line = json.loads(text)
                lines.append(line | {"step": int(line["step"])})
        except ValueError, TypeError, KeyError, RecursionError, OverflowError:
            if text.endswith(b"\n"):  # else it is still being written
                raise UserError(f"{path}, line {number}: not a JSON object with a step") from None
    return lines
