"""Hindsight experience replay: a sample gets a goal that its episode reached later (Andrychowicz et al. 2017)."""

import warnings

import numpy as np

from tianshou_ext.engine.device import CPU, as_tensor, send
from tianshou_ext.envs.goals import ACHIEVED, DESIRED, Goals, OverRows
from tianshou_ext.errors import UsageError, last_line
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.transitions import Relabelled, windows
from tianshou_ext.rewards.stage import RewardStage
from tianshou_ext.tree import Tree, take, tree_map

# A goal comes from up to 2 / (1 - gamma) steps ahead, clipped to these limits.
_MIN_REACH = 10
_MAX_REACH = 200
_UNCHECKED = {"sound": True, "asks_for_ends": True, "going_on": None, "ending": None}
"""Whether `compute_reward` agrees with the env, and whether `compute_terminated` does. Then the best reward of a
step that did not terminate, and the best of a termination that `compute_terminated` did not predict."""


class Hindsight(RewardStage):
    """Relabels goals. It checks the env's functions against every new row, and turns off if the rewards differ."""

    def __init__(self, share: float, gamma: float) -> None:
        super().__init__(**_UNCHECKED)
        self.share = share
        self.reach = round(np.clip(2 / max(1 - gamma, 1e-9), _MIN_REACH, _MAX_REACH))
        self.goals: Goals | None = None

    @property
    def _goals(self) -> Goals:
        if self.goals is None:
            raise UsageError(
                "hindsight needs the env's compute_reward. Use tianshou_ext.train, or Tianshou's HERReplayBuffer."
            )
        return self.goals

    def catch_up(self, rows: Rows) -> None:
        state = self.state
        goals = self._goals
        rows.require_obs_next("hindsight")
        if not (state["sound"] and len(index := self.new_rows(rows)[0])):
            return
        rewards = rows.columns["rew"][index]
        terminated = rows.columns["terminated"][index]
        if problem := _disagreement(goals.reward, rows, index, rewards):
            state["sound"] = False
            warnings.warn(
                f"compute_reward {problem}. So hindsight is off, and only real goals are learnt from.", stacklevel=2
            )
            return
        if state["asks_for_ends"]:
            on = index[~terminated]
            state["asks_for_ends"] = bool(goals.terminated and not _disagreement(goals.terminated, rows, on, 0.0 * on))
        foreseen = self._computed_terminated(rows, index, _goal(rows, "obs_next", DESIRED, index))
        unforeseen = terminated & ~foreseen & ~rows.columns["truncated"][index]  # No goal causes a time limit.
        for name, seen in (("going_on", rewards[~terminated]), ("ending", rewards[unforeseen])):
            if len(seen):
                state[name] = float(seen.max() if state[name] is None else max(seen.max(), state[name]))

    def forget_buffer(self) -> None:
        self.state |= _UNCHECKED
        self.forget_rows()

    def at_goal(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """What these rows would have earned if they had reached their goals."""
        achieved = _goal(rows, "obs_next", ACHIEVED, index)
        return self._goals.reward(achieved, achieved)

    def relabel(self, rows: Rows, window: np.ndarray, rng: np.random.Generator, free: np.ndarray) -> Relabelled | None:
        """Give future goals to a share of the `free` samples. `window` is [B, N]: the rows of each n-step return."""
        chosen = np.flatnonzero((rng.random(len(window)) < self.share) & free)
        if not (self.state["sound"] and len(chosen)):
            return None
        window = window[chosen]
        ahead, steps, _ = (x.numpy() for x in windows(rows.table, as_tensor(window[:, 0]), self.reach))
        reached = _goal(rows, "obs_next", ACHIEVED, ahead[np.arange(len(chosen)), rng.integers(steps)])
        goal = tree_map(lambda new, old: new.astype(old.dtype), reached, _goal(rows, "obs_next", DESIRED, chosen[:0]))
        index = window.reshape(-1)
        desired = tree_map(lambda part: part.repeat(window.shape[1], 0), goal)
        reward = self._goals.reward(_goal(rows, "obs_next", ACHIEVED, index), desired)
        failed = rows.columns["terminated"][index]
        ended = index[failed]
        if len(ended):  # A termination that the goal did not cause stays one under any goal.
            by_goal = self._goal_terminates(
                rows, ended, _goal(rows, "obs_next", DESIRED, ended), rows.columns["rew"][ended]
            )
            failed[failed.copy()] = ~by_goal | rows.columns["truncated"][ended]
        terminated = failed | self._goal_terminates(rows, index, desired, reward)
        parts = chosen, goal, reward.reshape(window.shape).astype(np.float64), terminated.reshape(window.shape)
        return Relabelled(*(send(part, CPU) for part in parts))

    def _goal_terminates(self, rows: Rows, index: np.ndarray, desired: Tree, reward: np.ndarray) -> np.ndarray:
        """Whether the goal ends the episode. `compute_terminated` may be a default that never says so."""
        return self._computed_terminated(rows, index, desired) | self._is_terminal_reward(reward)

    def _computed_terminated(self, rows: Rows, index: np.ndarray, desired: Tree) -> np.ndarray:
        if self.state["asks_for_ends"] and self._goals.terminated:
            return self._goals.terminated(_goal(rows, "obs_next", ACHIEVED, index), desired) != 0
        return np.zeros(len(index), bool)

    def _is_terminal_reward(self, reward: np.ndarray) -> np.ndarray:
        """Whether a reward beats every non-terminal one, in an env where a termination has been seen to do so."""
        going_on = self.state["going_on"]
        ending = self.state["ending"]
        if ending is None or (going_on is not None and ending <= going_on):
            return np.zeros(len(reward), bool)
        return reward > (-np.inf if going_on is None else going_on + 1e-5 * (ending - going_on))


def _goal(rows: Rows, column: str, key: str, index: np.ndarray) -> Tree:
    return take(rows.columns[column][key], index)


def _nudged(achieved: Tree, desired: Tree, sign: int) -> Tree:
    """`achieved`, moved by two units in the last place towards `desired`, or with a `sign` of -1 away from it."""

    def nudge(reached: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        digit = np.spacing(np.maximum(abs(reached), abs(wanted))) if reached.dtype.kind == "f" else 0
        return (reached + sign * 2 * digit * np.sign(1.0 * wanted - reached)).astype(reached.dtype)

    return tree_map(nudge, achieved, desired)


def _disagreement(function: OverRows, rows: Rows, index: np.ndarray, given: np.ndarray) -> str:
    """How `function` contradicts what the env gave in these rows, or "" if it does not.

    It allows for a step that changed the goal, and for an env that works with more digits than it shows.
    """
    achieved = _goal(rows, "obs_next", ACHIEVED, index)
    before, after = (_goal(rows, column, DESIRED, index) for column in ("obs", "obs_next"))
    try:
        found = function(achieved, after) if len(index) else given
        odd = ~np.isclose(found, given, rtol=1e-5, atol=0)
        if not odd.any():
            return ""
        achieved = take(achieved, odd)
        found = found[odd]
        given = given[odd]
        excused = False
        for desired in (take(before, odd), take(after, odd)):
            ends = [function(_nudged(achieved, desired, sign), desired) for sign in (-1, 1)]
            excused |= np.isclose(given.clip(np.min(ends, 0), np.max(ends, 0)), given, rtol=1e-5, atol=0)
    except Exception as error:
        return f"fails on two goals and an empty info ({type(error).__name__}: {last_line(error)}), so it may need info"
    if np.all(excused):
        return ""
    first = np.argmin(excused)
    return (
        f"gives {found[first]:g} for a step that earned {given[first]:g}. It may need info, or a wrapper may "
        "change the rewards or the goals"
    )
