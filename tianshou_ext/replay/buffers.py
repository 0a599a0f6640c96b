"""Vector replay buffers that check rows once, as they are written, and write them without `Batch`."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from tianshou.data import (
    Batch,
    PrioritizedReplayBufferManager,
    PrioritizedVectorReplayBuffer,
    ReplayBuffer,
    ReplayBufferManager,
    VectorReplayBuffer,
)
from tianshou.data.types import RolloutBatchProtocol

from tianshou_ext.errors import TrainingError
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


class RowWriter(ReplayBufferManager):
    """What the fast buffers add to Tianshou's."""

    demonstration_rows = 0
    """The size of an extra, last sub-buffer for demonstrations, whose rows are never overwritten."""
    env_sub_buffers: int | None = None
    """If set, only the rows of so many first sub-buffers count as env steps."""

    def keep(self, size: int) -> None:
        """Add the sub-buffer for demonstrations, to a buffer that is still empty."""
        sizes = [*(sub_buffer.maxsize for sub_buffer in self.buffers), size]
        sub_buffers = [type(self.buffers[0])(size, **self.buffers[0].options) for size in sizes]
        prioritized = isinstance(self, PrioritizedReplayBufferManager)
        (PrioritizedReplayBufferManager if prioritized else ReplayBufferManager).__init__(self, sub_buffers)  # type: ignore[arg-type]
        self.demonstration_rows = size

    def _compile(self) -> None:
        """Skips seconds of compiling `prev` and `next`, which compile when first called."""

    def hasnull(self) -> bool:
        """False, since rows with NaN are refused. The stock method scans the whole buffer after every collection."""
        return False

    def add(
        self, batch: RolloutBatchProtocol, buffer_ids: np.ndarray | list[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        env_ids = range(self.buffer_num) if buffer_ids is None else list(buffer_ids)
        for key in ("obs", "act", "rew", "obs_next"):
            if key in vars(batch):
                check_finite(from_batch(batch[key]), key, env_ids)
        return super().add(batch, buffer_ids)

    def write(self, rows: Fields, env_ids: Sequence[int]) -> np.ndarray:
        """Store one checked row per env, as `add` would, and return their indices."""
        if not self._save_obs_next:
            rows = {key: value for key, value in rows.items() if key != "obs_next"}
        if self._save_only_last_obs:
            rows = {key: value[:, -1] if key in ("obs", "obs_next") else value for key, value in rows.items()}
        for env, reward, done in zip(env_ids, rows["rew"].tolist(), rows["done"].tolist(), strict=True):
            sub_buffer = vars(self.buffers[env])  # Its own attribute access runs Python code.
            position = sub_buffer["_insertion_idx"]
            following = (position + 1) % sub_buffer["maxsize"]
            sub_buffer["last_index"][0] = position
            sub_buffer["_insertion_idx"] = following
            self._lengths[env] = sub_buffer["_size"] = min(sub_buffer["_size"] + 1, sub_buffer["maxsize"])
            self.last_index[env] = self._offset[env] + position
            if done:
                sub_buffer.update(_ep_return=0.0, _ep_len=0, _ep_start_idx=following)
            else:
                sub_buffer["_ep_return"] += reward
                sub_buffer["_ep_len"] += 1
        index = self.last_index.take(env_ids)
        place = slice(index.item(), index.item() + 1) if len(index) == 1 else index  # A slice is much faster.
        if _store(self._meta, rows, place, self.maxsize):
            self._set_batch_for_children()
        return index


def rewrite(buffer: ReplayBuffer, rows: Fields, index: np.ndarray) -> None:
    """Change or add some columns of rows that were written before."""
    if _store(buffer._meta, rows, index, buffer.maxsize, whole=False):
        cast(RowWriter, buffer)._set_batch_for_children()


def _store(columns: Tree, rows: Fields, index: np.ndarray | slice, size: int, whole: bool = True) -> bool:
    """Write `rows`, and if they are `whole`, zeros in the columns that they lack. Says whether a column was added."""
    existing: Fields = columns.__dict__
    added = False
    for key, value in rows.items():
        nested = isinstance(value, dict)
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
    """A `PrioritizedVectorReplayBuffer` whose cost per step grows only with the log of its size."""

    def write(self, rows: Fields, env_ids: Sequence[int]) -> np.ndarray:
        index = super().write(rows, env_ids)
        self.init_weight(index)
        return index
