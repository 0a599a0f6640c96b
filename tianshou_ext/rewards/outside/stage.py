"""Taking outside noise out of the rewards: r - f(x), where x are the fields that no action moves.

Every policy meets the same x, so all returns change alike, and the best policy stays the same. That fails where
actions decide when an episode terminates, so terminations must all come after the same number of steps.
"""

from collections.abc import Callable

import numpy as np
from gymnasium import Space

from tianshou_ext.engine.mirror import Mirror
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.rewards.outside.exogeneity import exogenous, first_evidence
from tianshou_ext.rewards.outside.window import Window, basis_for, features
from tianshou_ext.rewards.regression import StepFields, fitted_weights
from tianshou_ext.rewards.stage import RewardStage
from tianshou_ext.spaces.joint import ACTING
from tianshou_ext.tree import State, take, tree_map

_WINDOW = 2048
_ROWS_AT_ONCE = 256
_FILLED_AT_ONCE = 8192
_MOST_ENVS = 128
"""A window holds some consecutive steps of each."""
_MOST_ACTION_FIELDS = 32
_TESTED_IN_FULL = 40_000
"""While it is at work, all of so many first rows test the fields."""
_DECAY = 0.9
# The share of the returns' variance that is left, below which it begins and above which it stops.
_HELPS = 0.5
_USELESS = 0.95
_WORTH_A_CHANGE = 0.8
"""A new fit must leave less than this share of what the last one leaves, since the critics have to learn it."""


def first_state() -> State:
    ends = {"length": 0, "alike": True, "terminates": False, "longest": 0}
    return ends | {
        "off": False,
        "rows": 0,
        "next_window": 0,
        "pending": None,
        "fit": None,
        "evidence": first_evidence(),
    }


class OutsideNoise(RewardStage):
    """f is a ridge regression, which is used only while it takes much of the variance out of held-out returns."""

    def __init__(self, observation_space: Space, action_space: Space, agents: tuple[int, ...]) -> None:
        super().__init__(**first_state(), filled=np.zeros(0, np.int64))
        self._fields = StepFields(observation_space, action_space, _MOST_ACTION_FIELDS)
        self._agents = agents
        self._noise: Mirror | None = None
        """Of `state["noise"]`, which is f(x) as [row, agent]. It outlives the fit, so that a step stays the same."""

    @property
    def fields(self) -> np.ndarray:
        """The places in the flattened observation of those that it predicts from now."""
        return np.zeros(0, int) if self.state["fit"] is None else self.state["fit"]["basis"]["fields"]

    def mirrors(self, size: int) -> dict[str, Mirror]:
        return {"outside_noise": self._noise} if self._noise and len(self._noise.arrays) == size else {}

    def forget_rows(self) -> None:
        super().forget_rows()
        self.state["filled"] = self.state["newest"]

    def forget_buffer(self) -> None:
        """Start again, since another env's fields may be moved otherwise."""
        self.state = first_state() | {"newest": self.state["newest"][:0], "filled": self.state["newest"][:0]}
        self._noise = None

    def start_again(self) -> None:
        """The rewards have changed their meaning. What is known of the fields still holds."""
        self.state |= {"pending": None, "fit": None, "next_window": 0, "filled": self.state["filled"][:0]}

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        self._noise = Mirror(self.state["noise"]) if "noise" in state else None

    def catch_up(self, rows: Rows, read: Read, once: bool) -> bool:
        """Follow the new rows, and say whether it just began or ended. `once` marks an on-policy rollout."""
        state = self.state
        before = state["fit"]
        if not state["off"] and (once or self.has_new_rows(rows, _ROWS_AT_ONCE)):
            self._follow(rows, read)
        if state["fit"] is not before:
            state["filled"] = state["filled"][:0]
        if state["fit"] is not None or (self._noise and not len(state["filled"])):
            self._fill(rows)
        return (state["fit"] is None) != (before is None)

    def _follow(self, rows: Rows, read: Read) -> None:
        state = self.state
        index, sub_buffer = self.new_rows(rows)
        if not len(index):
            return
        steps = self.steps_so_far(rows, index, sub_buffer)
        if not self._ends_are_fixed(rows, index, steps):
            state |= {"off": True, "fit": None, "pending": None}
            return
        state["rows"] += len(index)
        # An expert's actions are no experiment.
        expert = rows.optional("policy", "has_expert_action")
        wanted = (sub_buffer < _MOST_ENVS) & ~rows.holds_demonstrations(sub_buffer)
        wanted = np.flatnonzero(wanted if expert is None else wanted & ~expert[index])[: 2 * _WINDOW]
        if state["rows"] <= state["next_window"] or not len(wanted):
            return
        index = index[wanted]
        new = {key: self._fields.observed(rows, key, index) for key in ("obs", "obs_next")}
        new |= {"act": self._fields.actions(rows, index), "reward": read(rows, index).reshape(len(index), -1)}
        new |= {"starts": steps[wanted] == 1, "env": sub_buffer[wanted], "done": rows.columns["done"][index]}
        state["pending"] = new = new if state["pending"] is None else tree_map(_joined, state["pending"], new)
        if len(new["env"]) >= _WINDOW:
            state["pending"] = None
            self._examine(_as_window(new))
            growth = 2.0 if state["fit"] is None else 1.0 if state["rows"] < _TESTED_IN_FULL else 1.1
            state["next_window"] = int(growth * state["rows"]) - (_WINDOW if state["fit"] is None else 0)

    def _ends_are_fixed(self, rows: Rows, index: np.ndarray, steps: np.ndarray) -> bool:
        """Whether no episode has terminated, or all have been equally long. In a team, no agent may leave early."""
        state = self.state
        lengths = steps[rows.columns["done"][index] & ~np.isnan(steps)]
        state["length"] = state["length"] or int(lengths.max(initial=0))
        state["longest"] = max(state["longest"], int(np.nan_to_num(steps).max()))
        state["alike"] = state["alike"] and bool((lengths == state["length"]).all())
        state["terminates"] = state["terminates"] or bool(rows.columns["terminated"][index].any())
        if self._agents and (rows.columns["obs"]["status"][index] != ACTING).any():
            return False
        return not state["terminates"] or (state["alike"] and state["longest"] <= state["length"])

    def _examine(self, window: Window) -> None:
        state = self.state
        moved = state["evidence"]["moved"]
        if len(window.obs) < _WINDOW // 4 or not np.ptp(window.reward):
            return
        # The test costs more than the fit, and is spared where even all the fields left would not help.
        if state["fit"] is None and moved is not None and _fit(window, ~moved)[1] >= _HELPS:
            return
        if (outside := exogenous(window, state["evidence"])) is None:
            return
        state["off"] = bool(state["evidence"]["moved"].all())
        old = state["fit"] if outside[self.fields].all() else None
        old_left = np.inf if old is None else _variance_left(window, _predicted(window.obs, old))
        new, new_left = _fit(window, outside)
        if new_left < min(_HELPS, _WORTH_A_CHANGE * old_left):
            state["fit"] = new()
        else:
            state["fit"] = old if old_left < _USELESS else None

    def of_rows(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """[row, agent]: f(x), or 0 while it stands aside."""
        noise = np.zeros((len(index), *(self._agents or (1,))))
        for first in range(0, len(index), _FILLED_AT_ONCE) if self.state["fit"] else ():
            part = slice(first, first + _FILLED_AT_ONCE)
            noise[part] = _predicted(self._fields.observed(rows, "obs", index[part]), self.state["fit"])
        return noise

    def _fill(self, rows: Rows) -> None:
        state = self.state
        if self._noise is None or len(self._noise.arrays) != rows.buffer.maxsize:
            state["noise"] = np.zeros((rows.buffer.maxsize, *(self._agents or (1,))))
            self._noise = Mirror(state["noise"])
            state["filled"] = state["filled"][:0]
        index = rows.new_rows(state["filled"])[0]
        state["filled"] = rows.clock
        self._noise.arrays[index] = self.of_rows(rows, index)
        self._noise.changed(index)


def _fit(window: Window, outside: np.ndarray) -> tuple[Callable[[], State], float]:
    """A function that fits f to the whole window, and the `_variance_left` by fits to one half on the other."""
    basis = basis_for(window.obs, outside)
    x = features(window.obs, basis)
    reward = window.reward - window.reward.mean(0)

    def fit() -> State:
        weights = fitted_weights(x, reward)
        return {"basis": basis, "weights": weights, "mean": x.mean(0) @ weights}

    return fit, _variance_left(window, window.held_out(x, reward)) if len(basis["fields"]) else np.inf


def _variance_left(window: Window, noise: np.ndarray) -> float:
    """Of the discounted sums of the rewards, as a share."""
    left, whole = (
        window.trace(own - own.mean(0), _DECAY).var(0).sum() for own in (window.reward - noise, window.reward)
    )
    return left / whole if whole else np.inf


def _predicted(obs: np.ndarray, fit: State) -> np.ndarray:
    """Its mean is 0, so values keep the env's level."""
    return features(obs, fit["basis"]) @ fit["weights"] - fit["mean"]


def _joined(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.concatenate([old, new])


def _as_window(pending: State) -> Window:
    """Without the last step of each episode, whose `obs_next` a simulator may not have given."""
    own = take(pending, np.argsort(pending["env"], kind="stable"))
    own["starts"] |= np.r_[True, np.diff(own["env"]) != 0]
    own = take(own, ~own["done"])
    return Window(**{key: value for key, value in own.items() if key not in ("env", "done")})
