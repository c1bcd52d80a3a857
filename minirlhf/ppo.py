"""The maths of PPO for language models (Ziegler et al. 2019) and of GRPO, as pure functions.

Tensors are [batch, time], a line for each response, with a mask that is True on real tokens. Slot t
holds token t's log-prob and reward, and the value of the state before it. EOS is a token like any
other. What lies outside the mask is never read, even if it is NaN, and results are 0 there.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


def _masked(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.where(mask.bool(), 0) for tensor in tensors]  # not x * mask: NaN * 0 is NaN


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return x.where(mask.bool(), 0).sum() / mask.sum()


def masked_variance(x: Tensor, mask: Tensor) -> Tensor:
    """The population variance, which for a single token is 0 and not NaN."""
    return masked_mean((x - masked_mean(x, mask)) ** 2, mask)


def response_mean(x: Tensor, mask: Tensor) -> Tensor:
    """[batch]: the mean over each response's own tokens."""
    return x.where(mask.bool(), 0).sum(-1) / mask.sum(-1)


def whiten(x: Tensor, mask: Tensor) -> Tensor:
    whitened = (x - masked_mean(x, mask)) * torch.rsqrt(masked_variance(x, mask) + 1e-8)
    return whitened.where(mask.bool(), 0)


def response_kl(logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor) -> Tensor:
    """[batch]: log(pi / pi_ref) of each whole response. On samples of pi its mean is the KL."""
    return (logprobs - reference_logprobs).where(mask.bool(), 0).sum(-1)


def k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Each token's estimate of KL(pi || other), on samples of pi: unbiased, and never negative.

    That holds for its value. As a loss, its expected gradient is that of KL(other || pi) at each
    state, which has another optimum than KL in the reward. It takes no mask.
    """
    d = logprobs - other_logprobs
    return torch.expm1(-d) + d


def token_rewards(
    scores: Tensor, logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor, kl_coef: float
) -> Tensor:
    """-beta (log pi - log pi_ref) on every token, plus the [batch] scores on each last token."""
    penalty = -kl_coef * (logprobs - reference_logprobs)
    last = mask.cumsum(-1) == mask.sum(-1, keepdim=True)
    return (penalty + scores[:, None].where(last, 0)).where(mask.bool(), 0)


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float = 1.0, lam: float = 0.95
) -> tuple[Tensor, Tensor]:
    """Advantages and returns, by generalised advantage estimation (Schulman et al. 2016).

    delta_t = r_t + gamma V_{t+1} - V_t,    A_t = delta_t + gamma lambda A_{t+1}
    """
    rewards, values = _masked(mask, rewards, values)
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = rewards.new_zeros(len(rewards))  # nothing follows the end
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        advantages[:, t] = delta + gamma * lam * next_advantage
        real = mask[:, t].bool()  # a masked slot is stepped over
        next_value = values[:, t].where(real, next_value)
        next_advantage = advantages[:, t].where(real, next_advantage)
    advantages = advantages.where(mask.bool(), 0)
    return advantages, advantages + values


def constant(scores: Tensor) -> Tensor:
    """[..., group] -> [...]: whether scores differ by no more than fp32's rounding."""
    return scores.amax(-1) - scores.amin(-1) <= 1e-6 * scores.abs().amax(-1)


def centered(rewards: Tensor) -> Tensor:
    """[prompts, group]: each reward minus its group's mean. A constant group gets exactly 0."""
    return (rewards - rewards.mean(-1, keepdim=True)).where(~constant(rewards)[..., None], 0)


def rloo(rewards: Tensor) -> Tensor:
    """[prompts, group]: each response's reward minus the mean of the others to its prompt."""
    others = (rewards.sum(-1, keepdim=True) - rewards) / (rewards.shape[-1] - 1)
    return rewards - others


def grpo(rewards: Tensor) -> Tensor:
    """[prompts, group]: rewards whitened within each prompt's group."""
    variance, mean = torch.var_mean(rewards, dim=-1, correction=0, keepdim=True)
    return (rewards - mean) * torch.rsqrt(variance + 1e-8)


def policy_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: float = 0.2,
    clip_high: float | None = None,  # if the ratio may rise further than it may fall, as in DAPO
) -> tuple[Tensor, Tensor]:
    """The clipped loss of each token, and where the clip bit. Schulman et al. 2017, equation 7."""
    log_ratio, advantages = _masked(mask, logprobs - old_logprobs, advantages)
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    return torch.maximum(plain, clipped), clipped > plain


def sequence_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, *clips: float
) -> tuple[Tensor, Tensor]:
    """GSPO's loss: every token has one ratio, the geometric mean of its response's."""
    log_ratio = response_mean(logprobs - old_logprobs, mask)[:, None]
    return policy_loss(log_ratio, torch.zeros_like(log_ratio), advantages, mask, *clips)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, clip: float = 0.2
) -> Tensor:
    """Half the squared error of each token, with no credit for moving further than `clip`."""
    values, old_values, returns = _masked(mask, values, old_values, returns)
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def explained_variance(values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one that is no better than a constant."""
    variance = masked_variance(returns, mask)
    return (1 - masked_variance(returns - values, mask) / variance).where(variance > 1e-12, 0)


def minibatches(rows: int, parts: int, epochs: int, draws: torch.Generator) -> Iterator[list[int]]:
    """The numbers of the rows in each of a step's updates."""
    for _ in range(epochs):
        for part in torch.randperm(rows, generator=draws).tensor_split(min(parts, rows)):
            yield part.tolist()


@dataclass
class KLController:
    """Raises the KL coefficient while KL is over its target, and lowers it while under."""

    coef: float
    target: float  # nats per response; 0 keeps the coefficient fixed
    horizon: float  # in responses: the coefficient moves by at most about 20% in this many
    # That alone is too slow for a reward that is easy to game. So from 0.9 to 2 times the target,
    # the coefficient also follows recent KL to this power, like a spring: at once, and both ways.
    stiffness: float = 0.0
    recent_kl: float = 0.0
    slack: ClassVar[float] = 0.9  # under this share of the target, the spring does nothing

    def update(self, kl: float, responses: int) -> None:
        """`kl` is summed over a response and averaged over the `responses` of the whole step."""
        if self.target:
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            self.coef *= 1 + error * responses / self.horizon
            before, self.recent_kl = self._spring(), (self.recent_kl + kl) / 2
            self.coef *= self._spring() / before

    def _spring(self) -> float:
        return min(max(self.recent_kl / self.target, self.slack), 2) ** self.stiffness


@dataclass
class LengthController(KLController):
    """The same rule, fed the mean length in place of KL, and with a target in tokens.

    Its coefficient starts at 1, and a token's price is log(coef), so that it can push both ways.
    """

    slack: ClassVar[float] = 0.5

    @classmethod
    def holding(cls, length: float, horizon: float) -> LengthController:
        return cls(1.0, length, horizon, stiffness=4, recent_kl=length)

    def bonus(self, lengths: Tensor) -> Tensor:
        """[batch]: what to add to the scores of responses of these lengths."""
        spread = self.target / 2  # about that of the starting lengths, as 1 is of the scaled scores
        return -math.log(self.coef) * (lengths - self.target) / spread


@dataclass
class RewardScale:
    """Gives the starting policy's scores mean 0 and deviation 1, and then stays as it is.

    It clips nothing: a rare success may lie far outside the starting scores, and must count.
    """

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, scores: Tensor) -> RewardScale:
        return cls(
            scores.mean().item(),
            1.0 if constant(scores.flatten()) else scores.std(correction=0).item(),
        )

    def __call__(self, scores: Tensor) -> Tensor:
        return (scores - self.mean) / self.std
