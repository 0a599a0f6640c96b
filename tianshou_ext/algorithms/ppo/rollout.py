"""One collection, as tensors on the algorithm's device, arranged for PPO's epochs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tianshou_ext.engine.steps import LONGEST_BURST
from tianshou_ext.losses.reduce import mean_weights
from tianshou_ext.replay.table import gather
from tianshou_ext.tree import Fields, Tree, leaves

_BYTES_AT_ONCE = {"cpu": 2**22, "cuda": 2**29}
"""Of shuffled minibatches. A CPU is fastest on what its cache holds."""


@dataclass
class Rollout:
    """Rows are steps, env by env and in time order. A sample is a row, or with memory a padded sequence of rows.

    In a team, what there is for each row has an axis of agents too.
    """

    samples: Fields
    """[sample, ...], with normalised observations."""
    valid: Tensor
    """Which of the samples' elements count."""
    same_episode: Tensor
    terminated: Tensor
    rewards: Tensor
    """[row], the last in float64 and in the env's units."""
    longest: int
    """The most rows that one env has."""
    critic_inputs: Fields
    """All that the critic must value: what the samples hold, and the observations after them."""
    value_place: Tensor
    next_value_place: Tensor
    """[row]: where V(s) and V(s') stand among those values."""
    row_of: Tensor | None = None
    """[sequence, step]: the row of each element. None if a sample is a row."""
    place_of: Tensor | None = None
    """[row]: the reverse, among the flattened elements."""

    def by_row(self, per_sample: Tensor) -> Tensor:
        return per_sample if self.place_of is None else gather(per_sample.flatten(0, 1), self.place_of)

    def by_sample(self, per_row: Tensor) -> Tensor:
        return per_row if self.row_of is None else gather(per_row, self.row_of)

    def minibatches(self, order: Tensor, size: int, normalize: bool, epsilon: float = 1e-8) -> Iterator[Fields]:
        """One pass in the `order` of a permutation, as few groups of [minibatch, B, ...] as memory allows.

        The minibatches are of near-equal size, and padded to one shape.
        """
        count = len(order)
        size = min(size, count)
        parts = -(-count // size)
        slots = torch.arange(parts * size, device=order.device).view(size, parts).T
        chosen = gather(order, slots % count)
        valid = gather(self.valid, chosen) & (slots < count).view(parts, size, *[1] * (self.valid.ndim - 1))
        weight = mean_weights(valid.flatten(1), dim=1)
        advantage = gather(self.samples["advantage"], chosen).flatten(1)
        if normalize:
            advantage = standardized(advantage, weight, epsilon)
        weighted = {"advantage": advantage.view(valid.shape), "weight": weight.view(valid.shape)}
        rest = {name: part for name, part in self.samples.items() if name not in weighted}
        room = _BYTES_AT_ONCE.get(order.device.type, 2**29) * count // (size * _bytes(rest))
        together = min(max(room, 1), LONGEST_BURST)
        for first in range(0, parts, together):
            some = slice(first, first + together)
            yield gather(rest, chosen[some]) | {name: part[some] for name, part in weighted.items()}


def _bytes(tree: Tree) -> int:
    return sum(leaf.nbytes for leaf in leaves(tree))


def standardized(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Each row with mean 0 and sample standard deviation 1 over its valid elements.

    A row with one valid element has no spread, and is left as it is.
    """
    count = (weight > 0).sum(1, keepdim=True)
    centred = values - (values * weight).sum(1, keepdim=True)
    variance = (centred.square() * weight).sum(1, keepdim=True) * (count / (count - 1).clamp(min=1))
    return (centred / (variance.sqrt() + epsilon)).where(count > 1, values)
