"""The base of the reward pipeline's stages, which follow the rows that any collector writes to a buffer."""

from collections.abc import Iterator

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

    def fresh(self, rows: Rows) -> Iterator[tuple[int, np.ndarray]]:
        """Each sub-buffer's rows since the last call, in time order."""
        since = self.state["newest"]
        self.state["newest"] = rows.newest.astype(np.int64)
        return rows.written_since(since)

    def forget_rows(self) -> None:
        """Treat every row of the next buffer as new."""
        self.state["newest"] = self.state["newest"][:0]

    def get_extra_state(self) -> State:
        return tree_map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray | np.generic) else x, self.state)

    def set_extra_state(self, state: State) -> None:
        self.state = tree_map(lambda x: x.cpu().numpy().copy() if isinstance(x, torch.Tensor) else x, state)
