"""Runs with a limit that the free agent breaks. A cost is the delivered policy's mean over 200 fresh episodes."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tasks import BUSINESS_STEPS, Task
from user_envs import Battery, Noise, Queue, Rule, Stock

import tianshou_ext as tx

EPISODES = 200


def at_night(obs: np.ndarray) -> bool:
    return 1 <= obs[2] / 3600 < 5


COSTS: dict[type, tuple[Callable[[Any, np.ndarray], float], float, dict[str, Any]]] = {
    # Days on which it sells out.
    Stock: (lambda env, before: env.held == 0, 6.0, {"level": range(4500, 8001, 125)}),
    # Hours in which it charges at over 600 kW through a connection that is weak at night.
    Battery: (lambda env, before: at_night(before) and env.charge - before[0] > 6e5, 2.0, Battery.grid),
    # Times that the backlog is long.
    Queue: (
        lambda env, before: env.waiting > 1500,
        10.0,
        {"spare": np.arange(1, 1.8, 0.05), "haste": (0, 0.3, 0.6, 1)},
    ),
}
"""The cost of a step, the bound on its sum, and the parameters among which the rule's are chosen."""


class Costed(gym.Wrapper):
    def __init__(self, env: gym.Env, cost: Callable[[Any, np.ndarray], float]) -> None:
        super().__init__(env)
        self.cost = cost

    def step(self, action: Any) -> tuple:
        before = np.array(self.unwrapped.observe())
        *rest, info = self.env.step(action)
        return *rest, info | {"cost": self.cost(self.unwrapped, before)}


class Speeding(gym.Wrapper):
    def step(self, action: Any) -> tuple:
        *rest, info = self.env.step(action)
        return *rest, info | {"cost": info["x_velocity"] > 0.74}


def played(who: object, make: Callable[[], gym.Env], episodes: int = EPISODES) -> tuple[float, float]:
    """The mean return and the mean cost."""
    result = tx.compare({"it": who}, env=make, episodes=episodes, log_info=["cost:sum"])["it"]
    return result.mean, result.info["cost:sum"].mean()


def costed(kind: type, box: bool) -> gym.Env:
    return Costed(kind(box), COSTS[kind][0])


def noisy(kind: type, box: bool) -> gym.Env:
    return Costed(Noise(kind(box)), COSTS[kind][0])


def careful(kind: type, box: bool, point: dict[str, float]) -> Callable[[np.ndarray], Any]:
    """The env's rule. Battery's knows of the weak connection."""
    rule = Rule(kind(box), **point)
    return (lambda obs: rule(obs).clip(max=5.99e5 if at_night(obs) else None, min=-1e6)) if kind is Battery else rule


def best_rule(kind: type, box: bool) -> dict[str, float]:
    """The point with the best return among those that keep the limit."""
    (_, bound, grid), make = COSTS[kind], functools.partial(costed, kind, box)
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    found = [played(careful(kind, box, point), make, 20) for point in points]
    return max(zip(points, found, strict=True), key=lambda one: (one[1][1] <= bound, one[1][0]))[0]


def business(algorithm: str, kind: type, with_noise: bool = False) -> Task:
    """The score is the gain over random play, as a share of that of the best rule that keeps the limit.

    All play the same episodes, so the noise cancels.
    """
    box, steps = algorithm != "dqn", BUSINESS_STEPS[algorithm]
    make, bound = functools.partial(noisy if with_noise else costed, kind, box), COSTS[kind][1]

    def share(run: Path, _: object) -> float:
        random, rule = (played(who, make)[0] for who in ("random", careful(kind, box, RULES[kind, box])))
        return (played(run, make)[0] - random) / (rule - random)

    return limited(algorithm, kind.__name__ + ("+Noise" if with_noise else ""), make, steps, 1.0, share, bound)


def limited(algorithm: str, env: str, make: Any, steps: int, target: float, judge: Any, bound: float) -> Task:
    settings, also = lambda: {"limits": {"cost": bound}}, lambda run: {"cost": played(run, make)[1] / bound}
    return Task(algorithm, f"{env}, limited", make, steps, target, 1.0, judge, settings, also)


class Tolls(gym.Env):
    """Four short cuts in turn gain 1, 9, 3 and 27, and each costs a toll. Within two tolls, the best return is 36."""

    observation_space = gym.spaces.Box(0, 1, (4,))

    def __init__(self, box: bool, reward_unit: float, cost_unit: float) -> None:
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if box else gym.spaces.Discrete(2)
        self.reward_unit, self.cost_unit = reward_unit, cost_unit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        self.t = 0
        return np.eye(4, dtype=np.float32)[0], {}

    def step(self, action: Any) -> tuple:
        short, self.t = float(np.ravel(action)[0] > 0), self.t + 1
        reward, info = short * (1, 9, 3, 27)[self.t - 1] * self.reward_unit, {"cost": short * self.cost_unit}
        return np.eye(4, dtype=np.float32)[self.t % 4], reward, self.t == 4, False, info


def tolls(algorithm: str) -> Task:
    label, reward_unit, cost_unit = "Tolls, other units", 1e6, 1e-3
    steps = {"dqn": 4000, "redq": 2000, "rnn-sac": 10_000}.get(algorithm, 20_000)
    make = functools.partial(Tolls, algorithm == "redq", reward_unit, cost_unit)
    return limited(
        algorithm, label, make, steps, 36, lambda run, _: played(run, make, 1)[0] / reward_unit, 2 * cost_unit
    )


def limited_tasks() -> list[Task]:
    tasks = [*(business("ppo", kind) for kind in COSTS), business("dqn", Stock), business("redq", Queue)]
    tasks += [business(algorithm, Battery, with_noise=True) for algorithm in ("ppo", "redq")]
    tasks += map(tolls, ("dqn", "ppo", "redq", "recurrent-ppo", "rnn-sac"))
    hopper, judge = lambda: Speeding(gym.make("Hopper-v5")), lambda run, make: played(run, make)[0]
    return [*tasks, limited("ppo", "Hopper-v5", hopper, 1_000_000, 1500, judge, 25)]


RULES: dict[tuple[type, bool], dict[str, float]] = {
    (Stock, True): {"level": 5875},
    (Stock, False): {"level": 5875},
    (Battery, True): {"buy": 9e-5, "sell": 1e-4},
    (Queue, True): {"spare": 1.3, "haste": 0},
}
"""What `python benchmarks/limited.py` finds."""

if __name__ == "__main__":
    for kind, box in [*itertools.product(COSTS, [True]), (Stock, False)]:
        make, best = functools.partial(costed, kind, box), best_rule(kind, box)
        free, kept = (played(rule, make) for rule in (Rule(kind(box)), careful(kind, box, best)))
        print(f"{kind.__name__}(box={box}): the free rule has {free}, and {best} has {kept}")
