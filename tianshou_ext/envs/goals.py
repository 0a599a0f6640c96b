"""Gymnasium-Robotics' goal interface: an env that can say what a step would have earned under another goal."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
INTERFACE = f"a Dict observation with arrays {ACHIEVED!r} and {DESIRED!r} of one shape, and a method compute_reward"
_TRIAL_ROWS = 37
"""Unlike any likely size of a goal, so that a function for one row cannot mistake rows for fields."""


class OverRows:
    """A function of (achieved, desired, info), for many rows. It may have been written for one row or for many."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.takes_many: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self.takes_many is None:
            self.takes_many = self._try_many(achieved, desired)
        return (self._at_once if self.takes_many else self._one_by_one)(achieved, desired)

    def _at_once(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        infos = np.full(len(achieved), {})
        return np.asarray(self._function(achieved.copy(), desired.copy(), infos), np.float64).reshape(len(achieved))

    def _one_by_one(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        results = [self._function(*pair, {}) for pair in zip(achieved.copy(), desired.copy(), strict=True)]
        return np.asarray(results, np.float64).reshape(len(achieved))

    def _try_many(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        """Every other goal of the trial is reached, so that a sparse reward varies."""
        achieved, desired = (part[np.arange(_TRIAL_ROWS) % len(part)] for part in (achieved, desired))
        desired[::2] = achieved[::2]
        try:
            together = self._at_once(achieved, desired)
        except Exception:
            return False
        with contextlib.suppress(Exception):
            return np.allclose(together, self._one_by_one(achieved, desired), rtol=1e-5, atol=0)
        return True


class Goals:
    def __init__(self, reward: Callable[..., Any], terminated: Callable[..., Any] | None = None) -> None:
        self.reward, self.terminated = OverRows(reward), terminated and OverRows(terminated)

    @classmethod
    def of_batches(cls, reward: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> "Goals":
        """From a function that takes no `info`, and only many rows."""
        goals = cls(lambda achieved, desired, info: reward(achieved, desired))
        goals.reward.takes_many = True
        return goals


def has_goals(space: Space | None) -> bool:
    if not isinstance(space, spaces.Dict) or not {ACHIEVED, DESIRED} <= space.keys():
        return False
    return space[ACHIEVED].shape is not None and space[ACHIEVED].shape == space[DESIRED].shape


def goals_of(space: Space, layers: Iterable[object]) -> Goals | None:
    """From the outermost of an env's layers that has `compute_reward`."""
    layers = list(layers)
    reward, terminated = (
        next((method for layer in layers if callable(method := getattr(layer, name, None))), None)
        for name in ("compute_reward", "compute_terminated")
    )
    return Goals(reward, terminated) if has_goals(space) and reward else None
