"""The one reduction that every loss and statistic goes through."""

from torch import Tensor


def mean_weights(valid: Tensor, dim: int | None = None) -> Tensor:
    """valid / sum(valid) along `dim`: weights that average over the valid elements. All 0 where none is valid."""
    return valid / valid.sum(dim, keepdim=True).clamp(min=1)


def weighted_mean(values: Tensor, weights: Tensor, dim: int | None = None) -> Tensor:
    """sum(values weights) along `dim`, for `mean_weights` that may have been multiplied by importance weights."""
    return (values * weights).sum(dim)


def spread_of(values: Tensor, weight: Tensor) -> Tensor:
    """Scalar, detached: sqrt(sum(weight (values - mean)^2)), the standard deviation of the valid elements."""
    values = values.detach()
    return weighted_mean((values - weighted_mean(values, weight)).square(), weight).sqrt()
