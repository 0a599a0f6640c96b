"""Seeded simulations: an interval holds the truth as often as it claims, or errs on the wide side."""

import numpy as np
import pytest

from tianshou_ext.inference.intervals import (
    interquartile_interval,
    interquartile_mean,
    mean_band,
    mean_interval,
    paired,
)
from tianshou_ext.judging.play.contest import EARLY, LAST, LOOKS

DRAWS = {
    "normal": (lambda rng, shape: rng.normal(size=shape), 0.0),
    "exponential": (lambda rng, shape: rng.exponential(size=shape), 1.0),
    "lognormal": (lambda rng, shape: -rng.lognormal(size=shape), -np.exp(0.5)),
    "share": (lambda rng, shape: 1.0 * (rng.random(shape) < 0.9), 0.9),
    "crashes": (lambda rng, shape: rng.normal(size=shape) - 20 * (rng.random(shape) < 0.15), -3.0),
}


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


def test_by_hand():
    assert mean_interval(np.array([1.0, 2, 3])) == pytest.approx((2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-4)
    assert mean_interval(np.r_[0.0, np.ones(9)])[1] == pytest.approx(0.975**0.1)
    assert [mean_interval(np.full(10, value)) for value in (0.0, 1.0, 5.0)] == [(0, 0), (1, 1), (5, 5)]
    assert paired(np.ones(3), np.zeros(3), False).low < 0 < paired(np.ones(6), np.zeros(6), False).low
    assert np.isnan(mean_interval(np.ones(1))).all()
    assert interquartile_mean(np.array([-100, 1, 2, 3, 4, 5, 6, 100])) == 3.5
    assert paired(np.arange(5.0), np.arange(5.0), False) == (0, 0, 0)


@pytest.mark.parametrize("count", [20, 100])
@pytest.mark.parametrize("kind", DRAWS)
def test_the_mean_of_episodes(kind, count):
    draw, truth = DRAWS[kind]
    samples = draw(np.random.default_rng(0), (2000, count))
    held = coverage(map(mean_interval, samples[samples.std(1) > 0]), truth)  # The others show nothing of the spread.
    assert 0.93 <= held <= (0.975 if kind == "normal" else 1)


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 8, 16])
def test_a_sweeps_interval_and_a_curves_band(seeds):
    values = np.random.default_rng(0).normal(size=(2000, seeds))
    assert coverage(map(interquartile_interval, values), 0) >= 0.93
    assert coverage(zip(*mean_band(values.T), strict=True), 0) >= 0.93


def stopped_early(gaps):
    for look in LOOKS:
        early = paired(gaps[:look], np.zeros(look), False, EARLY)
        if early.low > 0 or early.high < 0:
            return early
    return paired(gaps, np.zeros(len(gaps)), False, LAST)


@pytest.mark.parametrize("lead", [0, 0.3, 1])
@pytest.mark.parametrize("kind", ["normal", "exponential", "lognormal"])
def test_a_verdict_that_may_stop_early(kind, lead):
    draw, truth = DRAWS[kind]
    ends = [stopped_early(gaps) for gaps in draw(np.random.default_rng(1), (500, 1000)) - truth + lead]
    assert coverage([end[1:] for end in ends], lead) >= 0.93
    if not lead:
        assert np.mean([end.low > 0 for end in ends]) <= 0.05
