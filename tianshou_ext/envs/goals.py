"""Gymnasium-Robotics' goal interface: an env that can say what a step would have earned under another goal."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.spaces.observations import space_tree, under_own_keys
from tianshou_ext.tree import Raw, Tree, leaves, named_leaves, row_count, take, tree_map

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"
INTERFACE = f"a Dict observation with entries {ACHIEVED!r} and {DESIRED!r} of one form, and a method compute_reward"
_TRIAL_ROWS = 37
"""Unlike any likely size of a goal, so that a function for one row cannot mistake rows for fields."""


class OverRows:
    """A function of (achieved, desired, info), for many rows. It may have been written for one row or for many."""

    def __init__(self, function: Callable[..., Any], space: Space | None = None) -> None:
        """A goal that is a tree reaches the function under the keys that it has in `space`."""
        self._function = function
        self._space = space
        self.takes_many: bool | None = None

    def __call__(self, achieved: Tree, desired: Tree) -> np.ndarray:
        if self.takes_many is None:
            self.takes_many = self._try_many(achieved, desired)
        return (self._at_once if self.takes_many else self._one_by_one)(achieved, desired)

    def _given(self, goals: Tree) -> Raw:
        goals = tree_map(np.copy, goals) if isinstance(goals, dict | np.ndarray) else goals
        return goals if self._space is None else under_own_keys(self._space, goals)

    def _at_once(self, achieved: Tree, desired: Tree) -> np.ndarray:
        count = row_count(achieved)
        results = self._function(self._given(achieved), self._given(desired), np.full(count, {}))
        return np.asarray(results, np.float64).reshape(count)

    def _one_by_one(self, achieved: Tree, desired: Tree) -> np.ndarray:
        pairs = ((take(achieved, row), take(desired, row)) for row in range(row_count(achieved)))
        results = [self._function(*map(self._given, pair), {}) for pair in pairs]
        return np.asarray(results, np.float64).reshape(len(results))

    def _try_many(self, achieved: Tree, desired: Tree) -> bool:
        """Every other goal of the trial is reached, so that a sparse reward varies."""
        rows = np.arange(_TRIAL_ROWS) % row_count(achieved)
        achieved = take(achieved, rows)
        desired = take(desired, rows)
        for wanted, reached in zip(leaves(desired), leaves(achieved), strict=True):
            wanted[::2] = reached[::2]
        try:
            together = self._at_once(achieved, desired)
        except Exception:
            return False
        with contextlib.suppress(Exception):
            return np.allclose(together, self._one_by_one(achieved, desired), rtol=1e-5, atol=0)
        return True


class Goals:
    def __init__(
        self, reward: Callable[..., Any], terminated: Callable[..., Any] | None = None, space: Space | None = None
    ) -> None:
        self.reward = OverRows(reward, space)
        self.terminated = terminated and OverRows(terminated, space)

    @classmethod
    def of_batches(cls, reward: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> "Goals":
        """From a function that takes no `info`, and only many rows."""
        goals = cls(lambda achieved, desired, info: reward(achieved, desired))
        goals.reward.takes_many = True
        return goals


def has_goals(space: Space | None) -> bool:
    if not isinstance(space, spaces.Dict) or not {ACHIEVED, DESIRED} <= space.keys():
        return False
    achieved, desired = (named_leaves(space_tree(space[key]), "") for key in (ACHIEVED, DESIRED))
    return [(name, part.shape) for name, part in achieved] == [(name, part.shape) for name, part in desired]


def goals_of(space: Any, layers: Iterable[object]) -> Goals | None:
    """From the outermost of an env's layers that has `compute_reward`."""
    layers = list(layers)
    reward, terminated = (
        next((method for layer in layers if callable(method := getattr(layer, name, None))), None)
        for name in ("compute_reward", "compute_terminated")
    )
    return Goals(reward, terminated, space[ACHIEVED]) if has_goals(space) and reward else None
