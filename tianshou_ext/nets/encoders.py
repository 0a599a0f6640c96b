"""Encoders that turn a tree of observation tensors into one feature vector per row."""

import math
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional as F

from tianshou_ext.nets.layers import select, uniform_parameter
from tianshou_ext.tree import SpaceTree, Tree, leaves, tree_map

LARGE_IMAGE = 36
"""The shortest side that the convolutions made for Atari can take."""
SMALL_IMAGE = 16
"""An image with a shorter side is a grid, whose every cell matters."""
_MAX_FREQUENCY = 12.0
"""In radians per unit of a field. Standardised, a maze of 13 cells a side then has two cells to a period."""


def image_axes(space: Space) -> tuple[int, int] | None:
    """The height and width axes if `space` holds images. Its other axes are channels."""
    if not isinstance(space, spaces.Box):
        return None
    shape = space.shape
    pixels = space.dtype in (np.uint8, np.bool_)
    if len(shape) == 2:
        return (0, 1) if pixels and min(shape) >= 16 else None
    if len(shape) == 3:
        channels_last = shape[0] == shape[1] != shape[2] or (shape[1] != shape[2] and shape[2] < shape[0])
        axes = (0, 1) if channels_last else (1, 2)
    elif len(shape) == 4 and pixels:
        axes = (1, 2) if shape[3] <= 4 else (2, 3)
    else:
        return None
    return axes if min(shape[axis] for axis in axes) >= 5 else None


def is_byte_grid(space: Space) -> bool:
    """Whether it is a grid whose cells can hold more than a flag, such as codes for what stands there."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and (axes := image_axes(space))):
        return False
    return min(space.shape[axis] for axis in axes) < SMALL_IMAGE and bool(space.high.max() > 1)


def _conv_plan(side: int) -> list[tuple[int, int, int]]:
    """(channels, kernel, stride) of each layer."""
    if side >= LARGE_IMAGE:
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # Mnih et al. 2015
    if side >= SMALL_IMAGE:
        return [(16, 3, 2), (32, 3, 2)]
    return [(16, 3, 1)]  # Young and Tian 2019, for MinAtar


class EnsembleConv(nn.Module):
    """One convolution per member, run as a single grouped convolution."""

    def __init__(self, size: int, in_channels: int, out_channels: int, kernel: int, stride: int) -> None:
        super().__init__()
        fan_in = in_channels * kernel**2
        self.weight = uniform_parameter(fan_in, size, out_channels, in_channels, kernel, kernel)
        self.bias = uniform_parameter(fan_in, size, out_channels)
        self.stride = stride

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        """`x` has one set of channels per member, or a single set that all of them read."""
        weight = select(self.weight, members)
        bias = select(self.bias, members)
        groups = x.shape[1] // weight.shape[2]
        return F.conv2d(x, weight.flatten(0, 1), bias.flatten(), self.stride, groups=groups)


class _Image(nn.Module):
    powers: Tensor | None

    def __init__(self, space: spaces.Box, axes: tuple[int, int], size: int | None, board: int, bits: bool) -> None:
        super().__init__()
        self.shape = space.shape
        self.size = size
        self.order = [axis + 1 for axis in (*(a for a in range(len(self.shape)) if a not in axes), *axes)]
        height = self.height = self.shape[axes[0]]
        width = self.width = self.shape[axes[1]]
        channels = self.channels = math.prod(self.shape) // (height * width)
        self.scale = 1 / max(float(space.high.max()), 1.0) if space.dtype == np.uint8 else 1.0
        digits = int(space.high.max()).bit_length() if bits and is_byte_grid(space) else 0
        self.register_buffer("powers", 0.5 ** torch.arange(digits).view(-1, 1, 1, 1) if digits else None, False)
        channels *= max(digits, 1)
        self.layers = nn.ModuleList()
        self.framed = board > 0 and min(height, width) < SMALL_IMAGE
        if self.framed:
            channels = channels + 1
            height = height + 3
            width = width + 3
        for out, kernel, stride in [(board, 4, 1)] if self.framed else _conv_plan(min(height, width)):
            layer = (channels, out, kernel, stride)
            self.layers.append(nn.Conv2d(*layer) if size is None else EnsembleConv(size, *layer))
            channels = out
            height = (height - kernel) // stride + 1
            width = (width - kernel) // stride + 1
        self.out_size = channels * height * width

    def forward(self, x: Tensor, members: Tensor | None) -> Tensor:
        lead = x.shape[: x.ndim - len(self.shape)]
        x = x.reshape(-1, *self.shape).permute(0, *self.order)
        x = x.reshape(-1, self.channels, self.height, self.width).float()
        if self.powers is not None:
            halved = (x.unsqueeze(1) * self.powers).floor().flatten(1, 2)
            x = halved - 2 * (halved * 0.5).floor()
        elif self.scale != 1:
            x = x * self.scale
        if self.framed:  # A plane of ones tells an empty cell from one beyond the edge.
            x = F.pad(torch.cat([x, torch.ones_like(x[:, :1])], 1), (1, 2, 1, 2))
        if self.size is None:
            for layer in self.layers:
                x = torch.relu_(layer(x))
            return x.reshape(*lead, self.out_size)
        x = x.unflatten(0, (lead[0], -1)).transpose(0, 1).flatten(1, 2)
        for layer in self.layers:
            x = torch.relu_(layer(x, members))
        return x.reshape(*lead[1:], -1, self.out_size).movedim(-2, 0)


class _Vector(nn.Module):
    def __init__(self, space: Any) -> None:
        super().__init__()
        self.rank = len(space.shape)
        self.out_size = math.prod(space.shape)

    def forward(self, x: Tensor, members: Tensor | None) -> Tensor:
        return (x.flatten(-self.rank) if self.rank else x.unsqueeze(-1)).float()


class _OneHot(_Vector):
    source: Tensor
    category: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        counts = np.reshape(space.n if isinstance(space, spaces.Discrete) else space.nvec, -1)
        starts = np.reshape(space.start, -1)
        category = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
        source = np.repeat(np.arange(len(counts)), counts)
        self.register_buffer("source", torch.as_tensor(source), persistent=False)
        self.register_buffer("category", torch.as_tensor(category), persistent=False)
        self.out_size = len(category)

    def forward(self, x: Tensor, members: Tensor | None) -> Tensor:
        x = x.flatten(-self.rank) if self.rank else x.unsqueeze(-1)
        return (x.long().index_select(-1, self.source) == self.category).float()


class _FourierFeatures(nn.Module):
    """Sines and cosines along random directions, from low to high frequency (Tancik et al. 2020)."""

    rates: Tensor

    def __init__(self, fields: int, count: int) -> None:
        super().__init__()
        lengths = torch.logspace(0, 1, count, base=_MAX_FREQUENCY)
        self.register_buffer("rates", F.normalize(torch.randn(fields, count), dim=0) * lengths)
        self.out_size = 2 * count
        self.amplitude = 2 / count**0.5

    def forward(self, x: Tensor) -> Tensor:
        angles = x @ self.rates
        return self.amplitude * torch.cat([angles.sin(), angles.cos()], -1)


class Encoder(nn.Module):
    """Flattens vectors, one-hot encodes categories, convolves images, and joins the results.

    Inputs may have any leading axes. With `ensemble_size`, each member has its own convolutions,
    and the first axis of an input is the member, or has length 1 for an input that all share.
    `waves` adds so many Fourier features of the vectors, if any. `board` gives a grid so many padded 4 x 4 filters.
    With `bits`, a grid of bytes must come as it is, and each bit becomes a channel.
    """

    def __init__(
        self,
        space_tree: SpaceTree,
        ensemble_size: int | None = None,
        waves: int = 0,
        board: int = 0,
        bits: bool = False,
    ) -> None:
        super().__init__()
        self.structure = tree_map(lambda _: None, space_tree)
        parts: list[_Image | _Vector] = []
        for space in leaves(space_tree):
            if axes := image_axes(space):
                parts.append(_Image(space, axes, ensemble_size, board, bits))
            else:
                categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
                parts.append(_OneHot(space) if categorical else _Vector(space))
        self.parts = nn.ModuleList(parts)
        self._vectors = [i for i, part in enumerate(parts) if type(part) is _Vector]
        fields = sum(parts[i].out_size for i in self._vectors)
        self.waves = _FourierFeatures(fields, waves) if waves and fields else None
        self.out_size = sum(part.out_size for part in (*parts, self.waves) if part is not None)
        self._passes_through = self.structure is None and type(parts[0]) is _Vector and parts[0].rank == 1 and not waves

    def forward(self, obs: Tree, members: Tensor | None = None) -> Tensor:
        if self._passes_through:
            return cast(Tensor, obs).float()
        inputs = leaves(tree_map(lambda _, x: x, self.structure, obs))
        features = [part.forward(x, members) for part, x in zip(self.parts, inputs, strict=True)]
        if self.waves is not None:
            features.append(self.waves.forward(join([features[i] for i in self._vectors])))
        return join(features)


def join(features: list[Tensor]) -> Tensor:
    """Concatenate on the last axis, repeating features that a whole ensemble shares."""
    if len(features) == 1:
        return features[0]
    if features[0].ndim > 2:
        size = max(feature.shape[0] for feature in features)
        features = [feature.expand(size, *feature.shape[1:]) for feature in features]
    return torch.cat(features, -1)
