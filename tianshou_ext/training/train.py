"""Starting and resuming runs."""

import contextlib
import dataclasses
import errno
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from gymnasium import spaces

from tianshou_ext.engine.process import deferred_signals, exit_on_sigterm, interruption
from tianshou_ext.envs.make import EnvSource
from tianshou_ext.errors import STOPPED_AT, TrainingError, UsageError
from tianshou_ext.judging.limits import try_limits
from tianshou_ext.judging.verdict import judge, try_baseline
from tianshou_ext.plan.edits import check_edits, scores_differently
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.keywords import TrainKeywords
from tianshou_ext.settings.literals import plain
from tianshou_ext.settings.own import Code
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.archive import DamagedFile
from tianshou_ext.store.config_file import load_plan
from tianshou_ext.store.folder import (
    CONFIG,
    FINAL,
    Run,
    check_unused,
    create_folder,
    discard,
    locked,
    saved_env_name,
    saved_plan,
    write_description,
)
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.training.budget import Budget, within_time
from tianshou_ext.training.callbacks import Watchers, watchers
from tianshou_ext.training.jobs import Jobs
from tianshou_ext.training.loop import Training
from tianshou_ext.training.messages import closing, opening, quoted, say
from tianshou_ext.training.saving import Saver
from tianshou_ext.training.setup import Setup, build
from tianshou_ext.tree import State

_MANY_ENVS, _FEWEST_ROUNDS = 32, 50
_NEEDED = ("encoder", "wrappers", "opponents", "callbacks", "logger", "baseline")


def train(
    algorithm: str | None = None,
    env: EnvSource | None = None,
    *,
    config: str | os.PathLike | None = None,
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Train `algorithm` on `env`, an id or a function that makes one, and write a run folder.

    "auto" picks the algorithm. With `max_seconds` and no `steps`, it also fits the run into that time.
    Settings come from the defaults, the recipe, the env's preset, the TOML file `config` and the
    keywords, in rising precedence. The file may also name the algorithm and the env.
    """
    began, plan = time.monotonic(), load_plan(algorithm, env, settings, config)
    run = start(plan, began)
    say(plan.run.progress, closing(run))
    return run


@exit_on_sigterm()
def start(plan: Plan, began: float | None = None) -> Run:
    """`began` is when the user began to wait, on the clock of `time.monotonic`."""
    return _judged(*_start(plan, began or time.monotonic()))


def _judged(run: Run, plan: Plan) -> Run:
    """Once the run's own envs are closed, since a simulator may allow only one copy."""
    if plan.run.gives_verdict and len(run.metrics().get("step", ())):  # With no row, it stopped before it began.
        with locked(run.path):
            judge(run, plan)
    return run


def _start(plan: Plan, began: float) -> tuple[Run, Plan]:
    if plan.run.out is not None:
        check_unused(Path(plan.run.out))
    try_baseline(plan)
    try_limits(plan)
    plan, env, budget = within_time(plan, began) if "steps" in plan.open else (plan, None, None)
    with contextlib.ExitStack() as stack:
        setup = build(plan, stack, env=env)
        plan = setup.plan
        if plan.run.random_steps >= (steps := plan.run.steps) > 0:
            warnings.warn(f"All {steps} steps are warm-up, so nothing is learnt. Lower warmup_steps.", stacklevel=3)
        _warn_of_lost_types(plan)
        _warn_of_too_many_envs(setup)
        _warn_of_unused_goals(setup)
        training, watching = Training(setup), watchers(plan.run)
        prepared = training.prepare()
        saver = Saver(setup, folder := create_folder(plan))
        stack.enter_context(locked(folder))  # After the env workers start, so they do not inherit it.
        check_unused(folder)
        write_description(folder, plan)
        say(plan.run.progress, opening(plan))
        try:
            return _train(training, saver, watching, save_first=prepared, budget=budget), plan
        except Exception as error:
            # An env that fails at once has left nothing to keep, and the mended one wants this folder.
            if training.step <= plan.run.num_envs and not (saver.marks["log"] or isinstance(error, TrainingError)):
                discard(folder)
                vars(error).pop("__notes__", None)
            raise


def _warn_of_too_many_envs(setup: Setup) -> None:
    """Every env takes a step between two updates, and none gets far into its episode."""
    run, length = setup.plan.run, setup.env.task.time_limit or 0
    each, needed = run.steps // run.num_envs, min(max(length // 3, _FEWEST_ROUNDS), 5 * _FEWEST_ROUNDS)
    if run.recipe == "auto" and run.num_envs >= _MANY_ENVS and each < needed and run.steps:
        warnings.warn(
            f"{run.steps:,} steps on {run.num_envs:,} envs leave each only {each}, which allows too few updates "
            f"to learn well. Raise steps to {needed * run.num_envs:,} or more, or use fewer envs.",
            stacklevel=5,
        )


def _warn_of_unused_goals(setup: Setup) -> None:
    if setup.env.goals is not None and "hindsight" not in setup.plan.values():
        better = "redq" if isinstance(setup.env.task.action_space, spaces.Box) else "dqn"
        warnings.warn(
            f"This env has goals. If only success is paid, {better} should suit it better than "
            f"{setup.plan.algorithm}, since it also learns from the goals that an episode reached by accident.",
            stacklevel=5,
        )


def _warn_of_lost_types(plan: Plan) -> None:
    changed: list[str] = []
    plain(plan.run.env_kwargs, changed)
    if changed:
        warnings.warn(
            f"env_kwargs holds a {changed[0]}, which config.toml cannot store, so resume and evaluate would pass a "
            "plain value in its place. Bind it in a function that makes the env.",
            stacklevel=4,
        )


def resume(
    path: str | os.PathLike,
    steps: int | None = None,
    env: EnvSource | None = None,
    *,
    device: str | None = None,
    progress: bool | None = None,
    encoder: Code | None = None,
    wrappers: Sequence[object] | None = None,
    callbacks: Sequence[Code] | None = None,
    logger: object = None,
    opponents: object = None,
    baseline: object = None,
) -> Run:
    """Continue a run from its checkpoint, to its planned end or to `steps` in all.

    `env` and the last keywords are needed only where the run's own cannot be imported.
    """
    run = Run(path)
    plan = saved_plan(
        run,
        env,
        encoder=encoder,
        wrappers=wrappers,
        callbacks=callbacks,
        logger=logger,
        opponents=opponents,
        baseline=baseline,
    )
    continue_run(run, plan.with_run(steps=steps), device, progress)
    say(plan.run.progress if progress is None else progress, closing(run))
    return run


def continue_run(run: Run, plan: Plan, device: str | None, progress: bool | None) -> Run:
    with locked(run.path):  # Fail before the slow part if it is in use.
        pass
    if "steps" in plan.open:
        raise UsageError(f"A run that has begun needs a number as its steps, not auto. Mend {run.path / CONFIG}.")
    before: State = {}
    if (run.path / FINAL).exists():
        with contextlib.suppress(DamagedFile):
            before = read_policy(run.path / FINAL)
            check_edits(before["config"] | before.get("settings", {}), plan, run.path / CONFIG)
            plan = dataclasses.replace(plan, trained_on=before["interface"])
    with contextlib.ExitStack() as stack:
        setup = build(plan.with_run(device=device, progress=progress), stack, new=False)
        stack.enter_context(locked(run.path))
        if before:
            before["interface"].check_same(setup.env.interface)
        training, saver, watching = Training(setup), Saver(setup, run.path), watchers(plan.run)
        saver.restore()
        if training.step >= plan.run.steps + plan.run.num_envs * (2 if setup.env.native_count else 1):
            raise UsageError(f"{run.path} is at step {training.step} already. steps is the run's total.")
        name = saved_env_name(run.path)
        if saver.opponents_changed or scores_differently(before.get("settings", {"env": name}), plan):
            saver.rescore_best()
        if name and is_unnamed(plan.env_name):
            say(setup.plan.run.progress, f"This env cannot be imported, so {CONFIG} goes on naming {name}.")
            plan = dataclasses.replace(plan, references=plan.references | {"env": name})
        write_description(run.path, plan.setting(**{name: getattr(setup.plan.run, name) for name in plan.unsettled}))
        _train(training, saver, watching, save_first=not saver.restored and training.prepare())
    return _judged(run, setup.plan)


def _train(training: Training, saver: Saver, watching: Watchers, save_first: bool, budget: Budget | None = None) -> Run:
    command = f"tianshou-ext resume {quoted(saver.folder)}"
    again = [name for name, value in training.setup.plan.stored().items() if name in _NEEDED and "'<" in repr(value)]
    if again := again + ["env"] * (not saved_env_name(saver.folder)):
        command = f"tianshou_ext.resume({str(saver.folder)!r}, {', '.join(f'{name}=...' for name in again)})"
    try:
        with deferred_signals() as signals, contextlib.closing((jobs := Jobs(saver, watching, signals, budget)).tally):
            if save_first:
                training.begin(jobs)
            training.train(jobs)
            jobs.save(last=True)
            if saver.marks["best_excess"] and not training.run.gives_verdict:
                warnings.warn("No evaluation of this run kept the limits. best.npz came closest.", stacklevel=2)
    except Exception as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise TrainingError(
                f"There is no room left in {saver.folder} ({cause}). "
                f"The last checkpoint is intact. Free some space, then run: {command}"
            ) from error
        where = (
            f"{STOPPED_AT} {training.step}. Once the cause is mended, continue from its last checkpoint with: {command}"
        )
        if isinstance(error, TrainingError):
            error.args = (f"{error}\n{where}",)
        else:  # It keeps its type, which the caller may be catching.
            error.add_note(where)
        raise
    if signals:
        print(f"Saved at step {training.step}. Continue with: {command}", file=sys.stderr)
        raise interruption(signals[0])
    return Run(saver.folder)
