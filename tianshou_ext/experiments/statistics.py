"""Summaries over seeds (Agarwal et al. 2021)."""

from collections.abc import Callable

import numpy as np
from scipy import stats


def interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    return stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(values: np.ndarray, statistic: Callable[..., object]) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of `statistic` over the first axis. NaN for a single seed."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan), np.full(values.shape[1:], np.nan)
    rng = np.random.default_rng(0)
    result = stats.bootstrap((values,), statistic, n_resamples=2000, batch=200, method="percentile", rng=rng)
    return result.confidence_interval.low, result.confidence_interval.high
