"""Supervised fine-tuning: raise the likelihood of the responses that you show.

    python train_sft.py --model distilbert/distilgpt2 --data answers.jsonl --out runs/sft
    torchrun --nproc-per-node 8 train_sft.py ...

The loss is on responses, and on every assistant turn of a conversation. Plain text is all trained.
"""

from dataclasses import dataclass

from torch import Tensor

from minirlhf import losses
from minirlhf.batch import Batch
from minirlhf.logits import logprobs
from minirlhf.run.script import (
    Run,
    TrainSettings,
    command_line,
    evaluate,
    learning_rate,
    load_rows,
    load_tokenizer,
)


@dataclass(kw_only=True)
class Config(TrainSettings):
    lr: float = learning_rate(1e-4, 2e-5)


def train(cfg: Config, run: Run) -> None:
    tokenizer = load_tokenizer(cfg.model, "language")
    data = load_rows(cfg, tokenizer, "completion")
    model = run.loader.load(cfg.model)
    optimizer = run.optimizer(data, model)

    def loss(batch: Batch) -> dict[str, Tensor]:
        """A value for each token. The optimiser takes the mean."""
        return {"loss": losses.sft_loss(logprobs(model, batch), batch.mask)}

    run.begin(data, optimizer, lambda: evaluate(run.workers, loss, data.held_out))
    for step in run.steps():
        run.log(optimizer.update(step, loss, data.batch(step)))
    run.export("model", model, tokenizer)


if __name__ == "__main__":
    command_line(Config, train)
