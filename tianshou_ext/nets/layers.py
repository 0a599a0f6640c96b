"""Dense layers, alone or as an ensemble that runs as one batched product."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, Self, TypedDict, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tianshou_ext.engine.precision import PRECISION, Precision, TF32Product
from tianshou_ext.nets.own_encoder import own_modules

Activation = Literal["relu", "tanh"]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": torch.relu_, "tanh": torch.tanh_}
_DROPOUT_LEVELS = 2**15
_MIXERS = (0x2C1B3C6D, 0x297A2D39, 0x5BD1E995)


def uniform_parameter(fan_in: int, *shape: int) -> nn.Parameter:
    """Initialised as torch initialises its own linear and convolutional layers."""
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))


def select(parameter: Tensor, members: Tensor | None) -> Tensor:
    return parameter if members is None else parameter.index_select(0, members)


class EnsembleLinear(nn.Module):
    """Maps [batch, in] or [member, batch, in] to [member, batch, out].

    In every ensemble layer the first axis of each parameter is the member, and `members` picks the
    ones to evaluate, in any order and with repeats.
    """

    fields = 0
    output_axis = -1

    def __init__(self, size: int, in_size: int, out_size: int) -> None:
        super().__init__()
        self.weight = uniform_parameter(in_size, size, in_size, out_size)
        self.bias = uniform_parameter(in_size, size, 1, out_size)

    def forward(self, x: Tensor, members: Tensor | None = None, precision: Precision = "float32") -> Tensor:
        weight = select(self.weight, members)
        bias = select(self.bias, members)
        x = x.expand(weight.shape[0], -1, -1)
        if precision == "tf32":
            return TF32Product.apply(x, weight) + bias
        if precision == "bfloat16":
            return torch.bmm(x.bfloat16(), weight.bfloat16()) + bias
        if weight.shape[-1] == 1:  # BLAS is slow on a single column.
            return (x * weight.mT).sum(-1, keepdim=True) + bias
        return torch.bmm(x, weight).add_(bias)


class LayerNorm(nn.Module):
    def __init__(self, ensemble_size: int | None, width: int) -> None:
        super().__init__()
        shape = (width,) if ensemble_size is None else (ensemble_size, 1, width)
        self.scale = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        if self.scale.ndim == 1:
            return F.layer_norm(x, x.shape[-1:], self.scale, self.bias)
        x = F.layer_norm(x, x.shape[-1:])
        return torch.addcmul(select(self.bias, members), x, select(self.scale, members))


class Style(TypedDict, total=False):
    """The keywords of `MLP` that a network passes on to all its parts."""

    layer_norm: bool
    unit_weights: bool


class Linear(nn.Linear):
    fields = 0
    """How many of its first inputs are an observation's fields."""
    output_axis = -2

    def forward(self, x: Tensor, members: Tensor | None = None, precision: Precision = "float32") -> Tensor:
        if precision == "tf32":
            return TF32Product.apply(x.flatten(0, -2), self.weight.T).unflatten(0, x.shape[:-1]) + self.bias
        if precision == "bfloat16":
            return F.linear(x.bfloat16(), self.weight.bfloat16()) + self.bias
        return F.linear(x, self.weight, self.bias)


class MLP(nn.Module):
    """Hidden layers of linear, dropout, LayerNorm and activation, then a linear output if `out_size` is given.

    With `ensemble_size`, that many independent networks run as one.
    """

    def __init__(
        self,
        in_size: int,
        hidden: Sequence[int],
        out_size: int = 0,
        activation: Activation = "relu",
        *,
        ensemble_size: int | None = None,
        layer_norm: bool = False,
        unit_weights: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = [in_size, *hidden, *([out_size] if out_size else [])]
        self.layers = nn.ModuleList(
            Linear(a, b) if ensemble_size is None else EnsembleLinear(ensemble_size, a, b)
            for a, b in itertools.pairwise(sizes)
        )
        self.norms = nn.ModuleList(LayerNorm(ensemble_size, width) for width in hidden if layer_norm)
        self.hidden = tuple(hidden)
        self.out_size = sizes[-1]
        self.activation = activation
        self.dropout = dropout
        self.layer_norm = layer_norm
        self.unit_weights = layer_norm and unit_weights
        self._input_axis = -1 if ensemble_size is None else -2
        self.after_step()

    @torch.no_grad()
    def after_step(self) -> None:
        """With `unit_weights`, scale each neuron's weights to length 1.

        LayerNorm undoes their growth, which would only lower the effective learning rate.
        """
        if not self.unit_weights:
            return
        for layer in itertools.islice(self.layers, len(self.hidden)):
            weight = cast(Tensor, layer.weight)
            weight.mul_(weight.square().sum(self._input_axis, keepdim=True).add_(1e-12).rsqrt_())

    @torch.no_grad()
    def rescale(self, shift: float, factor: float) -> None:
        """Change the last layer so that it gives (output - shift) / factor, for PopArt."""
        last = cast(Linear, self.layers[-1])
        last.weight.div_(factor)
        last.bias.sub_(shift).div_(factor)

    def reading(self, fields: int) -> Self:
        """Marks its first inputs as an observation's fields, for `field_decay`."""
        if self.layers:
            cast(Linear, self.layers[0]).fields = fields
        return self

    def dropout_masks(self, rng: np.random.Generator, members: int, rows: int) -> dict[str, np.ndarray]:
        """Which units each hidden layer keeps in one forward pass. Empty without dropout.

        An accelerator gets one seed per layer instead, since drawing and sending a mask would hold it up.
        """
        if not self.dropout:
            return {}
        if not next(self.parameters()).is_cpu:
            return {str(i): np.array(rng.integers(2**31)) for i in range(len(self.hidden))}
        masks = {}
        for i, width in enumerate(self.hidden):
            count = members * rows * width
            draws = rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count] >> 1
            keep = draws >= round(self.dropout * _DROPOUT_LEVELS)
            masks[str(i)] = keep.reshape(members, rows, width).view(np.uint8)
        return masks

    def _mask_from(self, seed: Tensor, shape: torch.Size) -> Tensor:
        """A dropout mask hashed from the seed, so there is no generator to save or to register with a CUDA graph."""
        bits = torch.arange(shape.numel(), device=seed.device).view(shape) + seed
        for factor in _MIXERS:
            bits = ((bits ^ (bits >> 15)) * factor + seed) & (2**31 - 1)
        return bits >> 16 >= round(self.dropout * _DROPOUT_LEVELS)

    def forward(self, x: Tensor, members: Tensor | None = None, keep: dict[str, Tensor] | None = None) -> Tensor:
        for i, layer in enumerate(self.layers):
            # For small layers, calling the module costs as much as the product.
            x = layer.forward(x, members, PRECISION.get() if 0 < i < len(self.hidden) else "float32")
            if i < len(self.hidden):
                if keep:
                    mask = keep[str(i)] if keep[str(i)].ndim else self._mask_from(keep[str(i)], x.shape)
                    x = x * mask.float().mul_(1 / (1 - self.dropout))
                if self.layer_norm:
                    x = self.norms[i].forward(x, members)
                x = _ACTIVATIONS[self.activation](x)
        return x


def orthogonal_init(module: nn.Module, last_gain: float | None = None) -> None:
    """Orthogonal weights with gain sqrt(2), or `last_gain` in the last layer, and zero biases."""
    own = own_modules(module)
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in own]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if last_gain and layer is layers[-1] else 2**0.5)
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
