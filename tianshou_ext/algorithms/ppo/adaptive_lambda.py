"""Choosing GAE's lambda from the critic's own errors.

A high lambda corrects a poor critic with the rewards that really came, and takes in all their luck too. Luck shows as
TD errors that are large at most steps and say nothing about the next one. A poor critic's errors follow on each other,
and a rare reward's are large at few steps.

Where a step's surprise is all in its own reward, an action has no later effect. The rewards to come are then only the
luck of later guesses, however small each is.
"""

import numpy as np

_LOWEST = 0.3
_WITHOUT_NOISE = (0.95, 0.98)
_SIZES = (0.1, 0.3)
"""The typical error, in spreads of the values, at which luck begins to count and at which it is all."""
_CORRELATIONS = (0.1, 0.3)
_AT_ONCE = (0.35, 0.6)
"""The share of the errors' variance that is the step's own reward."""
_UNUSUAL_REWARDS = (0.02, 0.1)
"""The share of steps whose reward is not the usual one. Where few are, the critic may just not foresee them yet."""
_NEWEST_SHARE = 0.2
_NORMAL_MEDIAN = 0.6745


def td_noise_in(
    errors: np.ndarray, same_episode: np.ndarray, before: float, rewards: np.ndarray | None = None
) -> float:
    """From 0 to 1, as a running mean. `errors` and `rewards` are in time order, and in units of the values' spread."""
    errors = errors - np.median(errors)
    pairs = same_episode[:-1]
    if pairs.sum() < 2 or not errors.any():
        return before
    size = np.median(np.abs(errors)) / _NORMAL_MEDIAN
    centred = errors - errors.mean()
    correlation = (centred[:-1] * centred[1:])[pairs].mean() / centred.var()
    td_noise = max(
        float(np.interp(size, _SIZES, (0, 1))),
        0 if rewards is None else _at_once(errors[same_episode], rewards[same_episode]),
    )
    return before + _NEWEST_SHARE * (td_noise * float(np.interp(abs(correlation), _CORRELATIONS, (1, 0))) - before)


def _at_once(errors: np.ndarray, rewards: np.ndarray) -> float:
    unusual = np.mean(rewards != np.median(rewards))
    share = np.mean((errors - errors.mean()) * rewards) / (errors.var() or np.inf)
    return float(np.interp(share, _AT_ONCE, (0, 1)) * np.interp(unusual, _UNUSUAL_REWARDS, (0, 1)))


def lambda_for(td_noise: float, gamma: float) -> float:
    """The horizon 1 / (1 - lambda) is a fifth of gamma's, within limits. Luck shrinks it geometrically."""
    high = _WITHOUT_NOISE[0] if gamma <= 0.99 else min(1 - 5 * (1 - gamma), _WITHOUT_NOISE[1])
    return 1 - (1 - high) * ((1 - _LOWEST) / (1 - high)) ** td_noise
