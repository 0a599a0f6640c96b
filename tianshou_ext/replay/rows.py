"""Any Tianshou buffer as the host sees it, at a cost that does not depend on its size."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tianshou.data import (
    HERReplayBuffer,
    HERReplayBufferManager,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    ReplayBufferManager,
)

from tianshou_ext.engine.device import CPU, as_tensor
from tianshou_ext.errors import UsageError
from tianshou_ext.replay.buffers import RowWriter, numeric_columns
from tianshou_ext.replay.table import STARTS, Table
from tianshou_ext.tree import Fields, Tree, to_array, tree_map

_BYTES_AT_ONCE = 2**24


class Rows:
    """A view of a buffer as it is now, in arrays. What a step reads too is done by its `table`."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self.columns: Fields = vars(buffer._meta)
        if isinstance(buffer, ReplayBufferManager):
            self.offsets = buffer._offset
            self.lengths = buffer._lengths
        else:
            self.offsets = np.zeros(1, int)
            self.lengths = np.array([len(buffer)])
        if not np.count_nonzero(self.lengths):
            raise UsageError("The buffer is empty. Collect some steps before updating.")

    @property
    def count(self) -> int:
        return int(self.lengths.sum())

    @property
    def clock(self) -> np.ndarray:
        """By sub-buffer, the index of its newest row. In our own buffers it does not wrap around, but only rises."""
        return self.buffer.clock if isinstance(self.buffer, RowWriter) else self.buffer.last_index.astype(np.int64)

    @functools.cached_property
    def table(self) -> Table:
        """On the CPU, where it shares the buffer's memory."""
        if isinstance(self.buffer, RowWriter):
            return self.buffer.table(CPU)
        tensors = tree_map(as_tensor, numeric_columns(self.buffer._meta))
        offsets, lengths, newest = map(torch.from_numpy, (self.offsets, self.lengths, self.buffer.last_index))
        return Table(tensors, offsets, lengths, newest, stack_num=self.buffer.stack_num)

    def table_near(self, device: torch.device) -> Table:
        """On that device if the buffer keeps a copy there, and else on the CPU."""
        buffer = self.buffer
        return buffer.table(device) if isinstance(buffer, RowWriter) and buffer.is_kept_on(device) else self.table

    @property
    def env_steps(self) -> int:
        return int(self.lengths[: self.buffer.env_sub_buffers if isinstance(self.buffer, RowWriter) else None].sum())

    def holds_demonstrations(self, sub_buffer: np.ndarray | int) -> np.ndarray:
        has_any = isinstance(self.buffer, RowWriter) and self.buffer.demonstration_rows > 0
        return np.equal(sub_buffer, len(self.offsets) - 1) & has_any

    def optional(self, group: str, key: str) -> Any:
        """The column `key` under `info` or `policy`, or None."""
        return vars(self.columns[group]).get(key) if group in self.columns else None

    def observations(self, key: str, index: np.ndarray) -> Tree:
        return tree_map(to_array, self.table.observations(key, as_tensor(index)))

    def seen(self, key: str, index: np.ndarray, mask_size: int) -> Tree:
        """What the networks see of `obs` or `obs_next`."""
        return tree_map(to_array, self.table.inputs(key, as_tensor(index), mask_size)[0])

    def marked_starts(self, index: np.ndarray) -> np.ndarray:
        """Which rows the policy marked as an episode's first."""
        flags = self.optional("policy", "start")
        return np.zeros(index.shape, bool) if flags is None else flags[index] == STARTS

    def everything(self) -> np.ndarray:
        """Every row, env by env and oldest first."""
        return self.new_rows(np.zeros(0, int))[0]

    def ordered(self) -> tuple[np.ndarray, np.ndarray]:
        """`everything`, and whether each row is in the same episode as the next."""
        index = self.everything()
        closed = torch.from_numpy(np.append(index, index[0]))
        size = len(index) if self.table.marks_starts else max(1, _BYTES_AT_ONCE // self.table.observation_bytes)
        parts = [self.table.same_episode(closed[first : first + size + 1]) for first in range(0, len(index), size)]
        return index, torch.cat(parts).numpy()

    def new_rows(self, since: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The new rows, env by env and oldest first, and the sub-buffer of each.

        `since` is an earlier `clock`, or empty for all rows.
        """
        counts = lengths = self.lengths
        if len(since) == len(lengths):
            written = self.clock - since
            counts = np.where(written < 0, written % np.maximum(lengths, 1), np.minimum(written, lengths))
        sub_buffer = np.arange(len(counts)).repeat(counts)
        back = counts.cumsum()[sub_buffer] - np.arange(1, len(sub_buffer) + 1)
        offset = self.offsets[sub_buffer]
        return offset + (self.buffer.last_index[sub_buffer] - offset - back) % lengths[sub_buffer], sub_buffer

    def sample(self, draws: np.ndarray) -> np.ndarray:
        """A row for each uniform draw from [0, 1). The buffers' own generators would ignore the user's seed."""
        buffer = self.buffer
        flat = draws.reshape(-1)
        if isinstance(buffer, PrioritizedReplayBuffer) and self.table.priorities is None:
            index = buffer.weight.get_prefix_sum_idx(flat * buffer.weight.reduce())
        elif buffer._sample_avail:
            index = buffer.sample_indices(len(flat))
        else:
            index = self.table.sample(as_tensor(draws)).numpy()
        return np.reshape(index, draws.shape)

    def spread_out(self, count: int) -> np.ndarray:
        """`count` indices, evenly spaced over all the rows."""
        return self.table.filled(torch.arange(count) * self.count // count).numpy()

    def importance(self, index: np.ndarray) -> np.ndarray | None:
        """[update, B]: a prioritized buffer's own importance weights. None for a uniform one."""
        if not isinstance(self.buffer, PrioritizedReplayBuffer):
            return None
        weight = np.reshape(self.buffer.get_weight(index.reshape(-1)), index.shape)
        return weight / weight.max(-1, keepdims=True) if self.buffer._weight_norm else weight

    def require_obs_next(self, name: str) -> None:
        if "obs_next" not in self.columns:
            raise UsageError(f"{name} needs each episode's last observation. Build the buffer without ignore_obs_next.")


def her_part(buffer: ReplayBuffer) -> HERReplayBuffer | None:
    """The buffer, or the first of its parts, if it is one of Tianshou's HER buffers."""
    part = buffer.buffers[0] if isinstance(buffer, HERReplayBufferManager) else buffer
    return part if isinstance(part, HERReplayBuffer) else None


Read = Callable[[Rows, np.ndarray], np.ndarray]
"""Gives the rewards to learn from, of the rows at an index."""
