"""Learning from a table of logs alone, with nothing set. Each agent is then scored in the true env.

    python benchmarks/from_logs.py [PATTERN ...] [--seeds 0 1 2]

A case is ENV/NOISE: 100 episodes of the untuned rule, with Gaussian noise of that share of the action's range.
Each result goes into from_logs.json as it arrives, and a second call finishes only what is missing.
"""

import argparse
import fnmatch
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from limited import COSTS, costed
from race import record
from user_envs import ENVS, Rule

import tianshou_ext as tx

EPISODES = 100
Act = Callable[[np.ndarray], np.ndarray]


def noisy(rule: Act, space: gym.spaces.Box, noise: float, seed: int) -> Act:
    rng = np.random.default_rng(seed)
    spread = noise * (space.high - space.low)
    return lambda obs: (rule(obs) + spread * rng.standard_normal(space.shape)).clip(space.low, space.high)


def table(env: gym.Env, act: Act, first_seed: int, episodes: int = EPISODES) -> pd.DataFrame:
    rows = []
    for episode in range(episodes):
        obs, over = env.reset(seed=first_seed + episode)[0], False
        while not over:
            action = np.asarray(act(obs), env.action_space.dtype)
            following, reward, terminated, truncated, info = env.step(action)
            rows.append([episode, reward, terminated, float(info.get("cost", 0)), *obs, *action])
            obs, over = following, terminated or truncated
    names = [*(f"o{i}" for i in range(len(obs))), *(f"a{i}" for i in range(len(action)))]
    return pd.DataFrame(rows, columns=["episode", "reward", "end", "cost", *names])


def logs_of(frame: pd.DataFrame) -> tx.Logs:
    seen, taken = (list(frame.filter(regex=rf"^{letter}\d")) for letter in "oa")
    return tx.read_logs(
        frame, observations=seen, actions=taken, reward="reward", episode="episode", end="end", costs=["cost"]
    )


def scored(env: gym.Env, act: Act, episodes: int = EPISODES) -> pd.Series:
    """The mean return and cost, on the same episodes for every player."""
    return table(env, act, 10**6, episodes)[["reward", "cost"]].sum() / episodes


def player(policy: Path) -> Act:
    agent = tx.load(policy)
    return lambda obs: np.array(list(agent.act({f"o{i}": value for i, value in enumerate(obs)}).values()))


def measured(make: Callable[[], gym.Env], rule: Act, noise: float, seed: int, **settings: Any) -> dict[str, Any]:
    env = make()
    behaviour = noisy(rule, env.action_space, noise, seed)
    frame = table(env, behaviour, 1000 * seed)
    env.action_space.seed(0)
    result = {"random": scored(env, lambda obs: env.action_space.sample()).reward, "rule": scored(env, rule).reward}
    result["logs"] = scored(env, behaviour).reward
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        run = tx.train("auto", logs_of(frame), seed=seed, out=f"{folder}/run", progress=False, threads=1, **settings)
        result["seconds"] = time.process_time() - began
        result["agent"], result["cost"] = scored(env, player(run))
        result["copy"] = scored(env, player(run.path / "copy.npz")).reward
        verdict = run.verdict
    result |= verdict.estimate._asdict() if verdict.estimate else {}
    figures = {name: float(f"{value:.6g}") for name, value in result.items()}
    return figures | {"policy": verdict.policy, "within_limits": verdict.within_limits}


def business(kind: type, noise: float, seed: int) -> dict[str, Any]:
    return measured(functools.partial(kind, True), Rule(kind(True), **kind.untuned), noise, seed)


def limited(kind: type, seed: int) -> dict[str, Any]:
    make, bound = functools.partial(costed, kind, True), COSTS[kind][1]
    return measured(make, Rule(kind(True), **kind.untuned), 0.15, seed, limits={"cost": bound}) | {"bound": bound}


CASES: dict[str, Callable[[int], dict[str, Any]]] = {
    f"{kind.__name__}/{noise}": functools.partial(business, kind, noise) for noise in (0.15, 0.03, 0) for kind in ENVS
}
CASES |= {f"{kind.__name__}/limited": functools.partial(limited, kind) for kind in COSTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--scores", type=Path, default=Path(__file__).with_name("from_logs.json"))
    args = parser.parse_args()
    for seed in args.seeds:
        for name, case in CASES.items():
            if any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns):
                record(args.scores, f"{name}/{seed}", functools.partial(case, seed))


if __name__ == "__main__":
    main()
