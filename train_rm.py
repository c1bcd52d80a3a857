"""Reward model: learn a score that is higher for the response that was preferred.

    python train_rm.py --model distilbert/distilgpt2 --data pairs.jsonl --out runs/rm
    torchrun --nproc-per-node 8 train_rm.py ...

As it ends, it says if the model is no better on held-out pairs than chance, or than their lengths.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from minirlhf import losses
from minirlhf.batch import Batch
from minirlhf.distributed import generator
from minirlhf.run.script import (
    Run,
    TrainSettings,
    command_line,
    evaluate,
    learning_rate,
    load_rows,
    load_tokenizer,
    record_training,
)


@dataclass(kw_only=True)
class Config(TrainSettings):
    lr: float = learning_rate(1e-4, 1e-5)


def train(cfg: Config, run: Run) -> None:
    tokenizer = load_tokenizer(cfg.model, "new score")
    data = load_rows(cfg, tokenizer, "pair", scored=True)
    model = run.loader.load(cfg.model, "new score")
    if not (head := model.score.weight.data).any():  # through zeros, no gradient reaches the blocks
        head.copy_(0.02 * torch.randn(head.shape, generator=generator(cfg.seed, 0)))
    optimizer = run.optimizer(data, model)

    def loss(batch: Batch) -> dict[str, Tensor]:
        """A value for each pair. The optimiser takes the means."""
        chosen, rejected = model.scores(batch).view(-1, 2).unbind(-1)
        lengths = batch.mask.sum(-1).view(-1, 2)
        return {
            "loss": losses.bradley_terry_loss(chosen, rejected),
            "accuracy": losses.wins(chosen, rejected),
            "length_accuracy": losses.wins(*lengths.unbind(-1)),
            "margin": chosen - rejected,
        }

    run.begin(data, optimizer, lambda: evaluate(run.workers, loss, data.held_out))
    for step in run.steps():
        run.log(optimizer.update(step, loss, data.batch(step)))
    record_training(model, cfg.max_length, run.evaluation())
    run.export("model", model, tokenizer)


if __name__ == "__main__":
    command_line(Config, train)
