"""`train auto` from a practitioner's rule, on envs that others wrote. It gets a time, one core and no race.

    .venv/bin/pip install --no-deps --target runs/outside -r benchmarks/outside.txt
    PYTHONPATH=runs/outside .venv/bin/python benchmarks/outside.py [CASE ...] [--seeds 0 1 2] [--seconds 90]

Each verdict goes into outside.json as it arrives, and a second call finishes only what is missing.
"""

import argparse
import json
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import filelock
from outside_envs import CASES

import tianshou_ext as tx


def measure(name: str, seed: int, seconds: float) -> dict[str, Any]:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        usual = {
            "candidates": 1,
            "max_seconds": seconds,
            "seed": seed,
            "out": f"{folder}/run",
            "progress": False,
            "threads": 1,
        }
        run = tx.train("auto", case.make, start_from=case.rule, **usual, eval_env_kwargs=case.held_out or {})
        options = {"env_kwargs": case.held_out or {}, "log_info": ["makespan"] if name == "job shop" else []}
        both = tx.compare({"agent": run, "rule": case.rule}, env=case.make, episodes=case.episodes, **options)
        scores = {who: float(f"{both[who].mean:.4g}") for who in ("agent", "rule")}
        scores |= {"makespan": both["agent"].info["makespan"].mean()} if name == "job shop" else {}
        steps = int(run.metrics()["step"][-1])
        return {
            "outcome": run.verdict.outcome,
            "algorithm": tomllib.loads((run.path / "config.toml").read_text())["algorithm"],
            "steps": steps,
        } | scores


def read(file: Path) -> dict[str, dict[str, dict[str, Any]]]:
    return json.loads(file.read_text()) if file.exists() else {}


def table(file: Path) -> str:
    lines = [
        "| env | trade | auto took | thousands of steps | the rule | the agent | verdicts |",
        "|---|---|---|--:|--:|---|---|",
    ]
    for name, case in CASES.items():
        if runs := list(read(file).get(name, {}).values()):
            steps = sorted(run["steps"] for run in runs)[len(runs) // 2]
            cells = [f"{name} ({case.package}{', set aside' if case.set_aside else ''})", case.trade]
            cells += [
                ", ".join(f"`{own}`" for own in sorted({run["algorithm"] for run in runs})),
                f"{steps / 1000:.0f}",
            ]
            cells += [f"{runs[0]['rule']:,g}", "; ".join(f"{run['agent']:,g}" for run in runs)]
            lines.append(f"| {' | '.join(cells)} | {'; '.join(run['outcome'] for run in runs)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--scores", type=Path, default=Path(__file__).with_name("outside.json"))
    args = parser.parse_args()
    for seed in args.seeds:
        for name in args.cases or CASES:
            if str(seed) not in read(args.scores).get(name, {}):
                result = measure(name, seed, args.seconds)
                print(name, seed, result, flush=True)
                with filelock.FileLock(Path(tempfile.gettempdir(), "outside-scores.lock")):
                    scores = read(args.scores)
                    scores.setdefault(name, {})[str(seed)] = result
                    args.scores.write_text(json.dumps(scores, indent=1, sort_keys=True) + "\n")
    print(table(args.scores))


if __name__ == "__main__":
    main()
