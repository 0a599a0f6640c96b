"""A sample of the measurements that a run trained on, by which its verdict can tell data that it has met before."""

import functools
import math
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.inference.ranges import measured_paths, policy_paths
from tianshou_ext.plan.interface import Interface
from tianshou_ext.replay.rows import Rows
from tianshou_ext.spaces.observations import children, raw_paths
from tianshou_ext.store.archive import DamagedFile, read_archive, write_archive
from tianshou_ext.store.folder import OBSERVED
from tianshou_ext.tree import Raw, named_leaves, to_array

_MOST_FIELDS = 256
_MOST_ROWS = 2**16
MOST_VALUES = 2**21
_ROWS_AT_ONCE = 4096


class _Part(NamedTuple):
    agent: str
    name: str
    keys: tuple[object, ...]
    """That lead to it in the env's observation."""
    path: str
    """In a buffer's rows."""
    shape: tuple[int, ...]
    dtype: np.dtype


def _keyed_leaves(space: Space, keys: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for _, key, child in children(space):
            yield from _keyed_leaves(child, (*keys, key))
    else:
        yield keys, space


class BoxFields:
    """The numbers in an observation's Boxes, apart from images, as one row of floats. Of very many, an even choice."""

    def __init__(self, interface: Interface) -> None:
        paths = policy_paths(interface)
        measured = measured_paths(interface)
        parts = []
        for agent in interface.agents or [""]:
            space = interface.observation_space[agent] if agent else interface.observation_space
            for name, (keys, leaf) in zip(raw_paths(space, "obs"), _keyed_leaves(space), strict=True):
                if paths.get((agent, name)) in measured:
                    parts.append(_Part(agent, name, keys, paths[agent, name], leaf.shape, leaf.dtype))
        self._parts = sorted(parts, key=lambda part: (part.agent, part.name))
        self._team = bool(interface.agents)
        starts = np.cumsum([0, *(math.prod(part.shape) for part in self._parts)])
        self._dtype = np.result_type(np.float32, *(part.dtype for part in parts))
        self._chosen = np.linspace(0, starts[-1] - 1, min(starts[-1], _MOST_FIELDS)).astype(int)
        owners = starts.searchsorted(self._chosen, "right") - 1
        self.names = [_name(self._parts[i], field - starts[i]) for i, field in zip(owners, self._chosen, strict=True)]

    def of_observation(self, obs: Raw) -> np.ndarray:
        """An absent agent's are NaN."""
        by_agent = {name(agent): own for agent, own in obs.items() for name in (str, repr)} if self._team else {"": obs}
        values = [
            to_array(functools.reduce(operator.getitem, part.keys, by_agent[part.agent])).ravel()
            if part.agent in by_agent
            else np.full(math.prod(part.shape), np.nan)
            for part in self._parts
        ]
        return np.concatenate([[], *values])[self._chosen].astype(self._dtype)

    def of_rows(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        columns = dict(named_leaves(rows.observations("obs", index), "obs"))
        values = np.hstack([columns[part.path].reshape(len(index), -1) for part in self._parts])
        return values[:, self._chosen].astype(self._dtype)


def _name(part: _Part, field: int) -> str:
    place = list(map(int, np.unravel_index(field, part.shape))) if math.prod(part.shape) > 1 else ""
    return f"{part.name}{place}" + (f" of {part.agent}" if part.agent else "")


class Observed:
    """A run's first rows, each env's in time order. A run that starts from another also keeps some of that one's."""

    def __init__(self, interface: Interface, folder: Path, earlier: Path | None) -> None:
        self._fields = BoxFields(interface)
        self._file = folder / OBSERVED
        self._room = min(_MOST_ROWS, MOST_VALUES // len(self._fields.names)) if self._fields.names else 0
        known = read_observed(folder, self._fields)
        if known is None and earlier is not None and (known := read_observed(earlier, self._fields)) is not None:
            known = known[: self._room // 2]
        self._parts = [] if known is None else [known]
        self._room -= sum(map(len, self._parts))
        self._changed = False

    def add(self, rows: Rows, index: np.ndarray) -> None:
        index = index[: max(self._room, 0)]
        for first in range(0, len(index), _ROWS_AT_ONCE):
            self._parts.append(self._fields.of_rows(rows, index[first : first + _ROWS_AT_ONCE]))
            self._changed = True
        self._room -= len(index)

    def save(self) -> None:
        if self._changed:
            content = {"fields": self._fields.names, "values": np.concatenate(self._parts)}
            write_archive(self._file, "sample of observations", content)
            self._changed = False


def read_observed(folder: Path, fields: BoxFields) -> np.ndarray | None:
    """[row, field], or None if the run has kept none of these fields."""
    if not (folder / OBSERVED).is_file():
        return None
    try:
        with read_archive(folder / OBSERVED, "sample of observations") as content:
            return content["values"] if content["fields"] == fields.names else None
    except DamagedFile:
        return None
