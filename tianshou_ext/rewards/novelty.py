"""A bonus for reaching what has rarely been seen: one over the root of a cell's visits (Strehl and Littman 2008).

The bonus has a mean of 0, so it pays neither for staying alive nor for ending an episode.
"""

from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.envs.goals import DESIRED
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.rewards import sparsity
from tianshou_ext.rewards.cells import SLOTS_LOG2, cells_of, fit_grids, split
from tianshou_ext.rewards.stage import RewardStage
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.spaces.joint import JointActionSpace
from tianshou_ext.spaces.masks import mask_size, network_space
from tianshou_ext.tree import SpaceTree, State

_NO_PLACE = ("prev_action", "prev_reward", DESIRED)
_FADES_FROM = 0.5
_GONE = 0.8
"""Shares of the run."""
_AUTO = 1.0
_ROWS_TO_MEASURE = 256
_ROWS_AT_ONCE = 4096
_REMEMBERED_ROWS = 500
_OTHER_UNIT = 3.0


class Novelty(RewardStage):
    """Replayed rows get the bonus that their cells have now.

    On-policy, only an episode's first visit to a cell earns it, which teaches moving on in a maze that is always new.
    """

    def __init__(
        self, weight: float | Literal["auto"], gamma: float, observation_space: Space, action_space: Space
    ) -> None:
        super().__init__(watch=sparsity.new_watch(), counting={})
        self.weight = weight
        self.gamma = gamma
        self.progress = 0.0
        """`progress` is the share of the run that has passed."""
        self._team = isinstance(action_space, JointActionSpace)
        self._mask_size = mask_size(action_space)
        self._space = network_space(observation_space, action_space)
        self._columns = Columns(action_space)
        self._collected: np.ndarray | None = None

    @property
    def strength(self) -> float:
        """The bonus's spread, in units of the env's rewards."""
        weight = _AUTO * sparsity.need(self.state["watch"]) if self.weight == "auto" else self.weight
        return weight * min(max((_GONE - self.progress) / (_GONE - _FADES_FROM), 0.0), 1.0)

    def __call__(self, rows: Rows, index: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        if not ((state := self.state["counting"]) and (strength := self.strength)):
            return rewards
        flat = index.reshape(-1)
        raw = self._rarity(self._cells(rows, flat)).mean(-1) if self._collected is None else self._collected[flat]
        spread = np.sqrt(np.maximum(state["square"] - state["mean"] ** 2, 0))
        bonus = (raw - state["mean"]) / np.where(spread > 1e-4 * state["mean"], spread, np.inf)
        return rewards + strength * (state["unit"] or 1.0) * bonus.reshape(rewards.shape)

    def catch_up(self, rows: Rows, given: Read, once: bool) -> bool:
        """With `once`, these rows are a collection, and will not be read again. Says whether its unit has changed."""
        watch = self.state["watch"]
        if watch["mode"] == sparsity.DENSE or not (fresh := dict(self.fresh(rows))):
            return False
        # Logs that never earn anything may only show poor play.
        if self.weight == "auto" and (
            own := [sub_buffer for sub_buffer in fresh if not rows.holds_demonstrations(sub_buffer)]
        ):
            sparsity.watch_steps(
                watch, {str(sub_buffer): self._steps(rows, fresh[sub_buffer], given) for sub_buffer in own}
            )
        if not self.strength:
            self.state["counting"] = {}
            return False
        begins = not self.state["counting"]
        index = rows.ordered()[0] if begins else np.concatenate(list(fresh.values()))
        if begins:
            self._begin(rows, index)
        state = self.state["counting"]
        parts = np.array_split(index, -(-len(index) // _ROWS_AT_ONCE))
        cells = np.concatenate([self._cells(rows, part) for part in parts])
        np.add.at(state["visits"], cells.reshape(-1), np.float32(1))
        if once:
            self._collected = np.zeros((rows.buffer.maxsize, cells.shape[1]))
            self._collected[index] = raw = (self._rarity(cells) * self._first_visits(rows, fresh, cells)).mean(-1)
        else:
            raw = self._rarity(self._cells(rows, rows.spread_out(_ROWS_TO_MEASURE))).mean(-1)
        share = 1.0 if once or begins else min(len(index) / _REMEMBERED_ROWS, 1.0)
        for name, power in (("mean", 1), ("square", 2)):
            state[name] = state[name] + share * ((raw**power).mean(0) - state[name])
        return self._measure_unit(given(rows, index)) or begins

    def forget_buffer(self) -> None:
        """Another run's env may be sparse where this one is not, and its cells say nothing here."""
        self.state |= {"watch": sparsity.new_watch(), "counting": {}}
        self.forget_rows()

    def _steps(self, rows: Rows, index: np.ndarray, given: Read) -> State:
        act = self._columns.of(rows.columns["act"][index], index.shape).clip(-1, 1).astype(np.float64)
        ends = {key: rows.columns[key][index] for key in ("done", "terminated")}
        return {"act": act, "rewards": given(rows, index).reshape(len(index), -1), **ends}

    def _begin(self, rows: Rows, index: np.ndarray) -> None:
        some = index[:: -(-len(index) // _ROWS_AT_ONCE)]
        grids = {str(i): fit_grids(*own, seed=i) for i, own in enumerate(self._seen(rows, some))}
        self.state["counting"] = {"grids": grids, "visits": np.zeros(2**SLOTS_LOG2, np.float32), "open": {}}
        self.state["counting"] |= {"mean": 0.0, "square": 0.0, "unit": 0.0}

    def _measure_unit(self, rewards: np.ndarray) -> bool:
        """A usual step's reward, or one step's share of the largest. Until there is a reward, any will do."""
        state = self.state["counting"]
        sizes = np.abs(rewards)
        before = state["unit"]
        usual = 0.0 if state["unit"] else np.median(sizes)
        state["unit"] = float(max(before, usual, max(1 - self.gamma, 1e-3) * sizes.max()))
        return state["unit"] > _OTHER_UNIT * before

    def _seen(self, rows: Rows, index: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """What each agent saw after these steps."""
        space: Any = self._space
        obs = rows.inputs("obs_next", index, self._mask_size)[0]
        own = [(part, obs["agents"][name]) for name, part in space["agents"].items()] if self._team else [(space, obs)]
        return [split(_places(part), seen) for part, seen in own]

    def _cells(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """[row, agent, grid]"""
        grids = self.state["counting"]["grids"]
        cells = [cells_of(grids[str(i)], *own) for i, own in enumerate(self._seen(rows, index))]
        return np.stack(np.broadcast_arrays(*cells), 1)

    def _rarity(self, cells: np.ndarray) -> np.ndarray:
        return np.maximum(self.state["counting"]["visits"][cells], 1).astype(np.float64) ** -0.5

    def _first_visits(self, rows: Rows, fresh: dict[int, np.ndarray], cells: np.ndarray) -> np.ndarray:
        """`cells` are those of the `fresh` rows, ring after ring. Each ring keeps the cells of its open episode."""
        open_cells = self.state["counting"]["open"]
        found = []
        sub_buffers = np.split(cells, np.cumsum([len(index) for index in fresh.values()])[:-1])
        for (sub_buffer, index), own in zip(fresh.items(), sub_buffers, strict=True):
            done = rows.columns["done"][index]
            earlier = open_cells.get(str(sub_buffer), np.zeros(0, np.int64))
            keys = own + ((done.cumsum() - done) << SLOTS_LOG2)[:, None, None]
            unique, first = np.unique(np.r_[earlier, keys.reshape(-1)], return_index=True)
            found.append(
                (np.bincount(first, minlength=len(earlier) + keys.size) > 0)[len(earlier) :].reshape(keys.shape)
            )
            open_cells[str(sub_buffer)] = unique[unique >> SLOTS_LOG2 == done.sum()] % 2**SLOTS_LOG2
        return np.concatenate(found)


def _places(space: SpaceTree) -> SpaceTree:
    """Without the entries that do not say where the agent is."""
    return (
        space
        if isinstance(space, spaces.Space)
        else {key: part for key, part in space.items() if key not in _NO_PLACE} or space
    )
