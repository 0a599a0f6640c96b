"""Actions in the policy's scale and in the env's.

The policy's scale is flat: indices from 0 for categories, and [-1, 1] for a bounded Box.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.structured import MixedSpace, option_counts
from tianshou_ext.spaces.warp import ActionWarp
from tianshou_ext.tree import Array

BoundMethod = Literal["clip", "tanh"] | None
ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_action_space(space: Space, name: str, allowed: tuple[type, ...]) -> None:
    """Refuse actions that the algorithm called `name` cannot produce."""
    if isinstance(space, MixedSpace) and allowed != ACTION_SPACES:
        raise UsageError(f"{name} cannot mix discrete and continuous parts in an action. Use ppo or recurrent-ppo.")
    if not isinstance(space, allowed):
        kinds = " or ".join(kind.__name__ for kind in allowed)
        remedy = "Wrap the env so that it takes one flat action, or use tianshou_ext.train, which does."
        if isinstance(space, ACTION_SPACES):
            remedy = "Use PPO (ppo, or recurrent-ppo for memory), which can drive it."
        raise UsageError(f"{name} needs {kinds} actions, but the action space is {space}. {remedy}")
    if 0 in (space.shape or ()):
        raise UsageError(f"The action space {space} is empty, so there is nothing to choose.")


class ActionMap:
    """Converts batches of actions between the two scales."""

    _warp: ActionWarp | None = None
    entropy_shift = 0.0
    """Added to a target entropy under a warp, whose useful actions fill less of the policy's scale. At most 0."""

    @property
    def warp(self) -> ActionWarp | None:
        return self._warp

    @warp.setter
    def warp(self, warp: ActionWarp | None) -> None:
        self._warp = warp
        self.entropy_shift = 0.0 if warp is None else -float(np.log(warp.stretch).sum())

    def __init__(self, space: Any, scaling: bool = True, bound: BoundMethod = "clip") -> None:
        self.space = space
        self.scaling = scaling
        self.bound = bound
        self.size = int(np.prod(space.shape))
        self.is_box = isinstance(space, spaces.Box)
        self.is_index = isinstance(space, spaces.Discrete)
        if not self.is_box:
            self.start = np.asarray(getattr(space, "start", 0))
            return
        self.low, self.high = (limit.reshape(-1).astype(np.float64) for limit in (space.low, space.high))
        # Limits near the largest float stand for "no limit", and scaling to them would overflow.
        self.bounded = np.maximum(np.abs(self.low), np.abs(self.high)) < 1e30
        low, high = (np.where(self.bounded & scaling, limit, end) for limit, end in ((self.low, -1), (self.high, 1)))
        self.centre = (high + low) / 2
        self.radius = (high - low) / 2
        self.divisor = np.where(self.radius > 0, self.radius, 1)
        reach = np.where(self.bounded & (bound is not None), self.radius, np.inf)
        self.low = np.clip(self.centre - reach, self.low, self.high)
        self.high = np.clip(self.centre + reach, self.low, self.high)

    def open_up(self) -> None:
        """For a policy that squashes its actions into [-1, 1]. A warp spreads those that have no bounds."""
        if self.is_box and not self.bounded.all():
            self.warp = ActionWarp.without_bounds(self.low, self.high, ~self.bounded)

    def to_env(self, act: np.ndarray) -> np.ndarray:
        """Legal env actions, in the space's shape and dtype."""
        if self.is_index and act.ndim == 1:
            return (act + self.start).astype(self.space.dtype, copy=False)
        return self._to_env(act, np, np.asarray).astype(self.space.dtype)

    def tensor_to_env(self, act: torch.Tensor) -> torch.Tensor:
        """`to_env` on any device, or for a graph that is exported."""

        def constant(values: np.ndarray) -> torch.Tensor:
            if act.is_cpu:
                return torch.tensor(values)
            return _kept_on(act.device, values.tobytes(), values.dtype, values.shape)

        return self._to_env(act, torch, constant).to(torch_dtype(self.space.dtype))

    def _to_env(self, act: Array, xp: ModuleType, constant: Callable[[np.ndarray], Array]) -> Array:
        if not self.is_box:
            return act.reshape(-1, *self.space.shape) + constant(self.start)
        act = act.reshape(-1, self.size)
        if self.bound == "tanh":
            act = xp.where(constant(self.bounded), xp.tanh(act), act)
        if self.warp is not None:
            act = self.warp.outward(act, xp, constant)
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
        if self.warp is not None:
            act = self.warp.inward(act)
        if self.bound == "tanh":
            act = np.where(self.bounded, np.arctanh(np.clip(act, -1 + 1e-6, 1 - 1e-6)), act)
        return act.astype(np.float32)

    def unscaled(self, act: Array, constant: Callable[[np.ndarray], Array]) -> Array:
        """An env's Box action, as an array or a tensor, with the scaling undone."""
        return (act.reshape(-1, self.size) - constant(self.centre)) / constant(self.divisor)

    def executed(self, act: np.ndarray) -> np.ndarray:
        """What the env will really do with `act`, in the policy's scale."""
        actual = self.from_env(self.to_env(act))
        if self.warp is None:
            return actual
        # Rounding must not take an action that was beyond a bound back inside it.
        beyond = (np.abs(self.warp.outward(act)) > 1) & self.bounded
        return np.where(beyond, (actual + np.sign(act - actual) * 1e-6).clip(-1, 1), actual).astype(np.float32)


@functools.lru_cache(64)
def _kept_on(device: torch.device, values: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Sending a constant to a GPU would wait for it."""
    return torch.tensor(np.frombuffer(values, dtype).reshape(shape), device=device)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def random_legal(rng: np.random.Generator, legal: np.ndarray) -> np.ndarray:
    """One uniform choice per row among its true entries, or among all if it has none."""
    return np.argmax(rng.random(legal.shape) + legal, axis=-1)


def random_actions(rng: np.random.Generator, actions: ActionMap, count: int, legal: np.ndarray | None) -> np.ndarray:
    """Uniform legal actions, in the policy's scale."""
    counts = option_counts(actions.space)
    if isinstance(actions.space, spaces.MultiBinary) and legal is None:
        return rng.integers(2, size=(count, actions.size))
    legal = np.ones((count, sum(counts)), bool) if legal is None else legal
    if actions.is_index:
        return random_legal(rng, legal)
    parts = np.split(legal, np.cumsum(counts)[:-1], axis=1) if counts else []
    chosen = [random_legal(rng, part)[:, None] for part in parts]
    if not actions.is_box:
        return np.hstack(chosen)
    return actions.executed(np.hstack([rng.uniform(-1, 1, (count, actions.size - len(counts))), *chosen]))
