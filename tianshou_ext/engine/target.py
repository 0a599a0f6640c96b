"""Target networks."""

import copy
from typing import Self

import torch
from torch import nn

from tianshou_ext.engine.kernels import multi_tensor


class Target(nn.Module):
    """A lagging copy of a network. It takes no gradient and stays in evaluation mode."""

    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.net = copy.deepcopy(source).requires_grad_(False).eval()
        self._pairs = list(self.net.parameters()), list(source.parameters())
        # Running statistics, such as batch norm's, are copied whole.
        self._stateful = [
            (copied, original)
            for copied, original in zip(self.net.modules(), source.modules(), strict=True)
            if original._buffers.keys() - original._non_persistent_buffers_set
        ]
        for module in self.net.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, tau: float = 1.0) -> None:
        """Polyak averaging: target += tau (source - target)."""
        multi_tensor("_foreach_lerp_")(*self._pairs, tau)
        for copied, original in self._stateful:
            for buffer, value in zip(copied.buffers(False), original.buffers(False), strict=True):
                buffer.copy_(value)
