"""Buffers for stacked frames that keep each frame once."""

import typing
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
from tianshou.data.types import RolloutBatchProtocol

from tianshou_ext.errors import UsageError
from tianshou_ext.replay.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer, RowWriter
from tianshou_ext.tree import Fields

_FRAMES_PER_BLOCK = 512


class FrameStore(MutableMapping[int, bytes]):
    """Frames of one size by number, packed in large blocks. One object each would fragment the heap."""

    def __init__(self) -> None:
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self._blocks: list[np.ndarray] = []

    def _row(self, number: int) -> np.ndarray:
        block, row = divmod(self._slots[number], _FRAMES_PER_BLOCK)
        return self._blocks[block][row]

    def __getitem__(self, number: int) -> bytes:
        return self._row(number).tobytes()

    def __setitem__(self, number: int, frame: bytes) -> None:
        if number not in self._slots:
            self._slots[number] = self._free.pop() if self._free else len(self._slots)
            if self._slots[number] == len(self._blocks) * _FRAMES_PER_BLOCK:
                self._blocks.append(np.empty((_FRAMES_PER_BLOCK, len(frame)), np.uint8))
        self._row(number)[:] = np.frombuffer(frame, np.uint8)

    def __delitem__(self, number: int) -> None:
        self._free.append(self._slots.pop(number))

    def __iter__(self) -> Iterator[int]:
        return iter(self._slots)

    def __len__(self) -> int:
        return len(self._slots)


class FrameStackBuffer(RowWriter):
    """For observations shaped [stack, ...]. The `obs` and `obs_next` columns hold frame numbers.

    Frames are shared only where they compare equal, so every observation reads back exactly, an
    episode's last one included. Numbers rise with time within an env, and are equal to the env's
    index modulo the number of envs.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.frames = FrameStore()
        self.frame_shape: tuple[int, ...] = ()
        self.frame_dtype = "uint8"
        self.oldest_frame = list(range(self.buffer_num))
        self.next_frame = list(range(self.buffer_num))

    def keep(self, size: int) -> None:
        super().keep(size)
        self.oldest_frame = list(range(self.buffer_num))
        self.next_frame = list(range(self.buffer_num))

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(keep_statistics)
        self.frames = FrameStore()
        self.oldest_frame = list(self.next_frame)

    def add(self, batch: RolloutBatchProtocol, buffer_ids: np.ndarray | list[int] | None = None) -> typing.NoReturn:
        raise UsageError("A frame-stack buffer is filled by FastCollector only.")

    def write(self, rows: Fields, env_ids: Sequence[int]) -> np.ndarray:
        obs = rows["obs"]
        obs_next = rows["obs_next"]
        self.frame_shape = obs.shape[2:]
        self.frame_dtype = obs.dtype.name
        numbers = np.empty((2, *obs.shape[:2]), np.int64)
        for i, env in enumerate(env_ids):
            previous = self._meta.obs_next[self.last_index[env]].tolist() if self._lengths[env] else []
            numbers[0, i] = self._number(env, obs[i], previous)
            numbers[1, i] = self._number(env, obs_next[i], numbers[0, i, 1:].tolist())
        index = super().write({**rows, "obs": numbers[0], "obs_next": numbers[1]}, env_ids)
        for env in env_ids:
            self._forget(env)
        return index

    def _number(self, env: int, stack: np.ndarray, expected: list[int]) -> list[int]:
        """Reuse the `expected` frames if the stack starts with them all, and store the rest."""
        frames = [frame.tobytes() for frame in stack]
        numbers = expected if [self.frames[n] for n in expected] == frames[: len(expected)] else []
        for frame in frames[len(numbers) :]:
            if not numbers or frame != self.frames[numbers[-1]]:
                self.frames[self.next_frame[env]] = frame
                numbers.append(self.next_frame[env])
                self.next_frame[env] += self.buffer_num
            else:
                numbers.append(numbers[-1])
        return numbers

    def _forget(self, env: int) -> None:
        sub_buffer = self.buffers[env]
        oldest_row = self._offset[env] + sub_buffer._insertion_idx % sub_buffer._size
        while self.oldest_frame[env] < vars(self._meta)["obs"][oldest_row, 0]:
            del self.frames[self.oldest_frame[env]]
            self.oldest_frame[env] += self.buffer_num

    def get(self, index: Any, key: str, default_value: Any = None, stack_num: int | None = None) -> Any:
        if key not in ("obs", "obs_next"):
            return super().get(index, key, default_value, stack_num)
        numbers = self._meta[key][index]
        data = bytearray().join([self.frames[n] for n in numbers.reshape(-1).tolist()])
        return np.frombuffer(data, self.frame_dtype).reshape(*numbers.shape, *self.frame_shape)


class UniformFrameStackBuffer(FrameStackBuffer, FastReplayBuffer):
    pass


class PrioritizedFrameStackBuffer(FrameStackBuffer, FastPrioritizedReplayBuffer):
    pass
