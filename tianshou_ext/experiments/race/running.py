"""Running a race on the sweep's workers, and leaving its winner as an ordinary run folder."""

import collections
import contextlib
import dataclasses
import os
import shutil
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import tomli_w
from tqdm import tqdm

from tianshou_ext.envs.copies import close_idle
from tianshou_ext.errors import TrainingError
from tianshou_ext.experiments.race import halving
from tianshou_ext.experiments.race.candidates import plan_of
from tianshou_ext.experiments.workers import Trial, run_locally, run_on_ray
from tianshou_ext.inference.evaluation import AFTER_TRAINING
from tianshou_ext.judging.play.words import number
from tianshou_ext.judging.preflight import try_out
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.limits import excess
from tianshou_ext.settings.names import AUTO
from tianshou_ext.store.archive import atomic_write
from tianshou_ext.store.config_file import CONFIG, config_text
from tianshou_ext.store.folder import Run, check_unused, create_folder, locked, wait_until_free
from tianshou_ext.store.race_file import Race, Result
from tianshou_ext.store.simulator_file import keep_simulator
from tianshou_ext.training.build.setup import check_plan, with_probe
from tianshou_ext.training.periodic.messages import quoted, say

GIVEN = "race.toml"
"""What the user set, for resuming. It goes once the race is over."""
_RUNS = "candidates"
RACE_EPISODES = 2**31, AFTER_TRAINING
"""The stream of the episodes on which runs are compared. No verdict and no default evaluation plays them."""


def begin_race(plan: Plan, race: Race, workers: int, ray: bool | str, began: float) -> Run:
    if plan.run.out is not None:
        check_unused(Path(plan.run.out))
    try_out(plan := with_probe(plan))
    check_plan(plan.setting(steps=plan.run.steps))
    close_idle()
    folder = create_folder(dataclasses.replace(plan, algorithm=AUTO)).resolve()
    with locked(folder):
        check_unused(folder)
        names = {name for layer in plan.layers for name in layer} | {"env"}
        given = {name: value for name, value in tomllib.loads(config_text(plan)).items() if name in names}
        with atomic_write(folder / GIVEN) as file:
            file.write(tomli_w.dumps(given | {"algorithm": AUTO}).encode())
        keep_simulator(folder, plan.env)
        race.write(folder)
        say(plan.run.progress, f"Racing {len(race.candidates)} candidates, {workers} at a time, in {folder}.")
        return _Running(plan, race, folder, began + (plan.run.max_seconds or np.inf)).finish(workers, ray)


def continue_race(plan: Plan, race: Race, folder: Path, workers: int, ray: bool | str) -> Run:
    """Runs that had begun follow their last plans, and the others get the shares that they were to have."""
    with locked(folder):
        for run in race.runs:  # After a kill, the workers take a moment to save.
            wait_until_free(folder / _RUNS / run.folder)
        return _Running(plan, race, folder.resolve(), np.inf).finish(workers, ray)


class _Running:
    def __init__(self, plan: Plan, race: Race, folder: Path, ends: float) -> None:
        """`ends` is on the clock of `time.monotonic`."""
        self.plan = plan
        self.race = race
        self.folder = folder
        self.deadline = time.time() + ends - time.monotonic()
        self.waiting = collections.deque[Trial]()
        self.results: dict[Path, Result] = {}

    def finish(self, workers: int, ray: bool | str) -> Run:
        race = self.race
        if not race.winner:
            try:
                self._train(workers, ray)
            except (KeyboardInterrupt, SystemExit):
                print(f"Stopped. Continue with: tianshou-ext resume {quoted(self.folder)}", file=sys.stderr)
                raise
            if (best := halving.winner(race)) is None:
                raise TrainingError(
                    f"No candidate finished. The first failed with: {race.runs[0].error}\nOnce the cause is mended, "
                    f"continue with: tianshou-ext resume {quoted(self.folder)}"
                )
            race.winner = best.folder
            race.summary = halving.summary(race, best)
            race.write(self.folder)
        self._keep_the_winner()
        return Run(self.folder)

    def _train(self, workers: int, ray: bool | str) -> None:
        race = self.race
        (self.folder / _RUNS).mkdir(exist_ok=True)
        for run in race.runs:
            if not run.scores and (run.round == len(race.heats) or not run.is_over):
                run.error = ""
                self._enter(run)
        self._enter_next()
        total = 1 + sum(race.heats) + (race.lanes if race.heats else len(race.candidates)) - 1
        done = sum(run.is_over for run in race.runs)
        tried_again = set()
        ended = (
            run_on_ray(self.waiting, None if ray is True else ray, 1, 0) if ray else run_locally(self.waiting, workers)
        )
        with (
            tqdm(total=total, initial=done, unit="run", disable=not self.plan.run.progress) as bar,
            contextlib.closing(ended),
        ):
            for trial in ended:
                run = self.results[trial.folder]
                if trial.score() is None and trial.has_died and trial.folder not in tried_again:
                    tried_again.add(trial.folder)
                    trial.error_file.unlink()
                    self.waiting.appendleft(trial)
                    continue
                self._note(run, trial)
                self._enter_next()
                outcome = "failed" if run.error else number(run.score)
                bar.set_postfix_str(f"{race.round_name(run.round)}, {race.candidates[run.candidate].name}: {outcome}")
                bar.update()

    def _enter_next(self) -> None:
        runs = halving.next_runs(self.race)
        self.race.runs += runs
        self.race.write(self.folder)
        for run in runs:
            self._enter(run)

    def _enter(self, run: Result) -> None:
        race = self.race
        candidate = race.candidates[run.candidate]
        is_final = run.round == len(race.heats)
        budget = race.budget * halving.share_of(race, run)
        seed = (run.seed + candidate.settings.get("seed", race.seed) - race.seed) % 2**32
        own: dict[str, object] = {
            "seed": seed,
            "out": self.folder / _RUNS / run.folder,
            "candidates": 1,
            "progress": False,
        }
        own |= {"threads": self.plan.run.threads or 1} | (
            {"vector_env": "inline"} if "vector_env" in self.plan.open else {}
        )
        own |= {"max_seconds": budget} if race.timed else {"steps": max(int(budget), 1)}
        own |= {} if is_final else {"verdict_episodes": 0}
        trial = Trial(plan_of(self.plan, candidate, **own), race.episodes, RACE_EPISODES[0], self.deadline)
        trial.error_file.unlink(missing_ok=True)
        self.results[trial.folder] = run
        self.waiting.append(trial)

    def _note(self, run: Result, trial: Trial) -> None:
        if trial.score() is None:
            trial.fail("It ended without a score. On a cluster, out must be on storage that all nodes share.")
            # Only its last line, since race.json outlives the run's own files.
            run.error = trial.error_file.read_text("utf-8").strip().splitlines()[-1]
            return
        run.scores = trial.episodes_of("scores")
        costs = trial.episodes_of("costs") or {}
        run.excess = excess({key: float(np.mean(own)) for key, own in costs.items()}, self.plan.run.limits)
        metrics = Run(trial.folder).metrics()
        scored = ~np.isnan(metrics["eval/score"])
        run.steps = int(metrics["step"].max(initial=0))
        run.curve = [metrics[name][scored].tolist() for name in ("step", "eval/score")]

    def _keep_the_winner(self) -> None:
        """Its config.toml comes last, since that marks the folder as a run's. A kill on the way loses nothing."""
        source = self.folder / _RUNS / self.race.winner
        if not (self.folder / CONFIG).exists():
            for entry in source.iterdir():
                if entry.name not in (CONFIG, ".lock", "score.json"):
                    os.replace(entry, self.folder / entry.name)
            config = tomllib.loads((source / CONFIG).read_text("utf-8")) | {"progress": self.plan.run.progress}
            with atomic_write(self.folder / CONFIG) as file:
                file.write(tomli_w.dumps(config).encode())
        shutil.rmtree(self.folder / _RUNS, ignore_errors=True)
        (self.folder / GIVEN).unlink(missing_ok=True)
