"""A count-based exploration bonus: 1 / sqrt(visits to the observation's cell) (Strehl and Littman 2008).

The bonus is standardised to a mean of 0, so it rewards neither staying alive nor ending an episode.
"""

import functools
import weakref
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from tianshou_ext.engine.device import as_tensor
from tianshou_ext.engine.mirror import Mirror
from tianshou_ext.envs.goals import DESIRED
from tianshou_ext.replay.buffers import RowWriter
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.replay.table import gather
from tianshou_ext.rewards import sparsity
from tianshou_ext.rewards.cells import SLOTS_LOG2, cells_of, fit_grids, split
from tianshou_ext.rewards.stage import RewardStage
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.spaces.joint import JointActionSpace
from tianshou_ext.spaces.masks import mask_size, network_space
from tianshou_ext.tree import Fields, SpaceTree, State

_UNCOUNTED_KEYS = ("prev_action", "prev_reward", DESIRED)
# The bonus fades to 0 between these shares of the run.
_FADE_START = 0.5
_FADE_END = 0.8
_AUTO_WEIGHT = 1.0
_ROWS_TO_MEASURE = 256
_ROWS_AT_ONCE = 4096
_REMEMBERED_ROWS = 500
_RESCALE_FACTOR = 3.0


class _Filling:
    """One of our buffers, until it is emptied. A copy of it stands for none."""

    def __init__(self, buffer: Any = None) -> None:
        self._buffer = (lambda: None) if buffer is None else weakref.ref(buffer)
        self._resets = 0 if buffer is None else buffer.resets

    def __reduce__(self) -> tuple[object, ...]:
        return _Filling, ()

    def is_of(self, buffer: Any) -> bool:
        return self._buffer() is buffer and self._resets == getattr(buffer, "resets", None)


class Novelty(RewardStage):
    """Adds the bonus to rewards. Replayed rows get that of their cells' current counts.

    On-policy, only an episode's first visit to a cell earns it, which teaches moving on in a maze that is always new.
    """

    def __init__(
        self, weight: float | Literal["auto"], gamma: float, observation_space: Space, action_space: Space
    ) -> None:
        super().__init__(watch=sparsity.new_watch(), counting={})
        self.weight = weight
        self.gamma = gamma
        self.progress = 0.0
        """The share of the run that has passed."""
        self._team = isinstance(action_space, JointActionSpace)
        self._agents = len(action_space.agents) if isinstance(action_space, JointActionSpace) else 1
        self._mask_size = mask_size(action_space)
        self._space = network_space(observation_space, action_space)
        self._columns = Columns(action_space)
        self._mirrors: dict[str, Mirror] = {}
        """On-policy the `raw_bonus` of each row, and else its `cells` and their `visits`. They outlive the counting."""
        self._noted: _Filling | None = None
        """Whose rows the `cells` are."""

    @property
    def strength(self) -> float:
        """The bonus's standard deviation, as a multiple of the env's reward scale."""
        weight = _AUTO_WEIGHT * sparsity.need(self.state["watch"]) if self.weight == "auto" else self.weight
        return weight * min(max((_FADE_END - self.progress) / (_FADE_END - _FADE_START), 0.0), 1.0)

    def terms(self) -> dict[str, np.ndarray]:
        """By agent: the bonus is `bonus_factor` (raw bonus - `bonus_mean`)."""
        if not (self._mirrors or self.state["counting"]):
            return {}
        terms = np.zeros((2, self._agents))
        if state := self.state["counting"]:
            std = np.sqrt(np.maximum(state["square"] - state["mean"] ** 2, 0))
            terms[0] = self.strength * (state["unit"] or 1.0) / np.where(std > 1e-4 * state["mean"], std, np.inf)
            terms[1] = state["mean"]
        return {"bonus_factor": terms[0], "bonus_mean": terms[1]}

    def mirrors(self, size: int) -> dict[str, Mirror]:
        """What a buffer of that size reads."""
        by_row = self._mirrors.get("cells", self._mirrors.get("raw_bonus"))
        return self._mirrors if by_row is not None and len(by_row.arrays) == size else {}

    def on_demand(self, rows: Rows) -> Fields:
        """In the place of `mirrors`, for rows whose cells are not kept. `cells` is then a function of the index."""
        if not self.state["counting"] or "raw_bonus" in self._mirrors or self._knows_cells(rows):
            return {}
        return {"cells": functools.partial(self._cells_at, rows), "visits": as_tensor(self.state["counting"]["visits"])}

    def _cells_at(self, rows: Rows, index: Tensor) -> Tensor:
        return as_tensor(self._cells(rows, index.numpy().reshape(-1))).unflatten(0, index.shape)

    def catch_up(self, rows: Rows, given: Read, once: bool) -> bool:
        """Count the new rows, and say whether the bonus's scale has changed. `once` marks an on-policy rollout."""
        watch = self.state["watch"]
        fresh = {} if watch["mode"] == sparsity.DENSE else self.fresh(rows)
        keeps_cells = not once and isinstance(rows.buffer, RowWriter)  # A stock buffer does not say what it overwrote.
        if self.state["counting"] and keeps_cells and not self._knows_cells(rows):
            self._note_cells(rows, index := rows.everything(), self._cells(rows, index))
        if not fresh:
            return False
        # Demonstrations that never earn anything may only show poor play, not a sparse env.
        own = [sub_buffer for sub_buffer in fresh if not rows.holds_demonstrations(sub_buffer)]
        if self.weight == "auto" and own:
            sparsity.watch_steps(
                watch, {str(sub_buffer): self._steps(rows, fresh[sub_buffer], given) for sub_buffer in own}
            )
        if not self.strength:
            self.state["counting"] = {}
            return False
        begins = not self.state["counting"]
        index = rows.everything() if begins else np.concatenate(list(fresh.values()))
        if begins:
            self._begin(rows, index)
        state = self.state["counting"]
        cells = self._cells(rows, index)
        np.add.at(state["visits"], cells.reshape(-1), np.float32(1))
        visits = torch.from_numpy(state["visits"])
        if once:
            raw = (_raw_bonus(visits, as_tensor(cells)).numpy() * self._first_visits(rows, fresh, cells)).mean(-1)
            self._mirrors = {"raw_bonus": Mirror(np.zeros((rows.buffer.maxsize, self._agents)))}
            self._mirrors["raw_bonus"].arrays[index] = raw
        else:
            some = rows.spread_out(_ROWS_TO_MEASURE)
            if keeps_cells:
                self._note_cells(rows, index, cells)
            cells = self._mirrors["cells"].arrays[some] if keeps_cells else self._cells(rows, some)
            raw = _raw_bonus(visits, as_tensor(cells)).numpy().mean(-1)
        share = 1.0 if once or begins else min(len(index) / _REMEMBERED_ROWS, 1.0)
        for name, power in (("mean", 1), ("square", 2)):
            state[name] = state[name] + share * ((raw**power).mean(0) - state[name])
        return self._measure_scale(given(rows, index)) or begins

    def _knows_cells(self, rows: Rows) -> bool:
        mirrors = self.mirrors(rows.buffer.maxsize)
        same_counts = "visits" in mirrors and mirrors["visits"].arrays is self.state["counting"]["visits"]
        return same_counts and self._noted is not None and self._noted.is_of(rows.buffer)

    def _note_cells(self, rows: Rows, index: np.ndarray, cells: np.ndarray) -> None:
        if not self._knows_cells(rows):
            column = np.zeros((rows.buffer.maxsize, *cells.shape[1:]), np.int32)
            self._mirrors = {"cells": Mirror(column), "visits": Mirror(self.state["counting"]["visits"])}
            self._noted = _Filling(rows.buffer)
        self._mirrors["cells"].arrays[index] = cells
        self._mirrors["cells"].changed(index)
        self._mirrors["visits"].changed(cells)

    def forget_buffer(self) -> None:
        """Start again. Another run's env may be sparse where this one is not, and has other cells."""
        self.state |= {"watch": sparsity.new_watch(), "counting": {}}
        self.forget_rows()

    def _steps(self, rows: Rows, index: np.ndarray, given: Read) -> State:
        act = self._columns.of(as_tensor(rows.columns["act"][index]), index.shape).clip(-1, 1).double().numpy()
        ends = {key: rows.columns[key][index] for key in ("done", "terminated")}
        return {"act": act, "rewards": given(rows, index).reshape(len(index), -1), **ends}

    def _begin(self, rows: Rows, index: np.ndarray) -> None:
        some = index[:: -(-len(index) // _ROWS_AT_ONCE)]
        grids = {str(i): fit_grids(*own, seed=i) for i, own in enumerate(self._seen(rows, some))}
        self.state["counting"] = {"grids": grids, "visits": np.zeros(2**SLOTS_LOG2, np.float32), "open": {}}
        self.state["counting"] |= {"mean": 0.0, "square": 0.0, "unit": 0.0}

    def _measure_scale(self, rewards: np.ndarray) -> bool:
        """Track the reward scale, max(median |r|, (1 - gamma) max |r|), and say whether it has jumped."""
        state = self.state["counting"]
        sizes = np.abs(rewards)
        before = state["unit"]
        usual = 0.0 if state["unit"] else np.median(sizes)
        state["unit"] = float(max(before, usual, max(1 - self.gamma, 1e-3) * sizes.max()))
        return state["unit"] > _RESCALE_FACTOR * before

    def _seen(self, rows: Rows, index: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """What each agent saw after these steps."""
        space: Any = self._space
        obs = rows.seen("obs_next", index, self._mask_size)
        own = [(part, obs["agents"][name]) for name, part in space["agents"].items()] if self._team else [(space, obs)]
        return [split(_counted_space(part), seen) for part, seen in own]

    def _cells(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """[row, agent, grid]"""
        grids = self.state["counting"]["grids"]
        found = []
        for part in np.array_split(index, -(-len(index) // _ROWS_AT_ONCE)):
            cells = [cells_of(grids[str(i)], *own) for i, own in enumerate(self._seen(rows, part))]
            found.append(np.stack(np.broadcast_arrays(*cells), 1))
        return np.concatenate(found)

    def _first_visits(self, rows: Rows, fresh: dict[int, np.ndarray], cells: np.ndarray) -> np.ndarray:
        """Whether each of the `fresh` rows' `cells` is new to its episode. Unfinished episodes' cells carry over."""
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


def novelty_bonus(fitted: Fields, index: Tensor) -> Tensor:
    """[..., agent]: the bonus of the rows at `index`, from the tensors of a `Novelty`'s `terms` and `mirrors`."""
    if "raw_bonus" in fitted:
        raw = gather(fitted["raw_bonus"], index)
    else:
        cells = fitted["cells"]
        raw = _raw_bonus(fitted["visits"], cells(index) if callable(cells) else gather(cells, index)).mean(-1)
    return fitted["bonus_factor"] * (raw - fitted["bonus_mean"])


def _raw_bonus(visits: Tensor, cells: Tensor) -> Tensor:
    return gather(visits, cells).clamp(min=1).double().rsqrt()


def _counted_space(space: SpaceTree) -> SpaceTree:
    """The space without the entries that do not say where the agent is."""
    if isinstance(space, spaces.Space):
        return space
    return {key: part for key, part in space.items() if key not in _UNCOUNTED_KEYS} or space
