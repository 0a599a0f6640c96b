import math

import numpy as np
import pytest
from helpers import batch_of, case, collect

from tianshou_ext.replay.buffers import FastReplayBuffer, rewrite
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.lagrange import LagrangeMultiplier


def sizes():
    return 6.0, 2.0, 0.5


def test_a_price_that_drowns_the_rewards_rises_slowly_however_large_the_excess():
    price = LagrangeMultiplier(bound=1.0, value=12.0, scale=3.0, cost_size=2.0, dominant_value=12.0, integral=1.0)
    price.trained([0.0, 100.0], 1.0)
    price.adapt(0.1, 0.01, sizes)
    assert price.integral == pytest.approx(1 + 40 * 0.01 / (1 + 4))


def test_the_price_by_hand():
    price = LagrangeMultiplier(bound=1.0)
    price.trained([0.0, 1.0], 1.0)
    price.adapt(0.1, 0.01, sizes)
    assert price.value == 0, "the bound has not been reached"
    price.trained([0.0, 6.0], 100.0)
    price.adapt(0.1, 0.01, sizes)
    error = (3 - 1) / (3 + 1)
    assert price.value == pytest.approx(6 / 2 * 0.1 * math.exp(0.5 * error))
    rise = 40 * error * 0.01
    price.adapt(0.1, 0.01, sizes)
    assert price.value == pytest.approx(6 / 2 * 0.1 * math.exp(rise + 0.5 * error))
    price.trained([0.0], 100.0)
    before = price.integral - rise / 2  # As the cost crosses its aim, half of the rise is taken back.
    for progress, fall in [(0.5, 0.2), (0.65, 0.3), (0.9, 0.3)]:
        price.adapt(progress, 0.01, sizes)
        assert price.integral == pytest.approx(before - fall)
    price.adapt(0.2, 0.5, sizes)
    assert price.integral == pytest.approx(before - 0.8), "however long the stretch"
    for _ in range(10):
        price.adapt(0.2, 0.5, sizes)
    assert price.value == 0


def test_it_follows_the_deployed_policy_and_not_the_one_that_explores():
    price = LagrangeMultiplier(bound=1.0)
    price.trained([0.0, 16.0], 100.0)
    price.check([2.0, 2.0])
    assert price.expected() == 2
    price.trained([4.0], 100.0)
    assert price.expected() == 1


def test_a_bound_of_0_holds_its_price_once_it_is_kept():
    price = LagrangeMultiplier(bound=0.0)
    price.trained([4.0], 100.0)
    price.adapt(0.1, 0.01, sizes)
    price.trained([0.0], 100.0)
    price.adapt(0.1, 0.01, sizes)
    held = price.value
    price.adapt(0.1, 0.3, sizes)
    assert price.value == held > 0


@pytest.mark.parametrize("name", ["dqn", "maddpg"])
def test_a_batch_is_priced_when_it_is_drawn(name):
    algorithm, make_env = case(name, n_step=1)
    buffer = collect(algorithm, make_env, buffer=FastReplayBuffer(100, 2))
    index = Rows(buffer).ordered()[0]
    rewrite(buffer, {"info": {"costs": np.c_[index, np.ones(len(index))]}}, index)
    free = batch_of(algorithm, buffer, index)["reward"]
    algorithm.reward_pipeline.multipliers = np.array([2.0, 0.5])
    charged = (free - batch_of(algorithm, buffer, index)["reward"]).numpy()
    acting = batch_of(algorithm, buffer, index)["weight"].numpy() > 0
    assert charged[acting] == pytest.approx(np.broadcast_to(2 * index + 0.5, charged.shape)[acting], abs=1e-3)
