"""Learning from a table of logs alone, with nothing set. Each agent is then scored in the true env.

    python benchmarks/from_logs.py [PATTERN ...] [--seeds 0 1 2]

A case is ENV/NOISE: 100 episodes of the untuned rule, with Gaussian noise of that share of the action's range.
ENV/limited adds a limit. The cases ENV/peer run beside TD3+BC, and need the packages of outside.py.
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
import outside_envs
import pandas as pd
import td3_bc
from limited import COSTS, costed
from race import read, record
from user_envs import ENVS, Rule

import tianshou_ext as tx

EPISODES = 100
Act = Callable[[np.ndarray], np.ndarray]


def noisy(rule: Act, space: gym.spaces.Box, spread: np.ndarray | float, seed: int) -> Act:
    rng = np.random.default_rng(seed)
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


def measured(
    env: gym.Env, rule: Act, spread: Any, seed: int, scored_in: gym.Env | None = None, **settings: Any
) -> dict[str, Any]:
    """With an env that it is `scored_in`, TD3+BC learns from the logs too."""
    behaviour = noisy(rule, env.action_space, spread, seed)
    frame = table(env, behaviour, 1000 * seed)
    env = scored_in or env
    env.action_space.seed(0)
    players = {"random": lambda obs: env.action_space.sample(), "rule": rule, "logs": behaviour}
    players |= {"td3_bc": td3_bc.trained(frame, seed)} if scored_in else {}
    result = {name: scored(env, act).reward for name, act in players.items()}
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


def business(kind: type, noise: float, seed: int, env: gym.Env | None = None, **settings: Any) -> dict[str, Any]:
    env = env or kind(True)
    spread = noise * (env.action_space.high - env.action_space.low)
    return measured(env, Rule(kind(True), **kind.untuned), spread, seed, **settings)


def limited(kind: type, seed: int) -> dict[str, Any]:
    bound = COSTS[kind][1]
    return business(kind, 0.15, seed, costed(kind, True), limits={"cost": bound}) | {"bound": bound}


def beside_peer(env: gym.Env, scored_in: gym.Env, rule: Act, seed: int) -> dict[str, Any]:
    """The noise is 15% of the range that the rule uses, since bounds may be hundreds of times wider."""
    used = np.ptp(table(env, rule, 0, 10).filter(regex=r"^a\d").to_numpy())
    return measured(env, rule, 0.15 * used, seed, scored_in)


def outside(name: str, seed: int) -> dict[str, Any]:
    case = outside_envs.CASES[name]
    return beside_peer(case.make(), case.make(**case.held_out or {}), case.rule, seed)


def hopper(seed: int) -> dict[str, Any]:
    """Its rule is a half-trained agent."""
    make = functools.partial(gym.make, "Hopper-v5")
    with tempfile.TemporaryDirectory() as folder:
        agent = tx.load(tx.train("ppo", make, steps=100_000, seed=seed, out=f"{folder}/run", progress=False))
    return beside_peer(make(), make(), agent.act, seed)


CASES: dict[str, Callable[[int], dict[str, Any]]] = {
    f"{kind.__name__}/{noise}": functools.partial(business, kind, noise) for noise in (0.15, 0.03, 0) for kind in ENVS
}
CASES |= {f"{kind.__name__}/limited": functools.partial(limited, kind) for kind in COSTS}
CASES |= {f"{name}/peer": functools.partial(outside, name) for name in ("supply", "house")} | {"Hopper/peer": hopper}


def tables(file: Path) -> str:
    """Business scores are shares of the noise-free rule's gain over random play."""
    cases: dict[str, list[dict[str, Any]]] = {}
    for key, run in read(file).items():
        cases.setdefault(key.rpartition("/")[0], []).append(run)

    def cell(case: str, *names: str, relative: bool = True) -> str:
        def score(run: dict[str, Any], name: str) -> str:
            share = (run[name] - run["random"]) / (run["rule"] - run["random"])
            return f"{share:.2f}" if relative else f"{run[name]:,.4g}"

        return " | ".join("; ".join(score(run, name) for run in cases.get(case, [])) for name in names)

    lines = ["| env | logs, 15% | agent | logs, 3% | agent | agent, no noise |", "|---|---|---|---|---|---|"]
    for name in (kind.__name__ for kind in ENVS):
        varied = " | ".join(cell(f"{name}/{noise}", "logs", "agent") for noise in (0.15, 0.03))
        lines.append(f"| {name} | {varied} | {cell(f'{name}/0', 'agent')} |")
    lines += ["", "| env | logs | copy | agent | TD3+BC |", "|---|---|---|---|---|"]
    for case in fnmatch.filter(cases, "*/peer"):
        lines.append(f"| {case[:-5]} | {cell(case, 'logs', 'copy', 'agent', 'td3_bc', relative=False)} |")
    lines += ["", "| env | agent | true cost over bound | within_limits |", "|---|---|---|---|"]
    for case in fnmatch.filter(cases, "*/limited"):
        costs = "; ".join(f"{run['cost'] / run['bound']:.2f}" for run in cases[case])
        said = "; ".join(str(run["within_limits"]) for run in cases[case])
        lines.append(f"| {case[:-8]} | {cell(case, 'agent')} | {costs} | {said} |")
    gains = [(run["low"], run["agent"] - run["logs"], run["high"]) for run in read(file).values() if "low" in run]
    held, below = sum(low <= gain <= high for low, gain, high in gains), sum(high < gain for _, gain, high in gains)
    return "\n".join([*lines, "", f"Of {len(gains)} estimates, {held} hold the true gain, and {below} lie below it."])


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
    print(tables(args.scores))


if __name__ == "__main__":
    main()
