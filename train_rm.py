"""Reward model: learn a score that is higher for the response that was preferred.

    python train_rm.py --model distilbert/distilgpt2 --data pairs.jsonl --out runs/rm
    torchrun --nproc-per-node 8 train_rm.py ...

If eval_accuracy is no better than eval_length_accuracy, which is how often the longer response
wins, the model may have learnt nothing but length.
"""

from dataclasses import dataclass

from torch import Tensor

from minirlhf import losses
from minirlhf.batch import Batch
from minirlhf.data.dataset import load_rows
from minirlhf.flags import TrainSettings, learning_rate
from minirlhf.launch import launch
from minirlhf.optim import Optimizer, evaluate
from minirlhf.pretrained import load_tokenizer
from minirlhf.run import Run


@dataclass(kw_only=True)
class Config(TrainSettings):
    lr: float = learning_rate(1e-4)


def train(cfg: Config, run: Run) -> None:
    tokenizer = load_tokenizer(cfg.model, "new score")
    data = load_rows(cfg, tokenizer, "pair", scored=True)
    model = run.runtime.load(cfg.model, "new score")
    optimizer = Optimizer(run.runtime, [model], cfg.lr, data.steps)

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

    run.begin(data, optimizer)
    for step in run.steps():
        run.log(optimizer.update(step, loss, data.batch(step)))
        if run.time_to_evaluate:
            run.log(evaluate(run.runtime, loss, data.held_out), "eval_")
    run.export("model", model, tokenizer)


if __name__ == "__main__":
    launch(Config, train)
