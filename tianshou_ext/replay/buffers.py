"""Vector replay buffers that check rows once, write them as whole arrays, and show them as tensors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from tianshou.data import (
    Batch,
    PrioritizedReplayBufferManager,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    ReplayBufferManager,
    VectorReplayBuffer,
)
from tianshou.data.types import RolloutBatchProtocol

from tianshou_ext.engine.device import CPU, resolve_device
from tianshou_ext.engine.mirror import Mirror
from tianshou_ext.errors import TrainingError
from tianshou_ext.replay.priorities import PriorityTree
from tianshou_ext.replay.table import Table
from tianshou_ext.tree import Fields, Tree, from_batch, named_leaves


def _total(array: np.ndarray) -> float:
    return sum(array.ravel().tolist()) if array.size <= 32 else np.add.reduce(array, None)


def check_finite(
    tree: Tree, name: str, env_ids: Sequence[int] | np.ndarray, step: int | None = None, what: str = "env"
) -> None:
    """Raise if a row holds NaN or infinity, naming the field and the env."""
    if isinstance(tree, np.ndarray) and (tree.dtype.kind != "f" or math.isfinite(_total(tree))):
        return  # The usual case, at half the cost.
    for path, array in named_leaves(tree, name):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            place = tuple(np.argwhere(~np.isfinite(array))[0])
            when = "" if step is None else f" at step {step}"
            raise TrainingError(f"{path} of {what} {env_ids[place[0]]} is {array[place]}{when}.")


def numeric_columns(columns: Tree) -> Fields:
    """A buffer's `Batch` of columns as a tree, without those that no tensor can hold, such as text."""
    return {
        key: numeric_columns(column) if isinstance(column, Batch) else column
        for key, column in vars(columns).items()
        if not isinstance(column, np.ndarray) or _fits_a_tensor(column.dtype)
    }


def _fits_a_tensor(dtype: np.dtype) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


@dataclass
class Views:
    """A buffer's tensors. They are dropped when one of its arrays is replaced, and are not saved or copied with it."""

    mirrors: dict[str, Mirror] = field(default_factory=dict)
    tables: dict[torch.device, Table] = field(default_factory=dict)

    def __reduce__(self) -> tuple[object, ...]:
        return Views, ()

    def changed(self, name: str, index: np.ndarray | None = None) -> None:
        if (mirror := self.mirrors.get(name)) is not None:
            mirror.changed(index)


class RowWriter(ReplayBufferManager):
    """What the fast buffers add to Tianshou's. With `device`, they keep a copy of their rows there for the updates."""

    demonstration_rows = 0
    """The size of an extra, last sub-buffer for demonstrations, whose rows are never overwritten."""
    env_sub_buffers: int | None = None
    """If set, only the rows of so many first sub-buffers count as env steps."""
    device = CPU
    resets = 0
    _sub_buffers_lag = False

    def __init__(self, *args: Any, device: str | torch.device = "cpu", **kwargs: Any) -> None:
        self.device = resolve_device(device)
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        super().__init__(*args, **kwargs)

    @functools.cached_property
    def written(self) -> np.ndarray:
        """By sub-buffer, how many rows were ever written to it. Whole laps before this was first read are left out."""
        return np.where(self._lengths > 0, self.last_index - self._offset + 1, 0)

    @property
    def clock(self) -> np.ndarray:
        return self._offset + self.written - 1

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self._extend_offset)

    @functools.cached_property
    def views(self) -> Views:
        return Views()

    @property
    def buffers(self) -> np.ndarray:
        """Tianshou's sub-buffers. They learn of new rows only when asked for, since that takes a loop over them."""
        sub_buffers = vars(self)["buffers"]
        if self._sub_buffers_lag:
            self._sub_buffers_lag = False
            for i, (own, offset) in enumerate(zip(sub_buffers, self._offset.tolist(), strict=True)):
                position = int(self.written[i] % own.maxsize)
                vars(own).update(_size=int(self._lengths[i]), _insertion_idx=position, _ep_start_idx=position)
                vars(own).update(last_index=self.last_index[[i]] - offset, _ep_return=0.0, _ep_len=0)
                own._meta = self._meta[offset : offset + own.maxsize] if vars(self._meta) else Batch()
        return sub_buffers

    @buffers.setter
    def buffers(self, sub_buffers: np.ndarray) -> None:
        vars(self).update(buffers=sub_buffers, _sub_buffers_lag=False)
        self.forget("written", "sizes", "views")

    def forget(self, *names: str) -> None:
        """Have these cached properties worked out again."""
        for name in names:
            vars(self).pop(name, None)

    def keep(self, size: int) -> None:
        """Add the sub-buffer for demonstrations, to a buffer that is still empty."""
        first = self.buffers[0]
        sub_buffers = [type(first)(size, **first.options) for size in (*self.sizes.tolist(), size)]
        prioritized = isinstance(self, PrioritizedReplayBufferManager)
        (PrioritizedReplayBufferManager if prioritized else ReplayBufferManager).__init__(self, sub_buffers)  # type: ignore[arg-type]
        self.demonstration_rows = size

    def _compile(self) -> None:
        """Skips seconds of compiling `prev` and `next`, which compile when first called."""

    def _set_batch_for_children(self) -> None:
        """Called when a column has been added."""
        self.forget("views")
        if not self._sub_buffers_lag:
            super()._set_batch_for_children()

    def hasnull(self) -> bool:
        """False, since rows with NaN are refused. The stock method scans the whole buffer after every collection."""
        return False

    def reset(self, keep_statistics: bool = False) -> None:
        """In place, since the tensors are views of these arrays."""
        vars(self)["resets"] = self.resets + 1
        self.last_index[:] = self._offset
        self._lengths[:] = self.written[:] = 0
        if not self._sub_buffers_lag:  # Only then do they hold statistics.
            for sub_buffer in self.buffers:
                sub_buffer.reset(keep_statistics)

    def add(
        self, batch: RolloutBatchProtocol, buffer_ids: np.ndarray | list[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        env_ids = np.arange(self.buffer_num) if buffer_ids is None else np.asarray(buffer_ids)
        for key in ("obs", "act", "rew", "obs_next"):
            if key in vars(batch):
                check_finite(from_batch(batch[key]), key, env_ids)
        written = self.written
        added = super().add(batch, buffer_ids)
        np.add.at(written, env_ids, 1)
        self.views.changed("columns", added[0])
        if any(table.marks_starts for table in self.views.tables.values()) and not self._marks_starts(added[0]):
            self.views.tables.clear()
        return added

    def set_array_at_key(self, *args: Any, **kwargs: Any) -> None:
        super().set_array_at_key(*args, **kwargs)
        self._set_batch_for_children()

    def write(self, rows: Fields, env_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """Store one checked row per env, as `add` would, and return their indices. Each has its `policy.start`."""
        if not self._save_obs_next:
            rows = {key: value for key, value in rows.items() if key != "obs_next"}
        if self._save_only_last_obs:
            rows = {key: value[:, -1] if key in ("obs", "obs_next") else value for key, value in rows.items()}
        own = vars(self)  # Tianshou's attribute access runs Python code.
        ids = int(env_ids[0]) if len(env_ids) == 1 else env_ids  # NumPy is much faster on one number, and on a slice.
        written = self.written[ids]
        size = self.sizes[ids]
        length = own["_lengths"][ids]
        own["last_index"][ids] = place = own["_offset"][ids] + written % size
        own["written"][ids] = written + 1
        own["_lengths"][ids] = length + (length < size)
        own["_sub_buffers_lag"] = True
        index = np.array(place, ndmin=1)
        where = slice(int(place), int(place) + 1) if isinstance(ids, int) else index
        if _store(own["_meta"], rows, where, own["maxsize"]):
            self._set_batch_for_children()
        self.views.changed("columns", index)
        return index

    def next_index(self, env_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        return self._offset[env_ids] + self.written[env_ids] % self.sizes[env_ids]

    def is_kept_on(self, device: torch.device) -> bool:
        return device.type == self.device.type and (None in (self.device.index, device.index) or device == self.device)

    def table(self, device: torch.device) -> Table:
        """The rows as they are now. It is the same table, with the same tensors, until a column is added."""
        views = self.views
        if not views.mirrors:
            views.mirrors = self._mirrors()
        if device != CPU or device not in views.tables:
            views.changed("places")
            tensors = {name: mirror.on(device) for name, mirror in views.mirrors.items()}
            if device not in views.tables:
                views.tables[device] = self._table(tensors.pop("places") | tensors)
        return views.tables[device]

    def _mirrors(self) -> dict[str, Mirror]:
        places = {"offsets": self._offset, "lengths": self._lengths, "newest": self.last_index}
        return {"columns": Mirror(numeric_columns(self._meta)), "places": Mirror(places)}

    def _table(self, tensors: Fields) -> Table:
        filled = np.arange(self.maxsize) < (self._offset + self._lengths).repeat(self.sizes)
        marks = self._marks_starts(filled)
        return Table(
            **tensors, stack_num=self.stack_num, marks_starts=marks, demonstration_rows=self.demonstration_rows
        )

    def _marks_starts(self, index: np.ndarray) -> bool:
        start = vars(vars(self._meta).get("policy", Batch())).get("start")
        return start is not None and bool(start[index].all())


def rewrite(buffer: ReplayBuffer, rows: Fields, index: np.ndarray) -> None:
    """Change or add some columns of rows that were written before."""
    if _store(buffer._meta, rows, index, buffer.maxsize, whole=False):
        cast(RowWriter, buffer)._set_batch_for_children()
    elif isinstance(buffer, RowWriter):
        buffer.views.changed("columns", index)


def _store(columns: Tree, rows: Fields, index: np.ndarray | slice, size: int, whole: bool = True) -> bool:
    """Write `rows`, and if they are `whole`, zeros in the columns that they lack. Says whether a column was added."""
    existing: Fields = columns.__dict__
    added = False
    for key, value in rows.items():
        nested = type(value) is dict
        if key not in existing:
            existing[key] = Batch() if nested else np.zeros((size, *value.shape[1:]), value.dtype)
            added = True
        if nested:
            added |= _store(existing[key], value, index, size, whole)
        else:
            existing[key][index] = value
    if whole and len(existing) > len(rows):
        for key in existing.keys() - rows.keys():
            existing[key][index] = Batch() if isinstance(existing[key], Batch) else 0
    return added


class FastReplayBuffer(RowWriter, VectorReplayBuffer):
    """A `VectorReplayBuffer` whose cost per step does not grow with its size."""


class FastPrioritizedReplayBuffer(RowWriter, PrioritizedVectorReplayBuffer):
    """A `PrioritizedVectorReplayBuffer` whose priorities are tensors on its device, which every update can change."""

    @property  # type: ignore[override]
    def weight(self) -> PriorityTree:
        if not isinstance(tree := vars(self)["weight"], PriorityTree):  # Tianshou sets a tree of its own.
            own = vars(self)["weight"] = PriorityTree(self.maxsize, self._alpha, self.device)
            own[np.arange(self.maxsize)] = tree[np.arange(self.maxsize)]
            own.largest.fill_(vars(self).pop("_max_prio", 1.0))
        return vars(self)["weight"]

    @weight.setter
    def weight(self, tree: object) -> None:
        vars(self)["weight"] = tree

    @property
    def _max_prio(self) -> float:
        return self.weight.largest.item()

    @_max_prio.setter
    def _max_prio(self, largest: float) -> None:
        if isinstance(tree := vars(self).get("weight"), PriorityTree):
            tree.largest.fill_(largest)

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(keep_statistics)
        self.weight.clear()
        self._max_prio = 1.0

    def init_weight(self, index: int | np.ndarray) -> None:
        self.weight.unrated.append(np.asarray(index))

    def write(self, rows: Fields, env_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        index = super().write(rows, env_ids)
        self.init_weight(index)
        return index

    def table(self, device: torch.device) -> Table:
        self.weight.settle()
        table = super().table(device)
        table.priorities = self.weight if self.is_kept_on(device) else None
        return table
