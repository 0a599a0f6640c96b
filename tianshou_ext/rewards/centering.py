"""Reward centering (Naik et al. 2024), where all episodes terminate after the same number of steps.

There a mean reward c adds c times the steps that are left to every value. That can hide what the actions do, and
PopArt's one shift cannot remove it. Taking c off each reward lowers all returns alike, so the best policy stays the
same. It would not where actions decide when an episode ends, so an episode of another length ends the centering,
also if it is a demonstration.
"""

import numpy as np

from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.rewards.stage import RewardStage
from tianshou_ext.spaces.joint import ACTING
from tianshou_ext.tree import State

_EPISODES_TO_DECIDE = 4
_REMEMBERED_EPISODES = 20
_LEAST_DISCOUNT = 0.3
"""Of an episode's last step. Under a shorter horizon, most values do not depend on the time that is left."""
_ROWS_AT_ONCE = 32
"""It waits for so many new rows, since one costs about as much."""
_LONGEST_EPISODE = 10_000
WATCHING, CENTERING, OFF = range(3)


def first_state() -> State:
    return {"mode": WATCHING, "length": 0, "episodes": 0, "rows": 0, "mean": 0.0, "varies": False}


class RewardCentering(RewardStage):
    """c is a moving average of the rewards before an episode's last. Each agent of a team has its own."""

    def __init__(self, gamma: float, agents: tuple[int, ...]) -> None:
        super().__init__(**first_state())
        self.gamma = gamma
        self._nothing = np.zeros(agents)

    @property
    def step_reward(self) -> np.ndarray:
        """What is taken off each reward."""
        return (
            np.asarray(self.state["mean"])
            if self.state["mode"] == CENTERING and self.state["varies"]
            else self._nothing
        )

    @property
    def mean_value(self) -> np.ndarray | float:
        """What that takes off a value, on average over an episode's steps."""
        if self.state["mode"] != CENTERING or not self.state["length"]:
            return 0.0
        return self.step_reward * np.cumsum(self.gamma ** np.arange(self.state["length"])).mean()

    def forget_buffer(self) -> None:
        """Measure and check again, for another run's episodes. A critic that has learnt keeps its kind of values."""
        mode = self.state["mode"]
        self.state = first_state() | {"newest": self.state["newest"][:0], "mode": mode}

    def start_again(self) -> None:
        """The rewards have changed their meaning."""
        if self.state["mode"] != OFF:
            self.state = first_state() | {"newest": self.state["newest"][:0]}

    def catch_up(self, rows: Rows, read: Read) -> bool:
        """Follow the new rows, and say whether centering just began or ended."""
        state = self.state
        before = state["mode"]
        if before == OFF or not self.has_new_rows(rows, _ROWS_AT_ONCE):
            return False
        index, sub_buffer = self.new_rows(rows)
        if not len(index):
            return False
        if not self._still_applies(rows, index, sub_buffer):
            state["mode"] = OFF
            return before == CENTERING
        if len(index := index[~rows.holds_demonstrations(sub_buffer)]):
            self._follow(read(rows, index), rows.columns["done"][index])
        # Constant rewards would leave only rounding errors, and PopArt would take its scale from those.
        if state["episodes"] >= _EPISODES_TO_DECIDE and state["varies"] and np.any(state["mean"]):
            state["mode"] = CENTERING
        return state["mode"] != before

    def _still_applies(self, rows: Rows, index: np.ndarray, sub_buffer: np.ndarray) -> bool:
        """Whether these rows' episodes all end after the usual steps, within the horizon and with all agents there."""
        state = self.state
        if self._nothing.ndim and (rows.columns["obs"]["status"][index] != ACTING).any():
            return False
        done = rows.columns["done"][index]
        length = self.steps_so_far(rows, index, sub_buffer)
        lengths = length[done & ~np.isnan(length)]
        state["episodes"] += len(lengths)
        state["length"] = state["length"] or int(lengths.max(initial=0))
        ends_alike = rows.columns["terminated"][index][done].all() and (lengths == state["length"]).all()
        in_sight = self.gamma ** state["length"] >= _LEAST_DISCOUNT
        return bool(ends_alike and in_sight and not (length > _LONGEST_EPISODE).any())

    def _follow(self, rewards: np.ndarray, done: np.ndarray) -> None:
        state = self.state
        if count := np.count_nonzero(~done):
            state["rows"] += int(count)
            remembered = min(state["rows"], _REMEMBERED_EPISODES * state["length"] or state["rows"])
            state["mean"] = state["mean"] + min(count / remembered, 1.0) * (rewards[~done].mean(0) - state["mean"])
        if state["rows"] and not state["varies"]:
            state["varies"] = not np.allclose(rewards, state["mean"], rtol=1e-9, atol=0)
