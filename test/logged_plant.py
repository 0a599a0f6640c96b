"""A plant with a known answer, and tables of its history."""

import functools

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces

import tianshou_ext as tx

LENGTH = 10
BEST = {"day": 0.65, "night": 0.35}
ROLES = {"observations": ["shift", "heat", "clock"], "actions": ["valve"], "reward": "profit", "episode": "batch"}


class Plant(gym.Env):
    """The best valve depends on the shift. The rule's 0.5 earns 1.5 an episode less."""

    observation_space = spaces.Dict(shift=spaces.Text(5), heat=spaces.Box(-9, 9, (1,)), clock=spaces.Discrete(11))
    action_space = spaces.Box(0, 1, (1,))

    def _observed(self):
        self.shift = "day" if self.np_random.random() < 0.5 else "night"
        return {"shift": self.shift, "heat": np.float32([self.heat]), "clock": self.clock}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock, self.heat = 0, self.np_random.random()
        return self._observed(), {}

    def step(self, action):
        reward = -abs(float(action[0]) - BEST[self.shift])
        self.clock, self.heat = self.clock + 1, 0.5 * self.heat + float(action[0]) + 0.05 * self.np_random.normal()
        return self._observed(), reward, False, self.clock == LENGTH, {"flow": float(action[0])}


def history(noise, episodes=100, rule=lambda obs: 0.5):
    env, rng, rows = Plant(), np.random.default_rng(0), []
    for batch in range(episodes):
        obs = env.reset(seed=batch)[0]
        for _ in range(LENGTH):
            valve = float(np.clip(rule(obs) + noise * rng.normal(), 0, 1))
            following, profit, *_ = env.step([valve])
            rows.append(obs | {"heat": float(obs["heat"][0]), "batch": batch, "valve": valve, "profit": profit})
            obs = following
    return pd.DataFrame(rows).assign(flow=lambda frame: frame["valve"])


@functools.cache
def varied_logs():
    """One object, so that its simulator is fitted once."""
    return tx.read_logs(history(0.15), **ROLES, costs=["flow"])


def half_open(row):
    assert row["shift"] in BEST
    return {"valve": 0.5}
