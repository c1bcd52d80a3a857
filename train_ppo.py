"""PPO: sample from the policy, score the samples, and move towards the better ones.

    python train_ppo.py            # teach distilgpt2 to continue film reviews kindly
    python train_ppo.py --model runs/sft/model --reward runs/rm/model --data prompts.jsonl
    torchrun --nproc-per-node 8 train_ppo.py ...

It maximises E[score] - beta KL(policy || reference), the reference being the starting model.
The loop is in `train`, below the flags, and docs/tour.md follows a batch through it. To edit a
copy, read docs/scripts.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from minirlhf import losses, ppo
from minirlhf.batch import Batch
from minirlhf.critic import Critic
from minirlhf.distributed import generator
from minirlhf.ema import EMA
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.run.script import (
    CHOSEN,
    Monitor,
    Passes,
    Query,
    Reward,
    Rollout,
    RolloutSettings,
    Run,
    UserError,
    command_line,
    flag,
    learning_rate,
    load_queries,
    load_texts,
    load_tokenizer,
    suit_answers,
    suit_reward,
)
from minirlhf.sampler import Sampling


@dataclass(kw_only=True)
class Config(RolloutSettings):  # which has the model, data, reward, batch size and sampling
    reference: str | None = flag(None, "what KL is from (default: --model)", on_resume="model")
    critic: str | None = flag(None, "a model for the critic (default: a head)", on_resume="model")
    lr: float = learning_rate(5e-5, 1e-6)
    critic_lr: float | None = flag(None, "the critic's peak rate (default: --lr)", at_least=0)
    adam_eps: float = flag(1e-5, "a gradient well under this barely moves its weight", above=0)

    normalize_reward: bool = flag(True, "scale scores to mean 0 and deviation 1 at the start")
    score_clip: float | None = flag(None, "the most that a scaled score may be, + or -", above=0)
    unfinished_penalty: float = flag(0.0, "taken from the scaled score of a response with no EOS")
    length_bonus: float = flag(0.0, "added to the scaled score for each token")
    hold_length: bool = flag(CHOSEN, "steer to the starting length (default: suits the reward)")

    kl_coef: float = flag(CHOSEN, "beta at first (default: suits the reward)", at_least=0)
    kl_target: float = flag(CHOSEN, "nats per response to steer to; 0 fixes beta", at_least=0)
    kl_horizon: float | None = flag(
        None,
        "responses in which beta drifts by up to 20% (default: 10 steps, or 5% of the run)",
        above=0,
    )
    kl_spring: float = flag(4.0, "near its target, beta goes as KL to this power", at_least=0)

    advantage: Literal["gae", "rloo", "grpo"] = flag("gae", "rloo and grpo need no critic")
    group_size: int | None = flag(
        None, "responses per prompt (default: 1 for gae, else 4)", above=0
    )
    gamma: float = flag(1.0, "GAE's discount", at_least=0, at_most=1)
    lam: float = flag(0.95, "GAE's lambda", at_least=0, at_most=1)
    whiten_advantages: bool = flag(True, "give GAE's advantages mean 0 and deviation 1")
    standardize_head: bool = flag(True, "even out the channels that the value head reads")
    head_gain: float = flag(5.0, "multiplies the value head's output", above=0)

    ppo_epochs: int = flag(1, "passes over each step's samples", above=0)
    minibatches: int = flag(2, "updates in each of those passes", above=0)
    clip: float = flag(0.2, "of the probability ratio and of the value's change", above=0)
    value_coef: float = flag(0.1, "weight of the value loss", at_least=0)
    scale_value_loss: bool = flag(True, "divide that by the variance of the returns, if over 1")
    ptx_data: list[str] = flag([], "text to go on modelling alongside", on_resume="files")
    ptx_coef: float = flag(0.1, "weight of the loss on --ptx-data", at_least=0)

    ema_decay: float = flag(0.992, "of the averaged policy; 0 turns it off", at_least=0, below=1)

    @property
    def group(self) -> int:
        return self.group_size or (1 if self.advantage == "gae" else 4)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl_horizon and self.kl_horizon < self.batch_size:
            raise UserError("--kl-horizon counts responses, and must be at least --batch-size")
        if self.batch_size % self.group:
            raise UserError(f"--batch-size must be a multiple of --group-size, {self.group}")
        if self.advantage != "gae" and (self.group < 2 or self.critic or self.critic_lr):
            raise UserError(f"{self.advantage} needs a --group-size of 2 or more, and no critic")


def train(cfg: Config, run: Run) -> None:
    loader, workers, tokenizer = run.loader, run.workers, load_tokenizer(cfg.model, "language")
    prompts, reward = load_queries(cfg, tokenizer, cfg.group), Reward(cfg.reward, loader, cfg)
    critic = None
    if cfg.advantage == "gae":
        critic = loader.load_critic(cfg.critic, cfg.model, cfg.normalize_reward, cfg.head_gain)
    policy = loader.load(cfg.model, role="policy")
    start = policy.frozen()
    reference = loader.load_reference(cfg.reference, policy) if cfg.reference else start
    ema = EMA(policy, cfg.ema_decay) if cfg.ema_decay else None
    suit_answers(cfg, workers, prompts, tokenizer, start)  # chooses --max-new-tokens
    sampling = Sampling(
        cfg.max_new_tokens, tokenizer.stop_ids, cfg.temperature, ended=tokenizer.ended
    )
    texts = load_texts(cfg.ptx_data, cfg, tokenizer, prompts.step_tokens / cfg.minibatches)

    def respond(
        model: Transformer, queries: Sequence[Query], draws: torch.Generator, group: int
    ) -> Rollout:
        rows = workers.sample(model, [query.ids for query in queries], sampling, draws, group)
        return Rollout.of(queries, rows, tokenizer)

    # Samples of the starting model fix the scales of the reward, the critic and the penalties.
    monitor = Monitor(run, prompts, tokenizer, respond, reward, policy, start, reference, ema)
    scale = ppo.RewardScale.fit(monitor.start.scores) if cfg.normalize_reward else ppo.RewardScale()
    if critic and (cfg.critic or cfg.standardize_head):
        critic.calibrate(workers, policy, monitor.start.rows)
    length = monitor.start.mask.sum(-1).double().mean().item()
    suit_reward(cfg, reward.learned, length)  # chooses --kl-coef, --kl-target and --hold-length
    horizon = cfg.kl_horizon or cfg.batch_size * max(10, prompts.steps / 20)
    kl = ppo.KLController(cfg.kl_coef, cfg.kl_target, horizon, cfg.kl_spring)
    hold = ppo.LengthController.holding(length, horizon) if cfg.hold_length else None
    optimizer = run.optimizer(prompts, policy, critic, peaks=[cfg.lr, cfg.critic_lr])
    run.begin(prompts, optimizer, ema=ema, kl=kl, hold=hold, scale=scale, monitor=monitor)

    forward = Passes(partial(logprobs_and_values, cfg, policy, critic), optimizer)
    reference_forward = partial(logprobs, reference, temperature=cfg.temperature)
    for step in run.steps():
        # 1. Sample responses from the policy.
        draws = generator(cfg.seed, step)
        rollout = respond(policy, prompts.batch(step), draws, cfg.group)
        rows, mask = rollout.rows, rollout.mask  # [responses, time]
        lengths = mask.sum(-1)

        # 2. Score them. A reward server works while the two passes run.
        scoring = reward.start(rollout.samples)
        ref_logp = workers.infer(reference_forward, rows).cpu()  # GAE is too small for a GPU
        old = forward.infer(rows, keep=cfg.minibatches == 1 and not texts).cpu()
        logp, values = old.unbind(-1)  # not the sampler's log-probs, which round differently
        rollout.rewards = scoring()

        # 3. Reward each token, and estimate how much better than expected it turned out.
        scores = scale(rollout.scores)
        scores = scores.clamp(-cfg.score_clip, cfg.score_clip) if cfg.score_clip else scores
        scores += hold.bonus(lengths) if hold else 0
        scores -= cfg.unfinished_penalty * ~rollout.finished
        scores = scores.float() + cfg.length_bonus * lengths
        rewards = ppo.token_rewards(scores, logp, ref_logp, mask, kl.coef)
        advantages, returns = estimate_advantages(cfg, rewards, values, mask)

        # 4. Update the policy and the critic, a minibatch at a time.
        value_coef: Tensor | float = cfg.value_coef
        if cfg.scale_value_loss:  # returns are not whitened, so one huge score could take over
            value_coef = value_coef / ppo.masked_variance(returns, mask).clamp(min=1)
        loss_of = partial(ppo_loss, cfg, forward, value_coef)
        # Pass any tensor that ppo_loss needs in here. It then gets just its micro-batch's lines.
        given = {"old": old, "advantages": advantages, "returns": returns}
        parts = ppo.minibatches(len(rows), cfg.minibatches, cfg.ppo_epochs, draws)
        for update, part in enumerate(parts, (step - 1) * cfg.ppo_epochs * cfg.minibatches + 1):
            if texts:
                optimizer.accumulate(partial(ptx_loss, cfg, policy), texts.batch(update))
            run.log(optimizer.update(step, loss_of, rows, part, **given), mean=True)

        # 5. Adapt the KL coefficient, and average the weights.
        fit = ppo.explained_variance(values, returns, mask)
        run.log({"kl_coef": kl.coef, "explained_variance": fit})
        kl.update(ppo.response_kl(logp, ref_logp, mask).mean().item(), len(mask))
        if hold:
            hold.update(lengths.double().mean().item(), len(mask))
        if ema:
            ema.update()
        monitor.after_step(rollout, logp, ref_logp)  # metrics, the guard and evaluation
    monitor.finish()


def logprobs_and_values(
    cfg: Config, policy: Transformer, critic: Critic | None, batch: Batch
) -> Tensor:
    """[responses, time, 2]: each token's log-prob, and the value of the state before it."""
    hidden = policy(batch, batch.states)
    logp = logprobs(policy, batch, cfg.temperature, hidden)
    values = critic(batch, hidden) if critic else torch.zeros_like(logp)
    return torch.stack([logp, values], dim=-1)


def estimate_advantages(
    cfg: Config, rewards: Tensor, values: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Advantages for the policy and returns for the critic, both [responses, time]."""
    if cfg.advantage == "gae":
        advantages, returns = ppo.gae(rewards, values, mask, cfg.gamma, cfg.lam)
        return ppo.whiten(advantages, mask) if cfg.whiten_advantages else advantages, returns

    # With no critic, a whole response is one action, judged against the others to its prompt.
    totals = rewards.sum(-1).view(-1, cfg.group)
    advantages = ppo.rloo(totals) if cfg.advantage == "rloo" else ppo.grpo(totals)
    return advantages.view(-1, 1) * mask, torch.zeros_like(rewards)


def ppo_loss(
    cfg: Config,
    forward: Callable[[Batch], Tensor],
    value_coef: Tensor | float,
    batch: Batch,
    old: Tensor,  # this and the rest are already cut to the micro-batch
    advantages: Tensor,
    returns: Tensor,
) -> dict[str, Tensor]:
    """A value for each token of one micro-batch. The optimiser takes the means."""
    (logp, values), (old_logp, old_values) = forward(batch).unbind(-1), old.unbind(-1)
    policy_loss, clipped = ppo.policy_loss(logp, old_logp, advantages, batch.mask, cfg.clip)
    value_loss = ppo.value_loss(values, old_values, returns, batch.mask, cfg.clip)
    return {
        "loss": policy_loss + value_coef * value_loss,
        "value_loss": value_loss,
        "clip_fraction": clipped,
        "approx_kl": ppo.k3(old_logp, logp),
    }


def ptx_loss(cfg: Config, policy: Transformer, batch: Batch) -> dict[str, Tensor]:
    """InstructGPT's pretraining mix, which holds on to skills that the reward ignores."""
    nll = losses.sft_loss(logprobs(policy, batch), batch.mask)
    return {"loss": cfg.ptx_coef * nll, "ptx_loss": nll}


if __name__ == "__main__":
    command_line(Config, train)
