"""GRPO and its relatives: no critic, as a response is judged against the others to its prompt.

    python train_grpo.py --model M --data questions.jsonl --reward check.py:correct --recipe dapo

docs/papers.md has each recipe's equation. Only RLOO's gradient is that of E[score] - beta KL.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

import minirlhf.run.script as script
from minirlhf import ppo
from minirlhf.batch import Batch, Row
from minirlhf.distributed import generator
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.run.script import CHOSEN, Monitor, Query, Rollout, Run, UserError, command_line, flag
from minirlhf.sampler import Sampling

COLUMNS = "kl_coef", "clip", "clip_high", "minibatches", "resample"
RECIPES = {
    "grpo": (0.04, 0.2, None, 1, 0),  # Shao et al. 2024
    "dr-grpo": (0.0, 0.2, None, 1, 0),  # Liu et al. 2025
    "dapo": (0.0, 0.2, 0.28, 16, 10),  # Yu et al. 2025
    "gspo": (0.0, 3e-4, 4e-4, 4, 0),  # Zheng et al. 2025
    "rloo": (0.03, 0.2, None, 1, 0),  # Ahmadian et al. 2024
}


@dataclass(kw_only=True)
class Config(script.RolloutSettings):  # which has the model, data, reward, batch size and sampling
    recipe: Literal["grpo", "dr-grpo", "dapo", "gspo", "rloo"] = flag("grpo", "as published")
    reference: str | None = flag(None, "what KL is from (default: --model)", on_resume="model")
    lr: float = script.learning_rate(2e-5, 1e-6)
    group_size: int = flag(4, "responses per prompt", at_least=2)
    normalize_reward: bool = flag(False, "divide scores by their deviation at the start")
    unfinished_penalty: float = flag(0.0, "taken from the scaled score of a response with no EOS")
    ppo_epochs: int = flag(1, "passes over each step's samples", above=0)
    kl_coef: float = flag(CHOSEN, "beta; 0 loads no reference (default: the recipe's)", at_least=0)
    clip: float = flag(CHOSEN, "how far the ratio may fall (default: the recipe's)", above=0)
    clip_high: float = flag(CHOSEN, "and rise (default: the recipe's, or --clip)", above=0)
    minibatches: int = flag(CHOSEN, "updates in a pass (default: the recipe's)", above=0)
    resample: int = flag(CHOSEN, "batches to try in place of groups of equal scores", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in zip(COLUMNS, RECIPES[self.recipe], strict=True):
            self.choose(name, self.clip if value is None else value, f"for {self.recipe}")
        if self.batch_size % self.group_size:
            raise UserError(f"--batch-size must be a multiple of --group-size, {self.group_size}")
        if self.reference and not self.kl_coef:
            raise UserError("--reference has no effect at --kl-coef 0: give a --kl-coef above 0")


def train(cfg: Config, run: Run) -> None:
    loader, workers, group = run.loader, run.workers, cfg.group_size
    tokenizer = script.load_tokenizer(cfg.model, "language")
    prompts = script.load_queries(cfg, tokenizer, group)
    reward = script.Reward(cfg.reward, loader, cfg)
    policy = loader.load(cfg.model, role="policy")
    reference = loader.load_reference(cfg.reference, policy) if cfg.kl_coef else None
    script.suit_answers(cfg, workers, prompts, tokenizer, policy)  # chooses --max-new-tokens
    sampling = Sampling(
        cfg.max_new_tokens, tokenizer.stop_ids, cfg.temperature, ended=tokenizer.ended
    )

    def respond(
        model: Transformer, queries: Sequence[Query], draws: torch.Generator, group: int
    ) -> Rollout:
        rows = workers.sample(model, [query.ids for query in queries], sampling, draws, group)
        return Rollout.of(queries, rows, tokenizer)

    def scored(queries: Sequence[Query], draws: torch.Generator) -> Rollout:
        rollout = respond(policy, queries, draws, group)
        return replace(rollout, rewards=reward.start(rollout.samples)())

    def shaped(rollout: Rollout) -> Tensor:
        """[prompts, group]. Centring comes first, so that scaling can't enlarge mere rounding."""
        scores = ppo.centered(rollout.scores.view(-1, group)) / scale.std
        return ppo.centered(scores - cfg.unfinished_penalty * ~rollout.finished.view(-1, group))

    def informative(rollout: Rollout) -> Rollout:
        return rollout.filter(shaped(rollout).any(-1).repeat_interleave(group))

    start = policy if cfg.reference or not reference else reference  # no copy is made for it
    monitor = Monitor(run, prompts, tokenizer, respond, reward, policy, start, reference)
    scale = ppo.RewardScale.fit(monitor.start.scores) if cfg.normalize_reward else ppo.RewardScale()
    optimizer = run.optimizer(prompts, policy)
    logp_of = partial(logprobs, temperature=cfg.temperature)
    forward = script.Passes(partial(logp_of, policy), optimizer)
    loss = partial(grpo_loss, cfg, forward)
    run.begin(prompts, optimizer, scale=scale, monitor=monitor)
    # In a single update the loss's own pass gives the old log-probs, unless they are wanted first.
    single = cfg.ppo_epochs * cfg.minibatches == 1 and not cfg.resample
    needs_old = not single or (cfg.recipe == "rloo" and cfg.kl_coef > 0)

    def old_and_reference(rows: Sequence[Row]) -> tuple[Tensor | None, Tensor | None]:
        ref_logp = workers.infer(partial(logp_of, reference), rows) if reference else None
        return (forward.infer(rows, keep=cfg.minibatches == 1) if needs_old else None), ref_logp

    for step in run.steps():
        # 1. Sample a group of responses to each prompt, and score them.
        rollout = sampled = scored(prompts.batch(step), draws := generator(cfg.seed, step))
        old_logp, ref_logp = old_and_reference(sampled.rows)
        logged_logp, logged_ref_logp = old_logp, ref_logp  # metrics are of all that was sampled

        # 2. A group of equal scores teaches nothing. DAPO fills its place from further batches.
        kept, again = informative(sampled), 0
        tied = 1 - len(kept.rows) / len(sampled.rows)
        while len(kept.rows) < len(sampled.rows) and (again := again + 1) <= cfg.resample:
            kept += informative(scored(prompts.batch(step, again), draws))
        if cfg.resample and tied and kept.rows:
            rollout = kept.filter(torch.arange(len(kept.samples)) < cfg.batch_size)
            old_logp, ref_logp = old_and_reference(rollout.rows)

        # 3. Judge each response against its group.
        kl = torch.zeros(len(rollout.samples))
        if old_logp is not None and ref_logp is not None:  # only RLOO reads it
            kl = ppo.response_kl(old_logp.cpu(), ref_logp.cpu(), rollout.mask)
        advantages = estimate_advantages(cfg, shaped(rollout).to(kl), kl.view(-1, group))

        # 4. Update, on whole groups. Any tensor that grpo_loss needs is passed in here.
        given = {"old_logp": old_logp, "ref_logp": ref_logp, "advantages": advantages.flatten()}
        if cfg.resample and not kept.rows:  # with no gradient, Adam's momentum would still move it
            run.log({"loss": 0.0, "lr": 0.0})
        else:
            for part in ppo.minibatches(len(rollout.rows), cfg.minibatches, cfg.ppo_epochs, draws):
                run.log(optimizer.update(step, loss, rollout.rows, part, **given), mean=True)
        run.log({"kl_coef": cfg.kl_coef, "tied_fraction": tied})
        logged_logp = forward.recall(sampled.rows) if logged_logp is None else logged_logp
        monitor.after_step(sampled, logged_logp, logged_ref_logp)  # metrics, guard, evaluation
    monitor.finish()


def estimate_advantages(cfg: Config, scores: Tensor, kl: Tensor) -> Tensor:
    """[prompts, group], from centred scores. KL never passes through a division by the spread."""
    if cfg.recipe == "rloo":
        return ppo.rloo(scores - cfg.kl_coef * kl)
    return scores if cfg.recipe == "dr-grpo" else ppo.grpo(scores)


def grpo_loss(
    cfg: Config,
    forward: Callable[[Batch], Tensor],
    batch: Batch,
    old_logp: Tensor | None,  # this and the rest are already cut to the micro-batch
    ref_logp: Tensor | None,
    advantages: Tensor,
) -> dict[str, Tensor]:
    """One micro-batch. The optimiser takes the mean, over tokens or responses as the shape says."""
    logp, mask = forward(batch), batch.mask
    old_logp = logp.detach() if old_logp is None else old_logp  # a ratio of 1 has a gradient
    clipped_loss = ppo.sequence_policy_loss if cfg.recipe == "gspo" else ppo.policy_loss
    loss, clipped = clipped_loss(logp, old_logp, advantages[:, None], mask, cfg.clip, cfg.clip_high)
    if ref_logp is not None and cfg.recipe != "rloo":
        loss = loss + cfg.kl_coef * ppo.k3(logp, ref_logp).where(mask, 0)
    if cfg.recipe in ("grpo", "gspo"):  # a token of a short response counts for more
        loss = ppo.response_mean(loss, mask)
    elif cfg.recipe != "dapo":  # which leaves it a value per token
        loss = loss.sum(-1) / (cfg.max_new_tokens if cfg.recipe == "dr-grpo" else 1)
    return {"loss": loss, "clip_fraction": clipped, "approx_kl": ppo.k3(old_logp, logp)}


if __name__ == "__main__":
    command_line(Config, train)
