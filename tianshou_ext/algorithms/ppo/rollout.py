"""One collection, arranged for PPO's epochs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tianshou_ext.losses.reduce import mean_weights
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.tree import Fields, Tree, leaves, take, tree_map

_BYTES_AT_ONCE = 2**20


@dataclass
class Rollout:
    """The rows in time order, and the same rows as samples: single steps, or padded sequences."""

    rows: Rows
    index: np.ndarray
    same_episode: np.ndarray
    position: np.ndarray
    """Where each element of each sample stands in time order."""
    valid: np.ndarray
    samples: Fields

    @property
    def agent(self) -> np.ndarray:
        """The agent of each row."""
        return np.zeros(len(self.index), int)

    def rewards(self, read: Read) -> np.ndarray:
        return read(self.rows, self.index).reshape(len(self.index), -1)[np.arange(len(self.index)), self.agent]

    @property
    def terminated(self) -> np.ndarray:
        return self.rows.columns["terminated"][self.index]

    @property
    def observations(self) -> Tree:
        return tree_map(self.in_time_order, self.samples["obs"])

    def in_time_order(self, per_sample: np.ndarray) -> np.ndarray:
        return per_sample[self.valid]

    def minibatches(self, rng: np.random.Generator, size: int, normalize: bool, scale: float = 1.0) -> Iterator[Fields]:
        """One shuffled pass in parts of near-equal size, all padded to one shape. `scale` is the returns'."""
        count = len(self.valid)
        size = min(size, count)
        parts = -(-count // size)
        slots = np.arange(parts * size).reshape(size, parts).T
        chosen = rng.permutation(count)[slots % count]
        valid = (self.valid[chosen].T & (slots < count).T).T
        weight = mean_weights(valid.reshape(parts, -1), axis=1)
        advantage = self.samples["advantage"][chosen].reshape(parts, -1)
        if normalize:
            advantage = standardized(advantage, weight, 1e-8 * scale)
        advantage = advantage.astype(np.float32).reshape(valid.shape)
        weight = weight.reshape(valid.shape)
        # Gathering many small batches at once costs little more than one.
        together = max(1, _BYTES_AT_ONCE * count // (size * sum(leaf.nbytes for leaf in leaves(self.samples))))
        for first in range(0, parts, together):
            some = slice(first, first + together)
            gathered = take(self.samples, chosen[some]) | {"advantage": advantage[some], "weight": weight[some]}
            yield from (take(gathered, part) for part in range(len(chosen[some])))


def standardized(values: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    """Each row with mean 0 and sample standard deviation 1 over its valid elements.

    A row with one valid element has no spread, and is left as it is.
    """
    count = (weight > 0).sum(1, keepdims=True)
    centred = values - (values * weight).sum(1, keepdims=True)
    variance = (centred**2 * weight).sum(1, keepdims=True) * count / np.maximum(count - 1, 1)
    return np.where(count > 1, centred / (np.sqrt(variance) + epsilon), values)
