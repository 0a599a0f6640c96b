"""The base of the reward pipeline's stages, which follow the rows that any collector writes to a buffer."""

import numpy as np
import torch
from torch import nn

from tianshou_ext.replay.rows import Rows
from tianshou_ext.tree import State, tree_map


class RewardStage(nn.Module):
    """All that it knows is in `state`, as arrays and plain values, and is saved with the algorithm."""

    def __init__(self, **state: object) -> None:
        super().__init__()
        self.state: State = state | {"newest": np.zeros(0, np.int64)}

    def new_rows(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """`Rows.new_rows` since the last call."""
        since = self.state["newest"]
        self.state["newest"] = rows.clock
        return rows.new_rows(since)

    def has_new_rows(self, rows: Rows, least: int) -> bool:
        """Whether there are so many, or a buffer full of them."""
        since = self.state["newest"]
        return len(since) != len(rows.offsets) or abs(rows.clock - since).sum() >= min(least, rows.buffer.maxsize // 2)

    def fresh(self, rows: Rows) -> dict[int, np.ndarray]:
        """The same, by sub-buffer."""
        return by_sub_buffer(*self.new_rows(rows))

    def steps_so_far(self, rows: Rows, index: np.ndarray, sub_buffer: np.ndarray) -> np.ndarray:
        """For each of the `new_rows`, its episode's steps up to and with it. NaN if the start was not seen."""
        if len(self.state.get("open", ())) != len(rows.offsets):
            self.state["open"] = np.full(len(rows.offsets), np.nan)
        done = rows.columns["done"][index]
        first = np.r_[True, sub_buffer[1:] != sub_buffer[:-1]]
        starts = rows.marked_starts(index) | (np.roll(done, 1) & ~first)
        place = np.arange(len(index))
        begin = np.maximum.accumulate(np.where(starts | first, place, 0))
        steps = place + 1 - begin + np.where(starts, 0, self.state["open"][sub_buffer])[begin]
        last = np.roll(first, -1)
        self.state["open"][sub_buffer[last]] = np.where(done, 0, steps)[last]
        return steps

    def forget_rows(self) -> None:
        """Treat every row of the next buffer as new."""
        self.state["newest"] = self.state["newest"][:0]

    def get_extra_state(self) -> State:
        return tree_map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray | np.generic) else x, self.state)

    def set_extra_state(self, state: State) -> None:
        self.state = tree_map(lambda x: x.cpu().numpy().copy() if isinstance(x, torch.Tensor) else x, state)


def by_sub_buffer(index: np.ndarray, sub_buffer: np.ndarray) -> dict[int, np.ndarray]:
    owners, firsts = np.unique(sub_buffer, return_index=True)
    return dict(zip(owners.tolist(), np.split(index, firsts)[1:], strict=True))
