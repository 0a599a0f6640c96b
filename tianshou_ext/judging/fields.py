"""Observations and actions as named columns of numbers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tianshou_ext.tree import Raw, to_array

MOST_ELEMENTS = 1024
"""A larger array, such as an image, is not taken apart."""


def arrays(value: Raw, name: str, path: tuple[Raw, ...] = ()) -> Iterator[tuple[str, tuple[Raw, ...], np.ndarray]]:
    """The name of each numeric part, the keys that lead to it, and its values."""
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from arrays(
                part,
                f"{name}.{key}" if path or isinstance(value, tuple) or name == "action" else str(key),
                (*path, key),
            )
    elif (array := to_array(value)).dtype.kind in "biuf":
        yield name, path, array


def element_name(name: str, array: np.ndarray, place: tuple[int, ...]) -> str:
    return name if array.size == 1 else f"{name}{list(place)}"


def columns(rows: Sequence[Raw], name: str, kinds: str = "biuf") -> dict[str, np.ndarray]:
    """One per number in a row. NaN where a row lacks it, as when an agent has left. `kinds` are NumPy's, of dtypes."""
    parts: dict[str, np.ndarray] = {}
    for i, row in enumerate(rows):
        for part, _, array in arrays(row, name):
            if array.size <= MOST_ELEMENTS and array.ndim < 3 and array.dtype.kind in kinds:
                if part not in parts:
                    parts[part] = np.full((len(rows), *array.shape), np.nan)
                parts[part][i] = array
    return {
        element_name(part, values[0], place): values[:, *place]
        for part, values in parts.items()
        for place in np.ndindex(values.shape[1:])
    }


def images(rows: Sequence[Raw], name: str, count: int = 4) -> dict[str, dict[int, np.ndarray]]:
    """The parts that `columns` leaves out and that can be drawn, by step, at a few steps."""
    found: dict[str, dict[int, np.ndarray]] = {}
    for step in np.unique(np.linspace(0, len(rows) - 1, count).astype(int)).tolist():
        for part, _, array in arrays(rows[step], name):
            if array.ndim >= 3 or (array.ndim == 2 and array.size > MOST_ELEMENTS):
                found.setdefault(part, {})[step] = array
    return found
