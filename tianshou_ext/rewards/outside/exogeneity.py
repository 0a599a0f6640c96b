"""Which observation fields no action moves: the exogenous ones (Trimponias and Dietterich 2023).

Exploration is a randomised experiment. An action's innovation is the part of it that the observation does not predict,
and a field is moved if its own innovation depends on that, at once or later. It is also moved if it follows a field
that is. Every doubt counts against a field, since leaving one out only leaves some noise in.
"""

import numpy as np

from tianshou_ext.rewards.outside.window import Window, basis_for, features, products, residuals, standardized
from tianshou_ext.tree import State

_LEAST_EXPLORATION = 0.05
"""The share of the actions' variance that must be innovation, or the window shows nothing."""
_DECAYS = (0.0, 0.6, 0.9, 0.98)
_BLOCK = 16
_SIGNIFICANT = 5.0
"""In standard errors. It is high, since there are hundreds of tests."""
_FOLLOWS = 0.1
"""The share of a field's innovation that the action and the moved fields may predict."""
_EXACT = 1e-3
"""The share of a field's changes that is left unexplained in a clock."""
_FEWEST_CHANGES = 30
"""A field that seldom changes, as when a door opens, gives a test no power."""


def first_evidence() -> State:
    return {"moved": None, "scores": 0.0, "windows": 0}


def exogenous(window: Window, evidence: State) -> np.ndarray | None:
    """[field], or None if the policy hardly explored. `evidence` adds up over windows, so weak effects show in time."""
    everything = np.ones(window.obs.shape[1], bool)
    act = standardized(np.hstack([window.act, np.abs(window.act - np.median(window.act, 0))]))
    innovation = residuals(features(window.obs, basis_for(window.obs, everything)), act)
    if innovation.var(0)[: window.act.shape[1]].sum() <= _LEAST_EXPLORATION * window.act.shape[1]:
        return None
    traces = [window.trace(innovation, decay) for decay in _DECAYS]
    instruments = np.hstack([*traces, products(innovation, standardized(window.obs))])
    # The second term keeps the rounding errors of a steady clock from counting as changes.
    change = window.obs_next - window.obs
    change = standardized(change) * (change.std(0) > 1e-5 * np.abs(change.mean(0)))
    moved = ~everything if evidence["moved"] is None else evidence["moved"]
    outside = ~moved & (window.obs_next != window.obs).any(0)  # A better policy may yet move one that stood still.
    scores = np.zeros((2, len(outside), instruments.shape[1]))
    while outside.any():
        x = features(window.obs, basis_for(window.obs, outside))
        unexplained = residuals(x, change * outside)
        tested = outside & (unexplained.var(0) > _EXACT)
        if not tested.any():
            break
        unexplained = unexplained[:, tested]
        scores[:, tested] = [_t_values(own, instruments) for own in (unexplained, standardized(np.abs(unexplained)))]
        total = np.abs(evidence["scores"] + scores)[:, tested] / (evidence["windows"] + 1) ** 0.5
        predicted = window.held_out(residuals(x, window.controlled(outside)), unexplained)
        follows = (unexplained - predicted).var(0) < (1 - _FOLLOWS) * unexplained.var(0)
        found = follows | (total.max((0, 2)) > _SIGNIFICANT)
        rare = np.square(unexplained).sum(0) ** 2 < _FEWEST_CHANGES * (unexplained**4).sum(0)
        if not (found | rare).any():
            break
        moved[tested] = found
        outside[tested] = ~(found | rare)
    evidence |= {"moved": moved, "scores": evidence["scores"] + scores, "windows": evidence["windows"] + 1}
    return outside


def _t_values(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """[left column, right column]: the mean product over its standard error, from blocks of consecutive rows."""
    blocks = len(left) // _BLOCK
    left, right = (own[: blocks * _BLOCK].reshape(blocks, _BLOCK, -1).astype(np.float32) for own in (left, right))
    sums = left.transpose(0, 2, 1) @ right
    return sums.mean(0) * blocks**0.5 / np.maximum(sums.std(0), 1e-6)
