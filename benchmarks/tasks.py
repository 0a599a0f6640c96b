"""The no-tuning table: envs made through functions, so that nothing can know them by name."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from user_envs import Battery, Queue, Stock

import tianshou_ext as tx

REWARD_UNIT = 1e4


def other_units(env: gym.Env) -> gym.Env:
    """Rewards times 10,000, and each observation field scaled by 0.001 to 100,000 and shifted far from 0."""
    size = env.observation_space.shape[0]
    scale = np.resize([1e3, 1e-3, 1e5, 0.1], size)
    shift = np.resize([5e4, -2.0, 1e9, 273.15], size)
    space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)
    env = gym.wrappers.TransformObservation(env, lambda obs: obs * scale + shift, space)
    return gym.wrappers.TransformReward(env, lambda reward: reward * REWARD_UNIT)


@dataclass(frozen=True)
class Task:
    algorithm: str
    env: str
    make: Callable[[], gym.Env]
    steps: int
    target: float | None
    """None for a control."""
    unit: float = 1.0
    """What scores are divided by, to compare with the env in its own units."""

    @property
    def name(self) -> str:
        return f"{self.algorithm}/{self.env.split('/')[-1].replace(' ', '-').replace(',', '')}"

    @property
    def has_peer(self) -> bool:
        return self.algorithm in ("dqn", "ppo", "redq") and self.steps <= 200_000 and self.target is not None

    def score(self, folder: Path) -> float:
        return tx.evaluate(folder, env=self.make).mean


def plain(algorithm: str, env: str, steps: int, target: float) -> Task:
    return Task(algorithm, env, lambda: tx.make_env(env), steps, target)


def converted(algorithm: str, env: str, steps: int, target: float) -> Task:
    return Task(algorithm, f"{env}, other units", lambda: other_units(tx.make_env(env)), steps, target, REWARD_UNIT)


def own(algorithm: str, steps: int, box: bool) -> list[Task]:
    """The targets are the scripted rules' scores, which `python benchmarks/user_envs.py` prints."""
    rules = {Stock: (398_932, 399_521), Battery: (1_365, 1_365), Queue: (-187_346, -185_270)}
    return [Task(algorithm, kind.__name__, functools.partial(kind, box), steps, rules[kind][box]) for kind in rules]


def no_tuning_tasks() -> list[Task]:
    return [
        plain("dqn", "CartPole-v1", 50_000, 490),
        converted("dqn", "CartPole-v1", 50_000, 490),
        plain("dqn", "Acrobot-v1", 100_000, -85),
        plain("dqn", "LunarLander-v3", 200_000, 200),
        *own("dqn", 100_000, box=False),
        plain("dqn", "MinAtar/Breakout-v1", 1_000_000, 15.7),
        plain("dqn", "MinAtar/SpaceInvaders-v1", 1_000_000, 44),
        plain("ppo", "CartPole-v1", 50_000, 490),
        plain("ppo", "Pendulum-v1", 100_000, -180),
        converted("ppo", "Pendulum-v1", 100_000, -180),
        *own("ppo", 200_000, box=True),
        plain("ppo", "LunarLander-v3", 500_000, 230),
        plain("ppo", "Hopper-v5", 1_000_000, 3100),
        plain("ppo", "Walker2d-v5", 1_000_000, 3800),
        plain("ppo", "HalfCheetah-v5", 1_000_000, 4100),
        plain("redq", "Pendulum-v1", 3000, -170),
        converted("redq", "Pendulum-v1", 3000, -170),
        *own("redq", 10_000, box=True),
        plain("redq", "Hopper-v5", 100_000, 3000),
        plain("redq", "Walker2d-v5", 100_000, 3500),
        plain("redq", "HalfCheetah-v5", 100_000, 8000),
        plain("redq", "Ant-v5", 100_000, 3000),
    ]
