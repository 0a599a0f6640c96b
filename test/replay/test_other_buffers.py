"""What is kept beside a buffer must not outlive the rows, the buffer or the settings that it was made for."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import build, update, vector
from tianshou.data import VectorReplayBuffer

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows


class Wander(gym.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, space=None, reward=0.0):
        self.observation_space, self.reward = space or spaces.Box(-9, 9, (2,)), reward

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed) if seed is not None else None
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), self.reward, False, self.t == 20, {}


def filled(algorithm, buffer, seed, make=Wander):
    tx.FastCollector(algorithm, vector(make), buffer, seed=seed).collect(n_step=200, random=True)
    return buffer


def bonus(algorithm, buffer):
    rows = Rows(buffer)
    return algorithm.reward_pipeline.read(rows, rows.everything())


@pytest.mark.parametrize("kind", [tx.FastReplayBuffer, VectorReplayBuffer])
def test_the_novelty_bonus_follows_the_observation_and_not_its_place(kind):
    algorithm = build(tx.DQN, Wander, novelty=0.5)
    buffer = filled(algorithm, kind(400, 2), seed=0)
    update(algorithm, buffer)
    first = bonus(algorithm, buffer)
    assert first.std() > 0.1
    for size in (400, 600):
        np.testing.assert_allclose(bonus(algorithm, filled(algorithm, kind(size, 2), seed=0)), first)
    loaded = build(tx.DQN, Wander, novelty=0.5)
    loaded.load_state_dict(algorithm.state_dict())
    np.testing.assert_allclose(bonus(loaded, buffer), first)
    buffer.reset()
    update(algorithm, filled(algorithm, buffer, seed=1))
    np.testing.assert_allclose(bonus(algorithm, buffer), bonus(algorithm, filled(algorithm, kind(600, 2), seed=1)))


def test_a_recorded_step_follows_a_new_discount():
    def td_error(compile):
        algorithm = build(tx.DQN, Wander, compile=compile)
        algorithm.runner.defers = True
        buffer = filled(algorithm, tx.FastReplayBuffer(400, 2), 0, lambda: Wander(reward=1.0))
        for _ in range(6):
            update(algorithm, buffer)
        algorithm.settings = dataclasses.replace(algorithm.settings, gamma=0.1)
        return update(algorithm, buffer).td_error

    assert td_error(True) == pytest.approx(td_error(False), rel=1e-4)


@pytest.mark.parametrize("space", [spaces.Discrete(4, dtype=np.uint16), spaces.Box(0, 9, (), np.uint64)])
def test_wide_unsigned_numbers_are_read_as_they_were_stored(space):
    algorithm = build(tx.DQN, lambda: Wander(space))
    buffer = filled(algorithm, tx.FastReplayBuffer(400, 2), 0, lambda: Wander(space))
    update(algorithm, buffer)
    np.testing.assert_array_equal(algorithm.batch_of(buffer, [0, 5, 9])["obs"], buffer.obs[[0, 5, 9]])
