"""Running means and variances, and the observation normaliser built on them."""

import functools
import math
import operator
from typing import Any, Literal, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from tianshou_ext.nets.encoders import LARGE_IMAGE, image_axes, is_byte_grid
from tianshou_ext.tree import SpaceTree, State, Tree, leaves, rebuild, tree_map

ObsScaling = bool | Literal["unit-free", "unit-free floats", "unit-free but grids"]
_CLIP = 10.0
_EPS = 1e-8
_OTHER_UNIT = 30.0
"""Random play differs less than this from a trained policy, in a field's spread and in spreads of its mean."""
_SETTLED, _WAITING_ROWS = 256, 16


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
            count = self.count + len(rows)
            mean, var = (rows[0], 0) if len(rows) == 1 else (rows.mean(0, np.float64), rows.var(0, np.float64))
            share, shift = len(rows) / count, mean - self.mean
            var = (1 - share) * (self.var + share * shift**2) + share * var
            vars(self).update(count=count, mean=self.mean + share * shift, var=var)  # Faster than a module's setattr.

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
        self.waiting: list[np.ndarray] = []

    def update(self, rows: np.ndarray) -> None:
        """Once a few rows matter little, they wait for others, since a batch costs about as much as one."""
        if self.count >= _SETTLED and len(rows) < _WAITING_ROWS:
            self.waiting += list(rows.astype(np.float64))
            if len(self.waiting) < _WAITING_ROWS:
                return
            rows = np.array(self.waiting)
            self.waiting.clear()
        if len(rows):
            if not self.count:
                self.origin = np.array(rows[0], np.float64)
            RunningMoments.update(self, rows - self.origin)
            self._publish()

    def _publish(self) -> None:
        shift, scale = cast(tuple[Tensor, Tensor], self._buffers.values())
        shift.copy_(torch.from_numpy(np.asarray(self.origin + self.mean)))
        scale.copy_(torch.from_numpy(np.asarray(np.where(self.var > 0, self.var, np.inf) ** -0.5)))

    def adapt(self, rows: np.ndarray) -> None:
        """A field that is far from all that was seen has changed its unit, and starts again from these rows."""
        mean, var = rows.mean(0, np.float64), rows.var(0, np.float64)
        ratio = np.where((var > 0) & (self.var > 0), var / np.where(self.var > 0, self.var, 1), 1)
        moved = (mean - self.origin - self.mean) ** 2 > _OTHER_UNIT**2 * np.maximum(var, self.var)
        if (
            self.count
            and len(rows) >= _WAITING_ROWS
            and (other := (moved | (np.maximum(ratio, 1 / ratio) > _OTHER_UNIT**2)) & (var > 0)).any()
        ):
            self.origin, self.mean = np.where(other, mean, self.origin), np.where(other, 0, self.mean)
            self.var, self.count = np.where(other, var, self.var), len(rows)
            self.waiting.clear()
            self._publish()

    def forward(self, x: Tensor) -> Tensor:
        return ((x.double() - self.shift) * self.scale).clamp(-_CLIP, _CLIP).float()

    def get_extra_state(self) -> State:
        return super().get_extra_state() | {
            "origin": torch.tensor(self.origin),
            "waiting": torch.tensor(np.array(self.waiting)),
        }

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        self.origin, self.waiting = state["origin"].cpu().numpy().copy(), list(state["waiting"].cpu().numpy().copy())


class _PerChannel(_UnitFree):
    """For a small grid of bytes, which may hold codes from 0 to 10 as well as brightness."""

    def __init__(self, space: spaces.Box, axes: tuple[int, int]) -> None:
        super().__init__(tuple(1 if axis in axes else size for axis, size in enumerate(space.shape)))
        self.axes, self.top = (axes[0] + 1, axes[1] + 1), max(float(space.high.max()), 1.0)

    def update(self, rows: np.ndarray) -> None:
        super().update(np.moveaxis(rows, self.axes, (1, 2)).reshape(-1, *self.mean.shape))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * self.top  # The encoder divides bytes by their upper bound.


def _scaler(space: Space, scaling: ObsScaling) -> nn.Module:
    if not isinstance(space, spaces.Box) or (scaling == "unit-free floats" and space.dtype.kind != "f"):
        return nn.Identity()
    axes, within_one = image_axes(space), (space.low >= -1).all() and (space.high <= 1).all()
    pixels = axes and space.dtype in (np.uint8, np.bool_)
    if scaling is True:
        return nn.Identity() if pixels else _Standardize(space.shape)
    if (within_one and (space.dtype.kind != "f" or axes)) or (scaling == "unit-free but grids" and is_byte_grid(space)):
        return nn.Identity()
    if axes and pixels:
        return _PerChannel(space, axes) if min(space.shape[axis] for axis in axes) < LARGE_IMAGE else nn.Identity()
    return _UnitFree(space.shape)


class ObservationNormalizer(nn.Module):
    """Standardises the Box parts of an observation. Categories, flags and large byte images pass unchanged."""

    def __init__(self, space_tree: SpaceTree, scaling: ObsScaling = True) -> None:
        super().__init__()
        self.structure = tree_map(lambda _: None, space_tree)
        self.parts = nn.ModuleList(_scaler(space, scaling) for space in leaves(space_tree))
        self.pooled: tuple[str, ...] = ()
        """Entries of one kind, each of which learns from the rows of all."""

    @property
    def count(self) -> float:
        """The rows seen so far. Infinite if there is nothing to learn from them."""
        return max((part.count for part in self.parts if isinstance(part, _Standardize)), default=math.inf)

    def leave(self, key: str) -> None:
        """Let that entry pass unchanged, if there is one."""
        places = rebuild(self.structure, range(len(self.parts)))
        for place in leaves(places.get(key, {})) if isinstance(places, dict) else ():
            self.parts[cast(int, place)] = nn.Identity()

    def _paired(self, obs: Tree) -> "zip[tuple[nn.Module, Any]]":
        parts = self._modules["parts"]._modules.values()  # type: ignore[union-attr]
        return zip(parts, leaves(tree_map(lambda _, x: x, self.structure, obs)), strict=True)  # type: ignore[arg-type]

    def update(self, obs: Tree) -> None:
        if self.pooled:
            both = tree_map(lambda *parts: np.concatenate(parts), *(obs[key] for key in self.pooled))
            obs = cast(dict, obs) | dict.fromkeys(self.pooled, both)
        for part, rows in self._paired(obs):
            if isinstance(part, _Standardize):
                part.update(rows)

    def adapt(self, obs: Tree) -> None:
        for part, rows in self._paired(obs):
            if type(part) is _UnitFree:
                part.adapt(rows)

    def subtree(self, obs: Tree, *keys: str) -> Tree:
        """Normalise only the entry that `keys` lead to."""
        parts = functools.reduce(operator.getitem, keys, rebuild(self.structure, self.parts))
        return tree_map(lambda part, x: part.forward(x), parts, obs)

    def forward(self, obs: Tree) -> Tree:
        return rebuild(self.structure, [part.forward(x) for part, x in self._paired(obs)])
