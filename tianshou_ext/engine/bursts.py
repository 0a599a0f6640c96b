"""What goes into a burst of steps, and what comes out of it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.engine.device import Block, on_host
from tianshou_ext.tree import Fields, rebuild

StepFn = Callable[[Any], dict[str, Tensor]]
"""It takes the tensors of a batch, in the batch type of its algorithm."""
Pattern = tuple[tuple[StepFn, ...], ...]
"""For each update of a burst, the steps that run on its inputs."""
Shapes = dict[str, tuple[int, ...]]


class Feed:
    """The fixed tensors that a prepared burst reads. `inputs[i]` are those of its update i."""

    def __init__(self, like: Sequence[np.ndarray | Tensor], count: int, device: torch.device) -> None:
        """`like` are one update's inputs."""
        self._block = Block([x for x in like if not isinstance(x, Tensor)], count, device)
        self._copies = {i: x.new_empty(count, *x.shape) for i, x in enumerate(like) if isinstance(x, Tensor)}
        sent = iter(self._block.tensors)
        tensors = [self._copies[i] if i in self._copies else next(sent) for i in range(len(like))]
        self.inputs = [[x[update] for x in tensors] for update in range(count)]

    def fill(self, parts: list[Any]) -> None:
        """Each is an array on the host or a tensor on the device, for each update or the same for all."""
        if self._copies:
            for i, copy in self._copies.items():
                copy.copy_(parts[i])
            parts = [x for i, x in enumerate(parts) if i not in self._copies]
        self._block.fill(parts)


class FlatStep:
    """A step from a list of tensors to another. One that `packs` gives all its outputs in one vector."""

    def __init__(self, step: StepFn, structure: Fields, packs: bool) -> None:
        self.step = step
        self.structure = structure
        self.packs = packs
        self.shapes: Shapes = {}
        """Of its outputs, once it has run."""

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = self.step(rebuild(self.structure, inputs))
        if self.packs:
            self.shapes, values = packed(outputs)
            return [values]
        self.shapes = {name: tuple(x.shape) for name, x in outputs.items()}
        return list(outputs.values())


class Packed(NamedTuple):
    """The outputs of some calls of one step, end to end in one vector that is still on the device."""

    shapes: Shapes
    values: Tensor


def packed(outputs: dict[str, Tensor]) -> Packed:
    return Packed(
        {name: tuple(x.shape) for name, x in outputs.items()}, joined([x.flatten() for x in outputs.values()])
    )


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


def fetch(outputs: Sequence[Packed]) -> dict[str, np.ndarray]:
    """Each output as [call, ...], in one transfer. This is where the host waits for the device."""
    if not outputs:
        return {}
    flat = on_host(joined([own.values for own in outputs]))
    found: dict[str, list[np.ndarray]] = {}
    for shapes, values in outputs:
        sizes = [math.prod(shape) for shape in shapes.values()]
        calls = flat[: values.shape[0]].reshape(-1, sum(sizes))
        flat = flat[calls.size :]
        start = 0
        for (name, shape), size in zip(shapes.items(), sizes, strict=True):
            part = calls[:, start : start + size].reshape(-1, *shape) if shape else calls[:, start]
            found.setdefault(name, []).append(part)
            start += size
    return {name: parts[0] if len(parts) == 1 else np.concatenate(parts) for name, parts in found.items()}
