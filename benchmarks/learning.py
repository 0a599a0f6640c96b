"""How well a run learns with nothing set but steps and seed: each delivered policy on 100 fresh episodes.

    python benchmarks/learning.py                         # every task; about 13 hours of one core
    python benchmarks/learning.py 'dqn/*' --seeds 20
    python benchmarks/learning.py 'ppo/Pend*' --peer      # Stable-Baselines3 in our place
    python benchmarks/learning.py --report                # only the tables

Each score goes into scores.json as it arrives. Stop it at any time: run again, it finishes only what is
missing. Several copies may run at once, on different tasks. A task that takes over 3 CPU-minutes gets only the first
seed, unless the README shows it.
"""

import argparse
import fnmatch
import json
import statistics
import time
from pathlib import Path

import filelock
from guided import guided_tasks
from limited import limited_tasks
from sparse import sparse_tasks
from tasks import Task, business_tasks, no_tuning_tasks
from user_envs import TROUBLES

import tianshou_ext as tx

LONG_SECONDS = 180
IN_THE_README = {
    "dqn/CartPole-v1-other-units",
    "dqn/LunarLander-v3",
    "dqn/Breakout-v1",
    "ppo/Pendulum-v1",
    "ppo/Battery+Income",
    "ppo/Walker2d-v5",
    "redq/Pendulum-v1",
    "redq/Hopper-v5",
    "redq/HalfCheetah-v5",
    "rnn-sac/PendulumNoVel-v1",
    "recurrent-ppo/popgym-RepeatFirstEasy-v0",
    "maddpg/simple_spread-v4",
    "mappo/Foraging-8x8-2p-2f-v3",
}


def all_tasks() -> list[Task]:
    return no_tuning_tasks() + business_tasks() + guided_tasks() + limited_tasks() + sparse_tasks()


def train(task: Task, seed: int, root: Path) -> dict[str, float]:
    folder = root / task.name / f"seed-{seed}"
    if (folder / "config.toml").exists():
        tx.resume(folder, env=task.make, baseline=task.settings().get("start_from"))
    else:
        usual = {"steps": task.steps, "seed": seed, "out": folder, "progress": False}
        tx.train(task.algorithm, task.make, **usual, **task.settings())
    figures = {"ours": task.score(folder) / task.unit} | task.also(folder)
    return {name: float(f"{value:.5g}") for name, value in figures.items()}


def read(file: Path) -> dict[str, dict[str, dict[str, float]]]:
    """By task, then "ours", "peer" or another figure, then seed."""
    return json.loads(file.read_text()) if file.exists() else {}


def measure(task: Task, seed: int, args: argparse.Namespace) -> None:
    who = "peer" if args.peer else "ours"
    row = read(args.scores).get(task.name, {})
    is_long = min(row.get("seconds", {}).values(), default=0) > LONG_SECONDS
    if str(seed) in row.get(who, {}) or (is_long and not args.peer and task.name not in IN_THE_README):
        return
    started = time.process_time()
    if args.peer:
        from peer import peer_score

        results = {who: float(f"{peer_score(task, seed) / task.unit:.5g}")}
    else:
        results = train(task, seed, args.out) | {"seconds": round(time.process_time() - started)}
    with filelock.FileLock(args.out / "scores.lock"):
        scores = read(args.scores)
        for column, value in results.items():
            scores.setdefault(task.name, {}).setdefault(column, {})[str(seed)] = value
        lines = [f"{json.dumps(name)}: {json.dumps(row, sort_keys=True)}" for name, row in sorted(scores.items())]
        args.scores.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(task.name, seed, results, flush=True)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(tasks: list[Task], file: Path) -> str:
    lines = ["| algorithm | env | steps | median | target | each seed | CPU minutes | Stable-Baselines3 |"]
    lines, scores = [*lines, "|---|---|--:|--:|--:|---|--:|--:|"], read(file)
    for task in (task for task in tasks if "ours" in scores.get(task.name, {})):
        ours, peer, seconds = (scores[task.name].get(key, {}).values() for key in ("ours", "peer", "seconds"))
        cells = [f"`{task.algorithm}`", task.env, f"{task.steps:,}", f"**{number(statistics.median(ours))}**"]
        cells += [number(task.target), "; ".join(map(number, ours))]
        cells += [f"{statistics.median(seconds) / 60:.1f}" if seconds else "", "; ".join(map(number, peer))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def business_table(file: Path) -> str:
    scores, rows = read(file), {}
    for task in business_tasks():
        if ours := scores.get(task.name, {}).get("ours", {}).values():
            env, _, trouble = task.env.partition("+")
            cell = f"{statistics.median(ours):.2f} ({len(ours)})"
            rows.setdefault(f"`{task.algorithm}` | {env}", {})[trouble or "plain"] = cell
    kinds = ["plain", *(trouble.__name__ for trouble in TROUBLES)]
    lines = [f"| algorithm | env | {' | '.join(kinds)} |", "|---|---|" + "--:|" * len(kinds)]
    lines += [f"| {name} | {' | '.join(row.get(kind, '') for kind in kinds)} |" for name, row in rows.items()]
    return "\n".join(lines)


def seeds_table(tasks: list[Task], file: Path, **columns: str) -> str:
    """`columns` has the heading of each figure. A cell lists the seeds."""
    lines = [f"| algorithm | env | steps | {' | '.join(columns.values())} |", "|---|---|--:|" + "---|" * len(columns)]
    for task in tasks:
        if row := read(file).get(task.name):
            figures = [row.get(key, {}).values() for key in columns]
            cells = [list(map(number, seeds)) for seeds in figures]
            lines.append(f"| `{task.algorithm}` | {task.env} | {task.steps:,} | {' | '.join(map('; '.join, cells))} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="task names, such as 'maddpg/*'")
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--scores", type=Path, default=Path(__file__).with_name("scores.json"))
    parser.add_argument("--peer", action="store_true", help="train Stable-Baselines3, on tasks of up to 200k steps")
    parser.add_argument("--report", action="store_true", help="train nothing")
    args, known = parser.parse_args(), all_tasks()
    tasks = [task for task in known if any(fnmatch.fnmatch(task.name, pattern) for pattern in args.patterns)]
    if not tasks:
        parser.error(f"no task matches. The tasks are: {', '.join(task.name for task in known)}")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.report:
        guided = seeds_table(guided_tasks(), args.scores, copy="the copy", ours="the end")
        limited = seeds_table(limited_tasks(), args.scores, ours="score", cost="cost over bound")
        sparse = seeds_table(sparse_tasks(), args.scores, ours="each seed")
        print(table(no_tuning_tasks(), args.scores), business_table(args.scores), guided, limited, sparse, sep="\n\n")
    for task in [] if args.report else tasks:
        for seed in args.seeds if task.has_peer or not args.peer else []:
            measure(task, seed, args)


if __name__ == "__main__":
    main()
