"""A nonlinear action scale, for Box actions whose useful values are a small part of their declared range.

Near the expert's mean action it is linear, at the scale of the expert's actions. Further out it grows exponentially, so
that -1 and 1 still reach the bounds. A bound at which the expert saturates is reached a little sooner, since a squashed
action never comes to -1 or 1, and a fit is never exact.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from tianshou_ext.tree import Array

_NARROW = 0.25
"""Values that take up more of the range than this leave it as it is."""
_AT_REST = 1e-7
_UNBOUNDED_REACH = 10.0
"""Where there are no bounds, -1 and 1 lie this many widths from the centre."""
BLIND_REACH = 10.0
_BLIND_WIDTH = 0.25
"""Where there is no expert either, a squashed policy reaches so far from 0. Near 0 the warp's slope is then about 1."""
_OVERSHOOT = 0.05
"""The share of the scale that lies beyond a bound at which the expert saturates."""
_LINEAR = 1e3
"""A width so large that the warp is a straight line."""
AT_A_BOUND = 1 - 1e-6


class ActionWarp(NamedTuple):
    """Per column, from u to centre + width * sinh(shift + slope * u). A column of width 0 stays as it is."""

    centre: np.ndarray
    width: np.ndarray
    shift: np.ndarray
    slope: np.ndarray

    @classmethod
    def around(
        cls, mean: np.ndarray, std: np.ndarray, bounded: np.ndarray, is_box: np.ndarray, saturates: np.ndarray
    ) -> "ActionWarp | None":
        """The warp for an expert's actions, or None if they need none. Bounds are at -1 and 1.

        `saturates` is [2, column]: whether the actions often sit at the lower and at the upper bound. A constant has
        no `std`, so its distance from a bound, or from 0, stands in. One that never leaves a bound shows no scale at
        all. Where all the others are narrow, it is taken to be like them.
        """
        width = np.where(std > 0, 2 * std, np.where(bounded, 1 - np.abs(mean), np.abs(mean)))
        shown = is_box & bounded & (width > _AT_REST)
        if shown.any() and (width[shown] < _NARROW).all():
            width = np.where(bounded & ~shown, np.median(width[shown]), width)
        narrow = is_box & (width > _AT_REST) & ((width < _NARROW) | ~bounded)
        saturates = saturates & is_box & bounded
        used = narrow | saturates.any(0)
        width = np.where(narrow, width, _LINEAR)
        low, high = (np.arcsinh(np.where(bounded, (end - mean) / width, end * _UNBOUNDED_REACH)) for end in (-1, 1))
        below, above = _OVERSHOOT * (high - low) / 2 * saturates
        low = low - below
        high = high + above
        return cls(mean, width * used, (high + low) / 2, (high - low) / 2) if used.any() else None

    @classmethod
    def without_bounds(cls, low: np.ndarray, high: np.ndarray, used: np.ndarray) -> "ActionWarp":
        """For actions of the order of 1, as in robot simulators. A column that is `used` may still have one bound."""
        centre = np.zeros(len(low)).clip(low, high)
        first, last = (np.arcsinh((end - centre).clip(-BLIND_REACH, BLIND_REACH) / _BLIND_WIDTH) for end in (low, high))
        return cls(centre, _BLIND_WIDTH * used, (last + first) / 2, np.where(used, (last - first) / 2, 1.0))

    @property
    def is_narrow(self) -> bool:
        return bool(((self.width > 0) & (self.width != _LINEAR)).any())

    @property
    def stretch(self) -> np.ndarray:
        """By column, how many widths one unit of the policy's scale spans near the centre. At least 1."""
        return np.where(self.width > 0, self.slope.clip(1), 1.0)

    def part(self, columns: slice) -> "ActionWarp":
        return ActionWarp(*(values[columns] for values in self))

    def outward(self, act: Array, xp: ModuleType = np, constant: Callable[[np.ndarray], Array] = np.asarray) -> Array:  # type: ignore[assignment]
        """Apply the warp to the policy's actions, in float64. It uses exp, as ONNX Runtime has no float64 sinh."""
        used = self.width > 0
        angle = constant(self.shift * used) + constant(self.slope * used) * act
        return (
            constant(self.centre * used)
            + constant(self.width / 2) * (xp.exp(angle) - xp.exp(-angle))
            + constant(1.0 - used) * act
        )

    def inward(self, act: np.ndarray) -> np.ndarray:
        used = self.width > 0
        angle = np.arcsinh((act - self.centre) / np.where(used, self.width, 1))
        return np.where(used, (angle - self.shift) / self.slope, act)
