"""Standardising observations by their running mean and variance."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tianshou_ext.engine.device import send
from tianshou_ext.nets.encoders import LARGE_IMAGE, image_axes
from tianshou_ext.tree import SpaceTree, State, Tree, leaves, rebuild, tree_map

_CLIP = 10.0
_UNIT_CHANGE_FACTOR = 30.0
"""Random and trained play differ by less: in the ratio of a field's stds, and in stds between its means."""
_OUTGROWN = 3.0
"""The root mean square of a field, as the networks see it."""
_SETTLED_ROWS = 256
_WAITING_ROWS = 16
_MOMENTS = ("origin", "mean", "var")


def pixel_axes(space: spaces.Box) -> tuple[int, int] | None:
    """The height and width axes, if the space holds images of bytes or flags."""
    return image_axes(space) if space.dtype in (np.uint8, np.bool_) else None


def helps_built_in_encoder(space: spaces.Box) -> bool:
    """Whether standardising helps. Flags and large images need none, but a small grid of bytes may hold codes."""
    within_one = (space.low >= -1).all() and (space.high <= 1).all()
    if within_one and (space.dtype.kind != "f" or image_axes(space)):
        return False
    axes = pixel_axes(space)
    return not axes or min(space.shape[axis] for axis in axes) < LARGE_IMAGE


class Standardizer(nn.Module):
    """x -> clip((x - mean) / std, -10, 10) for one Box, per field, or for pixels per channel.

    It has no epsilon, which would assume a scale, and keeps float64 up to the subtraction. The moments are those of the
    rows less the first one seen, so a large offset costs no digits, and a constant field has a variance of exactly 0
    and reads as 0. Unless it is `active`, it passes its input on unchanged.
    """

    origin: Tensor
    mean: Tensor
    var: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.space = space
        self.axes = pixel_axes(space) or ()
        self.active = not self.axes
        self.top = max(float(space.high.max()), 1.0) if self.axes else 1.0
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(space.shape))
        self.count = 0
        self.pinned = False
        """Whether a field's shift and scale stay until it outgrows them. Moving them changes what a network does."""
        self.waiting: list[np.ndarray] = []
        for name in ("origin", "mean", "var", "shift", "scale"):
            first = torch.full(shape, float(name == "var"), dtype=torch.float64)
            self.register_buffer(name, first, persistent=name not in _MOMENTS)

    def update(self, rows: np.ndarray | Tensor) -> None:
        """Take in [row, *shape]. Once the moments have settled, small updates are batched, which is cheaper."""
        if isinstance(rows, np.ndarray) and not self.axes and self.count >= _SETTLED_ROWS and len(rows) < _WAITING_ROWS:
            self.waiting += list(rows.astype(np.float64))
            if len(self.waiting) < _WAITING_ROWS:
                return
            rows = np.array(self.waiting)
            self.waiting.clear()
        if len(rows):
            self._merge(self._as_rows(rows))

    def _as_rows(self, rows: np.ndarray | Tensor) -> Tensor:
        """In float64, on its device. Each pixel is a row."""
        sent = send(rows, self.shift.device)
        if self.axes:
            sent = sent.movedim([axis + 1 for axis in self.axes], (1, 2)).reshape(-1, *self.shift.shape)
        return sent.double()

    def _merge(self, rows: Tensor) -> None:
        """The exact moments of all rows so far (Chan et al. 1979)."""
        origin, mean, var = (cast(Tensor, self._buffers[name]) for name in _MOMENTS)  # Faster than a module's getattr.
        if not self.count:
            origin.copy_(rows[0])
        vars(self)["count"] += len(rows)
        share = len(rows) / self.count
        rows = rows - origin
        own_mean = rows.mean(0)
        gap = own_mean - mean
        var.addcmul_(gap, gap, value=share).lerp_((rows - own_mean).square_().mean(0), share)
        mean.add_(gap, alpha=share)
        self._publish()

    def _publish(self) -> None:
        origin, mean, var, shift, scale = cast(list[Tensor], self._buffers.values())
        if not self.pinned:
            torch.add(origin, mean, out=shift)
            torch.rsqrt(var, out=scale).nan_to_num_(torch.nan, 0.0)
            return
        stays = ((var + (origin + mean - shift).square()) * scale.square() < _OUTGROWN**2) & (scale > 0)
        shift.copy_(shift.where(stays, origin + mean))
        scale.copy_(scale.where(stays, var.rsqrt().nan_to_num(torch.nan, 0.0)))

    def adapt(self, rows: np.ndarray) -> None:
        """Restart from these rows the moments of each field that is far from all seen, as after a change of units."""
        if self.axes or not self.count or len(rows) < _WAITING_ROWS:
            return
        var, mean = torch.var_mean(self._as_rows(rows), 0, correction=0)
        ratio = (var / self.var).where((var > 0) & (self.var > 0), 1.0)
        moved = (mean - self.shift).square() > _UNIT_CHANGE_FACTOR**2 * var.maximum(self.var)
        changed = (moved | (ratio.maximum(1 / ratio) > _UNIT_CHANGE_FACTOR**2)) & (var > 0)
        if changed.any():
            self.origin.copy_(mean.where(changed, self.origin))
            self.mean.masked_fill_(changed, 0.0)
            self.var.copy_(var.where(changed, self.var))
            self.count = len(rows)
            self.waiting.clear()
            self.pinned = False
            self._publish()

    def forward(self, x: Tensor) -> Tensor:
        if not self.active:
            return x
        x = ((x.double() - self.shift) * self.scale).clamp(-_CLIP, _CLIP).float()
        return x * self.top if self.axes else x  # The encoder divides pixels by their upper bound.

    def get_extra_state(self) -> State:
        moments = {name: getattr(self, name).clone() for name in _MOMENTS}
        own = {"active": self.active, "pinned": self.pinned, "count": self.count}
        return own | {"waiting": torch.tensor(np.array(self.waiting))} | moments

    def set_extra_state(self, state: State) -> None:
        self.active = state["active"]
        self.pinned = state["pinned"]
        self.count = state["count"]
        for name in _MOMENTS:
            getattr(self, name).copy_(state[name])
        self.waiting = list(state["waiting"].cpu().numpy().copy())


class ObservationNormalizer(nn.Module):
    """A `Standardizer` for each Box in an observation. At first, all but those of pixels are active."""

    def __init__(self, space_tree: SpaceTree) -> None:
        super().__init__()
        self.structure = tree_map(lambda _: None, space_tree)
        self.parts = nn.ModuleList(
            Standardizer(space) if isinstance(space, spaces.Box) else nn.Identity() for space in leaves(space_tree)
        )
        self.pooled: tuple[str, ...] = ()
        """Entries of one kind, such as the achieved and the desired goal, which each learn from the rows of all."""

    @property
    def count(self) -> float:
        """The rows seen so far. Infinite if there is nothing to learn from them."""
        return max((part.count for part in self.parts if _is_active(part)), default=math.inf)  # type: ignore[type-var,return-value]

    @property
    def is_active(self) -> bool:
        return any(map(_is_active, self.parts))

    def select(self, wanted: Callable[[spaces.Box], bool]) -> None:
        """Standardise just the parts whose space is `wanted`."""
        for part in self.parts:
            if isinstance(part, Standardizer):
                part.active = wanted(part.space)

    def pin(self) -> None:
        for part in self.parts:
            if isinstance(part, Standardizer):
                part.pinned = True

    def leave(self, key: str) -> None:
        """Let that entry pass unchanged, if there is one."""
        parts = rebuild(self.structure, self.parts)
        if isinstance(parts, dict):
            for part in leaves(parts.get(key, {})):
                part.active = False

    def _paired(self, obs: Tree) -> Iterator[tuple[Any, Any]]:
        parts = self._modules["parts"]._modules.values()  # type: ignore[union-attr]
        return zip(parts, leaves(tree_map(lambda _, x: x, self.structure, obs)), strict=True)

    def update(self, obs: Tree) -> None:
        if self.pooled:
            both = tree_map(lambda *parts: np.concatenate(parts), *(obs[key] for key in self.pooled))
            obs = cast(dict, obs) | dict.fromkeys(self.pooled, both)
        for part, rows in self._paired(obs):
            if _is_active(part):
                part.update(rows)

    def adapt(self, obs: Tree) -> None:
        for part, rows in self._paired(obs):
            if _is_active(part):
                part.adapt(rows)

    def subtree(self, obs: Tree, *keys: str) -> Tree:
        """Normalise only the entry that `keys` lead to."""
        parts = functools.reduce(operator.getitem, keys, rebuild(self.structure, self.parts))
        return tree_map(lambda part, x: part.forward(x), parts, obs)

    def forward(self, obs: Tree) -> Tree:
        return rebuild(self.structure, [part.forward(x) for part, x in self._paired(obs)])


def _is_active(part: nn.Module) -> bool:
    return isinstance(part, Standardizer) and part.active
