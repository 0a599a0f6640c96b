"""The package's exceptions, and helpers that word their messages."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class UsageError(ValueError):
    """A setting, space, env or file cannot be used. The message says what to do instead."""


class TrainingError(RuntimeError):
    """Training had to stop: a value that is not finite, a failed env worker, a full disk."""


def unknown(kind: str, name: str, known: Iterable[str], hint: str = "") -> UsageError:
    """The error for a misspelt name, with the nearest known one."""
    by_lower = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5)
    parts = [f"Unknown {kind} {name!r}."]
    if nearest:
        parts.append(f"Did you mean {by_lower[nearest[0]]!r}?")
    return UsageError(" ".join([*parts, hint]).strip())


def install_hint(extra: str) -> str:
    return f"Install the '{extra}' extra: run pip install '.[{extra}]' in a clone of tianshou_ext."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This needs {module} ({error}). {install_hint(extra)}") from error


_warned: set[str] = set()


def warn_once(what: str, details: str = "") -> None:
    """Once in this process for each `what`."""
    if what not in _warned:
        _warned.add(what)
        warnings.warn(what + details, stacklevel=3)


def last_line(error: BaseException) -> str:
    """Of a worker's report, that is the cause."""
    return [type(error).__name__, *str(error).strip().splitlines()][-1]


RUN_STOPPED = "The run stopped"
"""How the note begins that a run adds to an exception from the user's code."""
