"""Reading any Tianshou buffer, at a cost that does not depend on its size."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tianshou.data import (
    HERReplayBuffer,
    HERReplayBufferManager,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    ReplayBufferManager,
)

from tianshou_ext.errors import UsageError
from tianshou_ext.replay.buffers import RowWriter
from tianshou_ext.replay.frames import FrameStackBuffer
from tianshou_ext.spaces.masks import flat_mask, split_mask
from tianshou_ext.tree import Fields, Tree, from_batch, leaves, take

# Values of `policy.start` in a row. Rows that bypassed the policy hold 0.
STARTS = 1
CONTINUES = -1
COSTS = "costs"
"""The key in a row's `info` of its step's costs, one for each limit."""
DEMONSTRATION_SHARE = 0.25
"""The least share of a batch that comes from demonstrations, however large the buffer grows."""


class Rows:
    """A view of a buffer as it is now. Indices are the buffer's own, in arrays of any shape."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self.columns: Fields = vars(buffer._meta)
        if isinstance(buffer, ReplayBufferManager):
            self.offsets = buffer._offset
            self.lengths = buffer._lengths
        else:
            self.offsets = np.zeros(1, int)
            self.lengths = np.array([len(buffer)])
        self.count = int(self.lengths.sum())
        if not self.count:
            raise UsageError("The buffer is empty. Collect some steps before updating.")
        self.newest = buffer.last_index
        self.has_obs_next = "obs_next" in self.columns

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
        """`obs` or `obs_next`, stacked if the buffer stacks frames."""
        if key == "obs_next" and not self.has_obs_next:
            key = "obs"
            index = self.walk(index, np.array([1]))[..., 0]
        if self.buffer.stack_num == 1 and not isinstance(self.buffer, FrameStackBuffer):
            return take(self.columns[key], index)
        flat = from_batch(self.buffer.get(index.reshape(-1), key))
        return take(flat, np.arange(index.size).reshape(index.shape))

    def inputs(self, key: str, index: np.ndarray, mask_size: int) -> tuple[Tree, np.ndarray | None]:
        """What the networks see of `obs` or `obs_next`, and the action mask that goes with it."""
        obs, mask = split_mask(self.observations(key, index), mask_size, index.ndim)
        if mask is not None or not mask_size:
            return obs, None if mask is None else flat_mask(mask)
        # The stored info belongs to obs_next. The mask of obs is what the policy recorded.
        stored = self.optional("info", "action_mask")
        recorded = self.optional("policy", "mask")
        if stored is None and recorded is None:
            return obs, None
        column = stored if key == "obs_next" else recorded
        if column is None:
            return obs, np.ones((*index.shape, mask_size), bool)
        return obs, flat_mask(column[index].reshape(*index.shape, -1))

    def walk(self, index: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The rows `steps` away from each index in its circular sub-buffer, on a new last axis."""
        sub_buffer = self.offsets.searchsorted(index, "right")[..., None] - 1
        offset = self.offsets[sub_buffer]
        return offset + (index[..., None] - offset + steps) % self.lengths[sub_buffer]

    def same_episode(self, index: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Whether each following row, the next in its sub-buffer, goes on with the same episode."""
        sub_buffer = self.offsets.searchsorted(index, "right") - 1
        same_episode = ~self.columns["done"][index] & (index != self.newest[sub_buffer])
        start = self.optional("policy", "start")
        unsure = same_episode
        if start is not None:
            same_episode = same_episode & (start[following] != STARTS)
            unsure = same_episode & (start[following] != CONTINUES)
        if self.has_obs_next and unsure.any():
            before = leaves(take(self.columns["obs_next"], index[unsure]))
            after = leaves(take(self.columns["obs"], following[unsure]))
            same = [(a == b).all(tuple(range(1, a.ndim))) for a, b in zip(before, after, strict=True)]
            same_episode[unsure.copy()] = np.all(same, axis=0)
        return same_episode

    def marked_starts(self, index: np.ndarray) -> np.ndarray:
        """Which rows the policy marked as an episode's first."""
        flags = self.optional("policy", "start")
        return np.zeros(index.shape, bool) if flags is None else flags[index] == STARTS

    def ordered(self) -> tuple[np.ndarray, np.ndarray]:
        """Every row, env by env and oldest first, and whether each is in the same episode as the next."""
        sub_buffers = zip(self.offsets, self.lengths, self.newest, strict=True)
        index = np.concatenate([o + (last - o + 1 + np.arange(n)) % n for o, n, last in sub_buffers if n])
        return index, self.same_episode(index, np.roll(index, -1))

    def new_rows(self, newest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The new rows, env by env and oldest first, and the sub-buffer of each.

        `newest` is an earlier `self.newest`, or empty for all rows.
        """
        lengths = self.lengths
        counts = (self.newest - newest) % np.maximum(lengths, 1) if len(newest) == len(lengths) else lengths
        sub_buffer = np.arange(len(counts)).repeat(counts)
        back = counts.cumsum()[sub_buffer] - np.arange(1, len(sub_buffer) + 1)
        offset = self.offsets[sub_buffer]
        return offset + (self.newest[sub_buffer] - offset - back) % lengths[sub_buffer], sub_buffer

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Indices drawn from `rng`, since the buffers' own generators ignore the user's seed."""
        buffer = self.buffer
        if isinstance(buffer, RowWriter) and buffer.demonstration_rows:
            return self._sample_with_demonstrations(rng, count, buffer.demonstration_rows)
        if isinstance(buffer, PrioritizedReplayBuffer):
            return np.asarray(buffer.weight.get_prefix_sum_idx(rng.random(count) * buffer.weight.reduce()))
        if buffer._sample_avail:
            return buffer.sample_indices(count)
        return self._at(rng.integers(self.count, size=count))

    def spread_out(self, count: int) -> np.ndarray:
        """`count` indices, evenly spaced over all the rows."""
        return self._at(np.arange(count) * self.count // count)

    def _sample_with_demonstrations(self, rng: np.random.Generator, count: int, demonstration_rows: int) -> np.ndarray:
        """Every fourth draw is among the demonstration rows, which come last, unless chance would give them more."""
        tree = self.buffer.weight if isinstance(self.buffer, PrioritizedReplayBuffer) else None
        total = self.count if tree is None else tree.reduce()
        others = self.count - demonstration_rows if tree is None else tree.reduce(0, int(self.offsets[-1]))
        place = rng.random(count)
        if others > (1 - DEMONSTRATION_SHARE) * total:
            turns = np.arange(count) + rng.integers(2**16)
            among_demonstrations = turns * DEMONSTRATION_SHARE % 1 < DEMONSTRATION_SHARE
            place = np.where(among_demonstrations, others + place * (total - others), place * others) / total
        place = place.clip(max=1 - 1e-12) * total
        return self._at(place.astype(np.int64)) if tree is None else np.asarray(tree.get_prefix_sum_idx(place))

    def _at(self, position: np.ndarray) -> np.ndarray:
        """The indices of the rows at these places among those that are filled."""
        if len(self.lengths) == 1 or self.count == self.buffer.maxsize:
            return position
        ends = self.lengths.cumsum()
        return position + (self.offsets + self.lengths - ends)[ends.searchsorted(position, "right")]

    def importance(self, index: np.ndarray) -> np.ndarray | None:
        """A prioritized buffer's importance weights, or None for a uniform one."""
        if not isinstance(self.buffer, PrioritizedReplayBuffer):
            return None
        weight = np.asarray(self.buffer.get_weight(index))
        return (weight / weight.max() if self.buffer._weight_norm else weight).astype(np.float32)

    def require_obs_next(self, name: str) -> None:
        if not self.has_obs_next:
            raise UsageError(f"{name} needs each episode's last observation. Build the buffer without ignore_obs_next.")


def her_part(buffer: ReplayBuffer) -> HERReplayBuffer | None:
    """The buffer, or the first of its parts, if it is one of Tianshou's HER buffers."""
    part = buffer.buffers[0] if isinstance(buffer, HERReplayBufferManager) else buffer
    return part if isinstance(part, HERReplayBuffer) else None


Read = Callable[[Rows, np.ndarray], np.ndarray]
"""Gives the rewards to learn from, of the rows at an index."""


def leading_true(flags: np.ndarray) -> np.ndarray:
    """How many entries at the start of the last axis are true."""
    return np.logical_and.accumulate(flags, axis=-1).sum(-1)
