"""Observations and actions as the rows of a table. A category is its index inside the package, and else its label."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.structured import is_structured, parts_of
from tianshou_ext.tree import Raw

Label = str | float


class Quantity(spaces.Box):
    """A column of numbers."""

    def __init__(self, low: float = -np.inf, high: float = np.inf) -> None:
        super().__init__(low, high, (), np.float64)


class Labelled(spaces.Discrete):
    """A column that holds one of `labels`."""

    def __init__(self, labels: Sequence[Label]) -> None:
        super().__init__(len(labels))
        self.labels = list(labels)

    @property
    def is_text(self) -> bool:
        return isinstance(self.labels[0], str)

    def index(self, label: Raw, column: str) -> int:
        try:
            return self.labels.index(str(label).strip() if self.is_text else label)
        except ValueError:
            raise UsageError(f"The column {column!r} holds {label!r}, which is none of {self.labels}.") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labelled) and self.labels == other.labels

    def __repr__(self) -> str:
        return f"Labelled({self.labels})"


def is_by_column(space: object) -> bool:
    return isinstance(space, spaces.Dict) and any(isinstance(part, Quantity | Labelled) for part in space.values())


def with_labels(space: Any, row: Mapping[str, Raw]) -> dict[str, Label]:
    return {
        name: part.labels[int(row[name])] if isinstance(part, Labelled) else float(row[name])
        for name, part in space.items()
    }


def with_indices(space: Any, row: Raw, unused: Container[str] = ()) -> dict[str, Raw]:
    """`row` is a dict, or a row of a DataFrame. Other columns than the space's are left out."""
    space = {name: part for name, part in space.items() if name not in unused}
    if missing := [name for name in space if not hasattr(row, "keys") or name not in row]:
        raise UsageError(f"{missing[0]!r} is missing. Give a dict with the columns {', '.join(space)}.")
    return {
        name: part.index(row[name], name) if isinstance(part, Labelled) else row[name] for name, part in space.items()
    }


class Layout:
    """Where the columns lie in a real env's observation or action: by key in a Dict, and else in order."""

    def __init__(self, columns: spaces.Dict, own: Space, name: str) -> None:
        self._own = own
        self._names = list(columns)
        self._by_key = isinstance(own, spaces.Dict) and set(own) == set(columns)
        if isinstance(own, spaces.Dict) and not self._by_key:
            raise UsageError(f"The env's {name} has the keys {list(own)}, and the logs have the columns {self._names}.")
        if (size := _size(own)) != len(columns):
            raise UsageError(f"The env's {name} has {size} values, and the logs have {len(columns)}: {self._names}.")
        for column, part in columns.items():
            takes_text = self._by_key and isinstance(parts_of(own)[column], spaces.Text | Labelled)
            if isinstance(part, Labelled) and part.is_text and not takes_text:
                raise UsageError(
                    f"The column {column!r} holds text, and the env's {name} has a number there. "
                    "Replace each text in the logs by the env's number for it."
                )
        self._order = list(parts_of(own)) if self._by_key else self._names

    def to_columns(self, value: Raw) -> dict[str, Raw]:
        return dict(zip(self._order, _values(self._own, value), strict=True))

    def from_columns(self, row: Mapping[str, Raw]) -> Raw:
        return _built(self._own, [row[name] for name in reversed(self._order)])


def _size(space: Space) -> int:
    return sum(map(_size, parts_of(space).values())) if is_structured(space) else int(np.prod(space.shape or ()))


def _values(space: Space, value: Raw) -> list[Raw]:
    if is_structured(space):
        return [one for key, part in parts_of(space).items() for one in _values(part, value[key])]
    return np.ravel(value).tolist()


def _built(space: Any, last_first: list[Raw]) -> Raw:
    if is_structured(space):
        parts = {key: _built(part, last_first) for key, part in parts_of(space).items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    values = [last_first.pop() for _ in range(_size(space))]
    if isinstance(space, Labelled):
        return space.index(values[0], "of that key")
    if isinstance(space, spaces.Text):
        return values[0]
    array = np.reshape(values if space.dtype.kind == "f" else np.round(values), space.shape).astype(space.dtype)
    return int(array) if isinstance(space, spaces.Discrete) else array
