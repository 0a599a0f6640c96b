"""The run folder: its files, creating it, and keeping other processes out."""

import contextlib
import csv
import io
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

from tianshou_ext.envs.make import source_name
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store.archive import atomic_write, unless_in_use
from tianshou_ext.store.config_file import CONFIG, VERSIONS, config_text, read_config
from tianshou_ext.store.migrations import added_after, check_version
from tianshou_ext.store.race_file import RACE
from tianshou_ext.store.simulator_file import SIMULATOR, keep_simulator
from tianshou_ext.store.state_dicts import FORMAT_VERSION
from tianshou_ext.store.verdict_file import Verdict
from tianshou_ext.store.version import __version__

METRICS = "metrics.csv"
TENSORBOARD = "tensorboard"
FINAL = "final.npz"
BEST = "best.npz"
STOPPED = "stopped.txt"
VERDICT = "verdict.json"
COPY = "copy.npz"
OBSERVED = "observed.npz"
CHECKPOINT = "checkpoint.npz"
PREVIOUS_CHECKPOINT = "checkpoint.previous.npz"
_LOCK = ".lock"


class Run:
    """A run folder."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)
        if not (self.path / CONFIG).is_file():
            if (self.path / RACE).exists():
                raise UsageError(f"The race in {path} is not over. Finish it with `tianshou-ext resume {path}`.")
            raise UsageError(f"{path} is not a run folder: it has no {CONFIG}.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def metrics(self) -> dict[str, np.ndarray]:
        """The columns of metrics.csv, with NaN where a row has no value."""
        header, rows = read_metrics(self.path / METRICS)
        return {name: np.array([float(row[i] or "nan") for row in rows]) for i, name in enumerate(header)}

    @property
    def stop_reason(self) -> str | None:
        """Why the run stopped before its last step, if it chose to."""
        return (self.path / STOPPED).read_text("utf-8").strip() if (self.path / STOPPED).exists() else None

    @property
    def extra_steps(self) -> int:
        """The env steps that it took outside training: to probe the env, evaluate, replay and judge."""
        return _versions(self.path).get("extra_steps", 0)

    @property
    def verdict(self) -> Verdict | None:
        """Whether the policy that the run delivers is any good. None if the run gave no verdict, or has not ended."""
        return Verdict.read(self.path / VERDICT) if (self.path / VERDICT).exists() else None


def folder_of(path: str | os.PathLike) -> Path:
    """Of a run, or of one of its files."""
    return Path(path).parent if Path(path).is_file() else Path(path)


def read_metrics(path: Path) -> tuple[list[str], list[list[str]]]:
    """The header and the whole rows, with any line ends. A last line that has no end may be cut, and is left out."""
    text = path.read_bytes().decode("utf-8-sig", "replace") if path.exists() else ""
    lines = [line for line in csv.reader(io.StringIO(text, newline="")) if line]
    header, *rows = (lines if text.endswith(("\n", "\r")) else lines[:-1]) or [[]]
    for number, row in enumerate([header, *rows] if header else [], start=1):
        try:
            if len(row) != len(header) or header[0] != "step":
                raise ValueError
            [float(cell or "nan") for cell in row if number > 1]
        except ValueError:
            raise UsageError(
                f"Row {number} of {path} is not as a run writes it: a header that starts with step, then numbers "
                "with commas between them. Mend the file, or move it away."
            ) from None
    return header, rows


def saved_env_name(folder: Path) -> str:
    """Empty if the env came from a function that cannot be imported."""
    name = read_config(folder / CONFIG).get("env", "")
    return "" if is_unnamed(name) else name


def _versions(folder: Path) -> Values:
    """The file only informs, so one that is missing or damaged says nothing."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / VERSIONS).read_bytes()))
    return {}


def saved_version(folder: Path) -> int:
    """The format of the release that began the run."""
    return check_version(_versions(folder).get("format", FORMAT_VERSION), folder)


def saved_choices(folder: Path) -> list[str]:
    """The settings that were chosen for the run: by its recipe, or by a migration. The recipe itself never is."""
    migrated = added_after(saved_version(folder)).keys() - {"recipe"}
    return [*_versions(folder).get("chosen_by_recipe", []), *migrated]


def saved_first_budget(folder: Path) -> int | None:
    """The steps that the run was to take when it began, if that is known."""
    return _versions(folder).get("first_steps")


def never_began(path: Path) -> bool:
    """Whether a run made this folder, and stopped before it had saved or logged anything."""
    names = {entry.name.removesuffix(".partial") for entry in path.iterdir()}
    began = (
        not names <= {_LOCK, VERSIONS, CONFIG, METRICS, TENSORBOARD, OBSERVED, COPY, SIMULATOR}
        or read_metrics(path / METRICS)[1]
    )
    is_ours = {entry.name for entry in path.iterdir()} <= {_LOCK, f"{VERSIONS}.partial"} or "format" in _versions(path)
    return is_ours and not began


def _can_resume(path: Path) -> bool:
    return (path / CONFIG).exists() or (path / RACE).exists()


def check_unused(path: Path) -> None:
    if path.exists() and not (path.is_dir() and never_began(path)):
        advice = f"Continue it with `tianshou-ext resume {path}`, or choose" if _can_resume(path) else "Choose"
        raise UsageError(f"{path} exists and is not empty. {advice} another out.")


def default_name(plan: Plan, exact: bool = False) -> str:
    """With `exact`, envs that have no name get different ones."""
    env = source_name(plan.env) or (plan.env_name if exact else getattr(plan.env, "__name__", "env"))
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
    for name in (CONFIG, VERSIONS, METRICS, CHECKPOINT, FINAL, COPY, OBSERVED, SIMULATOR):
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


def wait_until_free(path: Path, seconds: float = 15) -> None:
    if path.exists():
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(path / _LOCK).acquire(timeout=seconds):
            pass


def write_description(path: Path, plan: Plan) -> None:
    """versions.json comes first, since it marks the folder as a run's."""
    if not (path / VERSIONS).exists():
        versions: Values = {
            "format": FORMAT_VERSION,
            "tianshou_ext": __version__,
            "python": platform.python_version(),
        }
        versions |= {name: metadata.version(name) for name in ("tianshou", "torch", "gymnasium", "pettingzoo", "numpy")}
        versions["first_steps"] = plan.run.steps
        versions["chosen_by_recipe"] = [*plan.chosen, *plan.derived]
        _write_versions(path, versions)
    keep_simulator(path, plan.env)
    with atomic_write(path / CONFIG) as file:
        file.write(config_text(plan).encode())


def note_extra_steps(path: Path, steps: int) -> None:
    if (versions := _versions(path)) and versions.get("extra_steps") != steps:
        with unless_in_use():
            _write_versions(path, versions | {"extra_steps": steps})


def _write_versions(path: Path, versions: Values) -> None:
    with atomic_write(path / VERSIONS) as file:
        file.write(json.dumps(versions, indent=2).encode())
