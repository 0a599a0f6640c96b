"""The pure functions, against values worked out by hand and against torch.distributions."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as D
from torch import tensor as T

from tianshou_ext.losses import surrogate, td
from tianshou_ext.losses.reduce import mean_weights, weighted_mean
from tianshou_ext.nets.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical
from tianshou_ext.replay.returns import gae, n_step_return

close = torch.testing.assert_close


def test_td_target_and_losses():
    close(td.td_target(T([1.0, 2]), T([0.5, 0]), T([4.0, 9])), T([3.0, 2]))
    close(td.td_loss(T([0.5, 3]), T([0.0, 0]), 1.0), T([0.125, 2.5]))
    close(td.td_loss(T([0.5, 3]), T([0.0, 0]), None), T([0.25, 9]))


def test_greedy_value_skips_illegal_actions():
    q, chooser = T([[1.0, 2, 3]] * 4), T([[0.0, 9, 5], [0, 9, 5], [0, -math.inf, -1], [0, 9, 5]])
    mask = T([[1, 1, 1], [1, 0, 1], [0, 1, 1], [0, 0, 0]]).bool()
    close(td.greedy_value(q, chooser, mask), T([2.0, 3, 3, 0]))


def test_surrogate_clips_only_where_that_is_pessimistic():
    ratio = T([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    loss = surrogate.surrogate_loss(ratio, T([2.0, -2, 2, -2, 1]), 0.2)
    close(loss, T([-2.4, 3, -1, 1.6, -1.1]))
    close(torch.autograd.grad(loss.sum(), ratio)[0], T([0.0, 2, -2, 0, -1]))


def test_value_loss_takes_the_larger_error():
    value, old, target = T([3.0, 3]), T([1.0, 1]), T([4.0, 0])
    close(surrogate.value_loss(value, old, target, 0.5), T([6.25, 9]))
    close(surrogate.value_loss(value, old, target, None), T([1.0, 9]))


@pytest.mark.parametrize(
    ("coef", "kl", "expected"),
    [(0.2, 0.021, 0.3), (0.2, 0.004, 0.1), (0.2, 0.01, 0.2), (0, 1, 0), (0, 0, 0), (90, 1, 100), (1.5e-4, 0, 1e-4)],
)
def test_kl_coefficient(coef, kl, expected):
    assert surrogate.adapt_kl_coef(coef, kl, 0.01) == pytest.approx(expected)


def test_soft_values_and_temperature():
    close(td.soft_value(T(3.0), T(-2.0), T(0.5)), T(4.0))
    close(td.expected_soft_value(T([1.0, 3]), T([0.5, 0.5]).log(), T(2.0)), T(2 + 2 * math.log(2)))
    close(td.temperature_loss(T(2.0), T(1.5), 0.5), T(2.0))


def test_weighted_mean_leaves_out_invalid_elements():
    assert weighted_mean(T([1.0, 99, 3]), mean_weights(T([True, False, True]))) == 2
    assert weighted_mean(T([1.0]), mean_weights(T([False]))) == 0


def test_n_step_return_discounts_by_the_steps_taken():
    total, discount = n_step_return(T([[1.0, 2, 4]] * 3), T([3, 2, 2]), T([False, False, True]), 0.5)
    assert total.tolist() == [3, 2, 2]
    assert discount.tolist() == [0.125, 0.25, 0]


def test_each_cut_of_a_return_has_its_own_sum_and_discount():
    total, discount = n_step_return(T([[1.0, 2, 4]] * 2), T([3, 2]), T([False, True]), 0.5, cuts=True)
    assert total.tolist() == [[1, 2, 3], [1, 2, 2]]
    assert discount.tolist() == [[0.5, 0.25, 0.125], [0.5, 0, 0]]


def test_gae_stops_at_boundaries():
    assert gae(T([1.0, 1, 4]), T([True, False, False]), 0.25, 3).tolist() == [1.25, 1, 4]


@pytest.mark.parametrize("rows", [1, 2, 5, 16, 17, 100])
def test_gae_by_doubling_equals_the_recursion(rows):
    rng = np.random.default_rng(rows)
    errors, same_episode = rng.standard_normal((rows, 2)), rng.random((rows, 2)) < [0.8, 1]
    expected = np.zeros((rows + 1, 2))
    for row in reversed(range(rows)):
        expected[row] = errors[row] + 0.9 * same_episode[row] * expected[row + 1]
    assert gae(T(errors), T(same_episode), 0.9, rows).numpy() == pytest.approx(expected[:-1])


def references():
    a, b = torch.randn(2, 5, 6)
    parts = [D.Independent(D.Categorical(logits=x.view(5, 2, 3)), 1) for x in (a, b)]
    yield Categorical(6), a, b, D.Categorical(logits=a), D.Categorical(logits=b)
    yield MultiCategorical([3, 3]), a, b, *parts
    yield Bernoulli(6), a, b, *(D.Independent(D.Bernoulli(logits=x), 1) for x in (a, b))
    yield (
        Gaussian(6),
        (a, b.exp()),
        (b, a.exp()),
        *(D.Independent(D.Normal(x, y.exp()), 1) for x, y in ((a, b), (b, a))),
    )


def test_distributions_match_torch():
    for ours, old, new, old_reference, new_reference in references():
        old, new, act = ours.params(old), ours.params(new), old_reference.sample()
        close(ours.log_prob(old, act), old_reference.log_prob(act))
        close(ours.entropy(old), old_reference.entropy())
        close(ours.kl(old, new), D.kl_divergence(old_reference, new_reference))
        close(ours.sample(old, None).float(), old_reference.mode.float())
        # The mean of -log p over our own samples is the entropy.
        many = {name: value[:1].expand(20_000, -1) for name, value in old.items()}
        samples = ours.sample(many, T(ours.noise(np.random.default_rng(0), 20_000)))
        close(-ours.log_prob(many, samples).mean(), old_reference.entropy()[0], atol=0.05, rtol=0)


def test_masked_and_underflowed_probabilities_stay_finite():
    dist, mask = Categorical(3), T([True, True, False])
    uniform, peaked = dist.params(T([0.0, 0, 5]), mask), dist.params(T([0.0, -500, 0]), mask)
    close(dist.entropy(uniform), T(math.log(2)))
    close(dist.kl(uniform, peaked), T(250 - math.log(2)))


def test_squashed_log_probability():
    dist, mean, std, noise = Gaussian(3), torch.randn(4, 3) / 2, torch.rand(4, 3) + 0.1, torch.randn(4, 3) / 2
    act, log_prob = dist.squashed(dist.params((mean, std)), noise)
    reference = D.TransformedDistribution(D.Normal(mean, std), D.TanhTransform())
    close(log_prob, reference.log_prob(act).sum(-1), atol=1e-4, rtol=1e-4)
    assert dist.squashed(dist.params((mean + 50, std)), noise)[1].isfinite().all()
