"""The `info` of several envs: a list of dicts, or a vector env's columns, which are read without a loop over envs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tianshou_ext.tree import Info, Raw, to_array, without_tensors


class Column(NamedTuple):
    values: np.ndarray
    given: np.ndarray
    """Which envs gave the key."""


@dataclass
class InfoColumns:
    """An env's dict is made only when it is asked for."""

    count: int
    columns: dict[str, Column]

    @classmethod
    def of(cls, info: Mapping[str, Raw], keys: Iterable[str], count: int) -> "InfoColumns":
        """A copy of these keys of a Gymnasium vector env's `info`."""
        columns = {}
        for key in info.keys() & keys:
            values = without_tensors(info[key])
            if not (isinstance(values, np.ndarray) and values.shape[:1] == (count,)):
                values = boxed([_row(values, env, count) for env in range(count)])
            columns[key] = Column(values.copy(), to_array(info.get(f"_{key}", np.ones(count))) != 0)
        return cls(count, columns)

    @classmethod
    def of_dicts(cls, infos: Sequence[Info]) -> "InfoColumns":
        keys = dict.fromkeys(key for info in infos for key in info)
        return cls(
            len(infos),
            {
                key: Column(boxed([own.get(key) for own in infos]), np.array([key in own for own in infos]))
                for key in keys
            },
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, env: int | np.integer) -> Info:
        return {key: values[env] for key, (values, given) in self.columns.items() if given[env]}

    def __iter__(self) -> Iterator[Info]:
        return map(self.__getitem__, range(self.count))

    def __or__(self, other: "InfoColumns") -> "InfoColumns":
        """As for each env's dict."""
        columns = dict(self.columns)
        for key, column in other.columns.items():
            rows = column.given
            columns[key] = _with_rows(columns.get(key), self.count, rows, Column(column.values[rows], rows[rows]))
        return InfoColumns(self.count, columns)


Infos = list[Info] | InfoColumns


def boxed(values: Sequence[Raw]) -> np.ndarray:
    """The values just as they are, in an array of objects."""
    return np.fromiter(values, object, len(values))


def _row(column: Raw, env: int, count: int) -> Raw:
    """One env's part of a batched `info` value. A value that has no entry for each env is every env's."""
    if isinstance(column, Mapping):
        return {key: _row(part, env, count) for key, part in column.items()}
    is_batch = isinstance(column, list | tuple) or np.ndim(column) > 0
    return column[env] if is_batch and len(column) == count else column


def _with_rows(old: Column | None, count: int, rows: np.ndarray, new: Column | None) -> Column:
    """`old`, with `new` in these rows. None stands for a key that no env gave."""
    given = np.zeros(count, bool) if old is None else old.given.copy()
    given[rows] = False if new is None else new.given
    if new is None:
        assert old is not None
        return Column(old.values, given)
    values, others = (
        np.zeros((count, *new.values.shape[1:]), new.values.dtype) if old is None else old.values,
        new.values,
    )
    if values.shape[1:] != others.shape[1:] or not {values.dtype.kind, others.dtype.kind} <= set("biuf"):
        values, others = boxed(list(values)), boxed(list(others))
    values = values.astype(np.result_type(values, others))
    values[rows] = others
    return Column(values, given)


def take_infos(infos: Infos, rows: Sequence[int] | np.ndarray) -> Infos:
    if isinstance(infos, list):
        return [infos[row] for row in rows]
    return InfoColumns(
        len(rows), {key: Column(values[rows], given[rows]) for key, (values, given) in infos.columns.items()}
    )


def put_infos(infos: Infos, rows: Sequence[int] | np.ndarray, new: Infos) -> None:
    """Replace the infos of these envs."""
    if isinstance(infos, list):
        for row, info in zip(rows, new, strict=True):
            infos[row] = info
        return
    assert isinstance(new, InfoColumns)
    infos.columns = {
        key: _with_rows(infos.columns.get(key), infos.count, np.asarray(rows), new.columns.get(key))
        for key in infos.columns | new.columns
    }


def holds_any(infos: Infos, keys: Iterable[str]) -> bool:
    if isinstance(infos, list):
        return any(infos) and not all(info.keys().isdisjoint(keys) for info in infos)
    return any(infos.columns[key].given.any() for key in infos.columns.keys() & keys)


def info_column(infos: Infos, key: str, default: float | None = None) -> np.ndarray:
    """Every env's value. Raises KeyError where one has none, unless there is a default."""
    if isinstance(infos, InfoColumns):
        if key not in infos.columns and default is not None:
            return np.full(infos.count, default)
        values, given = infos.columns[key]
        if not values.dtype.hasobject and (default is not None or given.all()):
            return values if default is None else np.where(given, values, default)
    return np.array([info[key] if default is None else info.get(key, default) for info in infos])
