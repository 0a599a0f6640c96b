"""Adaptive lambda: choosing GAE's lambda from how noisy the TD errors are.

A high lambda corrects a poor critic with the observed rewards, and takes in their variance too. TD noise shows as
errors that are large at most steps and uncorrelated with the next one. A poor critic's errors are autocorrelated, and
a sparse reward's are large at few steps.

Where a step's TD error is all in its own reward, an action has no later effect. The later rewards are then only the
noise of later guesses, however small each is.
"""

import numpy as np

_MIN_LAMBDA = 0.3
_WITHOUT_NOISE = (0.95, 0.98)
_SIZES = (0.1, 0.3)
"""The typical error, in standard deviations of the values, at which it begins to count as noise, and counts fully."""
_CORRELATIONS = (0.1, 0.3)
_IMMEDIATE_SHARES = (0.35, 0.6)
"""The share of the errors' variance that is the step's own reward."""
_UNUSUAL_REWARDS = (0.02, 0.1)
"""The share of steps whose reward is not the usual one. Where few are, the critic may just not foresee them yet."""
_AVERAGING_RATE = 0.2
_NORMAL_MEDIAN = 0.6745


def td_noise_in(
    errors: np.ndarray, same_episode: np.ndarray, before: float, rewards: np.ndarray | None = None
) -> float:
    """The TD noise from 0 to 1, as a moving average. `errors` and `rewards` are [row], normalised, in time order."""
    errors = errors - np.median(errors)
    pairs = same_episode[:-1]
    if pairs.sum() < 2 or not errors.any():
        return before
    size = np.median(np.abs(errors)) / _NORMAL_MEDIAN
    centred = errors - errors.mean()
    correlation = (centred[:-1] * centred[1:])[pairs].mean() / centred.var()
    td_noise = max(
        float(np.interp(size, _SIZES, (0, 1))),
        0 if rewards is None else _immediate_noise(errors[same_episode], rewards[same_episode]),
    )
    return before + _AVERAGING_RATE * (td_noise * float(np.interp(abs(correlation), _CORRELATIONS, (1, 0))) - before)


def _immediate_noise(errors: np.ndarray, rewards: np.ndarray) -> float:
    unusual = np.mean(rewards != np.median(rewards))
    share = np.mean((errors - errors.mean()) * rewards) / (errors.var() or np.inf)
    return float(np.interp(share, _IMMEDIATE_SHARES, (0, 1)) * np.interp(unusual, _UNUSUAL_REWARDS, (0, 1)))


def lambda_for(td_noise: float, gamma: float) -> float:
    """The horizon 1 / (1 - lambda) is a fifth of gamma's, within limits. TD noise shrinks it geometrically."""
    high = _WITHOUT_NOISE[0] if gamma <= 0.99 else min(1 - 5 * (1 - gamma), _WITHOUT_NOISE[1])
    return 1 - (1 - high) * ((1 - _MIN_LAMBDA) / (1 - high)) ** td_noise
