"""Return decomposition: spreading an episode's final reward over its steps (after Ren et al. 2022).

A ridge regression on features of the step is fitted so that its sums over the episodes match their returns. The last
step gets the remainder, so every episode keeps its return (as in RUDDER, Arjona-Medina et al. 2019). Even so, a learner
that bootstraps is misled by wrong shares. So they are used only while they predict the returns of new episodes.
"""

from collections.abc import Iterator

import numpy as np
from gymnasium import Space

from tianshou_ext.engine.mirror import Mirror
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.rewards.regression import StepFields, ridge
from tianshou_ext.rewards.stage import RewardStage, by_sub_buffer
from tianshou_ext.tree import State

_EPISODES_TO_DECIDE = 12
_MIN_EPISODE_LENGTH = 16
_MAX_ROWS_TO_DECIDE = 50_000
_MAX_PAIRED_FIELDS = 24
_RANDOM_FEATURES = 64
_CLIP = 10.0
_MAX_ACTION_FIELDS = 32
_REFIT_GROWTH = 1.1
_ROWS_AT_ONCE = 4096
# How many of the latest episodes test the fit. Each is predicted before it is learnt from.
_MIN_TESTS = 8
_MAX_TESTS = 32
_LATEST_TESTS = 12
"""Only their errors count, since the fit has improved since the others. All give the variance."""
# The unexplained share of their returns' variance below which redistribution starts, and above which it stops.
_GOOD_FIT = 0.1
_POOR_FIT = 0.25
_LEAST_VARIANCE = 0.04
"""Of the largest so far. A policy that has solved its task gets equal returns, and that does not make the fit poor."""
WATCHING, SHARING, OFF, FITTING = range(4)


def first_state() -> State:
    return {"mode": WATCHING, "step_reward": None, "rows": 0, "last_rewards": []}


class ReturnDecomposition(RewardStage):
    """Redistributes rewards, if the first episodes are long and rewarded only at their end."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__(**first_state())
        self._fields = StepFields(observation_space, action_space, _MAX_ACTION_FIELDS)
        self._shares: Mirror | None = None
        """Of `state["shares"]`. It outlives them, so that a step stays the same when the fit is poor for a while."""

    def terms(self) -> dict[str, np.ndarray]:
        return {} if self._mirror() is None else {"sharing": np.array(self.state["mode"] == SHARING)}

    def mirrors(self, size: int) -> dict[str, Mirror]:
        """What a buffer of that size reads: [row, agent], each step's share."""
        mirror = self._mirror()
        return {"shares": mirror} if mirror is not None and len(mirror.arrays) == size else {}

    def _mirror(self) -> Mirror | None:
        if (shares := self.state.get("shares")) is not None and (not self._shares or self._shares.arrays is not shares):
            self._shares = Mirror(shares)
        return self._shares

    def forget_buffer(self) -> None:
        """Start again, since another run's env may be rewarded differently."""
        self.state = first_state() | {"newest": self.state["newest"][:0]}

    def catch_up(self, rows: Rows, given: Read, once: bool) -> bool:
        """Fit the new rows, and say whether redistribution just began or ended. `once` marks an on-policy rollout."""
        state = self.state
        if state["mode"] == WATCHING:
            self._watch(rows, given)
        if state["mode"] in (WATCHING, OFF):
            return False
        was_sharing = state["mode"] == SHARING
        fresh = list(_in_parts(self.fresh(rows)))
        for sub_buffer, index in fresh:
            self._accumulate(sub_buffer, rows, index, given)
        refits = state["episodes"] >= max(_REFIT_GROWTH * state["fitted"], 1)
        if refits:
            state["weights"] = ridge(state["xx"], state["xy"], state["yy"], state["episodes"])
            state["fitted"] = state["episodes"]
        sharing = self.unexplained < (_POOR_FIT if was_sharing else _GOOD_FIT)
        state["mode"] = SHARING if sharing else FITTING
        if not sharing:
            state.pop("shares", None)
            return was_sharing
        if len(state.get("shares", ())) != rows.buffer.maxsize or (refits and not once):
            shape = rows.buffer.maxsize, len(state["step_reward"])
            reused = self._shares is not None and self._shares.arrays.shape == shape
            state |= {"shares": self._shares.arrays if self._shares and reused else np.zeros(shape), "advanced": {}}
            fresh = list(_in_parts(by_sub_buffer(*rows.new_rows(state["newest"][:0]))))
        for sub_buffer, index in fresh:
            self._redistribute(sub_buffer, rows, index, given)
        return not was_sharing

    @property
    def unexplained(self) -> float:
        """The fit's error on the latest episodes, over the variance of their returns. In a team, the largest."""
        returns = self.state["tests"][:, 0]
        errors = self.state["tests"][-_LATEST_TESTS:, 1]
        if len(returns) < _MIN_TESTS:
            return np.inf
        variance = np.maximum(returns.var(0), _LEAST_VARIANCE * self.state["largest_variance"])
        varies = variance > 0
        return float((np.square(errors).mean(0)[varies] / variance[varies]).max()) if varies.any() else np.inf

    def _watch(self, rows: Rows, given: Read) -> None:
        """Gather statistics, and turn off if the steps before an episode's end have anything but a constant reward."""
        state = self.state
        for _, index in _in_parts(self.fresh(rows)):
            rewards = given(rows, index).reshape(len(index), -1)
            done = rows.columns["done"][index]
            if state["step_reward"] is None and not done.all():
                state["step_reward"] = rewards[~done][0].copy()
            if (rewards[~done] != state["step_reward"]).any():
                state["mode"] = OFF
                return
            steps = self._steps(rows, index)
            steps = steps - state.setdefault("origin", steps[0].copy())
            state["sums"] = state.get("sums", 0.0) + np.stack([steps.sum(0), np.square(steps).sum(0)])
            state["rows"] += len(index)
            state["last_rewards"] = state["last_rewards"] + rewards[done].tolist()
        if len(state["last_rewards"]) >= _EPISODES_TO_DECIDE:
            self._decide()
        elif state["rows"] > _MAX_ROWS_TO_DECIDE:
            state["mode"] = OFF

    def _decide(self) -> None:
        """Start fitting if the final rewards take many values, as sums do. A win or a loss is left to the critic."""
        state = self.state
        times = np.unique(state.pop("last_rewards"), axis=0, return_counts=True)[1]
        if state["rows"] < _MIN_EPISODE_LENGTH * times.sum() or len(times) < 4 or 2 * times.max() > times.sum():
            state["mode"] = OFF
            return
        shift, square = state.pop("sums") / state["rows"]
        std = np.sqrt((square - shift**2).clip(0))
        fields = len(shift)
        state |= {"mean": state.pop("origin") + shift, "per_spread": 1 / np.where(std > 0, std, np.inf)}
        state["random_features"] = np.random.default_rng(0).standard_normal((fields, _RANDOM_FEATURES)) / fields**0.5
        width = self._features(state["mean"][None], np.ones(1)).shape[1]
        agents = len(state["step_reward"])
        state |= {"xx": np.zeros((width, width)), "xy": np.zeros((width, agents)), "yy": np.zeros(agents), "open": {}}
        state |= {"mode": FITTING, "episodes": 0, "fitted": 0, "tests": np.zeros((0, 2, agents))}
        state["largest_variance"] = np.zeros(agents)
        self.forget_rows()

    def _accumulate(self, sub_buffer: int, rows: Rows, index: np.ndarray, given: Read) -> None:
        """Add finished episodes to the regression's sums. One whose start or end was not seen is dropped."""
        state = self.state
        done = rows.columns["done"][index]
        rewards = given(rows, index).reshape(len(index), -1) - state["step_reward"]
        starts = _starts(rows, index)
        firsts = np.flatnonzero(np.r_[True, starts[1:]])
        sums = np.add.reduceat(np.hstack([self._features(self._steps(rows, index), done), rewards]), firsts)
        if not starts[0]:
            sums[0] += state["open"].get(str(sub_buffer), np.nan)
        ended = done[np.r_[firsts[1:], len(done)] - 1]
        state["open"][str(sub_buffer)] = np.zeros_like(sums[-1]) if ended[-1] else sums[-1]
        whole = sums[ended & ~np.isnan(sums[:, 0])]
        if not len(whole):
            return
        x, y = np.hsplit(whole, [len(state["xx"])])
        if state["fitted"]:
            tests = np.stack([y, y - x @ state["weights"]], 1)
            state["tests"] = np.concatenate([state["tests"], tests])[-_MAX_TESTS:]
            state["largest_variance"] = np.maximum(state["largest_variance"], state["tests"][:, 0].var(0))
        state |= {"xx": state["xx"] + x.T @ x, "xy": state["xy"] + x.T @ y, "yy": state["yy"] + (y * y).sum(0)}
        state["episodes"] += len(x)

    def _redistribute(self, sub_buffer: int, rows: Rows, index: np.ndarray, given: Read) -> None:
        """Add each step's predicted share to its reward, and take their sum off the episode's last reward."""
        state = self.state
        done = rows.columns["done"][index]
        advance = self._features(self._steps(rows, index), done) @ state["weights"]
        advance[done] = 0
        starts = _starts(rows, index)
        firsts = np.flatnonzero(np.r_[True, starts[1:]])
        advanced = np.add.reduceat(advance, firsts)
        if not starts[0]:
            advanced[0] += state["advanced"].get(str(sub_buffer), 0.0)
        lasts = np.r_[firsts[1:], len(done)] - 1
        advance[lasts[done[lasts]]] = -advanced[done[lasts]]
        state["advanced"][str(sub_buffer)] = np.zeros_like(advanced[-1]) if done[-1] else advanced[-1]
        state["shares"][index] = given(rows, index).reshape(len(index), -1) + advance
        if mirror := self._mirror():
            mirror.changed(index)

    def _steps(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """A row per step: the observation, its change, and the action."""
        before, after = (self._fields.observed(rows, key, index) for key in ("obs", "obs_next"))
        return np.hstack([before, after - before, self._fields.actions(rows, index)])

    def _features(self, steps: np.ndarray, done: np.ndarray) -> np.ndarray:
        """A constant, the fields, their positive parts, products of pairs, random ReLU features, and the last state."""
        z = ((steps - self.state["mean"]) * self.state["per_spread"]).clip(-_CLIP, _CLIP)
        first, second = np.triu_indices(z.shape[1] if z.shape[1] <= _MAX_PAIRED_FIELDS else 0)
        rest = [np.maximum(z, 0), z[:, first] * z[:, second] / 2, np.maximum(z @ self.state["random_features"], 0)]
        # The factors are a prior: most of a reward is linear in what it is made of.
        return np.hstack([np.full((len(z), 1), 1.0), z, 0.3 * np.hstack(rest), done[:, None], done[:, None] * z])


def _in_parts(sub_buffers: dict[int, np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    for sub_buffer, index in sub_buffers.items():
        yield from ((sub_buffer, index[first : first + _ROWS_AT_ONCE]) for first in range(0, len(index), _ROWS_AT_ONCE))


def _starts(rows: Rows, index: np.ndarray) -> np.ndarray:
    """Which of one sub-buffer's rows, in time order, are known to begin an episode."""
    return np.r_[False, rows.columns["done"][index[:-1]]] | rows.marked_starts(index)
