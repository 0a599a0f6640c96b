"""A policy's scale for Box actions whose useful values are a small part of their declared range.

Near the centre it is linear, with the slope of those values. Further out it grows exponentially, so that -1 and 1
still reach the bounds.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from tianshou_ext.tree import Array

_NARROW = 0.25
"""Values that take up more of the range than this leave it as it is."""
_UNBOUNDED_REACH = 10.0
"""Where there are no bounds, -1 and 1 lie this many widths from the centre."""


class Focus(NamedTuple):
    """Per column, from u to centre + width * sinh(shift + slope * u). A column of width 0 stays as it is."""

    centre: np.ndarray
    width: np.ndarray
    shift: np.ndarray
    slope: np.ndarray

    @classmethod
    def around(cls, mean: np.ndarray, spread: np.ndarray, bounded: np.ndarray, is_box: np.ndarray) -> "Focus | None":
        """Bounds are at -1 and 1. A constant has no spread, so its distance from a bound, or from 0, stands in."""
        width = np.where(spread > 0, 2 * spread, np.where(bounded, 1 - np.abs(mean), np.abs(mean)))
        used = is_box & (width > 1e-7) & ((width < _NARROW) | ~bounded)
        safe = np.where(used, width, 1)
        low, high = (np.arcsinh(np.where(bounded, (end - mean) / safe, end * _UNBOUNDED_REACH)) for end in (-1, 1))
        return cls(mean, width * used, (high + low) / 2, (high - low) / 2) if used.any() else None

    def part(self, columns: slice) -> "Focus":
        return Focus(*(values[columns] for values in self))

    def outward(self, act: Array, xp: ModuleType = np, constant: Callable[[np.ndarray], Array] = np.asarray) -> Array:  # type: ignore[assignment]
        """In float64. ONNX Runtime has no sinh for that type."""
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
