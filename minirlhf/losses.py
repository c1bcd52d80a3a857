"""Token log-probs, and the losses of SFT, reward modelling and DPO.

The functions are pure. Each gives a value per token or per pair and leaves the mean to the caller.
A mask is True on real tokens, and what lies outside it is never read.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def log_softmax(logits: Tensor) -> Tensor:
    """In fp32 at least: in bf16 a log-prob of -10 would be off by up to 0.03."""
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def token_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """[..., vocabulary], [...] -> [...]. For a temperature, divide the logits by it."""
    return log_softmax(logits).gather(-1, targets[..., None]).squeeze(-1)


def entropy(logits: Tensor) -> Tensor:
    """[..., vocabulary] -> [...], in nats."""
    logp = log_softmax(logits)
    return -(logp.exp() * logp.clamp(min=-1e4)).sum(-1)  # the clamp makes 0 log 0 = 0


def sequence_logprobs(logprobs: Tensor, mask: Tensor) -> Tensor:
    """[batch, time] -> [batch]: log pi(response | prompt)."""
    return logprobs.where(mask.bool(), 0).sum(-1)


def sft_loss(logprobs: Tensor, mask: Tensor) -> Tensor:
    """[batch, time]: the negative log-likelihood of each token."""
    return (-logprobs).where(mask.bool(), 0)


def bradley_terry_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """[pairs]: -log P(chosen wins), where P = sigmoid(its score - the other's)."""
    return -F.logsigmoid(chosen - rejected)


def dpo_loss(
    chosen: Tensor,
    rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    beta: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """[pairs], from whole responses' log-probs. Rafailov et al. 2023, equation 7.

    It is Bradley-Terry on the implicit reward beta log(pi / pi_ref). `label_smoothing` is the
    chance that a pair's label is wrong.
    """
    winner, loser = beta * (chosen - reference_chosen), beta * (rejected - reference_rejected)
    as_labelled, flipped = bradley_terry_loss(winner, loser), bradley_terry_loss(loser, winner)
    return (1 - label_smoothing) * as_labelled + label_smoothing * flipped


def ipo_loss(
    chosen: Tensor,
    rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    beta: float,
) -> Tensor:
    """[pairs]: aims the gap between log-ratios at 1 / (2 beta). Azar et al. 2023, equation 17."""
    gap = (chosen - reference_chosen) - (rejected - reference_rejected)
    return (gap - 1 / (2 * beta)) ** 2


def wins(chosen: Tensor, rejected: Tensor) -> Tensor:
    """[pairs]: 1 where the chosen is ahead, 0 where behind. A tie is a coin toss, worth 0.5."""
    return ((chosen - rejected).sign() + 1) / 2
