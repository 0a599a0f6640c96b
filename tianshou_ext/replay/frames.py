"""Buffers for stacked frames that keep each frame once."""

import typing
from collections.abc import Sequence
from typing import Any

import numpy as np
from tianshou.data.types import RolloutBatchProtocol

from tianshou_ext.engine.mirror import Mirror
from tianshou_ext.errors import UsageError
from tianshou_ext.replay.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer, RowWriter
from tianshou_ext.tree import Fields

SPARE_FRAMES = 0.05
"""For each row, room for so many more frames than one. Only episodes of under about 20 steps need more."""
_GROWTH = 1.5


class FrameStore:
    """Frames in one array. A place is free again once no row uses it."""

    def __init__(self, like: np.ndarray, capacity: int) -> None:
        self.frames = np.zeros((capacity, *like.shape), like.dtype)
        self.uses = np.zeros(capacity, np.int32)
        self._free = np.arange(capacity)[::-1].copy()
        """A stack, so that the memory of places that were never needed is not touched."""
        self._free_count = capacity

    def put(self, frames: np.ndarray) -> np.ndarray:
        """Their places. If there is no room, `self.frames` is replaced by a larger array."""
        if len(frames) > self._free_count:
            self._grow(max(len(frames), int((_GROWTH - 1) * len(self.uses))))
        self._free_count -= len(frames)
        places = self._free[self._free_count : self._free_count + len(frames)][::-1].copy()
        self.frames[places] = frames
        return places

    def _grow(self, more: int) -> None:
        size = len(self.uses)
        frames = np.zeros((size + more, *self.frames.shape[1:]), self.frames.dtype)
        frames[:size] = self.frames
        self.frames = frames
        self.uses = np.pad(self.uses, (0, more))
        self._free = np.r_[np.arange(size, size + more)[::-1], self._free]
        self._free_count += more

    def use(self, places: np.ndarray) -> None:
        np.add.at(self.uses, places.reshape(-1), np.int32(1))

    def release(self, places: np.ndarray) -> None:
        np.subtract.at(self.uses, places.reshape(-1), np.int32(1))
        unused = np.unique(places[self.uses[places] == 0])
        self._free[self._free_count : self._free_count + len(unused)] = unused
        self._free_count += len(unused)


class FrameStackBuffer(RowWriter):
    """For observations shaped [stack, ...]. The `obs` and `obs_next` columns hold places in `store`.

    Frames are shared only where they compare equal, so every observation reads back exactly, an episode's last one too.
    """

    store: FrameStore | None = None

    def new_store(self, like: np.ndarray, stack: int, least: int = 0) -> FrameStore:
        capacity = int((1 + SPARE_FRAMES) * self.maxsize) + 2 * stack * self.buffer_num
        self.store = FrameStore(like, max(capacity, least))
        self.forget("views")
        return self.store

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(keep_statistics)
        if self.store is not None:
            self.store.release(np.arange(len(self.store.uses)).repeat(self.store.uses))

    def add(self, batch: RolloutBatchProtocol, buffer_ids: np.ndarray | list[int] | None = None) -> typing.NoReturn:
        raise UsageError("A frame-stack buffer is filled by FastCollector only.")

    def write(self, rows: Fields, env_ids: Sequence[int] | np.ndarray) -> np.ndarray:
        ids = np.asarray(env_ids)
        obs = rows["obs"]
        store = self.store or self.new_store(obs[0, 0], obs.shape[1])
        columns = vars(self._meta)
        latest = columns["obs_next"][self.last_index[ids]] if columns else np.zeros(obs.shape[:2], np.int64)
        places = self._places(store, obs, latest, (self._lengths[ids] > 0) & _equal(store.frames[latest], obs, 1))
        shifts = _equal(obs[:, 1:], rows["obs_next"][:, :-1], 1)
        places_next = self._places(store, rows["obs_next"], places[:, 1:], shifts)
        store.use(np.stack([places, places_next]))
        if len(overwritten := self.next_index(ids)[self._lengths[ids] == self.sizes[ids]]):
            store.release(np.stack([columns[key][overwritten] for key in ("obs", "obs_next")]))
        return super().write({**rows, "obs": places, "obs_next": places_next}, env_ids)

    def _places(self, store: FrameStore, stacks: np.ndarray, known: np.ndarray, fits: np.ndarray) -> np.ndarray:
        """[env, stack]. Where it `fits`, a stack starts with the frames at `known`. The rest are stored."""
        count, stack = stacks.shape[:2]
        places = np.zeros((count, stack), np.int64)
        places[:, : known.shape[1]] = known
        new = np.ones(places.shape, bool)
        new[fits, : known.shape[1]] = False
        repeats = np.zeros_like(new)  # An episode's first stack is often one frame, over and over.
        repeats[~fits, 1:] = _equal(stacks[~fits, 1:], stacks[~fits, :-1], 2)
        if (new := new & ~repeats).any():
            frames = store.frames
            places[new] = stored = store.put(stacks[new])
            self.views.changed("frames", stored) if store.frames is frames else self.forget("views")
        return np.take_along_axis(places, np.maximum.accumulate(~repeats * np.arange(stack), 1), 1)

    def _mirrors(self) -> dict[str, Mirror]:
        assert self.store is not None
        return super()._mirrors() | {"frames": Mirror(self.store.frames)}

    def get(self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None) -> Any:
        if key not in ("obs", "obs_next") or self.store is None:
            return super().get(index, key, default_value, stack_num)
        return self.store.frames[self._meta[key][index]]


def _equal(a: np.ndarray, b: np.ndarray, lead: int) -> np.ndarray:
    return (a == b).all(tuple(range(lead, a.ndim)))


class UniformFrameStackBuffer(FrameStackBuffer, FastReplayBuffer):
    pass


class PrioritizedFrameStackBuffer(FrameStackBuffer, FastPrioritizedReplayBuffer):
    pass
