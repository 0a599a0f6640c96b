import gymnasium as gym
import numpy as np
import pytest
from helpers import build, mean_return, solve, update, vector

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows


class Shift(gym.Env):
    """Each step pays an income, and 1 more for the shown choice. `lengths` are the episodes', and the last repeats."""

    observation_space = gym.spaces.Box(0, 99, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, lengths=(4,), income=100.0, bonus=1.0, terminates=True):
        self.lengths, self.income, self.bonus, self.terminates = list(lengths), income, bonus, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.lengths.pop(0) if len(self.lengths) > 1 else self.lengths[0]
        return self.show(), {}

    def show(self):
        self.wanted = self.np_random.integers(2)
        return np.float32([self.left, self.wanted])

    def step(self, action):
        reward = self.income + self.bonus * (action == self.wanted)
        self.left -= 1
        return self.show(), reward, self.terminates and not self.left, not (self.terminates or self.left), {}


def taken_off(collections=(40,), gamma=0.9, **options):
    """What the pipeline takes off the env's rewards after each collection, and the last buffer and statistics."""
    algorithm = build(tx.DQN, Shift, return_scaling=True, gamma=gamma)
    collector = tx.FastCollector(algorithm, vector(lambda: Shift(**options)), tx.FastReplayBuffer(400, 2))
    found = []
    for steps in collections:
        collector.collect(n_step=steps, random=True)
        stats = update(algorithm, collector.buffer)
        rows = Rows(collector.buffer)
        index = rows.ordered()[0]
        (difference,) = np.unique((rows.columns["rew"][index] - algorithm.reward_pipeline.read(rows, index)).round(9))
        found.append(difference)
    return found, collector.buffer[:], stats


@pytest.mark.parametrize("collections", [(40,), (6, 34, 32)])
def test_the_mean_before_the_last_step_is_taken_off_and_reported_values_get_it_back(collections):
    found, rows, stats = taken_off(collections)
    assert found[-1] == pytest.approx(rows.rew[~rows.done].mean())
    assert stats.q_mean == pytest.approx(100.5 * (1 + 1.9 + 2.71 + 3.439) / 4, abs=3)


@pytest.mark.parametrize("options", [{"lengths": (4, 3, 4)}, {"terminates": False}, {"bonus": 0.0}, {"gamma": 0.5}])
def test_nothing_is_taken_off_where_it_could_do_harm(options):
    assert taken_off(**options)[0] == [0]


def test_one_shorter_episode_ends_it_for_good():
    found = taken_off((40, 32, 80), lengths=(4,) * 7 + (3, 4))[0]
    assert found == [pytest.approx(100.5, abs=0.5), 0, 0]


def test_an_income_before_a_deadline_does_not_hide_the_choice():
    def make():
        return Shift(lengths=(24,), income=1e4)

    run = solve("ppo", make, gamma=0.99, steps=3072)
    assert mean_return(run, make) - 24e4 > 22


def test_a_demonstration_that_ends_sooner_keeps_its_lead():
    algorithm = build(tx.DQN, Shift, return_scaling=True, gamma=0.9)
    buffer = tx.FastReplayBuffer(400, 2)
    buffer.keep(10)
    shown = tx.FastCollector(algorithm, Shift(lengths=(2,)), tx.FastReplayBuffer(10, 1))
    shown.collect(n_step=4, random=True)
    for row in range(4):
        buffer.add(shown.buffer[[row]], [2])
    tx.FastCollector(algorithm, vector(Shift), buffer).collect(n_step=40, random=True)
    update(algorithm, buffer)
    rows = Rows(buffer)
    assert algorithm.reward_pipeline.read(rows, rows.everything()).min() >= 100
