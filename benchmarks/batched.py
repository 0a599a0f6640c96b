"""Learning on batched simulators with nothing set: `tx.Hover` beside rsl_rl, and teams on VMAS.

    python benchmarks/batched.py [PART ...] [--seeds 0 1 2]

sooner: CPU seconds until the deployed policy is good, on 1,024 copies, beside rsl_rl.
copies: the return after equal steps on 16 to 4,096 copies. redq: on 256 copies. vmas: mappo's lead on a heuristic.
"""

import argparse
import functools
import importlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import tianshou_ext as tx

GOOD = 149.4
"""90% of the best mean return on Hover so far, which is 166. The rule gets 151."""
EQUAL_STEPS = 50 * 8 * 4096
LOOK_EVERY = 24 * 1024
MOST_STEPS = 3_300_000
"""For rsl_rl. It is twice the budget that ours gives itself."""
Act = Callable[[Any], torch.Tensor]


def hover_return(act: Act, copies: int = 512) -> float:
    env = tx.Hover(copies)
    obs, total, alive = env.reset(seed=10**6)[0], torch.zeros(copies), torch.ones(copies, dtype=torch.bool)
    with torch.no_grad():
        while alive.any():
            obs, reward, terminated, truncated, _ = env.step(act(obs))
            total += reward * alive
            alive &= ~(terminated | truncated)
    return total.mean().item()


def trained(
    algorithm: str, make: Callable[[], object], seed: int, then: Callable[[tx.Run], Any], **settings: Any
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return then(tx.train(algorithm, make, seed=seed, out=f"{folder}/run", progress=False, threads=1, **settings))


class Stopwatch:
    """CPU seconds until a policy is good, without those spent on finding out."""

    def __init__(self) -> None:
        self.began = time.process_time()
        self.reached: tuple[float, int] | None = None

    def look(self, act: Act, step: int) -> bool:
        paused = time.process_time()
        if hover_return(act, 256) >= GOOD:
            self.reached = paused - self.began, step
        self.began += time.process_time() - paused
        return self.reached is not None


def ours_until_good(algorithm: str, copies: int, seed: int, **settings: Any) -> tuple[float, int] | None:
    watch = Stopwatch()

    def look(progress: tx.Progress) -> None:
        policy = progress.algorithm.policy

        def act(obs: dict[str, torch.Tensor]) -> torch.Tensor:
            return policy.compute({"obs": obs})["act"]

        if watch.look(act, progress.step):
            progress.stop()

    every = LOOK_EVERY * copies // 1024
    quiet = {"callbacks": [look], "log_every": every, "eval_every": 0}
    trained(algorithm, functools.partial(tx.Hover, copies), seed, id, **quiet, **settings)
    return watch.reached


def rsl_rl_until_good(seed: int) -> tuple[float, int] | None:
    rsl = importlib.import_module("rsl")
    watch = Stopwatch()
    runner = rsl.runner(1024, "cpu", seed)
    for iteration in range(1, MOST_STEPS // LOOK_EVERY + 1):
        runner.learn(1)
        actor = runner.get_inference_policy()
        if watch.look(lambda obs, actor=actor: actor(rsl.TensorDict(obs, [256])), iteration * LOOK_EVERY):
            break
    return watch.reached


def show(name: str, values: list[Any]) -> None:
    print(f"| {name} | {', '.join(map(str, values))} |", flush=True)


def show_times(name: str, reached: list[tuple[float, int] | None]) -> None:
    show(name, [f"{own[0]:.1f} s and {own[1]:,} steps" if own else "never" for own in reached])


def sooner(seeds: list[int]) -> None:
    times = [(ours_until_good("ppo", 1024, seed), rsl_rl_until_good(seed)) for seed in seeds]
    show_times("ppo, 1,024 copies", [ours for ours, _ in times])
    show_times("rsl_rl, 1,024 copies", [theirs for _, theirs in times])
    ours, theirs = (
        statistics.median(own[0] if own else float("inf") for own in side) for side in zip(*times, strict=True)
    )
    show("times sooner", [f"{theirs / ours:.2f}"])


def redq(seeds: list[int]) -> None:
    for algorithm in ("ppo", "redq"):
        show_times(f"{algorithm}, 256 copies", [ours_until_good(algorithm, 256, seed) for seed in seeds])


def copies(seeds: list[int]) -> None:
    show("the rule", [f"{hover_return(tx.hover_rule):.1f}"])
    for count in (16, 256, 4096):
        make = functools.partial(tx.Hover, count)
        scored = functools.partial(trained, "ppo", make, then=lambda run: hover_return(tx.load(run).act_batch))
        show(f"{count:,} copies", [f"{scored(seed, steps=EQUAL_STEPS, verdict_episodes=0):.1f}" for seed in seeds])


def vmas(seeds: list[int]) -> None:
    """Navigation's heuristic needs cvxpylayers 0.1.9, and solves a program for each move. So it gets few copies."""
    library = importlib.import_module("vmas")
    for scenario, episodes in (("balance", 80), ("navigation", 32)):
        heuristic = importlib.import_module(f"vmas.scenarios.{scenario}").HeuristicPolicy(continuous_action=True)
        make = functools.partial(library.make_env, scenario, max_steps=100)
        players = {str(seed): trained("mappo", functools.partial(make, 256), seed, tx.load) for seed in seeds}
        players["rule"] = lambda obs, own=heuristic: [own.compute_action(seen, 1.0) for seen in obs]
        result = tx.compare(players, env=functools.partial(make, episodes), episodes=episodes)
        leads = ["{:.3g} ({:.3g} to {:.3g})".format(*result.difference(str(seed), "rule")) for seed in seeds]
        show(f"{scenario}, where the heuristic gets {result['rule'].mean:.3g}", leads)


def main() -> None:
    parts = {part.__name__: part for part in (sooner, copies, redq, vmas)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.parts or parts:
        parts[name](args.seeds)


if __name__ == "__main__":
    main()
