"""A buffer's whole state as plain data. Rows stream in chunks, so saving needs no second copy."""

import itertools
from collections.abc import Iterator

import numpy as np
from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer, ReplayBufferManager

from tianshou_ext.errors import UsageError
from tianshou_ext.replay.buffers import RowWriter
from tianshou_ext.replay.frames import FrameStackBuffer, FrameStore
from tianshou_ext.tree import State, Tree

_CHUNK_BYTES = 2**24
_FRAMES_PER_CHUNK = 2048
_SUB_BUFFER_FIELDS = ("_insertion_idx", "_size", "last_index", "_ep_return", "_ep_len", "_ep_start_idx")
_FRAME_FIELDS = ("frame_shape", "frame_dtype", "oldest_frame", "next_frame")


def _sub_buffers(buffer: ReplayBuffer) -> list[ReplayBuffer]:
    return list(buffer.buffers) if isinstance(buffer, ReplayBufferManager) else [buffer]


def _layout(buffer: ReplayBuffer) -> State:
    return {
        "sizes": [sub_buffer.maxsize for sub_buffer in _sub_buffers(buffer)],
        "prioritized": isinstance(buffer, PrioritizedReplayBuffer),
        "frame_stack": isinstance(buffer, FrameStackBuffer),
    }


def _filled(buffer: ReplayBuffer) -> list[tuple[int, int]]:
    starts = buffer.subbuffer_edges.tolist()
    return [(start, start + len(sub_buffer)) for start, sub_buffer in zip(starts, _sub_buffers(buffer), strict=False)]


def _chunks(buffer: ReplayBuffer, column: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _CHUNK_BYTES // max(1, column[:1].nbytes))
    for start, stop in _filled(buffer):
        for first in range(start, stop, rows):
            yield column[first : min(first + rows, stop)]


def _save_columns(buffer: ReplayBuffer, columns: Tree, group: str) -> State:
    saved: State = {}
    for key, column in vars(columns).items():
        if isinstance(column, Batch):
            saved[key] = _save_columns(buffer, column, group or key)
        elif column.dtype != object:
            saved[key] = (column.shape[1:], column.dtype.name, _chunks(buffer, column))
        elif group != "info":  # Objects in `info` are left out: no algorithm reads them.
            raise UsageError(f"The buffer's {key!r} holds Python objects, which cannot be saved.")
    return saved


def _load_columns(buffer: ReplayBuffer, saved: State) -> Batch:
    columns = Batch()
    for key, entry in saved.items():
        if isinstance(entry, dict):
            vars(columns)[key] = _load_columns(buffer, entry)
            continue
        shape, dtype, chunks = entry
        vars(columns)[key] = column = np.zeros((buffer.maxsize, *shape), dtype)
        for start, stop in _filled(buffer):
            while start < stop:
                chunk = next(chunks)
                column[start : start + len(chunk)] = chunk
                start += len(chunk)
    return columns


def _frame_chunks(frames: FrameStore) -> Iterator[np.ndarray]:
    remaining = iter(frames.values())
    while chunk := list(itertools.islice(remaining, _FRAMES_PER_CHUNK)):
        yield np.frombuffer(b"".join(chunk), np.uint8).reshape(len(chunk), -1)


def buffer_state(buffer: ReplayBuffer) -> State:
    state: State = {
        "layout": _layout(buffer),
        "sub_buffers": [
            {name.lstrip("_"): getattr(sub_buffer, name) for name in _SUB_BUFFER_FIELDS}
            for sub_buffer in _sub_buffers(buffer)
        ],
        "columns": _save_columns(buffer, buffer._meta, ""),
    }
    state["demonstration_rows"] = buffer.demonstration_rows if isinstance(buffer, RowWriter) else 0
    if isinstance(buffer, PrioritizedReplayBuffer):
        priorities = buffer.weight[np.arange(buffer.maxsize)]
        # Its dtype decides how a new row's priority is rounded.
        state["priorities"] = {
            "values": priorities,
            "max": np.asarray(buffer._max_prio),
            "beta": buffer._beta,
        }
    if isinstance(buffer, FrameStackBuffer):
        state["frames"] = {name: getattr(buffer, name) for name in _FRAME_FIELDS}
        state["frames"] |= {
            "numbers": np.fromiter(buffer.frames, np.int64),
            "data": _frame_chunks(buffer.frames),
        }
    return state


def check_buffer_state(buffer: ReplayBuffer, state: State) -> None:
    """An empty buffer gets the sub-buffer for demonstrations that the saved one had."""
    if state["demonstration_rows"] and isinstance(buffer, RowWriter) and not (buffer.demonstration_rows or len(buffer)):
        buffer.keep(state["demonstration_rows"])
    if state["layout"] != _layout(buffer):
        raise UsageError(f"The saved buffer is {state['layout']}, but this one is {_layout(buffer)}.")


def load_buffer_state(buffer: ReplayBuffer, state: State) -> None:
    buffer.reset()
    for sub_buffer, saved in zip(_sub_buffers(buffer), state["sub_buffers"], strict=True):
        vars(sub_buffer).update({name: saved[name.lstrip("_")] for name in _SUB_BUFFER_FIELDS})
    if isinstance(buffer, ReplayBufferManager):
        buffer._lengths[:] = [len(sub_buffer) for sub_buffer in buffer.buffers]
        buffer.last_index[:] = buffer._offset + [sub_buffer.last_index[0] for sub_buffer in buffer.buffers]
    if state["columns"]:
        buffer.set_batch(_load_columns(buffer, state["columns"]))
    if isinstance(buffer, PrioritizedReplayBuffer):
        buffer.weight[np.arange(buffer.maxsize)] = state["priorities"]["values"]
        buffer._max_prio = state["priorities"]["max"][()]
        buffer._beta = state["priorities"]["beta"]
    if isinstance(buffer, FrameStackBuffer):
        frames = state["frames"]
        vars(buffer).update({name: frames[name] for name in _FRAME_FIELDS})
        data = (frame.tobytes() for chunk in frames["data"] for frame in chunk)
        buffer.frames = FrameStore()
        buffer.frames.update(zip(frames["numbers"].tolist(), data, strict=True))
