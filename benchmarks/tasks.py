"""The no-tuning table: envs made through functions, so that nothing can know them by name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import games
import gymnasium as gym
import numpy as np
from user_envs import ENVS, TROUBLES, Battery, Queue, Stock, mean_return, yardsticks

import tianshou_ext as tx

REWARD_UNIT = 1e4
BUSINESS_STEPS = {"ppo": 200_000, "dqn": 100_000, "redq": 15_000}


def other_units(env: gym.Env) -> gym.Env:
    """Rewards times 10,000, and each observation field scaled by 0.001 to 100,000 and shifted far from 0."""
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape, np.float64)
    scale, shift = (np.resize(own, space.shape) for own in ([1e3, 1e-3, 1e5, 0.1], [5e4, -2.0, 1e9, 273.15]))
    env = gym.wrappers.TransformObservation(env, lambda obs: obs * scale + shift, space)
    return gym.wrappers.TransformReward(env, lambda reward: reward * REWARD_UNIT)


@dataclass(frozen=True)
class Task:
    algorithm: str
    env: str
    make: Callable[[], gym.Env]
    steps: int
    target: float
    unit: float = 1.0
    """What scores are divided by, to compare with the env in its own units."""
    judge: Callable[[Path, Callable[[], gym.Env]], float] = lambda run, make: tx.evaluate(run, env=make).mean
    settings: Callable[[], dict[str, Any]] = dict
    """What the user brings besides the env: a rule, logs or limits."""
    also: Callable[[Path], dict[str, float]] = lambda run: {}
    """Other figures of a run."""

    @property
    def name(self) -> str:
        return f"{self.algorithm}/{self.env.split('/')[-1].replace(' ', '-').replace(',', '')}"

    @property
    def has_peer(self) -> bool:
        return (
            self.algorithm in ("dqn", "ppo", "redq")
            and self.steps <= 200_000
            and "MiniGrid" not in self.env
            and self.judge is Task.judge
            and self.settings is dict
        )

    def score(self, folder: Path) -> float:
        return self.judge(folder, self.make)


def plain(algorithm: str, env: str, steps: int, target: float, **options: Any) -> Task:
    return Task(algorithm, env, lambda: tx.make_env(env), steps, target, **options)


def converted(algorithm: str, env: str, steps: int, target: float) -> Task:
    return Task(algorithm, f"{env}, other units", lambda: other_units(tx.make_env(env)), steps, target, REWARD_UNIT)


def business(algorithm: str, kind: type, trouble: type | None = None) -> Task:
    """The score is the agent's gain over random play, as a share of the tuned rule's. All play the same episodes."""
    box, steps = algorithm != "dqn", BUSINESS_STEPS[algorithm]

    def share(run: Path, make: Callable[[], gym.Env]) -> float:
        random, rule = yardsticks(kind, box)
        return (mean_return(make(), tx.load(run)) - random) / (rule - random)

    name = kind.__name__ + (f"+{trouble.__name__}" if trouble else "")
    return Task(algorithm, name, lambda: trouble(kind(box)) if trouble else kind(box), steps, 1.0, judge=share)


def business_tasks() -> list[Task]:
    tasks = [business(algorithm, kind) for algorithm in ("ppo", "dqn", "redq") for kind in ENVS]
    tasks += [business("ppo", kind, trouble) for kind in (Stock, Battery, Queue) for trouble in TROUBLES]
    return tasks + [business(algorithm, Battery, trouble) for algorithm in ("dqn", "redq") for trouble in TROUBLES]


def one_pole(run: Path, make: object) -> float:
    return tx.evaluate(run, env="CartPole-v1").mean


def ant_as_published() -> gym.Env:
    """With the 27 fields of Ant-v4."""
    return gym.make("Ant-v5", include_cfrc_ext_in_observation=False)


def no_tuning_tasks() -> list[Task]:
    return [
        plain("dqn", "CartPole-v1", 50_000, 490),
        converted("dqn", "CartPole-v1", 50_000, 490),
        plain("dqn", "Acrobot-v1", 100_000, -85),
        plain("dqn", "LunarLander-v3", 200_000, 200),
        plain("dqn", "MinAtar/Breakout-v1", 1_000_000, 15.7),
        plain("dqn", "MinAtar/SpaceInvaders-v1", 1_000_000, 44),
        plain("ppo", "CartPole-v1", 50_000, 490),
        Task("ppo", "CartPole-v1, 256 copies", lambda: gym.make_vec("CartPole-v1", 256), 50_000, 475, judge=one_pole),
        plain("ppo", "Pendulum-v1", 100_000, -180),
        plain("ppo", "LunarLander-v3", 500_000, 230),
        plain("ppo", "Hopper-v5", 1_000_000, 3100),
        plain("ppo", "Walker2d-v5", 1_000_000, 3800),
        plain("ppo", "HalfCheetah-v5", 1_000_000, 4100),
        plain("redq", "Pendulum-v1", 3000, -170),
        converted("redq", "Pendulum-v1", 3000, -170),
        plain("redq", "Hopper-v5", 100_000, 3000),
        plain("redq", "Walker2d-v5", 100_000, 3500),
        plain("redq", "HalfCheetah-v5", 100_000, 7500),
        Task("redq", "Ant-v5, no contact forces", ant_as_published, 100_000, 3000),
        plain("redq", "Ant-v5", 100_000, 2500),
        plain("redq", "Humanoid-v5", 100_000, 2000),
        plain("ppo", "MiniGrid-DoorKey-5x5-v0", 100_000, 0.9),
        *memory_tasks(),
        *team_tasks(),
    ]


def memory_tasks() -> list[Task]:
    pendulum, cartpole = "tianshou_ext/PendulumNoVel-v1", "tianshou_ext/CartPoleNoVel-v1"
    tasks = []
    for env, sac, ppo in [(pendulum, (30_000, -170), (300_000, -220)), (cartpole, (100_000, 490), (100_000, 490))]:
        tasks += [plain("rnn-sac", env, *sac), plain("recurrent-ppo", env, *ppo)]
    tasks.append(converted("recurrent-ppo", cartpole, 100_000, 490))
    for name, sac, ppo in [
        ("RepeatPrevious", 0.95, 0.95),
        ("RepeatFirst", 0.95, 0.95),
        ("CountRecall", 0.2, 0.5),
        ("MultiarmedBandit", 0.55, 0.6),
    ]:
        env = f"popgym-{name}Easy-v0"
        tasks += [plain("rnn-sac", env, 200_000, sac), plain("recurrent-ppo", env, 1_000_000, ppo)]
    return [*tasks, plain("recurrent-ppo", "MiniGrid-MemoryS7-v0", 1_000_000, 0.85)]


def team_tasks() -> list[Task]:
    return [
        plain("maddpg", "mpe/simple_speaker_listener-v4", 150_000, -11),
        plain("maddpg", "mpe/simple_spread-v4", 400_000, -10),
        plain("mappo", "mpe/simple_spread-v4", 1_000_000, -12),
        # The mean over two agents is half the share of the food.
        plain("mappo", "Foraging-8x8-2p-2f-v3", 2_000_000, 0.8, unit=0.5),
        plain("mappo", "sisl/pursuit-v6", 100_000, -46.7),  # The target is to beat random play.
        plain("ppo", "classic/tictactoe-v3", 500_000, 0.99, judge=games.unbeaten_by_a_perfect_player),
        plain("ppo", "classic/connect_four-v3", 2_000_000, 0.85, judge=games.wins_against_a_careful_player),
    ]
