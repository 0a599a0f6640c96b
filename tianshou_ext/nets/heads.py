"""Output layers, and the feed-forward networks that `from_spaces` builds from them."""

from collections.abc import Sequence
from typing import Unpack, cast

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_ext.nets.distributions import ILLEGAL_LOGIT, Output
from tianshou_ext.nets.encoders import Encoder
from tianshou_ext.nets.layers import MLP, Activation, Style
from tianshou_ext.nets.own_encoder import OwnEncoder
from tianshou_ext.tree import Tree

_LOG_STD_RANGE = (-20.0, 2.0)


class Trunk(nn.Module):
    """An encoder and the hidden layers after it."""

    def __init__(
        self,
        encoder: Encoder | OwnEncoder,
        hidden: Sequence[int],
        activation: Activation = "relu",
        **style: Unpack[Style],
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.mlp = MLP(self.encoder.out_size, hidden, activation=activation, **style).reading(encoder.out_size)
        self.out_size = self.mlp.out_size

    def forward(self, obs: Tree) -> Tensor:
        return self.mlp.forward(self.encoder.forward(obs))


class Network(nn.Module):
    """A trunk and a head. Two networks that hold the same trunk share its layers."""

    def __init__(self, trunk: Trunk, head: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = head

    def forward(self, obs: Tree) -> Output:
        return self.head.forward(self.trunk.forward(obs))


class DuelingHead(nn.Module):
    """Q = V + A - mean(A) (Wang et al. 2016)."""

    def __init__(self, in_size: int, hidden: Sequence[int], actions: int, **style: Unpack[Style]) -> None:
        super().__init__()
        self.value = MLP(in_size, hidden, 1, **style)
        self.advantage = MLP(in_size, hidden, actions, **style)

    def forward(self, x: Tensor) -> Tensor:
        advantage = self.advantage.forward(x)
        return advantage + (self.value.forward(x) - advantage.mean(-1, keepdim=True))

    def rescale(self, shift: float, factor: float) -> None:
        self.value.rescale(shift, factor)
        self.advantage.rescale(0.0, factor)


class GaussianHead(nn.Module):
    """Gives (mean, std). The std depends on the input, unless it has a `log_std_init`."""

    def __init__(
        self,
        in_size: int,
        hidden: Sequence[int],
        actions: int,
        activation: Activation = "relu",
        log_std_init: float | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.mlp = MLP(in_size, hidden, actions * (2 if log_std_init is None else 1), activation, layer_norm=layer_norm)
        self.log_std = None if log_std_init is None else nn.Parameter(torch.full((actions,), log_std_init))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        output = self.mlp.forward(x)
        if self.log_std is not None:
            return output, self.log_std.exp().expand_as(output)
        mean, log_std = output.chunk(2, -1)
        return mean, log_std.clamp(*_LOG_STD_RANGE).exp()

    @torch.no_grad()
    def set_std(self, std: np.ndarray) -> None:
        """Make the standard deviation `std` for every input."""
        last = cast(nn.Linear, self.mlp.layers[-1])
        log_std = torch.as_tensor(np.log(std))
        if self.log_std is None:
            last.weight[len(std) :] = 0
        (last.bias[len(std) :] if self.log_std is None else self.log_std).copy_(log_std)


def _copies(act: Tensor, count: int) -> Tensor:
    """Side by side on the last axis, in a form whose gradient is one sum."""
    return act if count == 1 else act.unsqueeze(-2).expand(*act.shape[:-1], count, -1).flatten(-2)


class ActionValueHead(nn.Module):
    """One value for features and a Box action."""

    def __init__(
        self, in_size: int, hidden: Sequence[int], actions: int, copies: int = 1, **style: Unpack[Style]
    ) -> None:
        super().__init__()
        self.mlp = MLP(in_size + copies * actions, hidden, 1, **style)
        self.copies = copies

    def forward(self, features: Tensor, act: Tensor) -> Tensor:
        return self.mlp.forward(torch.cat([features, _copies(act, self.copies)], -1))

    def rescale(self, shift: float, factor: float) -> None:
        self.mlp.rescale(shift, factor)


class CriticEnsemble(nn.Module):
    """Q(s, a) of every member, as [member, batch, 1]. The members share one image encoder."""

    def __init__(
        self,
        encoder: Encoder | OwnEncoder,
        actions: int,
        size: int,
        hidden: Sequence[int],
        dropout: float,
        copies: int = 1,
        **style: Unpack[Style],
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.copies = copies
        self.mlp = MLP(
            self.encoder.out_size + copies * actions, hidden, 1, ensemble_size=size, dropout=dropout, **style
        ).reading(encoder.out_size)

    def forward(
        self, obs: Tree, act: Tensor, members: Tensor | None = None, keep: dict[str, Tensor] | None = None
    ) -> Tensor:
        return self.mlp.forward(torch.cat([self.encoder.forward(obs), _copies(act, self.copies)], -1), members, keep)


def without_state(output: Output) -> Output:
    """Drop the recurrent state that Tianshou's nets return beside their output."""
    if isinstance(output, tuple) and not all(isinstance(part, Tensor) for part in output):
        return output[0]
    return output


def output_of(net: nn.Module, obs: Tree) -> Output:
    return net.forward(obs) if isinstance(net, Network) else without_state(net(obs))


def logits_of(net: nn.Module, obs: Tree) -> Tensor:
    """Finite logits, also from a Tianshou net that was built to output probabilities."""
    output = output_of(net, obs)
    if getattr(net, "softmax_output", False) is True or getattr(net, "softmax", False) is True:
        return output.clamp(min=torch.finfo(output.dtype).tiny).log()
    return output.clamp(min=ILLEGAL_LOGIT)
