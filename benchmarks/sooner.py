"""Wall time from the command to a good agent: ours with nothing set, and peers with the zoo's tuned settings.

    python benchmarks/sooner.py ['ppo/*'] [--seeds 0 1 2] [--cap 3600]

Each run is a new process on one core, with nothing compiled yet. Its clock holds the start-up and stops while the
agent is judged, on 10 episodes at fixed intervals. Ours gets only the step budget of the no-tuning table. The second
peer is given up once it is slower than the first. Needs an idle machine.
"""

import argparse
import fnmatch
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Job(NamedTuple):
    good: float
    steps: int
    every: int
    envs: int
    zoo: dict[str, Any]
    """From RL Baselines3 Zoo's hyperparams. A tuple is a value that falls to 0."""


JOBS = {
    "ppo/CartPole-v1": Job(
        475,
        50_000,
        2048,
        8,
        {"steps": 100_000, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": (1e-3,), "clip_range": (0.2,)},
    ),
    "dqn/CartPole-v1": Job(
        475,
        50_000,
        2048,
        1,
        {"steps": 50_000, "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
        | {"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128, "exploration_fraction": 0.16}
        | {"exploration_final_eps": 0.04, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
    "redq/Pendulum-v1": Job(-200, 3000, 250, 1, {"steps": 20_000, "learning_rate": 1e-3}),
    "ppo/LunarLander-v3": Job(
        200,
        500_000,
        16_384,
        16,
        {"steps": 1_000_000, "n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4}
        | {"ent_coef": 0.01},
    ),
    "redq/Hopper-v5": Job(2500, 100_000, 5000, 1, {"steps": 1_000_000, "learning_starts": 10_000}),
}
LIBRARIES = ("ours", "sbx", "stable_baselines3")


class Judge:
    """Ends the process with the seconds spent, once the agent is good."""

    def __init__(self, name: str, started: float, cap: float) -> None:
        import gymnasium as gym

        self.env, self.job = gym.make(name.split("/")[1]), JOBS[name]
        self.started, self.cap, self.step = started, cap, 0

    def __call__(self, step: int, act: Callable[[Any], Any]) -> None:
        if step // self.job.every == self.step // self.job.every:
            return
        self.step, paused, total = step, time.time(), 0.0
        for episode in range(10):
            obs, ends = self.env.reset(seed=10_000 + episode)[0], [False]
            while not any(ends):
                obs, reward, *ends, _ = self.env.step(act(obs))
                total += float(reward)
        if (seconds := paused - self.started) > self.cap or total / 10 >= self.job.good:
            print(f"\n{min(seconds, self.cap):.1f} {total / 10 >= self.job.good and seconds <= self.cap}", flush=True)
            os._exit(0)
        self.started += time.time() - paused


def train(name: str, library: str, seed: int, judge: Judge) -> None:
    (algorithm, env), job = name.split("/"), JOBS[name]
    if library == "ours":
        import tianshou_ext as tx
        from tianshou_ext.plan.plan import Plan

        def watch(progress: tx.Progress) -> None:
            judge(progress.step, progress.algorithm.policy.compute_action)

        unwatched = Plan.resolve(algorithm, "", {"steps": job.steps}).run  # A callback would bring more evaluations.
        watching = {"callbacks": [watch], "log_every": job.every, "eval_every": unwatched.eval_every, "progress": False}
        tx.train(algorithm, lambda: tx.make_env(env), steps=job.steps, seed=seed, **watching)
        return
    kind = getattr(__import__(library), {"redq": "SAC"}.get(algorithm, algorithm.upper()))
    from stable_baselines3.common.env_util import make_vec_env

    zoo = {k: (lambda left, v=v: left * v[0]) if isinstance(v, tuple) else v for k, v in job.zoo.items()}
    steps = zoo.pop("steps")
    model = kind("MlpPolicy", make_vec_env(env, job.envs), seed=seed, device="cpu", **zoo)

    def callback(*_: object) -> bool:
        judge(model.num_timesteps, lambda obs: model.predict(obs, deterministic=True)[0])
        return True

    model.learn(steps, callback)


def timed(name: str, library: str, seed: int, cap: float) -> tuple[float, bool]:
    """Seconds, and whether the agent became good in them."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"OMP_NUM_THREADS": "1", "TIANSHOU_EXT_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        command = [sys.executable, os.path.abspath(__file__), name, "--seeds", str(seed), "--cap", str(cap), "--child"]
        output = subprocess.check_output([*command, library, str(time.time())], cwd=folder, env=os.environ | variables)
    seconds, good = output.split()[-2:]
    return float(seconds), good == b"True"


def median(name: str, library: str, seeds: list[int], cap: float) -> tuple[bool, float]:
    """Whether it failed, and the seconds. Once most seeds have failed, the others cannot change that."""
    runs: list[tuple[bool, float]] = []
    for seed in seeds:
        seconds, good = timed(name, library, seed, cap)
        print(f"{name}, {library}, seed {seed}: {'over ' * (not good)}{seconds}", file=sys.stderr, flush=True)
        runs.append((not good, seconds))
        if 2 * sum(failed for failed, _ in runs) > len(seeds):
            return min(run for run in runs if run[0])
    return statistics.median_high(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cap", type=float, default=3600, help="seconds after which a run is given up")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        judge = Judge(args.pattern, float(args.child[1]), args.cap)
        train(args.pattern, args.child[0], args.seeds[0], judge)
        print(f"\n{time.time() - judge.started:.1f} False")
        return
    print("| job | good |", " | ".join(LIBRARIES), "| faster peer / ours |\n|---|--:|--:|" + "--:|" * len(LIBRARIES))
    ratios = []
    for name in fnmatch.filter(JOBS, args.pattern):
        ours, first = (median(name, library, args.seeds, args.cap) for library in LIBRARIES[:2])
        second = median(name, LIBRARIES[2], args.seeds, args.cap if first[0] else first[1])
        ratios.append(min(first, second)[1] / ours[1])
        cells = [f"{'over ' * failed}{seconds:.1f}" for failed, seconds in (ours, first, second)]
        print("|", " | ".join([name, f"{JOBS[name].good:g}", *cells, f"{ratios[-1]:.1f}"]), "|", flush=True)
    print(f"| geometric mean | | | | | {statistics.geometric_mean(ratios):.1f} |")


if __name__ == "__main__":
    main()
