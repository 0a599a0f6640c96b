"""A buffer's whole state as plain data. Rows stream in chunks, so saving needs no second copy."""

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


def _filled_rows(buffer: ReplayBuffer) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in _filled(buffer)])


def _chunks(column: np.ndarray, filled: np.ndarray) -> Iterator[np.ndarray]:
    """A chunk may span many sub-buffers, since a batched simulator has thousands."""
    rows = max(1, _CHUNK_BYTES // max(1, column[:1].nbytes))
    for first in range(0, len(filled), rows):
        index = filled[first : first + rows]
        yield column[index[0] : index[-1] + 1] if index[-1] - index[0] < len(index) else column[index]


def _save_columns(columns: Tree, filled: np.ndarray, group: str) -> State:
    saved: State = {}
    for key, column in vars(columns).items():
        if isinstance(column, Batch):
            saved[key] = _save_columns(column, filled, group or key)
        elif column.dtype != object:
            saved[key] = (column.shape[1:], column.dtype.name, _chunks(column, filled))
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
        left = _filled_rows(buffer)
        while len(left):
            chunk = next(chunks)
            column[left[: len(chunk)]] = chunk
            left = left[len(chunk) :]
    return columns


def _save_frames(store: FrameStore | None) -> State:
    """`numbers` are what the rows call the frames in `data`."""
    if store is None:
        return {"numbers": np.zeros(0, np.int64)}
    numbers = np.flatnonzero(store.uses)
    parts = (numbers[first : first + _FRAMES_PER_CHUNK] for first in range(0, len(numbers), _FRAMES_PER_CHUNK))
    data = (store.frames[part].reshape(len(part), -1).view(np.uint8) for part in parts)
    return {
        "frame_shape": store.frames.shape[1:],
        "frame_dtype": store.frames.dtype.name,
        "numbers": numbers,
        "data": data,
    }


def _load_frames(buffer: FrameStackBuffer, saved: State) -> None:
    """The frames fill the store from its start, and the rows get their new places."""
    numbers = saved["numbers"]
    if not len(numbers):
        return
    like = np.zeros(saved["frame_shape"], saved["frame_dtype"])
    store = buffer.new_store(like, buffer._meta.obs.shape[1], least=len(numbers))
    for chunk in saved["data"]:
        store.put(chunk.view(like.dtype).reshape(-1, *like.shape))
    order = numbers.argsort()
    for column in (vars(buffer._meta)[key] for key in ("obs", "obs_next")):
        for start, stop in _filled(buffer):
            column[start:stop] = order[numbers.searchsorted(column[start:stop], sorter=order)]
            store.use(column[start:stop])


def buffer_state(buffer: ReplayBuffer) -> State:
    state: State = {
        "layout": _layout(buffer),
        "sub_buffers": [
            {name.lstrip("_"): np.squeeze(getattr(sub_buffer, name)).tolist() for name in _SUB_BUFFER_FIELDS}
            for sub_buffer in _sub_buffers(buffer)
        ],
        "columns": _save_columns(buffer._meta, _filled_rows(buffer), ""),
    }
    state["demonstration_rows"] = buffer.demonstration_rows if isinstance(buffer, RowWriter) else 0
    without_laps = np.array([own._insertion_idx or len(own) for own in _sub_buffers(buffer)])
    state["written"] = buffer.written if isinstance(buffer, RowWriter) else without_laps
    if isinstance(buffer, PrioritizedReplayBuffer):
        priorities = buffer.weight[np.arange(buffer.maxsize)]
        # Its dtype decides how a new row's priority is rounded.
        state["priorities"] = {
            "values": priorities,
            "max": np.asarray(buffer._max_prio),
            "beta": buffer._beta,
        }
    if isinstance(buffer, FrameStackBuffer):
        state["frames"] = _save_frames(buffer.store)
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
        sub_buffer.last_index = np.array(sub_buffer.last_index, ndmin=1)
    if isinstance(buffer, ReplayBufferManager):
        buffer._lengths[:] = [len(sub_buffer) for sub_buffer in buffer.buffers]
        buffer.last_index[:] = buffer._offset + [sub_buffer.last_index[0] for sub_buffer in buffer.buffers]
    if isinstance(buffer, RowWriter):
        buffer.written[:] = state["written"]
    if state["columns"]:
        buffer.set_batch(_load_columns(buffer, state["columns"]))
    if isinstance(buffer, PrioritizedReplayBuffer):
        buffer.weight[np.arange(buffer.maxsize)] = state["priorities"]["values"]
        buffer._max_prio = state["priorities"]["max"][()]
        buffer._beta = state["priorities"]["beta"]
    if isinstance(buffer, FrameStackBuffer):
        _load_frames(buffer, state["frames"])
