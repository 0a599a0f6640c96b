"""What `train("auto", env, max_seconds=...)` makes of its time, beside the algorithms that it could have chosen.

    python benchmarks/in_time.py [fast slow discrete box team] [--seeds 0 1 2] [--seconds 120]
    python benchmarks/in_time.py --cores        # steps a second on a slow env, in subprocesses and inline

Each run is a new process with nothing compiled yet. It keeps to one core, but for `--cores`. Needs an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from typing import Any

import gymnasium as gym
import numpy as np

SLOW_STEP = 5e-3
ENVS = {
    "fast": ("Acrobot-v1", ("ppo", "dqn")),
    "slow": ("Pendulum-v1", ("ppo", "redq")),
    "discrete": ("LunarLander-v3", ("ppo", "dqn")),
    "box": ("Hopper-v5", ("ppo", "redq")),
    "team": ("mpe/simple_spread-v4", ("mappo", "maddpg")),
}


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        until = time.thread_time() + SLOW_STEP
        result = super().step(action)
        while time.thread_time() < until:
            pass
        return result


def train(env: str, algorithm: str, slow: bool, settings: dict[str, Any]) -> dict[str, Any]:
    """The clock runs from the call until the verdict is in. The gain is over random play, on 100 fresh episodes."""
    import tianshou_ext as tx

    def make() -> Any:
        return tx.make_env(env)

    started = time.monotonic()
    run = tx.train(algorithm, (lambda: Slow(gym.make(env))) if slow else make, progress=False, **settings)
    seconds, metrics = time.monotonic() - started, run.metrics()
    scores = tx.compare({"agent": run.path, "random": "random"}, env=make, episodes=100)
    return {
        "algorithm": tomllib.loads((run.path / "config.toml").read_text("utf-8"))["algorithm"],
        "seconds": seconds,
        "steps": metrics["step"][-1],
        "speed": float(np.median(np.diff(metrics["step"]) / np.diff(metrics["seconds"]))),
        "gain": scores["agent"].mean - scores["random"].mean,
    }


def measured(env: str, algorithm: str, slow: bool, cores: int = 1, **settings: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OMP_NUM_THREADS": "1", "TIANSHOU_EXT_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        job = json.dumps([cores, env, algorithm, slow, {"steps": "auto"} | settings])
        command = [sys.executable, os.path.abspath(__file__), "--child", job]
        result = json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | variables).splitlines()[-1])
    print(env, algorithm, settings, result, file=sys.stderr, flush=True)
    return result


def choices(kinds: list[str], seeds: list[int], seconds: float) -> None:
    """Named, the algorithm that auto chose would make the same run, so only the other one is trained."""
    print("| env | auto takes | seconds | its gain | the other's gain | share of the best |\n|---|---|---|---|---|--:|")
    for kind in kinds:
        (env, fitting), slow = ENVS[kind], kind == "slow"
        ours = [measured(env, "auto", slow, seed=seed, max_seconds=seconds) for seed in seeds]
        (other,) = set(fitting) - {ours[0]["algorithm"]}
        theirs = [measured(env, other, slow, seed=seed, max_seconds=seconds) for seed in seeds]
        gains = [statistics.median(run["gain"] for run in runs) for runs in (ours, theirs)]
        lists = [
            [f"{run[key]:,.{0 if run[key] > 99 else 1}f}" for run in runs]
            for key, runs in (("seconds", ours), ("gain", ours), ("gain", theirs))
        ]
        cells = [f"{env}{', 5 ms a step' * slow}", f"`{ours[0]['algorithm']}`", *map("; ".join, lists)]
        print("|", " | ".join([*cells, f"{gains[0] / max(gains):.2f}"]), "|", flush=True)


def cores(seconds: float) -> None:
    print("| env | auto takes | inline, steps/s | two cores | ratio |\n|---|---|--:|--:|--:|")
    for env in ("CartPole-v1", "Pendulum-v1"):
        one, two = (measured(env, "auto", True, 2, max_seconds=seconds, vector_env=kind) for kind in ("inline", "auto"))
        speeds = f"{one['speed']:.0f} | {two['speed']:.0f} | {two['speed'] / one['speed']:.2f}"
        print(f"| {env}, 5 ms a step | `{two['algorithm']}` | {speeds} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--cores", action="store_true")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if set(args.kinds) - set(ENVS):
        parser.error(f"the kinds are {', '.join(ENVS)}")
    if args.child:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.child[0]])
        print(f"\n{json.dumps(train(*args.child[1:]))}")
    elif args.cores:
        cores(args.seconds)
    else:
        choices(args.kinds or list(ENVS), args.seeds, args.seconds)


if __name__ == "__main__":
    main()
