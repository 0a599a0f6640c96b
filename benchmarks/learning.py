"""How well the presets learn: each final policy on 100 fresh episodes.

    python benchmarks/learning.py                 # every task; hours of CPU
    python benchmarks/learning.py 'dqn/*' ppo/Pendulum-v1
    python benchmarks/learning.py --report        # only the table and curves of what has finished

Stop it at any time. Run again, it finishes only what is missing.
"""

import argparse
import fnmatch
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tianshou_ext as tx

CARTPOLE, PENDULUM = "tianshou_ext/CartPoleNoVel-v1", "tianshou_ext/PendulumNoVel-v1"
REPEAT = "popgym-RepeatPreviousEasy-v0"


@dataclass(frozen=True)
class Task:
    algorithm: str
    env: str
    steps: int
    seeds: int
    target: float | None
    variant: str = ""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.algorithm}/{self.env.split('/')[-1]}{self.variant and '-'}{self.variant}"


TASKS = [
    Task("dqn", "CartPole-v1", 50_000, 5, 475),
    Task("dqn", "Acrobot-v1", 100_000, 5, -85),
    Task("dqn", "MountainCar-v0", 120_000, 3, -120),
    Task("dqn", "MinAtar/Breakout-v1", 1_000_000, 3, 10),
    Task("ppo", "CartPole-v1", 50_000, 5, 495),
    Task("ppo", "Pendulum-v1", 100_000, 5, -200),
    Task("ppo", "Hopper-v5", 1_000_000, 3, 2400),
    Task("ppo", "Walker2d-v5", 1_000_000, 3, 3000),
    Task("ppo", "HalfCheetah-v5", 1_000_000, 3, 4500),
    Task("redq", "Pendulum-v1", 5000, 3, -200),
    Task("redq", "Hopper-v5", 100_000, 2, 1800, "droq", {"config": Path(__file__).with_name("droq-cpu.toml")}),
    Task("rnn-sac", PENDULUM, 50_000, 3, -200),
    Task("rnn-sac", CARTPOLE, 100_000, 3, 475),
    Task("rnn-sac", REPEAT, 200_000, 3, 0.95),
    Task("recurrent-ppo", CARTPOLE, 100_000, 3, 495),
    Task("recurrent-ppo", REPEAT, 400_000, 3, 0.95),
    # The controls: no memory, so no target.
    Task("ppo", PENDULUM, 50_000, 3, None),
    Task("ppo", CARTPOLE, 100_000, 3, None),
    Task("ppo", REPEAT, 200_000, 3, None),
    Task("maddpg", "mpe/simple_speaker_listener-v4", 500_000, 3, -12),
    Task("maddpg", "mpe/simple_spread-v4", 400_000, 3, -15),
    Task("maddpg", "mpe/simple_spread-v4", 400_000, 3, -15, "continuous", {"env_kwargs": {"continuous_actions": True}}),
]


def train(task: Task, root: Path, workers: int | None) -> None:
    result = tx.sweep(
        task.algorithm,
        task.env,
        steps=task.steps,
        seeds=range(task.seeds),
        out=root / task.name,
        workers=workers,
        compile=task.algorithm not in ("rnn-sac", "recurrent-ppo"),
        **task.settings,
    )
    print(task.name, result.rows[0].scores, *result.failures.values(), flush=True)


def report(tasks: list[Task], root: Path) -> None:
    print("| algorithm | env | steps | median | target | each seed |\n|---|---|--:|--:|--:|---|")
    finished: dict[str, list[Path]] = {}
    for task in tasks:
        files = sorted((root / task.name).glob("*/seed-*/score.json"))
        if files:
            scores = [json.loads(file.read_text())["score"] for file in files]
            cells = [task.algorithm, f"{task.env} {task.variant}".strip(), f"{task.steps:,}"]
            cells += [f"{statistics.median(scores):.4g}", str(task.target or "control")]
            print("|", " | ".join([*cells, ", ".join(f"{score:.4g}" for score in scores)]), "|")
            family = "memory" if task.env in (CARTPOLE, PENDULUM, REPEAT) else task.algorithm
            finished.setdefault(family, []).extend(file.parent for file in files)
    for family, runs in finished.items():
        print("Wrote", tx.plot(runs, root / f"{family}.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="task names, such as 'maddpg/*'")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--workers", type=int, help="runs at a time (default: one per core)")
    parser.add_argument("--report", action="store_true", help="train nothing")
    args = parser.parse_args()
    tasks = [task for task in TASKS if any(fnmatch.fnmatch(task.name, pattern) for pattern in args.patterns)]
    if not tasks:
        parser.error(f"no task matches. The tasks are: {', '.join(task.name for task in TASKS)}")
    for task in [] if args.report else tasks:
        train(task, args.out, args.workers)
    report(tasks, args.out)


if __name__ == "__main__":
    main()
