"""Starting and resuming runs."""

import contextlib
import dataclasses
import errno
import math
import pprint
import sys
import time
import warnings
from pathlib import Path

from gymnasium import spaces

from tianshou_ext.engine.process import deferred_signals, exit_on_sigterm, interruption
from tianshou_ext.envs.copies import count_extra_steps, extra_steps, shared_copies
from tianshou_ext.envs.results import old_api_explained
from tianshou_ext.errors import RUN_STOPPED, TrainingError, UsageError
from tianshou_ext.judging.preflight import try_out
from tianshou_ext.judging.verdict import judge
from tianshou_ext.logs.learnt import names_logs
from tianshou_ext.plan.edits import check_edits, scores_differently
from tianshou_ext.plan.plan import ENV_KWARGS, Plan
from tianshou_ext.plan.probe import Probe
from tianshou_ext.settings.declared import Values, keyword_arguments
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.archive import DamagedFile
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import (
    CHECKPOINT,
    FINAL,
    Run,
    check_unused,
    create_folder,
    discard,
    locked,
    never_began,
    note_extra_steps,
    saved_env_name,
    write_description,
)
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.training.build.setup import Setup, build, with_probe
from tianshou_ext.training.loop import Training
from tianshou_ext.training.periodic.budget import Budget, within_time
from tianshou_ext.training.periodic.callbacks import Watchers, watchers
from tianshou_ext.training.periodic.jobs import Jobs
from tianshou_ext.training.periodic.messages import opening, quoted, say, steps_taken
from tianshou_ext.training.periodic.saving import Saver
from tianshou_ext.tree import State

_TRAIN_AGAIN = "Nothing had been saved, so train again. The same out will do."
_MANY_ENVS = 32
_FEWEST_ROUNDS = 50
_NEEDED = ("encoder", "wrappers", "opponents", "callbacks", "logger", "baseline", "eval_env", *ENV_KWARGS)


@exit_on_sigterm()
@old_api_explained()
def start(plan: Plan, began: float | None = None) -> Run:
    """`began` is when the user began to wait, on the clock of `time.monotonic`."""
    return _judged(*_start(plan, began or time.monotonic()))


def _judged(run: Run, plan: Plan, budget: Budget | None = None) -> Run:
    """Once the run's own envs are closed, since a simulator may allow only one copy."""
    if plan.run.gives_verdict and len(run.metrics().get("step", ())):  # With no row, it stopped before it began.
        with locked(run.path):
            judge(run, plan, budget.verdict_deadline() if budget else math.inf)
            note_extra_steps(run.path, extra_steps())
    say(plan.run.progress, steps_taken(plan, extra_steps()))
    return run


def _start(plan: Plan, began: float) -> tuple[Run, Plan, Budget | None]:
    if plan.run.out is not None:
        check_unused(Path(plan.run.out))
    plan = with_probe(plan)
    try_out(plan)
    plan, env, budget = within_time(plan, began) if "steps" in plan.open else (plan, None, None)
    with contextlib.ExitStack() as stack:
        setup = build(plan, stack, env=env)
        plan = setup.plan
        if plan.run.random_steps >= (steps := plan.run.steps) > 0:
            warnings.warn(f"All {steps} steps are warm-up, so nothing is learnt. Lower warmup_steps.", stacklevel=3)
        _warn_of_too_many_envs(setup)
        _warn_of_unused_goals(setup)
        training = Training(setup)
        watching = watchers(plan.run)
        training.prepare()
        stack.enter_context(locked(folder := create_folder(plan)))  # After the env workers start, or they inherit it.
        check_unused(folder)
        discard(folder)
        saver = Saver(setup, folder)
        write_description(folder, plan)
        say(plan.run.progress, opening(plan, folder))
        try:
            return _train(training, saver, watching, budget), plan, budget
        except Exception as error:
            # An env that fails at once has left nothing to keep, and the mended one wants this folder.
            if training.step <= plan.run.num_envs and not (saver.state.logged_at or isinstance(error, TrainingError)):
                discard(folder)
                vars(error).pop("__notes__", None)
            raise


def _warn_of_too_many_envs(setup: Setup) -> None:
    """Every env takes a step between two updates, and none gets far into its episode."""
    run = setup.plan.run
    length = setup.env.task.time_limit or 0
    each = run.steps // run.num_envs
    needed = min(max(length // 3, _FEWEST_ROUNDS), 5 * _FEWEST_ROUNDS)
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


@shared_copies()
def continue_run(
    run: Run, plan: Plan, device: str | None, progress: bool | None, rule: object = None, may_change_env: bool = False
) -> Run:
    """`rule` is that of `start_from`, which a run needs again if it has not finished copying it."""
    with locked(run.path):  # Fail before the slow part if it is in use.
        pass
    if "steps" in plan.open:
        raise UsageError(f"A run that has begun needs a number as its steps, not auto. Mend {run.path / CONFIG}.")
    if names_logs(name := saved_env_name(run.path)) and name != plan.env_name:
        raise UsageError(f"{run.path} goes on in the simulator of its own logs. For an env, train with start_from.")
    before: State = {}
    if (run.path / FINAL).exists():
        with contextlib.suppress(DamagedFile):
            before = read_policy(run.path / FINAL)
            check_edits(before["config"] | before["settings"], plan, run.path / CONFIG)
            plan = dataclasses.replace(plan, trained_on=before["interface"])
    if before and "vector_env" not in plan.open:  # All else that a probe tells is in its settings by now.
        plan = dataclasses.replace(plan, probe=Probe())
    count_extra_steps(run.extra_steps)
    if rule is not None and plan.run.rule is not None:
        plan = plan.with_run(start_from=rule)
    with contextlib.ExitStack() as stack:
        setup = build(plan.with_run(device=device, progress=progress), stack, new=False)
        stack.enter_context(locked(run.path))
        if before:
            before["interface"].check_same(setup.env.interface)
        training = Training(setup)
        saver = Saver(setup, run.path)
        watching = watchers(plan.run)
        saver.restore()
        settings_before = (before["settings"] if before else {}) | saver.settings_before
        check_edits(settings_before, plan, run.path / CONFIG)
        if not may_change_env:
            _check_same_env_kwargs(settings_before, run.path / CONFIG)
        if training.step >= plan.run.steps + plan.run.num_envs * (2 if setup.collector.stepper.lockstep else 1):
            raise UsageError(f"{run.path} is at step {training.step} already. steps is the run's total.")
        if saver.opponents_changed or scores_differently(settings_before or {"env": name}, plan):
            saver.rescore_best()
        if name and is_unnamed(plan.env_name):
            say(setup.plan.run.progress, f"This env cannot be imported, so {CONFIG} goes on naming {name}.")
            plan = dataclasses.replace(plan, references=plan.references | {"env": name})
        if saver.restored:
            training.go_on_from(saver)
        elif is_unnamed(plan.run.demonstrations):
            raise UsageError(f"{run.path} stopped before it had saved its demonstrations. {_TRAIN_AGAIN}")
        else:
            training.prepare()
        settled = {name: getattr(setup.plan.run, name) for name in plan.open}
        write_description(run.path, plan.setting(**settled).recording(**setup.plan.run.record.to_dict()))
        _train(training, saver, watching)
    return _judged(run, setup.plan)


def _check_same_env_kwargs(before: Values, config: Path) -> None:
    then = before.get("env_kwargs")
    now = read_config(config).get("env_kwargs", {})
    if then is not None and pprint.pformat(keyword_arguments(then)) != pprint.pformat(keyword_arguments(now)):
        raise UsageError(
            f"env_kwargs was changed in {config}, so what the run has learnt and stored is of another env. Put it "
            "back, or give resume the new env_kwargs to go on all the same."
        )


def _how_to_resume(plan: Plan, saver: Saver) -> str:
    needed = (*_NEEDED, "start_from") if saver.state.copying is not None else _NEEDED
    again = [name for name, value in plan.stored().items() if name in needed and "'<" in repr(value)]
    if not saved_env_name(saver.folder):
        again.append("env")
    if again:
        return f"tianshou_ext.resume({str(saver.folder)!r}, {', '.join(f'{name}=...' for name in again)})"
    return f"tianshou-ext resume {quoted(saver.folder)}"


def _train(training: Training, saver: Saver, watching: Watchers, budget: Budget | None = None) -> Run:
    try:
        with deferred_signals() as signals, contextlib.closing((jobs := Jobs(saver, watching, signals, budget)).tally):
            training.train(jobs)
            jobs.save(last=True)
            if saver.state.best_excess and not training.run.gives_verdict:
                warnings.warn("No evaluation of this run kept the limits. best.npz came closest.", stacklevel=2)
    except Exception as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        command = _how_to_resume(training.setup.plan, saver)
        nothing_saved = never_began(saver.folder)
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            intact = "The last checkpoint is intact. " if (saver.folder / CHECKPOINT).exists() else ""
            advice = f"{intact}Free some space, then run: {command}"
            advice = f"Free some space. {_TRAIN_AGAIN}" if nothing_saved else advice
            raise TrainingError(f"There is no room left in {saver.folder} ({cause}). {advice}") from error
        advice = f"Once the cause is mended, continue from its last checkpoint with: {command}"
        advice = _TRAIN_AGAIN if nothing_saved and training.run.demonstrations is not None else advice
        where = f"{RUN_STOPPED} at env step {training.step}. {advice}"
        if isinstance(error, TrainingError):
            error.args = (f"{error}\n{where}",)
        else:  # It keeps its type, which the caller may be catching.
            error.add_note(where)
        raise
    if signals:
        print(
            f"Saved at step {training.step}. Continue with: {_how_to_resume(training.setup.plan, saver)}",
            file=sys.stderr,
        )
        raise interruption(signals[0])
    return Run(saver.folder)
