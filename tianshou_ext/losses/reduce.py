"""The one reduction that every loss and statistic goes through."""

import numpy as np
from torch import Tensor


def mean_weights(valid: np.ndarray, axis: int | None = None) -> np.ndarray:
    """valid / sum(valid) along `axis`: weights that average over the valid elements. All 0 where none is valid."""
    return (valid / np.maximum(valid.sum(axis, keepdims=True), 1)).astype(np.float32)


def weighted_mean(values: Tensor, weights: Tensor, dim: int | None = None) -> Tensor:
    """sum(values weights) along `dim`, for `mean_weights` that may have been multiplied by importance weights."""
    return (values * weights).sum(dim)


def spread_of(values: Tensor, weight: Tensor) -> Tensor:
    """Scalar, detached: sqrt(sum(weight (values - mean)^2)), the standard deviation of the valid elements."""
    values = values.detach()
    return weighted_mean((values - weighted_mean(values, weight)).square(), weight).sqrt()
