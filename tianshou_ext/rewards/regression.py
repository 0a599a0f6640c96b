"""A buffer's steps as rows of numbers, and ridge regression on them."""

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.replay.rows import Rows
from tianshou_ext.spaces.masks import mask_size, network_space
from tianshou_ext.spaces.structured import option_counts
from tianshou_ext.tree import leaves, tree_map

MOST_FIELDS = 256
_PENALTIES = np.logspace(-9, 1, 21)


class StepFields:
    """In float64, with every choice as a one-hot vector."""

    def __init__(self, observation_space: Space, action_space: Space, most_action_fields: int) -> None:
        """More action fields than that are projected on random directions, since a fit takes their cube."""
        self._spaces = network_space(observation_space, action_space)
        self._mask_size = mask_size(action_space)
        self._choices = [] if isinstance(action_space, spaces.Box) else option_counts(action_space)
        self._most = most_action_fields
        self._projection: np.ndarray | None = None

    def observed(self, rows: Rows, key: str, index: np.ndarray) -> np.ndarray:
        """[row, field], of `obs` or `obs_next`."""

        def flat(space: Space, values: np.ndarray) -> np.ndarray:
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                return _one_hot((values - space.start).reshape(len(index), -1), option_counts(space))
            return values.reshape(len(index), -1).astype(np.float64)

        return np.hstack(leaves(tree_map(flat, self._spaces, rows.seen(key, index, self._mask_size))))

    def actions(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        act = rows.columns["act"][index].reshape(len(index), -1)
        act = _one_hot(act, self._choices) if self._choices else act.clip(-1, 1).astype(np.float64)
        if act.shape[1] <= self._most:
            return act
        if self._projection is None:
            self._projection = np.random.default_rng(1).standard_normal((act.shape[1], self._most))
            self._projection[:, 0] = np.linspace(-1, 1, act.shape[1])  # Many options are often levels of one amount.
        return act @ self._projection


def _one_hot(indices: np.ndarray, counts: list[int]) -> np.ndarray:
    return np.hstack([indices[:, i, None] == np.arange(count) for i, count in enumerate(counts)]).astype(np.float64)


def ridge(xx: np.ndarray, xy: np.ndarray, yy: np.ndarray, count: int) -> np.ndarray:
    """w = (X'X + penalty I)^-1 X'y, for `count` examples. Generalised cross-validation picks the penalty."""
    eigenvalues, eigenvectors = np.linalg.eigh(xx)
    eigenvalues = eigenvalues.clip(0)[:, None]
    projected = eigenvectors.T @ xy
    penalties = (_PENALTIES * eigenvalues.mean())[:, None, None]
    errors = yy - (projected**2 * (eigenvalues + 2 * penalties) / (eigenvalues + penalties) ** 2).sum(1)
    # The factor is above 1, as is usual against overfitting.
    residual_dof = count - 1.4 * (eigenvalues / (eigenvalues + penalties)).sum(1)
    best = np.where(residual_dof > 0, errors.clip(0) / residual_dof**2, np.inf).argmin(0)
    return eigenvectors @ (projected / (eigenvalues + penalties[best, 0, 0]))


def fitted_weights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`ridge`, from [row, feature] and [row, target]."""
    return ridge(x.T @ x, x.T @ y, np.square(y).sum(0), len(x))
