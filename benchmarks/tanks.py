"""A row of water tanks, of any length, in each form that the package takes. It only serves for timing."""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from gymnasium import spaces


class Tanks(gym.Env):
    """Each pump feeds a tank, from which a town draws. Power is dear by day, and an empty tank is a cost."""

    def __init__(self, count: int = 3, hours: int = 96) -> None:
        self.count, self.hours = count, hours
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 * count + 2,), np.float64)
        self.action_space = spaces.Box(0, 20, (count,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.hour, self.level = 0, self.np_random.uniform(20, 80, self.count)
        return self._seen(), {}

    def _seen(self) -> np.ndarray:
        self.draw = self.np_random.uniform(2, 12, self.count)
        self.price = 0.3 - 0.2 * np.cos(self.hour * np.pi / 12)
        return np.concatenate([self.level, self.draw, [self.price, self.hour % 24]])

    def step(self, action: np.ndarray) -> tuple:
        level = self.level + action - self.draw
        short = float(np.maximum(-level, 0).sum())
        reward = -self.price * float(action.sum()) - 2 * short
        self.hour, self.level = self.hour + 1, level.clip(0, 100)
        return self._seen(), reward, False, self.hour == self.hours, {"cost": float(short > 0)}


def top_up(obs: np.ndarray) -> np.ndarray:
    return (40 - obs[: len(obs) // 2 - 1]).clip(0, 20)


def switched(count: int) -> gym.Env:
    """One pump runs at a time, or none."""
    choices = 20 * np.eye(count + 1, count)
    return gym.wrappers.TransformAction(Tanks(count), choices.__getitem__, spaces.Discrete(count + 1))


class Crew(gym.Wrapper):
    """An agent for each tank."""

    def __init__(self, count: int) -> None:
        super().__init__(Tanks(count))
        self.observation_space = spaces.Tuple([spaces.Box(-np.inf, np.inf, (4,), np.float64)] * count)
        self.action_space = spaces.Tuple([spaces.Box(0, 20, (1,))] * count)

    def _split(self, obs: np.ndarray) -> tuple:
        return tuple(np.array([*own, *obs[-2:]]) for own in obs[:-2].reshape(2, -1).T)

    def reset(self, **options: Any) -> tuple:
        obs, info = self.env.reset(**options)
        return self._split(obs), info

    def step(self, action: Any) -> tuple:
        obs, reward, *rest = self.env.step(np.concatenate(action))
        return self._split(obs), [reward] * len(action), *rest


class Levels(gym.Wrapper):
    """Only reaching the wanted levels is paid."""

    def __init__(self, count: int) -> None:
        super().__init__(Tanks(count))
        goal = spaces.Box(0, 100, (count,), np.float64)
        self.observation_space = spaces.Dict(observation=self.observation_space, achieved_goal=goal, desired_goal=goal)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (np.abs(achieved - desired).mean(-1) < 5) - 1.0

    def _seen(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        return {"observation": obs, "achieved_goal": obs[: len(self.goal)], "desired_goal": self.goal}

    def reset(self, **options: Any) -> tuple:
        obs, info = self.env.reset(**options)
        self.goal = self.np_random.uniform(20, 80, self.action_space.shape)
        return self._seen(obs), info

    def step(self, action: np.ndarray) -> tuple:
        obs, _, *rest = self.env.step(action)
        return self._seen(obs), float(self.compute_reward(obs[: len(self.goal)], self.goal, {})), *rest


def history(count: int, episodes: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Of the rule with some noise, and the keywords with which `read_logs` takes it."""
    env, rng, rows = Tanks(count), np.random.default_rng(0), []
    for episode in range(episodes):
        obs = env.reset(seed=episode)[0]
        for _ in range(env.hours):
            action = (top_up(obs) + rng.normal(0, 3, count)).clip(0, 20)
            following, reward, *_ = env.step(action)
            rows.append([episode, reward, *obs, *action])
            obs = following
    seen, taken = [f"sensor {i}" for i in range(len(obs))], [f"pump {i}" for i in range(count)]
    columns = {"observations": seen, "actions": taken, "reward": "reward", "episode": "episode"}
    return pd.DataFrame(rows, columns=["episode", "reward", *seen, *taken]), columns
