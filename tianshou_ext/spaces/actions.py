"""Actions in the policy's scale and in the env's.

The policy's scale is flat: indices from 0 for categories, and [-1, 1] for a bounded Box.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces

from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Tree

BoundMethod = Literal["clip", "tanh"] | None
ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_action_space(space: Space, name: str, allowed: tuple[type, ...], squashed: bool = False) -> None:
    """Refuse actions that the algorithm called `name` cannot produce."""
    if not isinstance(space, allowed):
        kinds = " or ".join(kind.__name__ for kind in allowed)
        advice = "Wrap the env so that it takes one flat action."
        if isinstance(space, ACTION_SPACES):
            advice = "Use PPO (ppo, or recurrent-ppo for memory), which can drive it."
        raise UsageError(f"{name} needs {kinds} actions, but the action space is {space}. {advice}")
    if squashed and isinstance(space, spaces.Box) and not ActionMap(space).bounded.all():
        raise UsageError(
            f"{name} squashes actions into their bounds, but {space} is unbounded. "
            "Give the action space finite bounds, or use PPO (ppo)."
        )


class ActionMap:
    """Converts batches of actions between the two scales."""

    def __init__(self, space: Any, scaling: bool = True, bound: BoundMethod = "clip") -> None:
        self.space, self.bound = space, bound
        self.size = int(np.prod(space.shape))
        self.is_box = isinstance(space, spaces.Box)
        if not self.is_box:
            self.start = np.asarray(getattr(space, "start", 0))
            return
        self.low, self.high = (limit.reshape(-1).astype(np.float64) for limit in (space.low, space.high))
        # Limits near the largest float stand for "no limit", and scaling to them would overflow.
        self.bounded = np.maximum(np.abs(self.low), np.abs(self.high)) < 1e30
        low, high = (np.where(self.bounded & scaling, limit, unit) for limit, unit in ((self.low, -1), (self.high, 1)))
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.divisor = np.where(self.radius > 0, self.radius, 1)
        reach = np.where(self.bounded & (bound is not None), self.radius, np.inf)
        self.low = np.clip(self.centre - reach, self.low, self.high)
        self.high = np.clip(self.centre + reach, self.low, self.high)

    def to_env(self, act: np.ndarray) -> np.ndarray:
        """Legal env actions, in the space's shape and dtype."""
        return self._to_env(act, np, np.asarray).astype(self.space.dtype)

    def tensor_to_env(self, act: torch.Tensor) -> torch.Tensor:
        """`to_env` for a graph that is exported."""
        dtype = torch.from_numpy(np.zeros(0, self.space.dtype)).dtype
        return self._to_env(act, torch, torch.tensor).to(dtype)

    def _to_env(self, act: Tree, xp: ModuleType, constant: Callable[[np.ndarray], Tree]) -> Tree:
        if not self.is_box:
            return act.reshape(-1, *self.space.shape) + constant(self.start)
        act = act.reshape(-1, self.size)
        if self.bound == "tanh":
            act = xp.where(constant(self.bounded), xp.tanh(act), act)
        act = constant(self.centre) + constant(self.radius) * act
        act = xp.minimum(xp.maximum(act, constant(self.low)), constant(self.high))
        if self.space.dtype.kind != "f":
            act = xp.round(act)
        return act.reshape(-1, *self.space.shape)

    def from_env(self, act: np.ndarray) -> np.ndarray:
        if not self.is_box:
            index = (act - self.start).astype(np.int64)
            return index if isinstance(self.space, spaces.Discrete) else index.reshape(-1, self.size)
        act = self.unscaled(act, np.asarray)
        if self.bound == "tanh":
            act = np.where(self.bounded, np.arctanh(np.clip(act, -1 + 1e-6, 1 - 1e-6)), act)
        return act.astype(np.float32)

    def unscaled(self, act: Tree, constant: Callable[[np.ndarray], Tree]) -> Tree:
        """An env's Box action, as an array or a tensor, with the scaling undone."""
        return (act.reshape(-1, self.size) - constant(self.centre)) / constant(self.divisor)

    def executed(self, act: np.ndarray) -> np.ndarray:
        """What the env will really do with `act`, in the policy's scale."""
        return self.from_env(self.to_env(act))


def random_legal(rng: np.random.Generator, legal: np.ndarray) -> np.ndarray:
    """One uniform choice per row among its true entries, or among all if it has none."""
    return np.argmax(rng.random(legal.shape) + legal, axis=-1)
