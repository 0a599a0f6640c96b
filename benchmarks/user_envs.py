"""Small envs of the kind that users bring, in their own units, each with the rule that it has to beat.

Each takes `box=True` for a continuous action in place of a choice. `python benchmarks/user_envs.py`
scores the rules over a grid of their parameters: the defaults are the best points of those grids.
"""

import itertools
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class _Business(gym.Env):
    """One quantity to set at each step, between `low` and `high`, for `length` steps."""

    low: float
    high: float
    choices: int
    length: int
    grid: ClassVar[dict[str, Any]]

    def __init__(self, box: bool = False) -> None:
        self.box, self.levels = box, np.linspace(self.low, self.high, self.choices)
        self.action_space = spaces.Box(self.low, self.high, (1,)) if box else spaces.Discrete(self.choices)
        self.observation_space = spaces.Box(-np.inf, np.inf, self.reset(seed=0)[0].shape, np.float64)

    def start(self) -> None:
        raise NotImplementedError

    def observe(self) -> list[float]:
        raise NotImplementedError

    def advance(self, amount: float) -> float:
        raise NotImplementedError

    def rule(self) -> float:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t = 0
        self.start()
        return np.array(self.observe(), np.float64), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = self.advance(float(action[0] if self.box else self.levels[action]))
        self.t += 1
        return np.array(self.observe(), np.float64), reward, False, self.t == self.length, {}

    def scripted_return(self, episodes: int = 100, **parameters: float) -> float:
        total = 0.0
        for seed in range(episodes):
            self.reset(seed=seed)
            for _ in range(self.length):
                amount = np.clip(self.rule(**parameters), self.low, self.high)
                total += self.step([amount] if self.box else np.abs(self.levels - amount).argmin())[1]
        return total / episodes


class Stock(_Business):
    """Order units of a perishable good that arrive after two days. Weekends sell more. Profit in euros."""

    low, high, choices, length = 0, 4000, 9, 91
    grid: ClassVar = {"level": range(2000, 6001, 250)}
    DEMAND = (700, 700, 800, 900, 1400, 2200, 1700)

    def start(self) -> None:
        self.held, self.coming = self.np_random.uniform(500, 3000), [1000.0, 1000.0]

    def observe(self) -> list[float]:
        return [self.held, *self.coming, self.t % 7]

    def advance(self, amount: float) -> float:
        self.held += self.coming[0]
        self.coming = [self.coming[1], amount]
        sold = min(self.held, self.np_random.gamma(16, self.DEMAND[self.t % 7] / 16))
        self.held = 0.9 * (self.held - sold)
        return 12.0 * sold - 7.0 * amount - 0.2 * self.held

    def rule(self, level: float = 4500) -> float:
        """Order up to a base stock."""
        return level - self.held - sum(self.coming)


class Battery(_Business):
    """Charge (watts above 0) or discharge a 4 MWh battery against an hourly price in euros per watt-hour."""

    low, high, choices, length = -1e6, 1e6, 5, 168
    grid: ClassVar = {"buy": np.arange(5, 11) * 1e-5, "sell": np.arange(8, 15) * 1e-5}
    CAPACITY, EFFICIENCY = 4e6, 0.92

    def start(self) -> None:
        self.charge, self.swing = 0.0, 0.0
        self.midnight = 1.7e9 + 86400 * int(self.np_random.integers(365))

    def price(self) -> float:
        hour = 2 * np.pi * (self.t % 24) / 24
        return 1e-4 * (1 - 0.25 * np.cos(hour - 0.8) - 0.3 * np.cos(2 * hour - 1) + self.swing)

    def observe(self) -> list[float]:
        return [self.charge, self.price(), 3600 * (self.t % 24), self.midnight + 3600 * self.t]

    def advance(self, amount: float) -> float:
        moved = float(np.clip(amount, -self.charge, self.CAPACITY - self.charge))
        cost = self.price() * (moved / self.EFFICIENCY if moved > 0 else moved * self.EFFICIENCY)
        self.charge += moved
        self.swing = 0.95 * self.swing + 0.06 * self.np_random.standard_normal()
        return -cost

    def rule(self, buy: float = 8e-5, sell: float = 11e-5) -> float:
        """Buy below one price and sell above another."""
        return self.high if self.price() < buy else self.low if self.price() > sell else 0.0


class Queue(_Business):
    """Rent servers for a queue of jobs, every ten minutes of a day. Starting one costs extra. Cost in cents."""

    low, high, choices, length = 0, 60, 13, 144
    grid: ClassVar = {"spare": np.arange(0.8, 1.31, 0.05), "haste": (0.0, 0.02, 0.05, 0.1, 0.2, 0.4)}
    JOBS_PER_SERVER = 300

    def start(self) -> None:
        self.waiting, self.servers, self.arrived = 0.0, 10.0, 3000.0
        self.busy = self.np_random.uniform(0.7, 1.3)

    def observe(self) -> list[float]:
        return [self.waiting, self.arrived, self.servers, 600 * self.t]

    def advance(self, amount: float) -> float:
        expected = self.busy * (7000 - 4000 * np.cos(2 * np.pi * self.t / self.length))
        self.arrived = self.np_random.gamma(25, expected / 25)
        self.waiting = max(0.0, self.waiting + self.arrived - self.JOBS_PER_SERVER * amount)
        started, self.servers = max(0.0, amount - self.servers), amount
        return -(40 * amount + 60 * started + 0.1 * self.waiting)

    def rule(self, spare: float = 1.05, haste: float = 0.02) -> float:
        """Cover the latest arrivals, and a share of the backlog."""
        return (spare * self.arrived + haste * self.waiting) / self.JOBS_PER_SERVER


if __name__ == "__main__":
    for kind, box in itertools.product((Stock, Battery, Queue), (False, True)):
        env = kind(box)
        points = [dict(zip(kind.grid, values, strict=True)) for values in itertools.product(*kind.grid.values())]
        best = max(points, key=lambda point: env.scripted_return(20, **point))
        print(f"{kind.__name__}(box={box}): {env.scripted_return():.6g}. Best on the grid: {best}")
