"""The flags that name a table's columns, where a file of logs takes the place of the env."""

import dataclasses
from pathlib import Path
from typing import Literal

import tianshou_ext as tx
from tianshou_ext.errors import UsageError

_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls", ".ods")


@dataclasses.dataclass
class Columns:
    observations: tuple[str, ...] = ()
    """The columns of what was seen."""
    actions: tuple[str, ...] = ()
    """The columns of what was then done."""
    reward: str = ""
    """The column of what that earned."""
    episode: str | None = None
    """A column that tells episodes apart."""
    time: str | None = None
    """A column that orders the rows and shows gaps."""
    end: str | None = None
    """A column that is true in an episode's last row."""
    costs: tuple[str, ...] = ()
    """Columns that --limits may bound."""
    spaces: tuple[str, ...] = ()
    """In place of what a column's values suggest: COLUMN=LOW:HIGH, or COLUMN=CHOICE,CHOICE."""
    decimal: Literal[".", ","] | None = None
    """The file's decimal mark. With it, the other mark may separate thousands."""


def is_table(env: str | None) -> bool:
    return Path(env or "").suffix.lower() in _SUFFIXES


def logs_from(path: str, columns: Columns, episode_length: object) -> "tx.Logs":
    """`episode_length` is the run's flag of that name."""
    given = {field.name: getattr(columns, field.name) for field in dataclasses.fields(Columns)}
    if not (columns.observations and columns.actions and columns.reward):
        raise UsageError(f"Name the columns of {path}, with --observations, --actions and --reward.")
    given["spaces"] = dict(map(_space, columns.spaces))
    if str(episode_length).isdecimal():
        given["episode_length"] = int(str(episode_length))
    return tx.read_logs(path, **given)


def _space(word: str) -> tuple[str, object]:
    column, _, values = word.rpartition("=")
    if not column:
        raise UsageError(f"--spaces takes COLUMN=LOW:HIGH or COLUMN=CHOICE,CHOICE, not {word!r}.")
    try:
        return column, tuple(map(float, values.split(":"))) if ":" in values else list(map(float, values.split(",")))
    except ValueError:
        return column, values.split(",")
