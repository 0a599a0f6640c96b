"""Running means and variances, and the observation normaliser built on them."""

import functools
import operator

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from tianshou_ext.nets.encoders import image_axes
from tianshou_ext.tree import State, Tree, leaves, rebuild, tree_map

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
        return float(np.sqrt(self.var)) if self.var > 1e-12 else 1.0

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


def _needs_scaling(space: Space) -> bool:
    return isinstance(space, spaces.Box) and not (image_axes(space) and space.dtype in (np.uint8, np.bool_))


class ObservationNormalizer(nn.Module):
    """Standardises the Box parts of an observation. Byte and bool images, and categories, pass unchanged."""

    def __init__(self, space_tree: Tree) -> None:
        super().__init__()
        self.structure = tree_map(lambda _: None, space_tree)
        self.parts = nn.ModuleList(
            _Standardize(s.shape) if _needs_scaling(s) else nn.Identity() for s in leaves(space_tree)
        )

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
