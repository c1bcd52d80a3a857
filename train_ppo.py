"""PPO: sample from the policy, score the samples, and move towards the better ones.

    python train_ppo.py            # teach distilgpt2 to continue film reviews kindly
    python train_ppo.py --model runs/sft/model --reward runs/rm/model --data prompts.jsonl
    torchrun --nproc-per-node 8 train_ppo.py ...

It maximises E[score] - beta KL(policy || reference), the reference being the starting model.
The loop is in `train`, below the flags, and docs/tour.md follows a batch through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from minirlhf import defaults, losses, ppo
from minirlhf.batch import Batch, length_mask
from minirlhf.console import UserError
from minirlhf.critic import Critic, load_critic
from minirlhf.data.dataset import load_queries, load_texts
from minirlhf.data.encode import Query
from minirlhf.ema import EMA
from minirlhf.flags import CHOSEN, REWARD_HELP, RewardSettings, TrainSettings, flag, learning_rate
from minirlhf.launch import launch
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.monitor import Monitor
from minirlhf.optim import Optimizer
from minirlhf.pretrained import load_tokenizer
from minirlhf.rewards import Reward
from minirlhf.rollout import Rollout, as_text
from minirlhf.run import Run
from minirlhf.runtime import Runtime, generator
from minirlhf.sampler import Sampling
from minirlhf.tokenizer import Tokenizer

OPENINGS = str(files("minirlhf") / "openings.txt")
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
DEFAULT_STEPS = 100


@dataclass(kw_only=True)
class Config(RewardSettings, TrainSettings):
    model: str = flag("distilbert/distilgpt2", "the starting policy", on_resume="model")
    data: list[str] = flag([], "files of prompts (default: film reviews')", on_resume="files")
    reward: list[str] = flag([], REWARD_HELP, on_resume="reward")
    reference: str | None = flag(None, "what KL is from (default: --model)", on_resume="model")
    critic: str | None = flag(None, "a model for the critic (default: a head)", on_resume="model")
    epochs: float | None = flag(
        None, f"passes over the prompts (default: {DEFAULT_STEPS} steps)", above=0
    )
    batch_size: int = flag(32, "responses in a step, over all processes", above=0)
    lr: float = learning_rate(5e-5, 1e-6)
    adam_eps: float = flag(1e-5, "a gradient well under this barely moves its weight", above=0)

    max_new_tokens: int = flag(CHOSEN, "the longest response (default: suits the model)", above=0)
    long_prompts: Literal["drop", "cut"] = flag("drop", "those with no room for a response")
    temperature: float = flag(1.0, "of sampling, and of every log-prob", above=0)
    normalize_reward: bool = flag(True, "scale scores to mean 0 and deviation 1 at the start")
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

    advantage: Literal["gae", "rloo", "grpo"] = flag("gae", "rloo and grpo need no critic")
    group_size: int | None = flag(
        None, "responses per prompt (default: 1 for gae, else 4)", above=0
    )
    gamma: float = flag(1.0, "GAE's discount", at_least=0, at_most=1)
    lam: float = flag(0.95, "GAE's lambda", at_least=0, at_most=1)

    ppo_epochs: int = flag(1, "passes over each step's samples", above=0)
    minibatches: int = flag(2, "updates in each of those passes", above=0)
    clip: float = flag(0.2, "of the probability ratio and of the value's change", above=0)
    value_coef: float = flag(0.1, "weight of the value loss", at_least=0)
    scale_value_loss: bool = flag(True, "divide that by the variance of the returns, if over 1")
    ptx_data: list[str] = flag([], "text to go on modelling alongside", on_resume="files")
    ptx_coef: float = flag(0.1, "weight of the loss on --ptx-data", at_least=0)

    ema_decay: float = flag(0.992, "of the averaged policy; 0 turns it off", at_least=0, below=1)
    guard: bool = flag(True, "stop if the policy collapses", on_resume="free")

    @property
    def group(self) -> int:
        return self.group_size or (1 if self.advantage == "gae" else 4)

    def __post_init__(self) -> None:
        if not self.data and not self.reward:
            self.data, self.reward = [OPENINGS], [SENTIMENT]
            self.choose("max_new_tokens", 16, "for film reviews")
        if not self.data or not self.reward:
            missing = "--reward" if self.data else "--data"
            raise UserError(f"{missing} is required, unless both --data and --reward are left out")
        super().__post_init__()
        if not self.steps and not self.epochs:
            self.steps = DEFAULT_STEPS
        if self.kl_horizon and self.kl_horizon < self.batch_size:
            raise UserError("--kl-horizon counts responses, and must be at least --batch-size")
        if self.batch_size % self.group:
            raise UserError(f"--batch-size must be a multiple of --group-size, {self.group}")
        if self.advantage != "gae" and (self.group < 2 or self.critic):
            raise UserError(f"{self.advantage} needs a --group-size of 2 or more, and no --critic")


def train(cfg: Config, run: Run) -> None:
    runtime, tokenizer = run.runtime, load_tokenizer(cfg.model, "language")
    data = load_queries(cfg, tokenizer, cfg.max_new_tokens, cfg.group)
    reward = Reward(cfg.reward, runtime, cfg)
    critic = None
    if cfg.advantage == "gae":
        critic = load_critic(cfg.critic, cfg, tokenizer, runtime, cfg.normalize_reward)
    policy = runtime.load(cfg.model, role="policy")
    start = policy.frozen()
    reference = runtime.load_reference(cfg.reference, policy) if cfg.reference else start
    ema = EMA(policy, cfg.ema_decay) if cfg.ema_decay else None
    defaults.suit_answers(cfg, runtime, data, tokenizer, start)
    texts = load_texts(cfg.ptx_data, cfg, tokenizer, data.step_tokens / cfg.minibatches)

    # Samples of the starting model fix the scales of the reward, the critic and the penalties.
    collect = partial(collect_rollout, cfg, runtime, tokenizer, reward, reference)
    models = {"start": start, "policy": policy} | ({"ema": ema.average} if ema else {})
    monitor = Monitor(run, data, tokenizer, collect, models, reward)
    scale = ppo.RewardScale.fit(monitor.start.scores) if cfg.normalize_reward else ppo.RewardScale()
    if critic:
        critic.calibrate(runtime, policy, monitor.start.rows)
    length = monitor.start.metrics()["length"]
    defaults.suit_reward(cfg, reward.learned, length)
    horizon = cfg.kl_horizon or cfg.batch_size * max(10, data.steps / 20)
    kl = ppo.KLController(cfg.kl_coef, cfg.kl_target, horizon, stiffness=4)
    hold = ppo.LengthController.holding(length, horizon) if cfg.hold_length else None
    optimizer = Optimizer(runtime, [policy, critic] if critic else [policy], cfg.lr, data.steps)
    run.begin(data, optimizer, ema=ema, kl=kl, hold=hold, scale=scale, monitor=monitor)

    for step in run.steps():
        # 1. Sample and score.
        draws = generator(cfg.seed, step)
        rollout = collect(policy, data.batch(step), draws, cfg.group, critic, to_train=True)

        # 2. Estimate how much better than expected each token turned out.
        scores = scale(rollout.scores) + (hold.bonus(rollout.mask.sum(-1).cpu()) if hold else 0)
        advantages, returns = estimate_advantages(cfg, rollout, scores, kl.coef)

        # 3. Update the policy and the critic, a minibatch at a time.
        loss = partial(ppo_loss, cfg, policy, critic, rollout, advantages, returns)
        updates: list[dict[str, float]] = []
        for _ in range(cfg.ppo_epochs):
            order = torch.randperm(len(rollout.rows), generator=draws)
            for part in order.tensor_split(min(cfg.minibatches, len(order))):
                if texts:
                    number = (step - 1) * cfg.ppo_epochs * cfg.minibatches + len(updates) + 1
                    optimizer.accumulate(partial(ptx_loss, cfg, policy), texts.batch(number))
                updates.append(optimizer.update(step, loss, rollout.rows, only=part.tolist()))

        fit = ppo.explained_variance(rollout.values, returns, rollout.mask).item()
        metrics = {name: fmean(update[name] for update in updates) for name in updates[0]}
        metrics |= rollout.metrics() | {"kl_coef": kl.coef, "explained_variance": fit}

        # 4. Adapt the KL coefficient, and average the weights.
        kl.update(metrics["kl"], cfg.batch_size)
        if hold:
            hold.update(metrics["length"], cfg.batch_size)
        if ema:
            ema.update()
        run.log(metrics)
        monitor.after_step(rollout)
    monitor.finish()


def collect_rollout(
    cfg: Config,
    runtime: Runtime,
    tokenizer: Tokenizer,
    reward: Reward,
    reference: Transformer,
    policy: Transformer,
    queries: Sequence[Query],
    draws: torch.Generator,
    group: int,
    critic: Critic | None = None,
    to_train: bool = False,
) -> Rollout:
    sampling = Sampling(cfg.max_new_tokens, tokenizer.stop_ids, cfg.temperature)
    rows = runtime.sample(policy, [query.ids for query in queries], sampling, draws, group)
    samples = as_text(queries, rows, tokenizer)
    scoring = reward.start(samples)  # a server works while the passes below run

    # Not the sampler's own log-probs: only this path rounds as the update and the reference do.
    forward = partial(logprobs_and_values, cfg, policy, critic)
    keep = to_train and cfg.minibatches == 1 and not cfg.ptx_data  # then the next pass is the same
    logp, values = runtime.infer(forward, rows, keep=keep).unbind(-1)
    ref_logp = logp
    if policy is not reference:  # they are one only when the starting model is measured
        ref_logp = runtime.infer(partial(logprobs, reference, temperature=cfg.temperature), rows)

    finished = torch.tensor([sample.finished for sample in samples])
    mask = length_mask([len(ids) for row in rows for ids in row.responses]).to(runtime.device)
    return Rollout(rows, samples, scoring(), finished, mask, logp, ref_logp, values)


def logprobs_and_values(
    cfg: Config, policy: Transformer, critic: Critic | None, batch: Batch
) -> Tensor:
    """[responses, time, 2]: each token's log-prob, and the value of the state before it."""
    if batch.kept is not None:  # the rollout's own pass, and the weights have not changed since
        return batch.kept
    hidden = policy(batch, batch.states)
    logp = logprobs(policy, batch, cfg.temperature, hidden)
    values = critic(batch, hidden) if critic else torch.zeros_like(logp)
    return torch.stack([logp, values], dim=-1)


def estimate_advantages(
    cfg: Config, rollout: Rollout, scores: Tensor, kl_coef: float
) -> tuple[Tensor, Tensor]:
    """Advantages for the policy and returns for the critic, both [responses, time]."""
    mask = rollout.mask
    scores = scores - cfg.unfinished_penalty * ~rollout.finished
    scores = scores.float().to(mask.device) + cfg.length_bonus * mask.sum(-1)
    rewards = ppo.token_rewards(scores, rollout.logprobs, rollout.reference_logprobs, mask, kl_coef)
    if cfg.advantage == "gae":
        advantages, returns = ppo.gae(rewards, rollout.values, mask, cfg.gamma, cfg.lam)
        return ppo.whiten(advantages, mask), returns

    # With no critic, a whole response is one action, judged against the others to its prompt.
    totals = rewards.sum(-1).view(-1, cfg.group)
    advantages = ppo.rloo(totals) if cfg.advantage == "rloo" else ppo.grpo(totals)
    return advantages.view(-1, 1) * mask, torch.zeros_like(rewards)


def ppo_loss(
    cfg: Config,
    policy: Transformer,
    critic: Critic | None,
    rollout: Rollout,
    advantages: Tensor,
    returns: Tensor,
    batch: Batch,
) -> dict[str, Tensor]:
    """A value for each token of one micro-batch. The optimiser takes the means."""
    logp, values = logprobs_and_values(cfg, policy, critic, batch).unbind(-1)
    old_logp, old_values, mask = (
        batch.take(rollout.logprobs),
        batch.take(rollout.values),
        batch.mask,
    )
    policy_loss, clipped = ppo.policy_loss(logp, old_logp, batch.take(advantages), mask, cfg.clip)
    value_loss = ppo.value_loss(values, old_values, batch.take(returns), mask, cfg.clip)
    # Advantages are whitened but returns are not, so one huge score would swamp the policy's loss.
    spread = ppo.masked_variance(returns, rollout.mask).clamp(min=1)
    value_coef = cfg.value_coef / (spread if cfg.scale_value_loss else 1)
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
    launch(Config, train)
