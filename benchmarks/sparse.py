"""Envs that pay only for success. PointMaze needs `pip install gymnasium-robotics`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from guided import WeakPendulum
from gymnasium import spaces
from tasks import Task, plain

import tianshou_ext as tx


class _ToGoal(gym.Env):
    """Each step costs 1, and the episode ends at the goal."""

    length: int
    at: np.ndarray
    goal: np.ndarray

    def observe(self) -> dict[str, np.ndarray]:
        return {"observation": self.at.copy(), "achieved_goal": self.at.copy(), "desired_goal": self.goal.copy()}

    def moved(self) -> tuple:
        reward, self.t = float(self.compute_reward(self.at, self.goal, {})), self.t + 1
        return self.observe(), reward, reward == 0, self.t == self.length, {"success": reward == 0}


def _three(space: spaces.Space) -> spaces.Dict:
    return spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), space))


class Bits(_ToGoal):
    """Flip one of 20 bits at each step, until all match the goal's (Andrychowicz et al. 2017)."""

    length, observation_space, action_space = 20, _three(spaces.MultiBinary(20)), spaces.Discrete(20)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.t, (self.at, self.goal) = 0, self.np_random.integers(2, size=(2, 20), dtype=np.int8)
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        self.at[action] ^= 1
        return self.moved()

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return -1.0 * (achieved != desired).any(-1)


class Reach(_ToGoal):
    """Move a tool to within 4 cm of a point in a cube of 1 m. `compute_reward` takes one row only."""

    length, action_space = 50, spaces.Box(-1, 1, (3,))
    observation_space = _three(spaces.Box(-np.inf, np.inf, (3,)))

    def __init__(self, metre: float = 1.0, corner: float = 0.0) -> None:
        self.metre, self.corner = metre, corner

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.t, (self.at, self.goal) = 0, np.float32(self.corner + self.metre * self.np_random.random((2, 3)))
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.at = (self.at + 0.05 * self.metre * action).clip(self.corner, self.corner + self.metre)
        return self.moved()

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> float:
        return 0.0 if np.linalg.norm(achieved - desired) < 0.04 * self.metre else -1.0


class Maze(gym.Env):
    """The only reward is at G, 80 steps from S. The agent sees its row and column, and has 300 steps."""

    PLAN = """
        ###############
        #S....#.......#
        #.###.#.#####.#
        #...#.#.#...#.#
        ###.#.#.#.#.#.#
        #...#...#.#...#
        #.#######.#####
        #.#.....#.....#
        #.#.###.#####.#
        #.#.#G#.....#.#
        ###.#.#####.#.#
        #...#.....#...#
        #.#######.#####
        #.............#
        ###############
    """.split()  # noqa: SIM905
    MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
    observation_space, action_space = spaces.Box(0, 14, (2,)), spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.t, self.at = 0, (1, 1)
        return np.float32(self.at), {}

    def step(self, action: int) -> tuple:
        row, column = self.at[0] + self.MOVES[action][0], self.at[1] + self.MOVES[action][1]
        self.t, self.at = self.t + 1, self.at if self.PLAN[row][column] == "#" else (row, column)
        won = self.PLAN[row][column] == "G"
        return np.float32(self.at), float(won), won, self.t == 300, {"success": won}


def point_maze() -> gym.Env:
    return gym.make("gymnasium_robotics:PointMaze_UMaze-v3")


def succeeding(algorithm: str, env: str, make: Callable[[], gym.Env], steps: int, target: float) -> Task:
    """The score is the share of episodes with a success at any step."""

    def share(run: Path, _: object) -> float:
        return tx.evaluate(run, env=make, log_info=["success:max"]).info["success:max"].mean()

    return Task(algorithm, env, make, steps, target, judge=share)


def sparse_tasks() -> list[Task]:
    return [
        succeeding("dqn", "Bits", Bits, 100_000, 0.95),
        succeeding("redq", "PointMaze_UMaze-v3", point_maze, 50_000, 0.9),
        succeeding("redq", "Reach, other units", functools.partial(Reach, 1000.0, 5e5), 20_000, 0.95),
        plain("redq", "MountainCarContinuous-v0", 30_000, 90),
        Task("redq", "WeakPendulum", WeakPendulum, 30_000, 80),
        plain("dqn", "MountainCar-v0", 100_000, -110),
        plain("ppo", "MountainCar-v0", 300_000, -110),
        plain("ppo", "MiniGrid-KeyCorridorS3R1-v0", 300_000, 0.9),
        plain("ppo", "MiniGrid-MultiRoom-N4-S5-v0", 1_000_000, 0.5),
        succeeding("ppo", "Maze", Maze, 300_000, 0.9),
        succeeding("dqn", "Maze", Maze, 100_000, 0.9),
    ]
