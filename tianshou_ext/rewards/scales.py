"""The unit in which values are learnt. A team has one for each agent."""

from typing import NamedTuple

import numpy as np
import torch
from tianshou.data import PrioritizedReplayBuffer
from torch import nn

from tianshou_ext.nets.normalizer import RunningMoments
from tianshou_ext.replay.returns import gae
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.tree import Fields, State

RETURN_RANGE = 5.0
"""No discounted return seen so far is more units than this from 0."""


_LARGEST_VALUE = 1e6
"""Returns that are all equal have no spread, and must not overflow."""


class Move(NamedTuple):
    """A critic that gave x must now give (x - shift) / factor, to mean the same."""

    shift: float
    factor: float


class Scale:
    """The env's own unit. A subclass measures another, through the hook that suits its kind of algorithm."""

    def __init__(self, agents: tuple[int, ...] = ()) -> None:
        self.unit = np.ones(agents)
        """What a value of 1 is in the env's rewards."""
        self.saved: dict[str, nn.Module] = {}
        """Its statistics, under the names that they have in a checkpoint."""

    @property
    def centre(self) -> np.ndarray:
        """What a value of 0 is."""
        return np.zeros_like(self.unit)

    def catch_up(self, rows: Rows, read: Read) -> None:
        """Before an update."""

    def follow(self, mean: float, square: float, share: float) -> Move | None:
        """Takes the mean and the mean square of the critic's latest targets, which replace `share` of the past."""
        return None

    def forget_rows(self) -> None:
        """The buffer was emptied, so all its rows are new."""

    def start_again(self) -> None:
        """The rewards have changed their meaning."""

    def drawn(self, rows: Rows, read: Read, index: np.ndarray, rng: np.random.Generator) -> None:
        """Before a step on the rows at `index`."""

    def collected(self, rewards: np.ndarray, linked: np.ndarray, agent: np.ndarray) -> None:
        """Before an on-policy update, with its rows in time order, and whose each is."""

    def forget_buffer(self) -> None:
        """The statistics were loaded, and the next update will get another buffer than they came from."""

    def into_unit(self, batch: Fields) -> None:
        """Convert a batch's n-step `reward`. `per_unit` lets a step convert a setting that is in the env's units."""


class _SumsSoFar(RunningMoments):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.largest = np.zeros(shape)
        self.newest, self.running = np.zeros(0, np.int64), np.zeros((0, *shape))

    def get_extra_state(self) -> State:
        return super().get_extra_state() | {name: torch.tensor(getattr(self, name)) for name in _SAVED}

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        vars(self).update({name: state[name].cpu().numpy().copy() for name in _SAVED})


_SAVED = ("largest", "newest", "running")


class ReturnsSoFar(Scale):
    """The spread of the discounted sum of an episode's rewards so far, over all rows ever written.

    It reads the rows that are new since its last look, so any collector may have written them.
    """

    def __init__(self, gamma: float, agents: tuple[int, ...] = ()) -> None:
        super().__init__(agents)
        self.gamma, self.sums = gamma, _SumsSoFar(agents)
        self.saved["returns"] = self.sums

    def catch_up(self, rows: Rows, read: Read) -> None:
        sums, returns = self.sums, []
        if len(sums.newest) != len(rows.newest):
            sums.running = np.zeros((len(rows.newest), *self.unit.shape))
        for ring, index in rows.written_since(sums.newest):
            running = sums.running[ring]
            for reward, done in zip(read(rows, index), rows.columns["done"][index], strict=True):
                returns.append(running := self.gamma * running + reward)
                running = 0 * running if done else running
            sums.running[ring] = running
        sums.newest = rows.newest.astype(np.int64)
        if returns:
            sums.update(seen := np.array(returns))
            sums.largest = np.maximum(sums.largest, np.abs(seen).max(0))
        self._measure()

    def _measure(self) -> None:
        """The floor holds where rewards are rare, or never vary. Before the first reward any unit will do."""
        spread = np.maximum(np.sqrt(self.sums.var * bool(self.sums.count)), self.sums.largest / RETURN_RANGE)
        self.unit = np.where(spread > 0, spread, 1.0)

    def forget_buffer(self) -> None:
        self.sums.newest = self.sums.newest[:0]
        self._measure()

    def into_unit(self, batch: Fields) -> None:
        batch["per_unit"] = per_unit = 1 / self.unit[..., None]
        batch["reward"] = (batch["reward"].astype(np.float32).T * per_unit.T).T


class ReturnsToCome(Scale):
    """The spread of the discounted rewards up to the end of each collection.

    Bootstrapped returns would feed back: a larger unit inflates the values, and they the unit.
    """

    def __init__(self, gamma: float, agents: tuple[int, ...], in_use: bool) -> None:
        super().__init__(agents)
        self.gamma, self.in_use, self.moments = gamma, in_use, [RunningMoments() for _ in range(self.unit.size)]
        team = {"returns": RunningMoments(), "agent_returns": nn.ModuleList(self.moments)}
        self.saved = team if agents else {"returns": self.moments[0]}

    def collected(self, rewards: np.ndarray, linked: np.ndarray, agent: np.ndarray) -> None:
        if self.in_use:
            nothing = np.zeros(len(rewards))
            returns = gae(rewards, nothing, nothing, linked, self.gamma, 1.0)
            for i, moments in enumerate(self.moments):
                moments.update(returns[agent == i])
            self.unit = np.reshape([max(m.spread, abs(m.mean) / _LARGEST_VALUE) for m in self.moments], self.unit.shape)


class DrawnRewards(Scale):
    """`reward_scaling`: the spread of single rewards. Settings and reports are then in that unit, not the env's."""

    def __init__(self) -> None:
        super().__init__()
        self.moments = RunningMoments()

    def drawn(self, rows: Rows, read: Read, index: np.ndarray, rng: np.random.Generator) -> None:
        if isinstance(rows.buffer, PrioritizedReplayBuffer):  # Its draws favour surprising rewards.
            index = rows.walk(index, rng.integers(2**31, size=(len(index), 1)))[:, 0]
        self.moments.update(read(rows, index))

    def into_unit(self, batch: Fields) -> None:
        batch["reward"] = batch["reward"].astype(np.float32) / self.moments.spread
