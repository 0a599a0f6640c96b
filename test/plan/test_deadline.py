"""A time limit that the observation shows ends the task."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import mean_return, quick_train
from pettingzoo import ParallelEnv

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows
from tianshou_ext.store.config_file import read_config


class Savings(gym.Env):
    """Saving doubles the pot, and spending pays it out. The best is to spend on the last day, which pays 8."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, clock=lambda day, days: day / days, days=4):
        self.clock, self.days = clock, days

    def look(self):
        return np.float32([self.pot + self.np_random.random() / 100, self.clock(self.day, self.length)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.pot, self.length = 0, 1.0, self.days or self.np_random.integers(4, 9)
        return self.look(), {}

    def step(self, action):
        paid, self.pot, self.day = action * self.pot, 1.0 if action else min(2 * self.pot, 8), self.day + 1
        return self.look(), paid, False, self.day == self.length, {}


class Savers(ParallelEnv):
    metadata, possible_agents, render_mode = {"name": "savers"}, ["a_0"], None

    def __init__(self):
        self.own = Savings()

    def observation_space(self, agent):
        return self.own.observation_space

    def action_space(self, agent):
        return self.own.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a_0"]
        return tuple({"a_0": part} for part in self.own.reset(seed=seed))

    def step(self, actions):
        step = self.own.step(actions["a_0"])
        self.agents = [] if step[3] else self.agents
        return tuple({"a_0": part} for part in step)


def settings(env, **given):
    return read_config(quick_train("dqn", env, steps=600, warmup_steps=590, eval_every=0, **given).path / "config.toml")


@pytest.mark.parametrize(
    ("clock", "days", "shown"),
    [
        (lambda day, days: day, 6, True),
        (lambda day, days: days - day, 0, True),
        (lambda day, days: day / days, 0, True),
        (lambda day, days: day == days - 1, 6, True),
        (lambda day, days: 0, 6, False),
        (lambda day, days: day % 3, 6, False),
    ],
)
def test_which_clocks_show_the_deadline(clock, days, shown):
    assert settings(functools.partial(Savings, clock, days))["finite_horizon"] == shown


def test_the_horizon_reaches_the_deadline_and_a_given_value_wins():
    assert settings(functools.partial(Savings, days=50))["gamma"] == pytest.approx(1 - 1 / 250)
    assert settings(Savings, finite_horizon=False, gamma=0.5).items() >= {"finite_horizon": False, "gamma": 0.5}.items()
    assert not settings("CartPole-v1")["finite_horizon"]


def logged():
    env = Savings()
    observations = [env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(4))]
    ends = {"terminations": [False] * 4, "truncations": [False] * 3 + [True]}
    return [{"observations": observations, "actions": [0] * 4, "rewards": [0.0] * 4, **ends}]


@pytest.mark.parametrize(
    ("env", "given"),
    [
        (Savings, {}),
        (Savings, {"demonstrations": logged()}),
        *(
            (functools.partial(gym.vector.SyncVectorEnv, [Savings] * 2, autoreset_mode=m), {})
            for m in ("NextStep", "SameStep")
        ),
    ],
)
def test_no_value_is_taken_from_beyond_the_deadline(env, given, monkeypatch):
    seen, update = [], tx.DQN.update
    monkeypatch.setattr(tx.DQN, "update", lambda self, buffer, size: seen.append(buffer) or update(self, buffer, size))
    quick_train("dqn", env, steps=200, eval_every=0, **given)
    rows = seen[-1][Rows(seen[-1]).ordered()[0]]
    assert rows.terminated.any()
    assert (rows.terminated == (rows.obs_next[:, 1] == 1)).all()


@pytest.mark.parametrize(("algorithm", "env", "steps"), [("dqn", Savings, 2000), ("mappo", Savers, 6000)])
def test_the_agent_spends_on_the_last_day(algorithm, env, steps):
    assert mean_return(tx.train(algorithm, env, steps=steps, eval_every=0, progress=False)) == 8
