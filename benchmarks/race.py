"""`train auto` with only a time, beside `candidates=1` and beside each of its candidates alone.

    python benchmarks/race.py [ENV ...] [--seeds 0 1 2] [--seconds 300] [--parts race single alone]

Run `race` on an idle machine. The other parts take one core each, and `alone` needs the race's result. Each score goes
into race.json as it arrives, and a second call finishes only what is missing. With no part, it prints the table.
house and newsvendor need the packages of outside.py.
"""

import argparse
import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tasks
from outside_envs import CASES
from user_envs import Heating, Pricing, Reservoir

import tianshou_ext as tx


def held_out(env_kwargs: dict[str, Any] | None, run: Path, make: Callable[..., Any]) -> float:
    return tx.evaluate(run, env=make, env_kwargs=env_kwargs).mean


ENVS: dict[str, tasks.Task] = {kind.__name__: tasks.business("ppo", kind) for kind in (Heating, Reservoir, Pricing)}
ENVS |= {
    env.split("/")[-1]: tasks.plain("ppo", env, 0, 0)
    for env in ("tianshou_ext/PendulumNoVel-v1", "popgym-RepeatPreviousEasy-v0", "Hopper-v5")
}
ENVS |= {
    name: tasks.Task("ppo", name, CASES[name].make, 0, 0, judge=functools.partial(held_out, CASES[name].held_out))
    for name in ("house", "newsvendor")
}


def measured(task: tasks.Task, algorithm: str, seed: int, seconds: float, **settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        usual = {"steps": "auto", "max_seconds": seconds, "seed": seed, "out": f"{folder}/run", "progress": False}
        run = tx.train(algorithm, task.make, **usual | settings)
        result = {"seconds": round(time.monotonic() - began), "score": float(f"{task.score(run.path):.5g}")}
        if (run.path / "race.json").exists():
            race = json.loads((run.path / "race.json").read_text())
            runs = [
                [own["round"], own["candidate"], own["steps"], float(f"{np.mean(own['scores'] or np.nan):.4g}")]
                for own in race["runs"]
            ]
            result |= {"summary": race["summary"], "candidates": race["candidates"], "runs": runs}
        return result


def read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {}


def record(file: Path, key: str, measure: Callable[[], dict[str, Any]]) -> None:
    if key not in read(file):
        result = measure()
        print(key, {name: value for name, value in result.items() if name != "candidates"}, flush=True)
        with filelock.FileLock(Path(tempfile.gettempdir(), "race-scores.lock")):
            rows = sorted((read(file) | {key: result}).items())
            file.write_text(
                "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows) + "\n}\n"
            )


def table(file: Path) -> str:
    lines = ["| env | the race | `candidates=1` | the best candidate alone | seconds |", "|---|---|---|---|---|"]
    for name in ENVS:
        runs = [(key.split("/")[-1], run) for key, run in read(file).items() if key.startswith(f"{name}/")]
        race, single = ([run for part, run in runs if part == wanted] for wanted in ("race", "single"))
        alone = [(run["score"], part) for part, run in runs if part not in ("race", "single")]
        cells = ["; ".join(f"{run['score']:,g}" for run in own) for own in (race, single)]
        cells += ["{:,g}, {}".format(*max(alone)) if alone else "", "; ".join(str(run["seconds"]) for run in race)]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--parts", nargs="*", default=["race", "single", "alone"])
    parser.add_argument("--scores", type=Path, default=Path(__file__).with_name("race.json"))
    args = parser.parse_args()
    for seed in args.seeds:
        for name in args.envs or ENVS:
            run = functools.partial(measured, ENVS[name], seed=seed, seconds=args.seconds)
            if "race" in args.parts:
                record(args.scores, f"{name}/{seed}/race", functools.partial(run, "auto"))
            if "single" in args.parts:
                record(args.scores, f"{name}/{seed}/single", functools.partial(run, "auto", candidates=1))
            for own in read(args.scores)[f"{name}/{seed}/race"]["candidates"][1:] if "alone" in args.parts else ():
                alone = functools.partial(run, own["algorithm"], **own["settings"])
                record(args.scores, f"{name}/{seed}/{own['name']}", alone)
    print(table(args.scores))


if __name__ == "__main__":
    main()
