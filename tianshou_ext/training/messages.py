"""What a run says as it starts and ends."""

import shlex
import subprocess
import sys
from pathlib import Path

from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.speed import SLOW_STEP
from tianshou_ext.settings.declared import as_text
from tianshou_ext.store.folder import Run


def opening(plan: Plan) -> str:
    chosen = ", ".join(f"{name}={as_text(plan.values()[name])}" for name in plan.chosen)
    return "\n".join([*plan.remarks, *([f"The auto recipe chose: {chosen}."] if chosen else [])])


def slow_env_hint(plan: Plan, seconds: float, steps: int) -> str:
    """A named algorithm's env is never moved unasked, since it may share state with the script."""
    run, cores = plan.run, usable_cores()
    if (
        seconds < SLOW_STEP * steps
        or cores == 1
        or run.recipe != "auto"
        or "vector_env" in plan.given
        or "num_envs" in plan.derived
    ):
        return ""
    more = f" and num_envs={cores}" * (run.num_envs == 1)
    took = f"{1000 * seconds / steps:.2g} ms"
    return f"\nA step of the env takes {took}. With vector_env=auto{more}, its copies could use {cores} cores."


def closing(run: Run) -> str:
    return "\n".join(str(part) for part in (run.stop_reason, run.verdict) if part)


def say(wanted: bool, text: str) -> None:
    if wanted and text:
        print(text, file=sys.stderr)


def quoted(path: Path) -> str:
    """For the shell of this operating system."""
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))
