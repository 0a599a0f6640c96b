"""Intervals that hold the truth as often as they claim. test/judging/test_intervals.py checks that by simulation."""

import numpy as np
import scipy

from tianshou_ext.store.verdict_file import Difference

_FEWEST_DISTINCT = 3
_SKEW_MARGIN = 3.0
"""A small sample shows only a part of the skew that it comes from."""


def mean_interval(values: np.ndarray, confidence: float = 0.95) -> tuple[float, float]:
    """Of the mean. NaN for a single value.

    Values of two levels get the exact binomial interval (Clopper and Pearson 1934). Values that are all equal do not
    show what else could have come, so theirs has no width.
    """
    levels = np.unique(values)
    count = len(values)
    if count < 2 or np.isnan(levels).any():
        return np.nan, np.nan
    if len(levels) != 2 or count < 5:
        band = mean_band(np.asarray(values, np.float64), confidence)
        return float(band[0]), float(band[1])
    hits = int((values == levels[1]).sum())
    tail = (1 - confidence) / 2
    low = scipy.special.betaincinv(hits, count - hits + 1, tail)
    high = scipy.special.betaincinv(hits + 1, count - hits, 1 - tail)
    return float(levels[0] + low * np.ptp(levels)), float(levels[0] + high * np.ptp(levels))


def paired(
    ours: np.ndarray,
    theirs: np.ndarray,
    repeated: bool,
    confidence: float = 0.95,
    cluster: int = 1,
    distinct: float = 1.0,
) -> Difference:
    """The mean of `ours` less `theirs`, episode by episode. One that is `repeated` gives no interval.

    Each `cluster` of episodes counts as one. Where only the share `distinct` of their data is not a repeat, a win
    counts as if there were so many fewer. A loss on that data stands.
    """
    gaps = ours - theirs
    mean = float(gaps.mean()) if len(gaps) else np.nan
    gaps = gaps[: len(gaps) // cluster * cluster].reshape(-1, cluster).mean(1)
    if repeated or len(gaps) < 2:
        return Difference(mean, np.nan, np.nan)
    if np.ptp(gaps) <= 1e-9 * abs(mean):  # A sign test: the other may win by as much, in episodes that did not come.
        least = mean * (2 * ((1 - confidence) / 2) ** (1 / len(gaps)) - 1)
        low = min(mean, least)
        high = max(mean, least)
    else:  # The binomial interval of gaps that are 0 or 1 lies above 0, as if the other could never win an episode.
        ends = np.array([mean_interval(gaps, confidence), mean_band(gaps, confidence)])
        low = float(ends.min())
        high = float(ends.max())
    if distinct < 1 and mean > 0:
        if (worth := distinct * len(gaps)) < _FEWEST_DISTINCT:
            return Difference(mean, np.nan, np.nan)
        t, usual = scipy.special.stdtrit([worth - 1, len(gaps) - 1], (1 + confidence) / 2)
        stretch = float(t / usual * ((len(gaps) - 1) / (worth - 1)) ** 0.5)
        low = mean + stretch * (low - mean)
        high = mean + stretch * (high - mean)
    return Difference(mean, low, high)


def mean_band(values: np.ndarray, confidence: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
    """Student's t over the first axis, widened on the side of the longer tail (after Johnson 1978)."""
    count = len(values)
    mean = values.mean(0)
    if count < 2:
        return mean * np.nan, mean * np.nan
    spread = values.std(0, ddof=1)
    t = scipy.special.stdtrit(count - 1, (1 + confidence) / 2)
    skew = (((values - mean) / np.where(spread > 0, spread, 1)) ** 3).mean(0)
    z = scipy.special.ndtri((1 + confidence) / 2)
    reach = _SKEW_MARGIN * skew * (2 * z**2 + 1) / (6 * count**0.5) * t / z
    error = spread / count**0.5
    return mean - (t + np.maximum(-reach, 0)) * error, mean + (t + np.maximum(reach, 0)) * error


def interquartile_mean(values: np.ndarray) -> float:
    """The mean of the middle half (Agarwal et al. 2021). Of up to three values, it is the mean."""
    cut = len(values) // 4
    return float(np.sort(values)[cut : len(values) - cut].mean())


def interquartile_interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% interval of a trimmed mean, from the winsorised variance (Tukey and McLaughlin 1963)."""
    count = len(values)
    cut = len(values) // 4
    if not cut:
        low, high = mean_band(values) if count else (np.nan, np.nan)
        return float(low), float(high)
    ordered = np.sort(values)
    kept = count - 2 * cut
    squares = ordered.clip(ordered[cut], ordered[-cut - 1]).var() * count
    half = scipy.special.stdtrit(kept - 1, 0.975) * (squares / (kept * (kept - 1))) ** 0.5
    if count < 12:  # With so few seeds that is a little narrow, so the plain interval's width is the least.
        half = max(half, scipy.special.stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5)
    return interquartile_mean(values) - half, interquartile_mean(values) + half
