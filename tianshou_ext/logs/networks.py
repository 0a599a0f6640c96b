"""What the models of the logs share: how columns become inputs, an ensemble of small networks, and its fitting."""

import math
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional as F

from tianshou_ext.nets.layers import EnsembleLinear
from tianshou_ext.spaces.by_column import Labelled

_MOST_ONE_HOT = 64
_BATCH = 256
_RATE = 1e-2
_DECAY = 1e-2
_CHECKS = 30
_MOST_CHECKED = 2000


class Inputs(nn.Module):
    """Each column standardised, and also one-hot if it is a category or has few values."""

    def __init__(self, space: spaces.Dict, values: np.ndarray) -> None:
        super().__init__()
        self.mean = torch.tensor(values.mean(0))
        self.std = torch.tensor(np.where(np.ptp(values, axis=0) > 0, values.std(0), 1.0))
        hot = [
            (place, level)
            for place, (part, levels) in enumerate(zip(space.values(), map(np.unique, values.T), strict=True))
            if isinstance(part, Labelled) or (2 < len(levels) <= min(_MOST_ONE_HOT, len(values) / 20))
            for level in levels
        ]
        self.hot_column = torch.tensor([place for place, _ in hot], dtype=torch.long)
        self.hot_level = torch.tensor([level for _, level in hot], dtype=torch.float64)
        self.column = torch.cat([torch.arange(values.shape[1]), self.hot_column])
        """The column that each input comes from."""

    def forward(self, values: Tensor) -> Tensor:
        hot = values[:, self.hot_column] == self.hot_level
        return torch.cat([((values - self.mean) / self.std).float(), hot.float()], 1)


class Ensemble(nn.Module):
    """[row, input] or [member, row, input] to [member, row, output]."""

    def __init__(self, members: int, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.members = members
        self.first = EnsembleLinear(members, inputs, width)
        self.second = EnsembleLinear(members, width, width)
        self.third = EnsembleLinear(members, width, width)
        self.last = EnsembleLinear(members, width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.silu(self.first(x))
        x = x + F.silu(self.second(x))
        return self.last(x + F.silu(self.third(x)))


def width_for(columns: int) -> int:
    return int(np.clip(8 * columns, 64, 192))


def fit(
    net: Ensemble, loss: Callable[[Tensor], Tensor], held_out: np.ndarray, steps: int, rng: np.random.Generator
) -> None:
    """Each member ends with the weights that did best on its own rows of `held_out`, which is [member, row].

    `loss` takes rows as [member, batch], and gives each member's loss.
    """

    def drawn(pools: list[np.ndarray], size: int) -> Tensor:
        return torch.from_numpy(np.stack([pool[rng.integers(len(pool), size=size)] for pool in pools]))

    trained = [np.flatnonzero(~own) for own in held_out]
    checked = [rng.permutation(np.flatnonzero(own)) for own in held_out]
    size = min(max(map(len, checked)), _MOST_CHECKED)
    checked_rows = torch.from_numpy(np.stack([np.resize(own, size) for own in checked]))
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=_DECAY, fused=True)
    best = [parameter.detach().clone() for parameter in net.parameters()]
    lowest = torch.full((net.members,), torch.inf)
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = _RATE * min(1, step / 50) * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        with torch.enable_grad():
            loss(drawn(trained, _BATCH)).sum().backward()
        nn.utils.clip_grad_norm_(net.parameters(), net.members**0.5)
        optimizer.step()
        if step % max(steps // _CHECKS, 1) == 0:
            with torch.no_grad():
                improved = (now := loss(checked_rows)) < lowest
                lowest = now.where(improved, lowest)
                for kept, parameter in zip(best, net.parameters(), strict=True):
                    kept[improved] = parameter[improved]
    with torch.no_grad():
        for kept, parameter in zip(best, net.parameters(), strict=True):
            parameter.copy_(kept)


def folds(episode: np.ndarray, count: int) -> np.ndarray:
    """[fold, row]. Rows of one episode are alike, so they stay together."""
    return np.unique(episode, return_inverse=True)[1] % count == np.arange(count)[:, None]
