"""The settings of a run that is being resumed, from its config.json."""

import re
from pathlib import Path
from typing import Any

from minirlhf.common import hub
from minirlhf.common.hub import OPENINGS

# What a run did if it was stored before there was a flag to say so.
UNSTATED = {"adam_eps": 1e-5, "split": "shuffle"}
UNSTATED_IN_PPO = {"long_prompts": "cut", "hold_length": False}
_OPENINGS = re.compile(r"[/\\]minirlhf[/\\](data[/\\])?openings\.txt$")


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    if "fingerprints" not in config:  # it is no run
        return {}
    length = {} if config.get("steps") or config.get("epochs") else {"epochs": 1}
    # The film openings came with the installation that made the run, and this one has its own.
    data = [OPENINGS if _OPENINGS.search(name) else name for name in config.get("data", [])]
    config = config | ({"data": data} if data else {})
    return UNSTATED | (UNSTATED_IN_PPO if "ppo_epochs" in config else {}) | config | length


def read_config(folder: str | Path) -> dict[str, Any]:
    return migrated(hub.read_json(Path(folder).expanduser() / "config.json"))


def located(value: Any, directory: str | None) -> Any:
    """A path or reward spec that was typed in `directory`, as it must be typed here."""
    if isinstance(value, list):
        return [located(part, directory) for part in value]
    if not value or not directory or Path(directory) == Path.cwd():
        return value
    name = value.removeprefix("judge:")
    if not (Path(directory) / name.partition(":")[0]).exists():  # a hub name, or a URL
        return value
    return value.removesuffix(name) + str(Path(directory) / name)
