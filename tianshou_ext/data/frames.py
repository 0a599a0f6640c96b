"""Buffers for stacked frames that keep each frame once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tianshou_ext.data.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer, RowWriter
from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Tree


class FrameStackBuffer(RowWriter):
    """For observations shaped [stack, ...]. The `obs` and `obs_next` columns hold frame numbers.

    Frames are shared only where they compare equal, so every observation reads back exactly, an
    episode's last one included. Numbers rise with time within an env, and are equal to the env's
    index modulo the number of envs.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.frames: dict[int, bytes] = {}
        self.frame_shape: tuple[int, ...] = ()
        self.frame_dtype = "uint8"
        self.oldest_frame = list(range(self.buffer_num))
        self.next_frame = list(range(self.buffer_num))

    def reset(self, keep_statistics: bool = False) -> None:
        super().reset(keep_statistics)
        self.frames, self.oldest_frame = {}, list(self.next_frame)

    def add(self, batch: Any, buffer_ids: Any = None) -> Any:
        raise UsageError("A frame-stack buffer is filled by FastCollector only.")

    def write(self, rows: dict[str, Tree], env_ids: Sequence[int]) -> np.ndarray:
        obs, obs_next = rows["obs"], rows["obs_next"]
        self.frame_shape, self.frame_dtype = obs.shape[2:], obs.dtype.name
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
        ring = self.buffers[env]
        oldest_row = self._offset[env] + ring._insertion_idx % ring._size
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
