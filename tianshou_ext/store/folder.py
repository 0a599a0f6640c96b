"""The run folder: its files, creating it, and keeping other processes out."""

import contextlib
import csv
import itertools
import json
import os
import platform
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import filelock
import numpy as np

from tianshou_ext.envs.make import EnvSource, source_name
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings import Values
from tianshou_ext.store.archive import atomic_write
from tianshou_ext.store.config_file import config_text, load_plan, read_config
from tianshou_ext.store.migrations import FORMAT_VERSION, check_version
from tianshou_ext.version import __version__

CONFIG, VERSIONS, METRICS, TENSORBOARD = "config.toml", "versions.json", "metrics.csv", "tensorboard"
FINAL, BEST = "final.npz", "best.npz"
CHECKPOINT, PREVIOUS_CHECKPOINT = "checkpoint.npz", "checkpoint.previous.npz"
_LOCK = ".lock"
_BEFORE_CONFIG = {_LOCK, f"{CONFIG}.partial"}
"""All that a run killed before it wrote its config can leave behind."""


class Run:
    """A run folder."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        if not (self.path / CONFIG).is_file():
            raise UsageError(f"{path} is not a run folder: it has no {CONFIG}.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def metrics(self) -> dict[str, np.ndarray]:
        """The columns of metrics.csv, with NaN where a row has no value."""
        text = (self.path / METRICS).read_text("utf-8") if (self.path / METRICS).exists() else ""
        header, *rows = list(csv.reader(text[: text.rfind("\n") + 1].splitlines())) or [[]]
        return {name: np.array([float(row[i] or "nan") for row in rows]) for i, name in enumerate(header)}


def saved_env_name(folder: Path) -> str:
    """Empty if the env came from a function that cannot be imported."""
    return read_config(folder / CONFIG).get("env", "")


def _versions(folder: Path) -> Values:
    """The file only informs, so one that is missing or damaged says nothing."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / VERSIONS).read_bytes()))
    return {}


def saved_version(folder: Path) -> int:
    """The format of the release that began the run."""
    return check_version(_versions(folder).get("format", FORMAT_VERSION), folder)


def saved_choices(folder: Path) -> list[str]:
    """The settings that the recipe chose."""
    return _versions(folder).get("chosen_by_recipe", [])


def saved_plan(run: Run, env: EnvSource | None = None) -> Plan:
    saved_version(run.path)
    if env is None and not saved_env_name(run.path):
        raise UsageError(
            f"The env of {run.path} came from a function that cannot be imported. Give it again, as env= in Python."
        )
    return load_plan(None, env, {}, run.path / CONFIG, of_a_run=True)


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or {entry.name for entry in path.iterdir()} - _BEFORE_CONFIG):
        advice = f"Continue it with `tianshou-ext resume {path}`, or choose" if (path / CONFIG).exists() else "Choose"
        raise UsageError(f"{path} exists and is not empty. {advice} another out.")


def default_name(plan: Plan) -> str:
    env = source_name(plan.env) or getattr(plan.env, "__name__", "env")
    return f"{plan.algorithm}-{re.sub(r'[^A-Za-z0-9_.-]+', '-', env).strip('-')}"


def create_folder(plan: Plan) -> Path:
    try:
        if plan.run.out is not None:
            Path(plan.run.out).mkdir(parents=True, exist_ok=True)
            return Path(plan.run.out)
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            path = Path("runs", f"{default_name(plan)}-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
        return path
    except OSError as error:
        raise UsageError(f"Cannot create the run folder {error.filename}: {error.strerror}.") from error


def discard(path: Path) -> None:
    """Remove the files of a run that never began."""
    for name in (CONFIG, VERSIONS, METRICS):
        (path / name).unlink(missing_ok=True)
    shutil.rmtree(path / TENSORBOARD, ignore_errors=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The operating system releases this lock if the process dies."""
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"Another process is training in {path}. Stop it, or wait for it to end.") from None
    except OSError as error:
        raise UsageError(f"Cannot write in {path}: {error.strerror}.") from error
    with lock:
        yield


def write_description(path: Path, plan: Plan) -> None:
    with atomic_write(path / CONFIG) as file:
        file.write(config_text(plan).encode())
    if not (path / VERSIONS).exists():
        versions: Values = {
            "format": FORMAT_VERSION,
            "tianshou_ext": __version__,
            "python": platform.python_version(),
        }
        versions |= {name: metadata.version(name) for name in ("tianshou", "torch", "gymnasium", "pettingzoo", "numpy")}
        versions["chosen_by_recipe"] = list(plan.chosen)
        with atomic_write(path / VERSIONS) as file:
            file.write(json.dumps(versions, indent=2).encode())
