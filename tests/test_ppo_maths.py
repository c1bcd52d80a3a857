"""ppo.py and ema.py against numbers worked by hand, and against direct sums."""

import math

import pytest
import torch
from helpers import length_mask
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf import ppo
from minirlhf.ema import EMA, ema_update

lengths = st.lists(st.integers(1, 7), min_size=1, max_size=5)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def noise(mask, seed):
    """Random numbers inside the mask, and NaN outside it."""
    values = torch.randn(mask.shape, dtype=torch.float64, generator=torch.manual_seed(seed))
    return values.masked_fill(~mask, math.nan)


def test_the_score_goes_on_the_last_real_token():
    mask, zeros = length_mask([3, 4]), torch.zeros(2, 4)
    rewards = ppo.token_rewards(torch.tensor([3.0, -1.0]), zeros, zeros, mask, kl_coef=0.1)
    assert rewards.tolist() == [[0, 0, 3, 0], [0, 0, 0, -1]]


@given(lengths)
def test_token_rewards_sum_to_the_score_minus_beta_kl(lengths):
    mask = length_mask(lengths)
    logp, ref, scores = noise(mask, 0), noise(mask, 1), noise(mask, 2)[:, 0]
    kl = tensor([(logp[i, :n] - ref[i, :n]).sum() for i, n in enumerate(lengths)])
    assert_close(ppo.response_kl(logp, ref, mask), kl)
    assert_close(ppo.token_rewards(scores, logp, ref, mask, 0.3).sum(-1), scores - 0.3 * kl)


@pytest.mark.parametrize("beyond", [777.0, math.nan])
def test_gae_reads_nothing_past_the_end(beyond):
    rewards, values = tensor([[0, 2, beyond]]), tensor([[0.25, 0.5, beyond]])
    advantages, returns = ppo.gae(rewards, values, torch.tensor([[True, True, False]]), 1, 0.5)
    assert advantages.tolist() == [[1.0, 1.5, 0]]
    assert returns.tolist() == [[1.25, 2.0, 0]]


@given(lengths, st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_its_defining_sum(lengths, gamma, lam):
    mask = length_mask(lengths)
    rewards, values = noise(mask, 0), noise(mask, 1)
    advantages, _ = ppo.gae(rewards, values, mask, gamma, lam)
    assert advantages.dtype == torch.float64
    for i, n in enumerate(lengths):
        v = [*values[i, :n].tolist(), 0]
        deltas = [rewards[i, t].item() + gamma * v[t + 1] - v[t] for t in range(n)]
        sums = [sum((gamma * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(n)]
        assert advantages[i, :n].tolist() == pytest.approx(sums)


def test_whitening_is_over_all_real_tokens_with_the_population_variance():
    whitened = ppo.whiten(tensor([[1, 3, math.nan], [5, 7, 9]]), length_mask([2, 3]))
    assert whitened.flatten().tolist() == pytest.approx(
        [-1.414, -0.707, 0, 0, 0.707, 1.414], abs=1e-3
    )
    assert ppo.whiten(tensor([[4]]), length_mask([1])).item() == 0


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "clipped"),
    [(1.5, 1, -1.2, True), (0.5, 1, -0.5, False), (1.5, -1, 1.5, False), (0.5, -1, 0.8, True)],
)
def test_the_clip_takes_the_pessimistic_side(ratio, advantage, loss, clipped):
    logp = tensor([[math.log(ratio), math.nan]]).requires_grad_()
    got, bit = ppo.policy_loss(
        logp, tensor([[0, 0]]), tensor([[advantage, 9]]), length_mask([1, 2])[:1]
    )
    got.sum().backward()
    assert got[0].tolist() == pytest.approx([loss, 0])
    assert bit.tolist() == [[clipped, False]]
    assert logp.grad[0].tolist() == pytest.approx([0 if clipped else loss, 0])


def test_the_value_loss_gives_no_credit_beyond_the_clip():
    values, old, returns = tensor([[1, -1, 0.1]]), tensor([[0, 0, 0]]), tensor([[1, 1, 1]])
    loss = ppo.value_loss(values, old, returns, length_mask([3]), clip=0.2)
    assert loss[0].tolist() == pytest.approx([0.5 * 0.8**2, 0.5 * 2**2, 0.5 * 0.9**2])


def test_k3_is_unbiased_and_never_negative():
    p, q = tensor([0.7, 0.2, 0.1]), tensor([0.1, 0.3, 0.6])
    estimates = ppo.k3(p.log(), q.log())
    assert estimates.min() >= 0
    assert_close((p * estimates).sum(), (p * (p / q).log()).sum())


def test_the_controller_is_fed_nats_per_response():
    logp, mask = torch.full((50, 30), 0.3), length_mask([30] * 50)
    controller = ppo.KLController(coef=0.1, target=6, horizon=1000)
    controller.update(ppo.response_kl(logp, 0 * logp, mask).mean().item(), responses=50)
    assert controller.coef == pytest.approx(0.101)


@pytest.mark.parametrize(("target", "kl", "coef"), [(6, 0, 0.099), (6, 6.6, 0.1005), (0, 9, 0.1)])
def test_the_controller_is_proportional_clipped_and_off_at_target_0(target, kl, coef):
    controller = ppo.KLController(0.1, target, horizon=1000)
    controller.update(kl, 50)
    assert controller.coef == pytest.approx(coef)


def test_group_advantages():
    rewards = tensor([[1, 2, 6], [5, 5, 5]])
    assert_close(ppo.rloo(rewards), tensor([[-3, -1.5, 4.5], [0, 0, 0]]))
    assert_close(ppo.grpo(rewards), tensor([[-2, -1, 3], [0, 0, 0]]) / math.sqrt(14 / 3))


def test_explained_variance():
    returns, mask = tensor([[1, 2, 3]]), length_mask([3])
    fits = [ppo.explained_variance(k * returns, returns, mask).item() for k in (1, 0.5, 0)]
    assert fits == pytest.approx([1, 0.75, 0])


def test_the_reward_scale_neither_divides_by_zero_nor_clips():
    assert ppo.RewardScale.fit(tensor([0.3, 0.1 + 0.2]))(tensor([1.3])).item() == pytest.approx(1)
    scale = ppo.RewardScale.fit(tensor([-11.606, -11.594]))
    assert scale(tensor([5])).item() == pytest.approx(16.6 / 0.006)


def test_an_average_of_bf16_weights_still_moves():
    average, weight = torch.tensor([1.0]), torch.tensor([1.25], dtype=torch.bfloat16)
    for _ in range(100):
        ema_update([average], [weight], decay=0.99)
    assert average.item() == pytest.approx(1.1585, abs=1e-4)


def test_the_ema_is_a_weighted_mean_that_leaves_out_the_start():
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()
    ema = EMA(model, decay=0.5)
    for value in (1.0, 2.0, 4.0):
        model.weight.data.fill_(value)
        ema.update()
    assert ema.average.weight.item() == pytest.approx((0.25 * 1 + 0.5 * 2 + 4) / 1.75)


def test_the_spring_acts_near_and_over_the_target_and_lets_go_again():
    controller, coefs = ppo.KLController(1, target=10, horizon=math.inf, stiffness=2), []
    for kl in (8, 14, 27, 90, 0, 0, 0):  # recent KL is 4, 9, 18, 54, 27, 13.5, 6.75
        controller.update(kl, 50)
        coefs.append(controller.coef)
    assert coefs == pytest.approx([1, 1, 4, (20 / 9) ** 2, (20 / 9) ** 2, 2.25, 1])
