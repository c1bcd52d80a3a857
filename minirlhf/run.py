"""A training run: its folder, its log, and the checkpoints between its steps."""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, asdict, fields
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from filelock import FileLock, Timeout

from minirlhf import __version__, checkpoint, distributed, hub, lora, regions
from minirlhf.console import Stop, UserError, progress, say
from minirlhf.data.dataset import Data
from minirlhf.flags import TrainSettings, option
from minirlhf.model import Transformer
from minirlhf.optim import Optimizer
from minirlhf.pretrained import save_model
from minirlhf.runtime import Runtime
from minirlhf.tokenizer import Tokenizer
from minirlhf.trackers import TRACKERS, Tracker

LOGS = ("metrics.jsonl", "samples.jsonl", "events.jsonl")
CONTENTS = ("config.json", "model", "adapter", "ema", "best", "checkpoint", *LOGS)
SHOWN = ("loss", "accuracy", "reward", "kl")  # on the progress bar
SAVE_SECONDS = 300


class Run:
    """Use as `with Run(cfg) as run`. Only the first process writes."""

    def __init__(self, cfg: TrainSettings) -> None:
        distributed.start()
        self.cfg, self.runtime = cfg, Runtime(cfg)
        self.writes = distributed.rank() == 0
        unique = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.folder = Path(distributed.gather(cfg.out or unique)[0]).expanduser()
        self.step = 0  # the current step; before the loop, the last that the checkpoint holds
        self.time_to_evaluate = False
        self._checkpoint = self.folder / "checkpoint" / "state.pt"
        self._lock = FileLock(self.folder / ".lock", timeout=0)
        self._saved: dict[str, Any] = {}
        self._line: dict[str, Any] = {}
        self._tracker: Tracker = (TRACKERS[cfg.log_to] if cfg.log_to and self.writes else Tracker)()
        self._signal = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "Run":
        try:
            if self.writes:
                self._claim_folder()
            distributed.gather(None)
            if self.cfg.resume:
                self._read_previous()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        with suppress(UserError):
            self._write_line()
        self._tracker.close(failed=error is not None)
        if self._lock.is_locked:
            self._lock.release()
            if not (self.folder / "config.json").exists():  # it never began: leave nothing
                with suppress(OSError):
                    (self.folder / ".lock").unlink(missing_ok=True)
                    self.folder.rmdir()
        if error is None:
            say(f"Done. The run is in {self.folder}.")
        elif self._signal and not issubclass(error, Stop):  # Ctrl-C also ends a running compiler
            told = f"Interrupted in step {self.step}. --resume goes on from the last checkpoint."
            raise Stop(told, 128 + self._signal) from None

    def begin(self, data: Data[Any], optimizer: Optimizer, **state: Any) -> None:
        """Start or resume. A checkpoint holds the optimiser, its models, and all in `state`."""
        self.total = steps = data.steps
        self._state = {k: v for k, v in state.items() if v is not None} | {"optimizer": optimizer}
        every = self.cfg.eval_every or math.ceil(max(steps / 4, 8 * data.eval_cost))
        self._eval_every = every if data.held_out else 0
        choices, device = self.runtime.choices, self.runtime.device
        tensors = (*optimizer.models.parameters(), *optimizer.models.buffers())
        work = data.step_tokens * sum(map(torch.numel, tensors)) / distributed.world_size()
        wanted = choices.get("compile", regions.will_pay(steps, work, device))
        wanted = wanted if self.cfg.compile is None else self.cfg.compile
        choices["compile"] = regions.set_compiling(wanted, device)

        if self._saved:
            checkpoint.restore(self._state, self._saved.pop("state"))
            self.step = self._saved["step"]
            say(f"Resuming after step {self.step} of {steps}.")
        if self.writes:
            with checkpoint.replacing(self.folder / "config.json") as new:
                hub.write_json(new, self._description)
            for name in LOGS:  # steps after the checkpoint will be run, and logged, again
                with (self.folder / name).open("ab") as file:
                    file.truncate(min(file.tell(), self._saved.get("logs", {}).get(name, 0)))
            self._tracker.open(self.folder, self._description, self.step)

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._on_signal)
        saved_at = time.monotonic()
        with progress(self.total, "step", initial=self.step, delay=0) as bar:
            while self.step < self.total:
                self.step += 1
                every, last = self._eval_every, self.step == self.total
                self.time_to_evaluate = bool(every) and (last or self.step % every == 0)
                self._started = time.monotonic()
                yield self.step
                bar.set_postfix({k: self._line[k] for k in SHOWN if k in self._line}, refresh=False)
                bar.update()
                self._write_line()

                if self.cfg.save_every:
                    due = self.step % self.cfg.save_every == 0
                else:
                    due = time.monotonic() - saved_at > SAVE_SECONDS
                votes = distributed.gather((self._signal, due))  # all must do the same
                stopping = max(number for number, _ in votes)
                if stopping or last or votes[0][1]:
                    self._save()
                    saved_at = time.monotonic()
                if stopping:
                    again = f"the same command with --out {self.folder} --resume"
                    raise Stop(f"Saved after step {self.step}. To go on: {again}", 128 + stopping)

    def log(self, metrics: dict[str, float], prefix: str = "") -> None:
        """Add to this step's line of metrics.jsonl. The first call ends the step's `seconds`."""
        if not self._line:
            self._line = {"step": self.step, "seconds": time.monotonic() - self._started}
        self._line |= {prefix + name: value for name, value in metrics.items()}
        if prefix:
            told = ", ".join(f"{prefix}{name} {value:.3f}" for name, value in metrics.items())
            say(f"Step {self.step}: {told}")

    def append(self, log: str, lines: list[dict[str, Any]], sync: bool = False) -> int:
        """Add lines to one of the logs, and return its size."""
        if not self.writes:
            return 0
        try:
            with (self.folder / log).open("a") as file:
                file.writelines(json.dumps(line, default=str) + "\n" for line in lines)
                if sync:
                    os.fsync(file.fileno())
                return file.tell()
        except OSError as error:
            raise UserError(f"{self.folder / log}: {error}. Mend that, then --resume.") from None

    def note(self, kind: str, text: str) -> None:
        """Keep something that the user was told, for the report."""
        self.append("events.jsonl", [{"step": self.step, "kind": kind, "text": text}])

    def export(self, name: str, model: Transformer, tokenizer: Tokenizer) -> None:
        """Write a model into the run folder, as a Hugging Face folder."""
        if self.writes:
            with checkpoint.replacing(self.folder / name) as new:
                save_model(model, tokenizer, new)
            if name == "model" and lora.adapters(model):
                with checkpoint.replacing(self.folder / "adapter") as new:
                    lora.save_adapter(model, new)
                    tokenizer.save(new)

    def _write_line(self) -> None:
        line, self._line = self._line, {}
        if line:  # JSON has no NaN
            self.append(
                "metrics.jsonl", [{k: v if math.isfinite(v) else None for k, v in line.items()}]
            )
            self._tracker.log(line.pop("step"), line)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT and distributed.world_size() == 1:
            raise KeyboardInterrupt  # a second Ctrl-C
        self._signal = int(number)

    def _save(self) -> None:
        state = checkpoint.collect(self._state)  # all take part, since each may hold a shard
        if self.writes:
            logs = {name: self.append(name, [], sync=True) for name in LOGS}
            checkpoint.save(
                self._checkpoint, state, step=self.step, logs=logs, config=self._description
            )
        distributed.gather(None)  # torchrun ends all processes as soon as one leaves

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return {
            spec.name: checkpoint.fingerprint(kind, getattr(self.cfg, spec.name))
            for spec in fields(self.cfg)
            if (kind := spec.metadata.get("on_resume")) not in (None, "free")
        }

    @property
    def _description(self) -> dict[str, Any]:
        """What config.json holds."""
        packages = {name: version(name) for name in ("torch", "numpy", "tokenizers", "safetensors")}
        return json.loads(json.dumps(asdict(self.cfg), default=str)) | {
            "out": str(self.folder),
            "versions": {"minirlhf": __version__, **packages},
            "choices": self.runtime.choices,
            "fingerprints": self._fingerprints,
        }

    def _claim_folder(self) -> None:
        folder = self.folder
        try:
            found = [name for name in CONTENTS if (folder / name).exists()]
            if found and "fingerprints" not in hub.read_json(folder / "config.json"):
                raise UserError(
                    f"--out {folder} is not a run, but holds {found[0]}: choose another"
                )
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UserError(f"--out {folder} is in use by another run: choose another") from None
        except OSError as error:
            raise UserError(f"--out {folder} can't be used: {error}") from None
        if (folder / "config.json").exists() and not self.cfg.resume:
            raise UserError(f"--out {folder} already holds a run: choose another, or add --resume")

    def _read_previous(self) -> None:
        """Find the checkpoint, and refuse to go on from it with different maths."""
        if self._checkpoint.exists():
            self._saved = checkpoint.load(self._checkpoint)
        elif (self.folder / "model").exists():
            raise UserError(f"{self.folder} has finished, and has no checkpoint to resume from")
        else:
            say(f"{self.folder} has no checkpoint yet, so the run starts from the beginning.")
        if len(set(distributed.gather(self._saved.get("step")))) > 1:
            raise UserError(f"to resume, every machine must see the same {self._checkpoint}")
        before = self._saved.get("config") or hub.read_json(self.folder / "config.json")
        if not before:
            return
        now, changes = self._description, []
        for spec in fields(self.cfg):
            name = spec.name
            default = spec.default if spec.default_factory is MISSING else spec.default_factory()
            if name in self._fingerprints:
                if before["fingerprints"].get(name) != self._fingerprints[name]:
                    changes.append(f"{option(name)} is not what it was")
            elif (
                spec.metadata.get("on_resume") != "free" and before.get(name, default) != now[name]
            ):
                changes.append(f"{option(name)} was {before.get(name)} and is now {now[name]}")
        changes += [f"this trainer has no {option(name)}" for name in before if name not in now]
        if changes:
            raise UserError(f"can't resume {self.folder}: {'; '.join(changes)}. Use a new --out.")
        self.runtime.choices.update(before["choices"])
