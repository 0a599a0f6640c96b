"""Starting and resuming runs."""

import contextlib
import errno
import os
import shlex
import sys
import warnings
from pathlib import Path
from typing import Unpack

from tianshou_ext.engine.process import deferred_signals, interruption
from tianshou_ext.envs.make import EnvSource
from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.keywords import TrainKeywords
from tianshou_ext.plan.plan import Plan
from tianshou_ext.store.archive import DamagedFile
from tianshou_ext.store.config_file import load_plan
from tianshou_ext.store.folder import (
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
from tianshou_ext.store.policy_file import SavedPolicy
from tianshou_ext.training.loop import Training
from tianshou_ext.training.messages import advice, opening, say
from tianshou_ext.training.setup import build


def train(
    algorithm: str | None = None,
    env: EnvSource | None = None,
    *,
    config: str | os.PathLike | None = None,
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Train `algorithm` on `env`, an id or a function that makes one, and write a run folder.

    Settings come from the defaults, the recipe, the env's preset, the TOML file `config` and the
    keywords, in rising precedence. The file may also name the algorithm and the env.
    """
    plan = load_plan(algorithm, env, settings, config)
    run = start(plan)
    say(plan.run.progress, advice(run))
    return run


def start(plan: Plan) -> Run:
    if plan.run.out is not None:
        check_unused(Path(plan.run.out))
    with contextlib.ExitStack() as stack:
        setup = build(plan, stack)
        plan = setup.plan
        if plan.run.random_steps >= (steps := plan.run.steps):
            warnings.warn(f"All {steps} steps are warm-up, so nothing is learnt. Lower warmup_steps.", stacklevel=3)
        folder = create_folder(plan)
        stack.enter_context(locked(folder))  # After the env workers start, so they do not inherit it.
        check_unused(folder)
        write_description(folder, plan)
        say(plan.run.progress, opening(plan))
        training = Training(setup, folder)
        try:
            return _train(training)
        except Exception as error:
            # An env that fails at once has left nothing to keep, and the mended one wants this folder.
            if training.step <= plan.run.num_envs and not isinstance(error, TrainingError):
                discard(folder)
            raise


def resume(
    path: str | os.PathLike,
    steps: int | None = None,
    env: EnvSource | None = None,
    *,
    device: str | None = None,
    progress: bool | None = None,
) -> Run:
    """Continue a run from its checkpoint, to its planned end or to `steps` in all.

    `env` is needed only if the run's env came from a function that cannot be imported.
    """
    run = Run(path)
    saved = saved_plan(run, env).with_run(steps=steps)
    with locked(run.path):  # Fail before the slow part if it is in use.
        pass
    with contextlib.ExitStack() as stack:
        setup = build(saved.with_run(device=device, progress=progress), stack)
        stack.enter_context(locked(run.path))
        if (run.path / FINAL).exists():
            with contextlib.suppress(DamagedFile):
                SavedPolicy.read(run.path / FINAL).interface.check_same(setup.env.interface)
        training = Training(setup, run.path)
        training.restore()
        if training.step >= saved.run.steps + saved.run.num_envs:
            raise UsageError(f"{run.path} is at step {training.step} already. steps is the run's total.")
        write_description(run.path, saved)
        return _train(training)


def _train(training: Training) -> Run:
    command = f"tianshou-ext resume {shlex.quote(str(training.folder))}"
    try:
        with deferred_signals() as signals:
            training.train(signals)
    except (TrainingError, OSError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise TrainingError(
                f"There is no room left in {training.folder} ({cause}). "
                f"The last checkpoint is intact. Free some space, then run: {command}"
            ) from error
        if isinstance(error, TrainingError):
            error.args = (f"{error}\nThe run in {training.folder} stopped at env step {training.step}.",)
        raise
    if signals:
        if not saved_env_name(training.folder):
            command = f"tianshou_ext.resume({str(training.folder)!r}, env=...)"
        print(f"Saved at step {training.step}. Continue with: {command}", file=sys.stderr)
        raise interruption(signals[0])
    return Run(training.folder)
