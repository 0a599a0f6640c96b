"""Seeds and a grid of settings, each as an ordinary run folder."""

import collections
import hashlib
import itertools
import os
import pprint
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tianshou.utils import BaseLogger

from tianshou_ext.engine.device import resolve_device
from tianshou_ext.envs.copies import shared_copies
from tianshou_ext.envs.make import EnvSource
from tianshou_ext.errors import UsageError
from tianshou_ext.experiments.results import Sweep, describe_point, write_results
from tianshou_ext.experiments.workers import Trial, default_workers, run_locally, run_on_ray
from tianshou_ext.judging.preflight import try_out
from tianshou_ext.logs.record import Logs
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.literals import plain
from tianshou_ext.settings.names import AUTO
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import Run, default_name, locked, saved_choices, saved_first_budget
from tianshou_ext.store.plans import listed, load_plan, saved_plan
from tianshou_ext.training.build.setup import check_plan
from tianshou_ext.training.periodic.messages import say

_MAY_CHANGE = ("steps", "out", "device", "threads", "logger")
_ALIKE = "A sweep's runs must not depend on how fast the machine is,"


def sweep(
    algorithm: str | None = None,
    env: EnvSource | Logs | None = None,
    *,
    seeds: Iterable[int] = (0, 1, 2),
    grid: Mapping[str, Sequence[object]] | None = None,
    out: str | os.PathLike | None = None,
    episodes: int = 100,
    workers: int | None = None,
    ray: bool | str = False,
    cpus_per_trial: float = 1,
    gpus_per_trial: float = 0,
    config: str | os.PathLike | None = None,
    **settings: object,
) -> Sweep:
    """Train every seed at every point of `grid`, and score each delivered policy on `episodes` episodes.

    Called again with the same `out`, it finishes only what is missing. `ray` is True for a local
    Ray, or a cluster's address.
    """
    grid = dict(grid or {})
    seeds = list(dict.fromkeys(seeds)) if isinstance(seeds, Iterable) else []
    settings = listed(settings)
    _check(grid, seeds, settings, min(episodes, 1 if workers is None else workers))
    if (algorithm or (config and read_config(Path(config)).get("algorithm"))) == AUTO:
        algorithm = _chosen_once(env, settings, grid, config, out)
    progress = load_plan(algorithm, env, {"progress": settings.pop("progress", True)}, config).run.progress
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    plans = [load_plan(algorithm, env, settings | point | {"progress": False}, config) for point in points]
    if any("steps" in plan.open for plan in plans):
        raise UsageError(f"{_ALIKE} so give steps as a number.")
    if isinstance(plans[0].run.logger, BaseLogger):
        raise UsageError("Each trial has a process of its own, so give logger as a function that makes one.")
    root = Path("runs", f"{default_name(plans[0], exact=True)}-sweep") if out is None else Path(out)
    rows: dict[str, tuple[Values, list[Trial]]] = {}
    for plan in plans:
        point = {name: plan.stored()[name] for name in grid}
        plan = plan.with_run(threads=plan.run.threads or max(1, int(cpus_per_trial)))
        folder = root.resolve() / _folder_name(point)
        if folder.name in rows and rows[folder.name][0] != point:
            folder = root.resolve() / _folder_name(point, exact=True)
        trials = [Trial(plan.with_run(seed=seed, out=folder / f"seed-{seed}"), episodes) for seed in seeds]
        rows[folder.name] = (point, trials)
    everything = [trial for _, trials in rows.values() for trial in trials]
    for trial in everything:
        _check_same_run(trial)
    for trial in [] if ray else everything:
        resolve_device(trial.plan.run.device)
    if missing := [trial for trial in everything if trial.score() is None]:
        check_plan(missing[0].plan)
        try_out(missing[0].plan)

    root.mkdir(parents=True, exist_ok=True)
    with locked(root):
        for trial in missing:
            trial.folder.parent.mkdir(exist_ok=True)
            trial.error_file.unlink(missing_ok=True)
        if ray and missing:
            ended = run_on_ray(collections.deque(missing), None if ray is True else ray, cpus_per_trial, gpus_per_trial)
        else:
            ended = run_locally(collections.deque(missing), workers or default_workers(plans, gpus_per_trial))
        try:
            for count, trial in enumerate(ended, start=len(everything) - len(missing) + 1):
                outcome = "failed" if trial.score() is None else f"scored {trial.score():.4g}"
                say(progress, f"[{count}/{len(everything)}] {trial.folder.relative_to(root.resolve())} {outcome}")
        except (KeyboardInterrupt, SystemExit):
            print("Stopped. Run the same sweep again to finish it.", file=sys.stderr)
            raise
        _warn_of_mixed_recipes([trials for _, trials in rows.values()], root)
        return write_results(root, list(rows.values()))


def _chosen_once(
    env: EnvSource | Logs | None,
    settings: Values,
    grid: Mapping[str, Sequence[object]],
    config: Any,
    out: str | os.PathLike | None,
) -> str:
    """The algorithm that a single run would take, for all the trials. A sweep that has begun keeps its own."""
    first = {name: values[0] for name, values in grid.items()}
    with shared_copies():
        plan = load_plan(AUTO, env, settings | first, config)
    if "steps" in plan.open:
        raise UsageError(f"{_ALIKE} so give steps as a number.")
    if plan.run.candidates not in (AUTO, 1):
        raise UsageError("Each trial of a sweep is one run, so leave out candidates. The grid says what to try.")
    begun = sorted(Path(out).glob(f"*/seed-*/{CONFIG}")) if out is not None else []
    return read_config(begun[0])["algorithm"] if begun else plan.algorithm


def _check(grid: Mapping[str, object], seeds: list[int], settings: Mapping[str, object], smallest_count: int) -> None:
    if not seeds or "seed" in grid or "seed" in settings:
        raise UsageError("Give a sweep's seeds as a list in seeds, such as 0 1 2.")
    if smallest_count < 1:
        raise UsageError("episodes and workers must be at least 1.")
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence | np.ndarray) or not len(values):
            raise UsageError(f"The grid needs a list of values for {name}, not {values!r}.")
        if name in settings:
            raise UsageError(f"{name} is both in the grid and a fixed setting.")


def _folder_name(point: Mapping[str, object], exact: bool = False) -> str:
    text = describe_point(dict(sorted(point.items())))
    name = re.sub(r"[^\w.=,+-]+", "_", re.sub(r"[()']", "", text))
    short = not exact and len(name) <= 100 and not any(isinstance(value, dict) for value in point.values())
    return name if short else f"{name[:90]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _check_same_run(trial: Trial) -> None:
    if (trial.folder / CONFIG).exists():
        plan = trial.plan
        saved = saved_plan(Run(trial.folder), trial.plan.env)
        env = read_config(trial.folder / CONFIG).get("env") or plan.env_name
        before = saved.stored() | saved.names() | {"env": env}
        now = plan.stored() | plan.names()
        # These followed from the env and from the budget of that time.
        derived = {name for name in saved_choices(trial.folder) if name not in plan.given}
        # An earlier release's recipe may have left at its default what today's chooses.
        defaults = type(plan.config)().to_dict()
        derived |= {name for name in plan.chosen.keys() & defaults.keys() if before.get(name) == defaults[name]}
        for name in now.keys() - {*_MAY_CHANGE, *derived, *plan.open}:
            if _comparable(before.get(name)) != _comparable(now[name]):
                unnamed = " The env's code, or data that it uses, is not the same." if is_unnamed(now[name]) else ""
                raise UsageError(
                    f"{trial.folder} was run with {name}={before.get(name)}, not {now[name]}.{unnamed} "
                    "Choose another out."
                )


def _warn_of_mixed_recipes(points: list[list[Trial]], root: Path) -> None:
    """A trial keeps what the recipe chose for the budget that it began with."""
    began = {saved_first_budget(trial.folder) for trials in points for trial in trials} - {None}
    if len(began) > 1 and len({trial.plan.run.steps for trials in points for trial in trials}) == 1:
        warnings.warn(
            f"The trials in {root} began with different steps ({', '.join(sorted(map(str, began)))}), and each "
            "keeps the recipe's choices and the schedules of its own start. So they differ in more than the grid. For "
            "a fair table, sweep again into another out.",
            stacklevel=3,
        )


def _comparable(value: object) -> str:
    return pprint.pformat(plain(value, []))
