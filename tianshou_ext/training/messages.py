"""What a run says as it starts and ends."""

import shlex
import subprocess
import sys
from pathlib import Path

from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.declared import as_text
from tianshou_ext.store.folder import Run


def opening(plan: Plan) -> str:
    chosen = ", ".join(f"{name}={as_text(plan.values()[name])}" for name in plan.chosen)
    return f"The auto recipe chose: {chosen}." if chosen else ""


def closing(run: Run) -> str:
    return "\n".join(str(part) for part in (run.stop_reason, run.verdict) if part)


def say(wanted: bool, text: str) -> None:
    if wanted and text:
        print(text, file=sys.stderr)


def quoted(path: Path) -> str:
    """For the shell of this operating system."""
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))
