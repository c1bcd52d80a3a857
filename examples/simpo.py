"""SimPO (Meng et al. 2024), as an edited copy of train_dpo.py.

    python examples/simpo.py --model runs/sft/model --data pairs.jsonl

There is no reference. A response's reward is beta times its mean log-prob, and the chosen one must
win by a margin.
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
    flag,
    learning_rate,
    load_rows,
    load_tokenizer,
)


@dataclass(kw_only=True)
class Config(TrainSettings):
    lr: float = learning_rate(1e-5, 5e-7)
    beta: float = flag(2.0, "the scale of the rewards", above=0)
    gamma: float = flag(1.0, "the margin to win by", at_least=0)


def train(cfg: Config, run: Run) -> None:
    tokenizer = load_tokenizer(cfg.model, "language")
    data = load_rows(cfg, tokenizer, "pair")
    policy = run.loader.load(cfg.model)
    optimizer = run.optimizer(data, policy)

    def loss(batch: Batch) -> dict[str, Tensor]:
        """A value for each pair. The optimiser takes the means."""
        logp = losses.sequence_logprobs(logprobs(policy, batch), batch.mask)
        chosen, rejected = (cfg.beta * logp / batch.mask.sum(-1)).view(-1, 2).unbind(-1)
        return {
            "loss": losses.bradley_terry_loss(chosen, rejected + cfg.gamma),
            "accuracy": losses.wins(chosen, rejected),
            "margin": chosen - rejected,
        }

    run.begin(data, optimizer, lambda: evaluate(run.workers, loss, data.held_out))
    for step in run.steps():
        run.log(optimizer.update(step, loss, data.batch(step)))
    run.export("model", policy, tokenizer)


if __name__ == "__main__":
    command_line(Config, train)
