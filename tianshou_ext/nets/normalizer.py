"""Running means and variances, and the observation normaliser built on them."""

import functools
import math
import operator
from typing import Literal

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from tianshou_ext.nets.encoders import image_axes
from tianshou_ext.tree import State, Tree, leaves, rebuild, tree_map

ObsScaling = bool | Literal["unit-free"]
_CLIP = 10.0
_EPS = 1e-8


class RunningMoments(nn.Module):
    """The exact mean and variance of all rows seen. They stay on the host, in float64."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.count, self.mean, self.var = 0, np.zeros(shape), np.ones(shape)

    @property
    def spread(self) -> float:
        """What to divide scalars by: their standard deviation, or 1 while they have all been equal."""
        return float(np.sqrt(self.var)) if self.var > 1e-12 * self.mean**2 else 1.0

    def update(self, rows: np.ndarray) -> None:
        if len(rows):
            self.count += len(rows)
            share, shift = len(rows) / self.count, rows.mean(0, dtype=np.float64) - self.mean
            self.mean = self.mean + share * shift
            self.var = (1 - share) * (self.var + share * shift**2) + share * rows.var(0, dtype=np.float64)

    def get_extra_state(self) -> State:
        return {"count": self.count, "mean": torch.tensor(self.mean), "var": torch.tensor(self.var)}

    def set_extra_state(self, state: State) -> None:
        self.count = state["count"]
        self.mean, self.var = state["mean"].cpu().numpy().copy(), state["var"].cpu().numpy().copy()


class _Standardize(RunningMoments):
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def update(self, rows: np.ndarray) -> None:
        super().update(rows)
        self.shift.copy_(torch.as_tensor(self.mean))
        self.scale.copy_(torch.as_tensor(1 / np.sqrt(self.var + _EPS)))

    def forward(self, x: Tensor) -> Tensor:
        return ((x.float() - self.shift) * self.scale).clamp(-_CLIP, _CLIP)


class _UnitFree(_Standardize):
    """Has no epsilon, which would be a unit, and keeps float64 up to the subtraction.

    Its moments are those of the rows less the first one seen, so that a large offset costs no digits
    and a constant field has a variance of exactly 0. Such a field reads as 0.
    """

    origin: np.ndarray

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.origin, self.shift, self.scale = np.zeros(shape), self.shift.double(), 0 * self.scale.double()

    def update(self, rows: np.ndarray) -> None:
        if len(rows):
            if not self.count:
                self.origin = np.array(rows[0], np.float64)
            RunningMoments.update(self, rows - self.origin)
            self.shift.copy_(torch.as_tensor(self.origin + self.mean))
            self.scale.copy_(torch.as_tensor(np.where(self.var > 0, self.var, np.inf) ** -0.5))

    def forward(self, x: Tensor) -> Tensor:
        return ((x.double() - self.shift) * self.scale).clamp(-_CLIP, _CLIP).float()

    def get_extra_state(self) -> State:
        return super().get_extra_state() | {"origin": torch.tensor(self.origin)}

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        self.origin = state["origin"].cpu().numpy().copy()


def _scaler(space: Space, unit_free: bool) -> nn.Module:
    if not isinstance(space, spaces.Box) or (image_axes(space) and space.dtype in (np.uint8, np.bool_)):
        return nn.Identity()
    if not unit_free:
        return _Standardize(space.shape)
    within_one = (space.low >= -1).all() and (space.high <= 1).all()
    flags_or_pixels = within_one and (space.dtype.kind != "f" or image_axes(space))
    return nn.Identity() if flags_or_pixels else _UnitFree(space.shape)


class ObservationNormalizer(nn.Module):
    """Standardises the Box parts of an observation. Byte and bool images, and categories, pass unchanged."""

    def __init__(self, space_tree: Tree, unit_free: bool = False) -> None:
        super().__init__()
        self.structure = tree_map(lambda _: None, space_tree)
        self.parts = nn.ModuleList(_scaler(space, unit_free) for space in leaves(space_tree))

    @property
    def count(self) -> float:
        """The rows seen so far. Infinite if there is nothing to learn from them."""
        return max((part.count for part in self.parts if isinstance(part, _Standardize)), default=math.inf)

    def _paired(self, obs: Tree) -> "zip[tuple[nn.Module, Tree]]":
        return zip(self.parts, leaves(tree_map(lambda _, x: x, self.structure, obs)), strict=True)

    def update(self, obs: Tree) -> None:
        for part, rows in self._paired(obs):
            if isinstance(part, _Standardize):
                part.update(rows)

    def subtree(self, obs: Tree, *keys: str) -> Tree:
        """Normalise only the entry that `keys` lead to."""
        parts = functools.reduce(operator.getitem, keys, rebuild(self.structure, self.parts))
        return tree_map(lambda part, x: part.forward(x), parts, obs)

    def forward(self, obs: Tree) -> Tree:
        return rebuild(self.structure, [part.forward(x) for part, x in self._paired(obs)])
