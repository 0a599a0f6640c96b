"""Small envs of the kind that users bring, in their own units, each with the rule that it has to beat.

Each takes `box=True` for a continuous action in place of a choice. `python benchmarks/user_envs.py`
scores the rules over a grid of their parameters: the defaults are the best points of those grids.
`untuned` holds a first guess at them. A rule sees only the observation.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tianshou_ext as tx


class _Business(gym.Env):
    """One quantity to set at each step, between `low` and `high`, for `length` steps."""

    low: float
    high: float
    choices: int
    length: int
    grid: ClassVar[dict[str, Any]]
    untuned: ClassVar[dict[str, float]]
    capped = True
    """Whether the hardware stops at `low` and `high`. If not, any amount can be had, at its price."""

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

    def rule(self, obs: np.ndarray) -> float:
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


class Stock(_Business):
    """Order units of a perishable good that arrive after two days. Weekends sell more. Profit in euros."""

    low, high, choices, length = 0, 4000, 9, 91
    grid: ClassVar = {"level": range(2000, 6001, 250)}
    untuned: ClassVar = {"level": 3500}
    capped = False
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

    def rule(self, obs: np.ndarray, level: float = 4500) -> float:
        """Order up to a base stock."""
        return level - obs[:3].sum()


class Battery(_Business):
    """Charge (watts above 0) or discharge a 4 MWh battery against an hourly price in euros per watt-hour."""

    low, high, choices, length = -1e6, 1e6, 5, 168
    grid: ClassVar = {"buy": np.arange(5, 11) * 1e-5, "sell": np.arange(8, 15) * 1e-5}
    untuned: ClassVar = {"buy": 7e-5, "sell": 13e-5}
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

    def rule(self, obs: np.ndarray, buy: float = 8e-5, sell: float = 11e-5) -> float:
        """Buy below one price and sell above another."""
        return self.high if obs[1] < buy else self.low if obs[1] > sell else 0.0


class Queue(_Business):
    """Rent servers for a queue of jobs, every ten minutes of a day. Starting one costs extra. Cost in cents."""

    low, high, choices, length = 0, 60, 13, 144
    grid: ClassVar = {"spare": np.arange(0.8, 1.31, 0.05), "haste": (0.0, 0.02, 0.05, 0.1, 0.2, 0.4)}
    untuned: ClassVar = {"spare": 1.2, "haste": 0.2}
    capped = False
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

    def rule(self, obs: np.ndarray, spare: float = 1.05, haste: float = 0.02) -> float:
        """Cover the latest arrivals, and a share of the backlog."""
        return (spare * obs[1] + haste * obs[0]) / self.JOBS_PER_SERVER


class Reservoir(_Business):
    """Release water through a turbine, in cubic metres a day. It cannot release more than it holds. Income in euros."""

    low, high, choices, length = 0, 9e5, 3, 96
    grid: ClassVar = {"dear": range(50, 101, 5), "full": (0.6, 0.7, 0.8, 0.9)}
    untuned: ClassVar = {"dear": 60, "full": 0.8}
    CAPACITY = 2e6

    def start(self) -> None:
        self.water, self.swing = self.np_random.uniform(0, 5e5), 0.0

    def price(self) -> float:
        return 60 + 30 * np.sin(2 * np.pi * self.t / 12) + self.swing

    def observe(self) -> list[float]:
        return [self.water, self.price(), self.t % 12]

    def advance(self, amount: float) -> float:
        released, price = min(amount, self.water), self.price()
        self.water = min(self.water - released + self.np_random.gamma(4, 1.2e5 / 4), self.CAPACITY)
        self.swing = 0.7 * self.swing + 4 * self.np_random.standard_normal()
        return 1e-3 * price * released

    def rule(self, obs: np.ndarray, dear: float = 80, full: float = 0.9) -> float:
        """Release when the price is high, or before the water spills."""
        return self.high if obs[1] > dear else self.high / 2 if obs[0] > full * self.CAPACITY else 0.0


class Heating(_Business):
    """Heat an office, in watts, every half hour for two days. It pays for power, and for cold in working hours."""

    low, high, choices, length = 0, 4e4, 5, 96
    grid: ClassVar = {"early": range(0, 13, 2), "gain": (5e3, 1e4, 2e4, 4e4), "target": (20.0, 20.5, 21.0, 21.5, 22.0)}
    untuned: ClassVar = {"early": 4, "gain": 1e4, "target": 21.0}

    def start(self) -> None:
        self.kelvin, self.weather = 273.15 + self.np_random.uniform(14, 19), self.np_random.uniform(-4, 8)

    def outside(self) -> float:
        return 273.15 + self.weather - 4 * np.cos(2 * np.pi * (self.t - 6) / 48)

    def observe(self) -> list[float]:
        return [self.kelvin, self.outside(), 1800 * (self.t % 48)]

    def advance(self, amount: float) -> float:
        self.kelvin += (amount - 1000 * (self.kelvin - self.outside())) / 2e4
        self.weather += 0.2 * self.np_random.standard_normal()
        working = 16 <= self.t % 48 < 36
        return -amount / 2000 * (0.35 if working else 0.2) - 3 * working * max(0.0, 293.15 - self.kelvin)

    def rule(self, obs: np.ndarray, early: int = 10, gain: float = 2e4, target: float = 21.0) -> float:
        """A proportional thermostat with a timer."""
        return gain * (273.15 + target - obs[0]) if 16 - early <= obs[2] / 1800 < 36 else 0.0


class Pricing(_Business):
    """Set a hotel's daily price, in euros, for the 60 days before a night with 200 rooms. Late guests pay more."""

    low, high, choices, length = 40, 280, 9, 60
    grid: ClassVar = {"base": range(100, 221, 10), "rise": (0.0, 1.0, 1.5, 2.0, 3.0), "pace": (0.0, 1.0, 2.0, 4.0)}
    untuned: ClassVar = {"base": 130, "rise": 1.0, "pace": 0.0}
    capped = False

    def start(self) -> None:
        self.rooms, self.interest, self.visitors = 200, self.np_random.uniform(0.7, 1.4), 12.0

    def observe(self) -> list[float]:
        return [self.rooms, self.length - self.t, self.visitors]

    def advance(self, amount: float) -> float:
        visitors = self.np_random.poisson(12 * self.interest)
        budgets = self.np_random.exponential(70 + 1.5 * self.t, visitors)
        sold = min(self.rooms, int((budgets > amount).sum()))
        self.rooms, self.visitors = self.rooms - sold, 0.8 * self.visitors + 0.2 * visitors
        return amount * sold

    def rule(self, obs: np.ndarray, base: float = 170, rise: float = 1.5, pace: float = 2.0) -> float:
        """A price that rises towards the night, and falls when sales are behind."""
        return base + rise * (30 - obs[1]) - pace * (obs[0] - 200 * obs[1] / self.length)


class Upkeep(_Business):
    """Choose the hours of maintenance in each day of a press. Wear slows it, and may break it. Profit in euros."""

    low, high, choices, length = 0, 12, 5, 120
    grid: ClassVar = {"alarm": np.arange(2.5, 8.1, 0.5), "hours": (3, 6, 9, 12)}
    untuned: ClassVar = {"alarm": 5.5, "hours": 9}

    def start(self) -> None:
        self.wear, self.margin = self.np_random.uniform(0, 0.4), 400.0

    def observe(self) -> list[float]:
        return [2 + 8 * self.wear, self.margin, self.t % 7]

    def advance(self, amount: float) -> float:
        wear, luck = self.np_random.gamma(3, 0.02), self.np_random.random()
        made = (24 - amount) * self.margin * (1 - 0.5 * self.wear) - amount * (180 if self.t % 7 >= 5 else 90)
        broken = luck < 0.3 * self.wear**4
        self.wear = 0.2 if broken else min(1.0, self.wear * 0.88**amount + wear * (1 - amount / 24))
        self.margin = 400 + 0.7 * (self.margin - 400) + 90 * self.np_random.standard_normal()
        return made - 40_000 * broken

    def rule(self, obs: np.ndarray, alarm: float = 4.0, hours: float = 6) -> float:
        """Service it when its vibration, in millimetres a second, passes an alarm."""
        return hours if obs[0] > alarm else 0.0


class Rule:
    """An env's scripted rule, with actions of that env's space."""

    def __init__(self, env: gym.Env, **parameters: float) -> None:
        self.env, self.parameters = env.unwrapped, parameters

    def __call__(self, obs: np.ndarray) -> Any:
        amount = np.clip(self.env.rule(obs, **self.parameters), self.env.low, self.env.high)
        return np.float32([amount]) if self.env.box else int(np.abs(self.env.levels - amount).argmin())


def mean_return(env: gym.Env, player: Callable[[np.ndarray], Any] | tx.Agent, episodes: int = 100) -> float:
    """On the same episodes for every player, and without what a wrapper adds that no player can change."""
    total, is_agent = 0.0, isinstance(player, tx.Agent)
    for seed in range(10**6, 10**6 + episodes):
        (obs, _), reward, over = env.reset(seed=seed), None, False
        if is_agent:
            player.reset()
        while not over:
            obs, reward, _, over, info = env.step(player.act(obs, reward) if is_agent else player(obs))
            total += reward - info.get("unearned", 0.0)
    return total / episodes


@functools.cache
def yardsticks(kind: type[_Business], box: bool) -> tuple[float, float]:
    """The returns of random play and of the rule."""
    env = kind(box)
    env.action_space.seed(0)
    return mean_return(env, lambda obs: env.action_space.sample()), mean_return(env, Rule(env))


@functools.cache
def saving(kind: type[_Business]) -> float:
    """What the rule gains per step over the best constant choice."""
    best = max(mean_return(kind(), lambda obs, choice=choice: choice, 10) for choice in range(kind.choices))
    return (mean_return(env := kind(), Rule(env), 10) - best) / kind.length


class _Trouble(gym.Wrapper):
    """Something that real envs have. Its chance is apart from the env's, so the episodes stay the same."""

    def __init__(self, env: _Business) -> None:
        super().__init__(env)
        self.profit, self.rng = abs(yardsticks(type(env), env.box)[1]) / env.length, np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.rng, self.owed = self.rng if seed is None else np.random.default_rng([seed, 7]), 0.0
        return self.env.reset(seed=seed, options=options)


class Income(_Trouble):
    """A fixed income of 100 times the rule's profit per step."""

    def step(self, action: Any) -> tuple:
        obs, reward, *ends, _ = self.env.step(action)
        return obs, reward + 100 * self.profit, *ends, {"unearned": 100 * self.profit}


class Noise(_Trouble):
    """A bill of 20 times the rule's saving, which no action changes. It follows a load that swings by half."""

    def __init__(self, env: _Business) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + 1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        obs, info = super().reset(seed=seed, options=options)
        self.load = 1 + 0.5 * self.rng.standard_normal()
        return np.append(obs, self.load), info

    def step(self, action: Any) -> tuple:
        obs, reward, *ends, _ = self.env.step(action)
        bill = 20 * saving(type(self.env)) * self.load
        self.load = 1 + 0.9 * (self.load - 1) + 0.5 * (1 - 0.9**2) ** 0.5 * self.rng.standard_normal()
        return np.append(obs, self.load), reward - bill, *ends, {"unearned": -bill}


class Fine(_Trouble):
    """A fine of 1,000 steps' profit: for one more choice, or for the top tenth of one more action value."""

    def __init__(self, env: _Business) -> None:
        super().__init__(env)
        wider = spaces.Box(np.float32([env.low, 0]), np.float32([env.high, 1]))
        self.action_space = wider if env.box else spaces.Discrete(env.choices + 1)

    def step(self, action: Any) -> tuple:
        fined = action[1] > 0.9 if self.env.box else action == self.env.choices
        obs, reward, *rest = self.env.step(action if self.env.box else action % self.env.choices)
        return obs, reward - 1000 * self.profit * bool(fined), *rest


class LatePay(_Trouble):
    """The whole return is paid at the last step."""

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.owed += reward
        return obs, self.owed * truncated, terminated, truncated, info


class Clutter(_Trouble):
    """60 more fields: 45 of noise, and 15 that are nearly always 0."""

    def __init__(self, env: _Business) -> None:
        super().__init__(env)
        self.observation_space = spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + 60,), np.float64)

    def _cluttered(self, obs: np.ndarray, *rest: Any) -> tuple:
        return np.concatenate([obs, self.rng.standard_normal(45), self.rng.random(15) < 0.01]), *rest

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return self._cluttered(*super().reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple:
        return self._cluttered(*self.env.step(action))


class Wide(gym.ActionWrapper):
    """Declares bounds 30 times too wide, as someone does who does not want to rule anything out."""

    def __init__(self, env: _Business) -> None:
        super().__init__(env)
        self.action_space = spaces.Box(min(env.low, 30 * env.low), 30 * env.high, (1,))

    def action(self, action: np.ndarray) -> np.ndarray:
        return action.clip(self.env.low, self.env.high) if self.env.capped else action


ENVS = (Stock, Battery, Queue, Reservoir, Heating, Pricing, Upkeep)
TROUBLES = (Income, Noise, Fine, LatePay, Clutter)

if __name__ == "__main__":
    for kind, box in itertools.product(ENVS, (False, True)):
        env = kind(box)
        points = [dict(zip(kind.grid, values, strict=True)) for values in itertools.product(*kind.grid.values())]
        best = max(points, key=lambda point: mean_return(env, Rule(env, **point), 20))
        random, rule = yardsticks(kind, box)
        untuned = mean_return(env, Rule(env, **kind.untuned))
        print(f"{kind.__name__}(box={box}): random {random:.6g}, untuned {untuned:.6g}, rule {rule:.6g}. Best: {best}")
