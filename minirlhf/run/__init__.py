"""A training run: its steps, its log, and the checkpoints between them.

A step has two parts: the script's, which trains, and a review, which evaluates. After each the run
notes its state. Whatever then goes wrong, that state is what it saves.
"""

import json
import math
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW

from minirlhf import __version__, distributed
from minirlhf.common import previous
from minirlhf.common.console import Stop, UserError, progress, say
from minirlhf.common.settings import TrainSettings
from minirlhf.common.stats import shown
from minirlhf.data.dataset import Data
from minirlhf.distributed import Workers
from minirlhf.kernels import compiling
from minirlhf.model import Transformer
from minirlhf.optim import NonFinite, Optimizer, schedule
from minirlhf.pretrained.loader import Loader
from minirlhf.run import checkpoint, defaults, identity, memory
from minirlhf.run.folder import Folder
from minirlhf.run.trackers import TRACKERS, Tracker
from minirlhf.tokenizer import Tokenizer

# Slow to import, and only a sharded run needs it.
lazy from minirlhf.run.sharding import MixedAdamW, ShardedAdamW, ShardedModelOptimizer

SHOWN = ("loss", "accuracy", "reward", "kl")  # on the progress bar
SAVE_SECONDS = 300
SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
COPIED_WEIGHTS = 2**25  # up to this many, a step of several updates begins by copying the state


@dataclass
class _Mark:
    """The run at a moment from which it can go on."""

    header: dict[str, Any]
    state: dict[str, Any]  # without the optimiser's, it holds only until the next update
    updates: int
    saved: bool = False


class Run:
    """Use as `with Run(cfg) as run`."""

    def __init__(self, cfg: TrainSettings) -> None:
        distributed.start()
        self.cfg, self.loader = cfg, Loader(cfg)
        self.writes = distributed.rank() == 0
        unique = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.folder = Path(distributed.gather(cfg.out or unique)[0]).expanduser()
        self.step = 0  # the current step; before the loop, the last that the checkpoint holds
        self.review: Callable[[], None] = self._evaluate_if_due  # called after each step
        self._files = Folder(self.folder, self.writes)
        self._saved: dict[str, Any] = {}
        self._stale: set[str] = set()  # what it holds that must be worked out again
        self._finished = 0  # the step whose results have been exported
        self._mark: _Mark | None = None
        self._line: dict[str, Any] = {}
        self._averaged: dict[str, list[float]] = defaultdict(list)  # in this step
        self._evaluation: tuple[int, dict[str, float]] = (-1, {})
        self._tracker: Tracker = (TRACKERS[cfg.log_to] if cfg.log_to and self.writes else Tracker)()
        self._signal, self._sharded = 0, False
        self._scopes = ExitStack()  # what the run changes in the process, to be undone at its end

    @property
    def workers(self) -> Workers:
        return self.loader.workers

    def __enter__(self) -> Run:
        try:
            self._files.claim(self.cfg.resume)
            distributed.gather(None)
            if self.cfg.resume:
                self._read_previous()
            defaults.suit_model(self.cfg)
            if distributed.world_size() > 1:
                identity.check_machines_agree(self.cfg, self._description)
            if shards := memory.plan(self.cfg, self.loader.device, self.folder):
                self.loader.shard_over(shards)
        except BaseException:
            self._files.release()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(raised := error, NonFinite):
            mend = "Try a lower --lr, or --precision fp32."
            error = UserError(f"{error}, which was not applied. {mend}", everywhere=True)
        try:
            self._finish() if error is None else self._rescue(error)
        finally:
            self._scopes.close()
            with suppress(UserError):
                self._write_line()
            self._tracker.close(failed=error is not None)
            self._files.release()
        if error is None:
            say(f"Done. The run is in {self.folder}.")
        elif self._signal and not isinstance(error, Stop):  # Ctrl-C also ends a running compiler
            raise Stop(f"Interrupted in step {self.step}.", 128 + self._signal) from None
        elif error is not raised:
            raise error from None

    def optimizer(
        self, data: Data[Any], *models: nn.Module | None, peaks: Sequence[float | None] = ()
    ) -> Optimizer:
        """For these models and so many steps as the data has, with the settings of the flags.

        `peaks` may give each model a peak rate of its own, in place of --lr.
        """
        cfg = self.cfg
        kind: type[Optimizer] = Optimizer
        adam: Callable[..., torch.optim.Optimizer] = AdamW
        if self.loader.mesh is not None or (cfg.shard_optimizer and distributed.world_size() > 1):
            self._sharded, adam = True, ShardedAdamW
            if self.loader.mesh is not None:
                kind, adam = ShardedModelOptimizer, MixedAdamW

        def rate(step: int, peak: float = cfg.lr) -> float:
            return peak * schedule(step, data.steps, cfg.warmup, cfg.lr_decay)

        own = zip(models, peaks, strict=False)
        return kind(
            [model for model in models if model is not None],
            self.workers,
            rate,
            cfg.adam_eps,
            cfg.weight_decay,
            cfg.max_grad_norm,
            partial(adam, betas=(0.9, cfg.adam_beta2)),
            {m: partial(rate, peak=peak) for m, peak in own if m is not None and peak is not None},
        )

    def begin(
        self,
        data: Data[Any],
        optimizer: Optimizer,
        evaluate: Callable[[], dict[str, float]] | None = None,
        **state: Any,
    ) -> None:
        """Start or resume. A checkpoint holds the optimiser, its models, and all in `state`."""
        self.total = steps = data.steps
        self._check_length(steps)
        self._optimizer, self._evaluate = optimizer, evaluate if data.held_out else None
        self._state = {name: thing for name, thing in state.items() if thing is not None}
        every = self.cfg.eval_every or math.ceil(max(steps / 4, 8 * data.eval_cost))
        self._eval_every = every if data.held_out else 0
        self._compile_if_wanted(data.step_tokens)

        if self._saved:
            kept = {name: x for name, x in self._state.items() if name not in self._stale}
            shards = self._files.checkpoint.parent / (self._saved.get("shards") or "")
            checkpoint.restore(kept | {"optimizer": optimizer}, self._saved.pop("state"), shards)
            self.step = self._saved["step"]
            if self._finished == self.step == steps:
                say(
                    f"{self.folder} has finished its {steps} steps. To train on, give more --steps."
                )
            else:
                say(f"Resuming after step {self.step} of {steps}.")
        checkpoint.collect(self._state)  # refuses what can't be saved, before any work is done
        self._files.write_config(self._description)
        self._files.cut_logs(self._saved.get("logs", {}))
        self._line = self._saved.get("unreviewed", {})
        self.mark(saved=True)
        if self.writes:
            self._tracker.open(self.folder, self._description, self.step - bool(self._line))

    def steps(self) -> Iterator[int]:
        """The steps still to do, counted from 1."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    before = signal.signal(number, self._on_signal)
                    self._scopes.callback(signal.signal, number, before)
        self._saved_at = time.monotonic()
        if self._line:  # the run was stopped between a step and the end of its review
            self._end_step(copy=False)
        with progress(self.total, "step", initial=self.step, delay=0) as bar:
            while self.step < self.total:
                self.step += 1
                self._started, updates = time.monotonic(), self._optimizer.updates
                yield self.step
                self.mark()
                bar.set_postfix({k: self._line[k] for k in SHOWN if k in self._line}, refresh=False)
                bar.update()
                self._end_step(copy=self._optimizer.updates > updates + 1)

    @property
    def time_to_evaluate(self) -> bool:
        every = self._eval_every
        return bool(every) and (self.step == self.total or self.step % every == 0)

    def evaluation(self) -> dict[str, float]:
        """The held-out figures at this step, if there are any."""
        if self._evaluate and self._evaluation[0] != self.step:
            self._evaluation = self.step, self._evaluate()
        return self._evaluation[1]

    def log(self, metrics: dict[str, Any], prefix: str = "", mean: bool = False) -> None:
        """Add to this step's line of metrics.jsonl. Only with `mean` may a name come again.

        With a prefix, they are held-out figures: they are shown, and `seconds` doesn't count them.
        """
        if not prefix or not self._line:
            self._line |= {"step": self.step, "seconds": time.monotonic() - self._started}
        numbers = {prefix + name: _number(name, value) for name, value in metrics.items()}
        for name, number in numbers.items():
            if name in self._line and not prefix and not (mean and name in self._averaged):
                raise UserError(f"the metric {name!r} is logged already: give yours another name")
            if mean:
                self._averaged[name].append(number)
            self._line[name] = fmean(self._averaged[name]) if mean else number
        if prefix:
            names = [name for name in numbers if name.removesuffix("_error") == name]
            say(f"Step {self.step}: " + ", ".join(f"{n} {shown(numbers, n)}" for n in names))

    def append(self, log: str, lines: list[dict[str, Any]]) -> None:
        self._files.append(log, lines)

    def note(self, kind: str, text: str) -> None:
        """Keep something that the user was told, for the report."""
        self.append("events.jsonl", [{"step": self.step, "kind": kind, "text": text}])

    def write_comparison(self, lines: list[dict[str, Any]]) -> None:
        self._files.replace_lines("comparison.jsonl", [{"step": self.step} | x for x in lines])

    def export(self, name: str, model: Transformer, tokenizer: Tokenizer) -> None:
        """Write a model into the run folder, as a Hugging Face folder, unless it is there."""
        if not (0 < self._finished == self.step and (self.folder / name).exists()):
            self._files.export(name, model, tokenizer, self.step)

    def mark(self, saved: bool = False, copy: bool = False) -> None:
        """Note the state, as one to go on from. Only with `copy` does that outlast an update."""
        optimizer = self._optimizer
        if copy and not self._sharded and _size(optimizer) <= COPIED_WEIGHTS:
            everything = self._state | {"optimizer": optimizer}
            state = checkpoint.collect(everything, lambda x: x.to("cpu", copy=True))
        else:
            state = checkpoint.collect(self._state)
        header = {"step": self.step, "logs": dict(self._files.sizes), "unreviewed": {**self._line}}
        self._mark = _Mark(header, state, optimizer.updates, saved)

    def _compile_if_wanted(self, step_tokens: float) -> None:
        choices, device, models = self.loader.choices, self.workers.device, self._optimizer.models
        weights = sum(map(torch.numel, (*models.parameters(), *models.buffers())))
        work = step_tokens * weights / distributed.world_size()
        wanted = choices.get("compile", compiling.will_pay(self.total, work, device))
        wanted = wanted if self.cfg.compile is None else self.cfg.compile
        if obstacle := wanted and compiling.obstacle(device):
            say(f"Running uncompiled: {obstacle}.")
        choices["compile"] = wanted and not obstacle
        self._scopes.enter_context(compiling.compiled(choices["compile"]))
        self.workers.decoding.forget()  # any graphs so far are of uncompiled kernels

    def _evaluate_if_due(self) -> None:
        if self._evaluate and self.time_to_evaluate:
            self.log(self.evaluation(), "eval_")

    def _end_step(self, copy: bool) -> None:
        self.review()
        self._write_line()
        self.mark(copy=copy)
        if self.cfg.save_every:
            due = self.step % self.cfg.save_every == 0
        else:
            due = time.monotonic() - self._saved_at > SAVE_SECONDS
        votes = distributed.gather((self._signal, due))  # all must do the same
        stopping = max(number for number, _ in votes)
        if stopping or self.step == self.total or votes[0][1]:
            self._save()
        if stopping:
            raise Stop(self._how_to_go_on(self.step), 128 + stopping, everywhere=True)

    def _write_line(self) -> None:
        line, self._line = self._line, {}
        self._averaged.clear()
        if line:  # JSON has no NaN
            self.append(
                "metrics.jsonl", [{k: v if math.isfinite(v) else None for k, v in line.items()}]
            )
            self._tracker.log(line.pop("step"), line)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT and distributed.world_size() == 1:
            raise KeyboardInterrupt  # a second Ctrl-C
        self._signal = int(number)

    def _save(self, together: bool = True) -> None:
        assert self._mark
        state = self._mark.state
        if "optimizer" not in state:  # all processes take part if each holds a shard
            state = state | checkpoint.collect({"optimizer": self._optimizer})
        self._files.save_checkpoint(state, **self._mark.header, config=self._description)
        self._mark.saved, self._saved_at = True, time.monotonic()
        if together:
            distributed.gather(None)  # torchrun ends all processes as soon as one leaves

    def _finish(self) -> None:
        if self._mark:
            if self._mark.header["step"] < self.step:  # the script left its loop early
                self._write_line()
                self.mark()
            if not self._mark.saved:
                self._save()
            self._finished = self.step
            self._files.write_config(self._description)

    def _rescue(self, error: BaseException) -> None:
        """Save the last whole step."""
        mark, together = self._mark, isinstance(error, Stop) and error.everywhere
        if not mark or mark.saved:
            return
        if "optimizer" not in mark.state and mark.updates != self._optimizer.updates:
            say(f"Step {self.step} was partly applied, so the last checkpoint stands.")
        elif self._sharded and not together:
            say("Not every process can give its shards, so the last checkpoint stands.")
        else:
            with suppress(UserError):  # as on a full disk, which is then the error in hand
                self._save(together)
                say(self._how_to_go_on(mark.header["step"]))

    def _how_to_go_on(self, step: int) -> str:
        return f"Saved after step {step}. To go on, give --out {self.folder} --resume"

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return identity.fingerprints(self.cfg)

    @property
    def _description(self) -> dict[str, Any]:
        """What config.json holds."""
        packages = {name: version(name) for name in ("torch", "numpy", "tokenizers", "safetensors")}
        return json.loads(json.dumps(asdict(self.cfg), default=str)) | {
            "out": str(self.folder),
            "directory": str(Path.cwd()),
            "finished": self._finished,
            "versions": {"minirlhf": __version__, **packages},
            "choices": self.loader.choices,
            "fingerprints": self._fingerprints,
        }

    def _read_previous(self) -> None:
        """Find the checkpoint, and refuse to go on from it with different maths."""
        path, exported = self._files.checkpoint, (self.folder / "model").exists()
        if path.exists():
            self._saved = checkpoint.load(path)
        elif exported:
            raise UserError(f"{self.folder} has finished, and has no checkpoint to resume from")
        else:
            say(f"{self.folder} has no checkpoint yet, so the run starts from the beginning.")
        if len(set(distributed.gather(self._saved.get("step")))) > 1:
            raise UserError(f"to resume, every machine must see the same {path}")
        latest = previous.read_config(self.folder)
        if not (before := previous.migrated(self._saved.get("config", {})) or latest):
            return
        self._finished = latest.get("finished", self._saved["step"] if exported else 0)
        changes = identity.differences(self.cfg, before, self._description)
        if previous.read_rows_otherwise(before):
            changes.pop("columns", None)  # it may now have to be told to leave one out
            self._stale = {"known", "known_held_out"}  # DPO's log-probs of each row
        if self._finished:
            changes = {k: told for k, told in changes.items() if k not in ("steps", "epochs")}
            self._check_length(self.cfg.steps or math.inf)
        if changes:
            mend = "Use a new --out."
            if changes.keys() <= {"steps", "epochs"}:
                mend = "Its length shapes its learning rate: let it finish, and then give more."
            raise UserError(f"can't resume {self.folder}: {'; '.join(changes.values())}. {mend}")
        self.loader.choices.update(before["choices"])

    def _check_length(self, steps: float) -> None:
        if steps < (done := self._saved.get("step", 0)):
            raise UserError(
                f"{self.folder} has done {done} steps: --steps and --epochs count those"
            )


def _size(optimizer: Optimizer) -> int:
    return sum(map(torch.numel, optimizer.weights))


def _number(name: str, value: Any) -> float:
    """A tensor or a NumPy value of one element will do."""
    with suppress(TypeError, ValueError, RuntimeError):
        if isinstance(number := value.item() if hasattr(value, "item") else value, int | float):
            return number
    raise UserError(f"the metric {name!r} must be one number, not {repr(value)[:60]}")
