"""A run's folder: its lock, its logs and its exports. Only the first process writes."""

import json
import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minirlhf.common import hub, previous
from minirlhf.common.console import UserError
from minirlhf.kernels.shards import whole
from minirlhf.model import Transformer
from minirlhf.pretrained import help_save, lora, save_model
from minirlhf.pretrained.adapters import can_be_base
from minirlhf.run import checkpoint
from minirlhf.tokenizer import Tokenizer

LOGS = ("metrics.jsonl", "samples.jsonl", "events.jsonl")
CONTENTS = ("config.json", "model", "adapter", "ema", "best", "checkpoint", *LOGS)
SMALL = ("ema", "best")  # under LoRA, these are adapters


class Folder:
    def __init__(self, path: Path, writes: bool) -> None:
        self.path, self.writes = path, writes
        self.checkpoint = path / "checkpoint" / "state.pt"
        self.sizes = dict.fromkeys(LOGS, 0)  # of the logs, in bytes
        self._lock = FileLock(path / ".lock", timeout=0)
        self._exports: dict[str, Any] = {}  # what each folder that this process wrote holds

    def claim(self, resume: bool) -> None:
        if not self.writes:
            return
        path = self.path
        try:
            found = [name for name in CONTENTS if (path / name).exists()]
            if found and not previous.read_config(path):
                raise UserError(f"--out {path} is not a run, but holds {found[0]}: choose another")
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(f"--out {path} is in use by another run: choose another") from None
        except OSError as error:
            raise UserError(f"--out {path} can't be used: {error}") from None
        if (path / "config.json").exists() and not resume:
            raise UserError(f"--out {path} already holds a run: choose another, or add --resume")

    def release(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            if not (self.path / "config.json").exists():  # it never began: leave nothing
                with suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.path.rmdir()

    def write_config(self, content: dict[str, Any]) -> None:
        if self.writes:
            with checkpoint.replacing(self.path / "config.json") as new:
                hub.write_json(new, content)

    def replace_lines(self, name: str, lines: list[dict[str, Any]]) -> None:
        if self.writes:
            with checkpoint.replacing(self.path / name) as new:
                new.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def cut_logs(self, sizes: dict[str, int]) -> None:
        """Steps after the checkpoint will be run, and logged, again."""
        for name in LOGS * self.writes:
            with (self.path / name).open("ab") as file:
                self.sizes[name] = file.truncate(min(file.tell(), sizes.get(name, 0)))

    def append(self, log: str, lines: list[dict[str, Any]], sync: bool = False) -> None:
        if not self.writes:
            return
        try:
            with (self.path / log).open("a") as file:
                file.writelines(json.dumps(line, default=_as_json) + "\n" for line in lines)
                if sync:
                    os.fsync(file.fileno())
                self.sizes[log] = file.tell()
        except OSError as error:
            raise UserError(f"{self.path / log}: {error}. Mend that, then --resume.") from None

    def save_checkpoint(self, state: dict[str, Any], **header: Any) -> None:
        for name in LOGS:
            self.append(name, [], sync=True)
        checkpoint.save(self.checkpoint, state, self.writes, **header)

    def export(self, name: str, model: Transformer, tokenizer: Tokenizer, step: int) -> None:
        """A model that has not changed since another export gets links to that one's weights."""
        if not self.writes and not model.sharded:
            return
        self._exports.pop(name, None)
        sums = [whole(weight.detach().sum()).item() for weight in model.parameters()]
        what, path = (weakref.ref(model), step, sums), self.path / name
        twin = next((other for other, was in self._exports.items() if was == what), None)
        small = bool(lora.adapters(model)) and can_be_base(model.origin)
        if small and name in SMALL:
            return self._export_adapter(path, model, tokenizer)
        self._exports[name] = what
        if self.writes:
            with checkpoint.replacing(path) as new:
                save_model(model, tokenizer, new, self.path / twin if twin else None)
                checkpoint.carry_over(path, new)
        elif not twin:
            help_save(model)
        if small and name == "model":
            self._export_adapter(self.path / "adapter", model, tokenizer)

    def _export_adapter(self, path: Path, model: Transformer, tokenizer: Tokenizer) -> None:
        if self.writes:
            with checkpoint.replacing(path) as new:
                lora.save_adapter(model, new, tokenizer, path)
                checkpoint.carry_over(path, new)


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
