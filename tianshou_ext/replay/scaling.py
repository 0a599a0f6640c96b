"""The unit in which an off-policy algorithm learns its values."""

import numpy as np
import torch

from tianshou_ext.nets.normalizer import RunningMoments
from tianshou_ext.replay.returns import clipped
from tianshou_ext.replay.rows import Rows
from tianshou_ext.tree import State

RETURN_RANGE = 5.0
"""No discounted return seen so far is more units than this from 0."""


class ReturnScale(RunningMoments):
    """The spread of the discounted sum of an episode's rewards so far, over all rows ever written.

    It reads the rows that are new since its last look, so any collector may have written them.
    With several agents, `shape` has one entry, and each agent has its own scale.
    """

    def __init__(self, gamma: float, reward_clip: float | None, shape: tuple[int, ...] = ()) -> None:
        super().__init__(shape)
        self.gamma, self.reward_clip = gamma, reward_clip
        self.largest = np.zeros(shape)
        self.newest, self.running = np.zeros(0, np.int64), np.zeros((0, *shape))

    @property
    def scale(self) -> np.ndarray:
        """The floor holds where rewards are rare, or never vary. Before the first reward any unit will do."""
        scale = np.maximum(np.sqrt(self.var * bool(self.count)), self.largest / RETURN_RANGE)
        return np.where(scale > 0, scale, 1.0)

    def observe(self, rows: Rows, rewards: np.ndarray) -> None:
        """`rewards` is a column of the buffer."""
        if len(self.newest) == len(rows.newest):
            fresh = (rows.newest - self.newest) % np.maximum(rows.lengths, 1)
        else:
            fresh, self.running = rows.lengths, np.zeros((len(rows.newest), *self.largest.shape))
        self.newest, returns = rows.newest.astype(np.int64), []
        for ring in fresh.nonzero()[0]:
            offset, running = rows.offsets[ring], self.running[ring]
            index = offset + (self.newest[ring] - offset + np.arange(1 - fresh[ring], 1)) % rows.lengths[ring]
            for reward, done in zip(
                clipped(rewards[index], self.reward_clip), rows.columns["done"][index], strict=True
            ):
                returns.append(running := self.gamma * running + reward)
                running = 0 * running if done else running
            self.running[ring] = running
        if returns:
            self.update(seen := np.array(returns))
            self.largest = np.maximum(self.largest, np.abs(seen).max(0))

    def get_extra_state(self) -> State:
        return super().get_extra_state() | {name: torch.tensor(getattr(self, name)) for name in _SAVED}

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        vars(self).update({name: state[name].cpu().numpy().copy() for name in _SAVED})


_SAVED = ("largest", "newest", "running")
