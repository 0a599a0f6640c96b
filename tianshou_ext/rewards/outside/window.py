"""A stretch of consecutive steps, and the features that regressions on it use."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from tianshou_ext.replay.returns import gae
from tianshou_ext.rewards.regression import fitted_weights
from tianshou_ext.tree import State

_RANDOM_FEATURES = 32
_PRODUCTS = 96
_KNOTS = 256
_MOST_KNOTS = 24
"""Hinges in all, and for one field. That many follow any function of the hour."""
_CLIP = 10.0
_FOLD_ROWS = 256


def standardized(values: np.ndarray) -> np.ndarray:
    """A column that is constant, up to rounding, becomes 0."""
    spread = values.std(0)
    return (values - values.mean(0)) / np.where(spread > 1e-12 * np.abs(values).max(0, initial=0), spread, np.inf)


@functools.lru_cache(16)
def _directions(fields: int, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((fields, count)) / max(fields, 1) ** 0.5


def _mixed(values: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    return values @ _directions(values.shape[1], count, seed)


def products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of each column with each or, if those are too many, of random combinations."""
    if left.shape[1] * right.shape[1] <= _PRODUCTS:
        return (left[:, :, None] * right[:, None]).reshape(len(left), -1)
    return _mixed(left, _PRODUCTS, 1) * _mixed(right, _PRODUCTS, 2)


def basis_for(obs: np.ndarray, fields: np.ndarray) -> State:
    """What `features` needs. A field's last hinge lies just under its highest value, where a clock starts again."""
    fields = np.flatnonzero(fields & standardized(obs).any(0))
    own = obs[:, fields]
    basis = {"fields": fields, "mean": own.mean(0), "spread": own.std(0)}
    each = int(np.clip(_KNOTS // max(len(fields), 1), 2, _MOST_KNOTS))
    levels = [np.unique(column)[:-1] for column in ((own - basis["mean"]) / basis["spread"]).T]
    knots = [np.unique(some[np.linspace(0, len(some) - 1, each + 1)[1:].round().astype(int)]) for some in levels]
    hinged = np.arange(len(fields)).repeat([len(some) for some in knots])
    tops = np.array([some[-1] for some in levels])
    return basis | {"hinged": hinged, "knots": np.concatenate([[], *knots]), "tops": tops}


def features(obs: np.ndarray, basis: State) -> np.ndarray:
    """A constant, the fields, hinges on each, products of pairs and random ReLU features."""
    z = ((obs[:, basis["fields"]] - basis["mean"]) / basis["spread"]).clip(-_CLIP, _CLIP)
    bends = [z[:, basis["hinged"]] - basis["knots"], _mixed(z, _RANDOM_FEATURES)]
    # The factor is a prior: most is linear.
    rest = 0.3 * np.hstack([np.hstack(bends).clip(0), z > basis["tops"], products(z, z)])
    return np.hstack([np.full((len(z), 1), 10.0), z, rest])


def residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y - x @ fitted_weights(x, y)


@dataclass
class Window:
    """Each is [row, ...], env by env and in time order."""

    obs: np.ndarray
    obs_next: np.ndarray
    act: np.ndarray
    reward: np.ndarray
    starts: np.ndarray
    """Whether a row does not go on from the one before it."""

    def trace(self, values: np.ndarray, decay: float) -> np.ndarray:
        """[row, column]: z_t = values_t + decay z_{t-1}, within each episode."""
        backwards = (torch.from_numpy(own[::-1].copy()) for own in (values, ~self.starts[:, None]))
        return gae(*backwards, decay, len(values)).numpy()[::-1]  # type: ignore[call-arg,arg-type]

    @functools.cached_property
    def fold(self) -> np.ndarray:
        """Half of the rows, for cross-validation. They come in long stretches, since neighbours are alike."""
        return np.arange(len(self.obs)) // _FOLD_ROWS % 2 == 0

    def held_out(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each half's `y`, as predicted by a fit to the other half."""
        predicted = np.empty_like(y)
        for part in (self.fold, ~self.fold):
            predicted[part] = x[part] @ fitted_weights(x[~part], y[~part])
        return predicted

    def controlled(self, outside: np.ndarray) -> np.ndarray:
        """Features that vary with the action or with the other fields, and their products with the `outside` ones."""
        z = standardized(self.obs).clip(-_CLIP, _CLIP)
        own = np.hstack([z[:, ~outside], standardized(self.act)])
        bends = np.hstack([own, _mixed(own, _RANDOM_FEATURES)]).clip(0)
        return np.hstack([own, 0.3 * bends, 0.3 * products(own, z[:, outside & z.any(0)])])
