"""Choosing GAE's lambda from the critic's own errors.

A high lambda corrects a poor critic with the rewards that really came, and takes in all their luck too. Luck shows as
TD errors that are large at most steps and say nothing about the next one. A poor critic's errors follow on each other,
and a rare reward's are large at few steps.
"""

import numpy as np

HIGH, LOW = 0.95, 0.3
_SIZES = (0.1, 0.3)
"""The typical error, in spreads of the values, at which luck begins to count and at which it is all."""
_CORRELATIONS = (0.1, 0.3)
_NEWEST_SHARE = 0.2
_NORMAL_MEDIAN = 0.6745


def luck_in(errors: np.ndarray, linked: np.ndarray, before: float) -> float:
    """From 0 to 1, as a running mean. `errors` are in time order, and in units of the values' spread."""
    errors, pairs = errors - np.median(errors), linked[:-1]
    if pairs.sum() < 2 or not errors.any():
        return before
    size = np.median(np.abs(errors)) / _NORMAL_MEDIAN
    centred = errors - errors.mean()
    correlation = (centred[:-1] * centred[1:])[pairs].mean() / centred.var()
    luck = np.interp(size, _SIZES, (0, 1)) * np.interp(abs(correlation), _CORRELATIONS, (1, 0))
    return before + _NEWEST_SHARE * (float(luck) - before)


def lambda_for(luck: float) -> float:
    """The horizon 1 / (1 - lambda) shrinks by the same factor with each share of luck."""
    return 1 - (1 - HIGH) * ((1 - LOW) / (1 - HIGH)) ** luck
