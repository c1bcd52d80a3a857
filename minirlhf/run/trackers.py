"""Sending a run's metrics to TensorBoard or to Weights & Biases."""

import os
import secrets
from pathlib import Path
from typing import Any

from minirlhf.common.console import UserError
from minirlhf.common.errors import import_extra


class Tracker:
    """This one sends nothing."""

    def open(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        """`step` is the last one that is already done."""

    def log(self, step: int, metrics: dict[str, float]) -> None:
        pass

    def close(self, failed: bool) -> None:
        pass


class TensorBoard(Tracker):
    def __init__(self) -> None:
        import_extra("tensorboard", "tensorboard", "--log-to tensorboard")
        self.writer: Any = None

    def open(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1, flush_secs=10)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        if self.writer:
            self.writer.close()


class WeightsAndBiases(Tracker):
    def __init__(self) -> None:
        self.wandb = import_extra("wandb", "wandb", "--log-to wandb")
        self.run: Any = None

    def open(self, folder: Path, settings: dict[str, Any], step: int) -> None:
        kept = folder / "wandb-id.txt"  # so that a resumed run goes on in the same charts
        if not kept.exists():
            kept.write_text(secrets.token_hex(8))
        try:
            self.run = self.wandb.init(
                project=os.environ.get("WANDB_PROJECT", "minirlhf"),
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                id=kept.read_text(),
                resume="allow",
                dir=folder,
                config=settings,
                settings={"console": "off"},  # the console shows rows of the user's data
            )
        except self.wandb.Error as error:
            mend = "Run `wandb login`, or set WANDB_MODE=offline, and add --resume."
            raise UserError(f"--log-to wandb: {error} {mend}") from None
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.run.log({"step": step, **metrics})

    def close(self, failed: bool) -> None:
        if self.run:
            self.run.finish(exit_code=int(failed))


TRACKERS = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
