"""What a run says as it starts and ends."""

import shlex
import subprocess
import sys
from pathlib import Path

from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.probing import SLOW_STEP
from tianshou_ext.store.config_file import CONFIG
from tianshou_ext.store.folder import Run
from tianshou_ext.store.race_file import Race


def opening(plan: Plan, folder: Path) -> str:
    run = plan.run
    device = resolve_device(run.device)
    how = ""
    if device.type == "cuda":
        how = f", {'with CUDA graphs' if run.compile else 'eagerly'}, in {plan.config.precision}"
    what = f"Training {plan.algorithm} for {run.steps:,} steps on {device}{how}."
    return f"{what} Its settings are in {folder / CONFIG}.\n{' '.join(plan.remarks)}".strip()


def steps_taken(plan: Plan, extra: int) -> str:
    if plan.run.is_live:
        return f"Of its {plan.run.steps:,} env steps, the run took {extra:,} to probe the env, evaluate and judge."
    return f"The run took {extra:,} env steps beyond its training, to probe the env, evaluate and judge."


def slow_env_hint(plan: Plan, seconds: float, steps: int) -> str:
    """A named algorithm's env is never moved unasked, since it may share state with the script."""
    run = plan.run
    cores = usable_cores()
    if (
        seconds < SLOW_STEP * steps
        or cores == 1
        or run.recipe != "auto"
        or "vector_env" in plan.given
        or "num_envs" in plan.derived
    ):
        return ""
    more = f" and num_envs={cores}" if run.num_envs == 1 else ""
    took = f"{1000 * seconds / steps:.2g} ms"
    return f"\nA step of the env takes {took}. With vector_env=auto{more}, its copies could use {cores} cores."


def closing(run: Run) -> str:
    race = Race.read(run.path)
    return "\n".join(str(part) for part in (race and race.summary, run.stop_reason, run.verdict) if part)


def say(wanted: bool, text: str) -> None:
    if wanted and text:
        print(text, file=sys.stderr)


def quoted(path: Path) -> str:
    """For the shell of this operating system."""
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))
