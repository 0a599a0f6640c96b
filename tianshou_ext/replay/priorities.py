"""A sum tree of priorities in tensors, so that a step can sample from it and update it (Schaul et al. 2016)."""

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.engine.device import CPU, send

_CHILDREN = 32
"""A wide tree has few levels, and each level costs a few kernels."""
_EPSILON = float(np.finfo(np.float32).eps)


class PriorityTree:
    """Each row's p = (|TD error| + epsilon)^alpha. It also has the methods of Tianshou's `SegmentTree`, on arrays."""

    def __init__(self, size: int, alpha: float, device: torch.device = CPU) -> None:
        self.size = size
        self.alpha = alpha
        self.levels: list[Tensor] = []
        """From the leaves up, each as [node, child]."""
        while size > 1 or not self.levels:
            size = -(-size // _CHILDREN)
            self.levels.append(torch.zeros(size, _CHILDREN, dtype=torch.float64, device=device))
        self.largest = torch.ones((), dtype=torch.float64, device=device)
        """The largest |TD error| so far, which a new row is given."""
        self.unrated: list[np.ndarray] = []
        """New rows, which `settle` gives their priority."""

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.levels, self.largest]

    @property
    def leaves(self) -> Tensor:
        return self.levels[0].view(-1)

    @property
    def total(self) -> Tensor:
        return self.levels[-1].sum()

    def settle(self) -> None:
        if self.unrated:
            index = self._sent(np.concatenate(self.unrated, axis=None))
            self.unrated.clear()
            self._put(index, (self.largest**self.alpha).expand(len(index)))

    def clear(self) -> None:
        self.unrated.clear()
        for level in self.levels:
            level.zero_()

    def find(self, mass: Tensor) -> Tensor:
        """[B] -> [B]: the rows at which the running sum of the priorities passes `mass`."""
        node = torch.zeros_like(mass, dtype=torch.long)
        mass = mass.unsqueeze(1)
        for level in reversed(self.levels):
            children = level.index_select(0, node)
            sums = children.cumsum(1)
            mass = mass.minimum(sums[:, -1:] * (1 - 1e-12)).clamp(min=0)  # Rounding must not lead to an empty row.
            passed = sums <= mass
            mass = mass - (children * passed).sum(1, keepdim=True)
            node = node * _CHILDREN + passed.sum(1)
        return node

    def update(self, index: Tensor, td: Tensor) -> None:
        """An error that is not finite counts as 0. The update that gave it is about to be refused."""
        error = td.double().nan_to_num(0.0, 0.0) + _EPSILON
        self.largest.copy_(self.largest.maximum(error.amax()))
        self._put(index, error**self.alpha)

    def _put(self, index: Tensor, values: Tensor) -> None:
        for level in self.levels:
            node = index // _CHILDREN
            level.index_put_((node, index % _CHILDREN), values)
            index = node if len(node) < len(level) else torch.arange(len(level), device=node.device)
            values = level.index_select(0, index).sum(1)

    def _sent(self, values: object) -> Tensor:
        return send(np.array(values).reshape(-1), self.largest.device)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int | np.ndarray) -> np.ndarray:
        self.settle()
        return self.leaves[self._sent(index)].numpy(force=True).reshape(np.shape(index))[()]

    def __setitem__(self, index: int | np.ndarray, value: float | np.ndarray) -> None:
        self.settle()
        self._put(self._sent(index), self._sent(np.broadcast_to(value, np.shape(index))).double())

    def reduce(self, start: int = 0, end: int | None = None) -> float:
        self.settle()
        return (self.total if not start and end is None else self.leaves[: self.size][start:end].sum()).item()

    def min_positive(self) -> float:
        self.settle()
        return self.leaves.where(self.leaves > 0, torch.inf).amin().item()

    def get_prefix_sum_idx(self, value: float | np.ndarray) -> np.ndarray:
        self.settle()
        return self.find(self._sent(value).double()).numpy(force=True).reshape(np.shape(value))[()]
