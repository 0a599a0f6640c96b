"""Runs that start from a rule or from logs. A score is a gain over random play, as a share of a rule's."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic
from tasks import Task
from user_envs import ENVS, Battery, Heating, Reservoir, Rule, Wide, mean_return, yardsticks

import tianshou_ext as tx

STEPS = {"ppo": 100_000, "dqn": 50_000, "redq": 15_000, "recurrent-ppo": 100_000, "rnn-sac": 15_000}


def started(algorithm: str, kind: type, label: str, start: Callable[[Any], dict], parameters: dict) -> Task:
    """`start` gives the settings for an env. The score's unit is the gain of the rule with these parameters."""
    box = algorithm != "dqn"

    def make() -> gym.Env:
        return Wide(kind(box)) if "wide" in label else kind(box)

    def share(policy: Path, _: object = None) -> float:
        random, rule = yardsticks(kind, box)[0], mean_return(make(), Rule(kind(box), **parameters))
        return (mean_return(make(), tx.load(policy)) - random) / (rule - random)

    def also(run: Path) -> dict[str, float]:
        return {"copy": share(run / "copy.npz")} if (run / "copy.npz").exists() else {}

    name = f"{kind.__name__}, {label}"
    return Task(algorithm, name, make, STEPS[algorithm], 1.0, 1.0, share, lambda: start(kind(box)), also)


def untuned(algorithm: str, kind: type, label: str = "untuned rule") -> Task:
    return started(algorithm, kind, label, lambda env: {"start_from": Rule(env, **kind.untuned)}, kind.untuned)


def useless(env: Any) -> dict:
    """Always the lowest action."""
    return {"start_from": lambda obs: env.action_space.low if env.box else 0}


def logs(env: Any, chance: float) -> dict:
    """50 episodes of the tuned rule, in which a random action replaces that share of its own."""
    rule, rng, episodes = Rule(env), np.random.default_rng(0), []
    env.action_space.seed(0)
    for seed in range(50):
        observations, steps = [env.reset(seed=seed)[0]], []
        for _ in range(env.length):
            action = env.action_space.sample() if rng.random() < chance else rule(observations[-1])
            obs, *result, _ = env.step(action)
            observations.append(obs), steps.append((action, *result))
        columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        episodes.append({"observations": observations, **dict(columns)})
    return {"demonstrations": episodes}


def returns(algorithm: str, env: str | type, steps: int, rule: Callable[[], object]) -> Task:
    """The score is the return less the rule's, on the same episodes."""

    def lead(policy: Path, _: object = None) -> float:
        scores = tx.compare({"agent": policy, "rule": rule()}, env=make).evaluations
        return scores["agent"].mean - scores["rule"].mean

    def also(run: Path) -> dict[str, float]:
        return {"copy": lead(run / "copy.npz"), "lowest": np.nanmin(tx.Run(run).metrics()["eval/return"])}

    def make() -> Any:
        return tx.make_env(env) if isinstance(env, str) else env()

    return Task(
        algorithm,
        f"{getattr(env, '__name__', env)}, a script",
        make,
        steps,
        0.0,
        1.0,
        lead,
        lambda: {"start_from": rule()},
        also,
    )


def lander() -> Callable[[np.ndarray], int]:
    return functools.partial(heuristic, gym.make("LunarLander-v3"))


def to_nearest_landmark(obs: np.ndarray) -> Any:
    """For simple_spread. It ignores the other agents, so two may go to one landmark."""
    offsets = obs[4:10].reshape(3, 2)
    x, y = offsets[np.linalg.norm(offsets, axis=1).argmin()] - 0.3 * obs[:2]
    return (1 + int(x > 0) if abs(x) > abs(y) else 3 + int(y > 0)) if max(abs(x), abs(y)) > 0.05 else 0


class WeakPendulum(gym.Wrapper):
    """With half the usual torque. It earns 1 near the top, less a small cost of effort."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action: np.ndarray) -> tuple:
        obs, _, *rest = self.env.step(action)
        return obs, float(obs[0] > 0.95) - 0.05 * float(action[0]) ** 2, *rest


def bang_bang(obs: np.ndarray) -> list[float]:
    """Full torque with the swing while it lacks the energy to reach the top, and else against it."""
    lacks_energy = obs[2] ** 2 / 30 + obs[0] < 1
    return [1.0 if (obs[2] > 0) == lacks_energy else -1.0]


def guided_tasks() -> list[Task]:
    tasks = [untuned(algorithm, kind) for algorithm in ("ppo", "dqn", "redq") for kind in ENVS]
    tasks += [untuned(algorithm, Reservoir, "untuned rule, wide bounds") for algorithm in ("ppo", "redq")]
    tasks += [untuned(algorithm, Heating) for algorithm in ("recurrent-ppo", "rnn-sac")]
    for algorithm in ("ppo", "dqn", "redq"):
        tasks.append(started(algorithm, Battery, "useless rule", useless, {}))
        tasks.append(started(algorithm, Battery, "random logs", functools.partial(logs, chance=1.0), {}))
        tasks.append(started(algorithm, Reservoir, "noisy logs", functools.partial(logs, chance=0.2), {}))
    tasks.append(returns("ppo", "LunarLander-v3", 100_000, lander))
    tasks.append(returns("ppo", WeakPendulum, 200_000, lambda: bang_bang))
    for algorithm, steps in (("mappo", 100_000), ("maddpg", 50_000)):
        tasks.append(returns(algorithm, "mpe/simple_spread-v4", steps, lambda: {"agent": to_nearest_landmark}))
    return tasks
