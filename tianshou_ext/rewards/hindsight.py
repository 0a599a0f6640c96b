"""Learning from failure: a drawn step gets a goal that its episode reached later (Andrychowicz et al. 2017)."""

import warnings

import numpy as np

from tianshou_ext.envs.goals import ACHIEVED, DESIRED, Goals, OverRows
from tianshou_ext.errors import UsageError, last_line
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.transitions import Redrawn, windows
from tianshou_ext.rewards.reader import Reader

_NEAREST, _FURTHEST = 10, 200
"""Limits on how many steps ahead a goal may come from. Between them it is two horizons of the discount."""
_UNCHECKED = {"sound": True, "asks_for_ends": True, "going_on": None, "ending": None}
"""Whether `compute_reward` and `compute_terminated` hold, and the best rewards of other steps and of last steps."""


class Hindsight(Reader):
    """Checks the env's functions against every row that is written, and stops for good if they differ."""

    def __init__(self, share: float, gamma: float) -> None:
        super().__init__(**_UNCHECKED)
        self.share, self.reach = share, round(np.clip(2 / max(1 - gamma, 1e-9), _NEAREST, _FURTHEST))
        self.goals: Goals | None = None

    @property
    def _goals(self) -> Goals:
        if self.goals is None:
            raise UsageError(
                "hindsight needs the env's compute_reward. Use tianshou_ext.train, or Tianshou's HERReplayBuffer."
            )
        return self.goals

    def catch_up(self, rows: Rows) -> None:
        kept, goals = self.kept, self._goals
        rows.require_obs_next("hindsight")
        if not (kept["sound"] and (fresh := [index for _, index in self.fresh(rows)])):
            return
        index = np.concatenate(fresh)
        rewards, terminated = rows.columns["rew"][index], rows.columns["terminated"][index]
        if problem := _disagreement(goals.reward, rows, index, rewards):
            kept["sound"] = False
            warnings.warn(
                f"compute_reward {problem}. So hindsight is off, and only real goals are learnt from.", stacklevel=2
            )
            return
        if kept["asks_for_ends"]:
            on = index[~terminated]
            kept["asks_for_ends"] = bool(goals.terminated and not _disagreement(goals.terminated, rows, on, 0.0 * on))
        for name, seen in (("going_on", rewards[~terminated]), ("ending", rewards[terminated])):
            if len(seen):
                kept[name] = float(seen.max() if kept[name] is None else max(seen.max(), kept[name]))

    def forget_buffer(self) -> None:
        self.kept |= _UNCHECKED
        self.forget_rows()

    def at_goal(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """What these rows would have earned if they had reached their goals."""
        achieved = rows.columns["obs_next"][ACHIEVED][index]
        return self._goals.reward(achieved, achieved)

    def redraw(self, rows: Rows, window: np.ndarray, rng: np.random.Generator, free: np.ndarray) -> Redrawn | None:
        """`window` has the rows that each drawn step's return reaches. Only the `free` steps may be chosen."""
        chosen = np.flatnonzero((rng.random(len(window)) < self.share) & free)
        if not (self.kept["sound"] and len(chosen)):
            return None
        window, after = window[chosen], rows.columns["obs_next"]
        ahead, steps, _ = windows(rows, window[:, 0], self.reach)
        goal = after[ACHIEVED][ahead[np.arange(len(chosen)), rng.integers(steps)]].astype(after[DESIRED].dtype)
        index, desired = window.reshape(-1), goal.repeat(window.shape[1], 0)
        reward = self._goals.reward(after[ACHIEVED][index], desired)
        failed = rows.columns["terminated"][index]
        if len(ended := index[failed]):  # An end that the goal did not cause comes under any goal.
            failed[failed.copy()] = ~self._ends(rows, ended, after[DESIRED][ended], rows.columns["rew"][ended])
        terminated = failed | self._ends(rows, index, desired, reward)
        return Redrawn(chosen, goal, reward.reshape(window.shape), terminated.reshape(window.shape))

    def _ends(self, rows: Rows, index: np.ndarray, desired: np.ndarray, reward: np.ndarray) -> np.ndarray:
        """Whether the goal ends the episode. It does if only last steps have ever earned so much."""
        if self.kept["asks_for_ends"] and self._goals.terminated:
            return self._goals.terminated(rows.columns["obs_next"][ACHIEVED][index], desired) != 0
        going_on, ending = self.kept["going_on"], self.kept["ending"]
        if ending is None or (going_on is not None and ending <= going_on):
            return np.zeros(len(index), bool)
        return reward > (-np.inf if going_on is None else going_on + 1e-5 * (ending - going_on))


def _disagreement(function: OverRows, rows: Rows, index: np.ndarray, given: np.ndarray) -> str:
    """A step may have changed the goal, and the env may have worked with more digits than the observation keeps."""
    achieved = rows.columns["obs_next"][ACHIEVED][index]
    before, after = (rows.columns[key][DESIRED][index] for key in ("obs", "obs_next"))
    try:
        found = function(achieved, after) if len(index) else given
        if not (odd := ~np.isclose(found, given, rtol=1e-5, atol=0)).any():
            return ""
        achieved, found, given, excused = achieved[odd], found[odd], given[odd], False
        for desired in (before[odd], after[odd]):
            digit = np.spacing(np.maximum(abs(achieved), abs(desired))) if achieved.dtype.kind == "f" else 0
            nudge = 2 * digit * np.sign(1.0 * desired - achieved)
            ends = [function((achieved + sign * nudge).astype(achieved.dtype), desired) for sign in (-1, 1)]
            excused |= np.isclose(given.clip(np.min(ends, 0), np.max(ends, 0)), given, rtol=1e-5, atol=0)
    except Exception as error:
        return f"fails on two goals and an empty info ({type(error).__name__}: {last_line(error)}), so it may need info"
    first = np.argmin(excused)
    return (
        ""
        if np.all(excused)
        else (
            f"gives {found[first]:g} for a step that earned {given[first]:g}. It may need info, or a wrapper may "
            "change the rewards or the goals"
        )
    )
