"""Telling a field that replays a record, such as last year's prices, from one that the env draws afresh.

Both may repeat values exactly. A record has many, they follow no formula, and they recur more than chance explains. So
grids and counts, clocks, and daily profiles are no records.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_FEW_VALUES = 100
_DAILY_PROFILE = 300
"""A day has 96 quarters of an hour, and 288 times five minutes."""
_RUN = 8
"""So many values in a row identify a place in a record, even if each is rounded."""
_RECURS = 0.3
_SMOOTH = 0.2
_ON_A_LATTICE = 0.25
_MIXERS = np.random.default_rng(0).integers(2**62, size=_RUN)


def replays(known: np.ndarray, episodes: Sequence[np.ndarray], has_chance: bool = True) -> bool:
    """Whether one field's values in `episodes` come from a record of which `known` is a part."""
    known, *episodes = _as_float32([known, *episodes])
    known = _changes(known)
    met = _changes(np.concatenate(episodes))
    values, counts = np.unique(known, return_counts=True)
    if len(values) <= _FEW_VALUES or len(met) < _RUN or np.isin(np.unique(met), values).mean() < _RECURS:
        return False
    if _is_smooth(known) or (len(values) <= _DAILY_PROFILE and _is_profile(episodes, has_chance)):
        return False
    # Unlike the ratio of two counts, which is often 1 or 1/2.
    drawn_evenly = (np.quantile(counts, [0.9, 0.99]) <= 3 * np.median(counts) + np.array([1, 3])).all()
    if drawn_evenly and not _on_a_lattice(values):
        return True
    seen = _keys(sliding_window_view(values.searchsorted(known), _RUN))
    runs = _runs_of_ranks(met, values)
    # With its changes in the opposite order, a run is as likely by chance, but is not in the record.
    control = runs[:, :1] + runs[:, -1:] - runs[:, ::-1]
    return bool(np.isin(_keys(runs), seen).mean() - np.isin(_keys(control), seen).mean() >= _RECURS)


def distinct_rows(episodes: Sequence[np.ndarray]) -> float:
    """What these episodes from a record are worth, as a share of as many that do not overlap (Kish 1965).

    That is 1 over the mean number of episodes in which a step's data occurs.
    """
    parts = [part for part in map(_changes, _as_float32(episodes)) if len(part)]
    length = min(_RUN // 2, *map(len, parts))
    keys = np.concatenate([sliding_window_view(part.view(np.int32), length) for part in parts]) @ _MIXERS[:length]
    counts = np.unique(keys, return_counts=True)[1]
    repeats = np.square(counts).sum() / len(keys) - 1
    return 1 / (1 + repeats * sum(map(len, parts)) / len(keys))  # Runs miss the overlap at an episode's ends.


def _as_float32(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Less an offset, where that would take the digits which tell the values apart."""
    every = np.concatenate(parts)
    every = every[~np.isnan(every)]
    offset = 0 if (every.astype(np.float32) == every).all() else every[0]
    return [(part - offset).astype(np.float32) for part in parts]


def _changes(series: np.ndarray) -> np.ndarray:
    series = series[~np.isnan(series)]
    return series[np.diff(series, prepend=np.nan) != 0]


def _keys(runs: np.ndarray) -> np.ndarray:
    return runs @ _MIXERS


def _runs_of_ranks(series: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A value that is not among `values` gets a rank that no other has."""
    ranks = np.where(np.isin(series, values), values.searchsorted(series), -(len(values) + np.arange(len(series))) * 7)
    return sliding_window_view(ranks, _RUN)


def _is_smooth(series: np.ndarray) -> bool:
    """As a clock is, or its sine. Medians leave out the jumps between episodes."""
    wide = series.astype(np.float64)
    rounding = 8 * np.median(np.spacing(np.abs(series)))
    return bool(np.median(np.abs(np.diff(wide, 4))) <= _SMOOTH * np.median(np.abs(np.diff(wide))) + rounding)


def _is_profile(episodes: Sequence[np.ndarray], has_chance: bool) -> bool:
    """It comes round again within an episode, or is the same in episodes that otherwise differ."""
    shortest = min(map(len, episodes))
    longest = _changes(max(episodes, key=len))
    if has_chance and all(np.array_equal(own[:shortest], episodes[0][:shortest]) for own in episodes):
        return True
    if len(longest) < _RUN:
        return False
    keys = _keys(sliding_window_view(longest.view(np.int32), _RUN))
    return len(np.unique(keys)) < len(keys)


def _on_a_lattice(values: np.ndarray) -> bool:
    """Whether neighbouring gaps are multiples of each other, as between rounded values, or their logarithms."""
    gaps = np.diff(values.astype(np.float64))
    gaps = gaps[gaps > 4 * np.spacing(np.abs(values[1:]))]
    if len(gaps) < _FEW_VALUES:
        return True
    ratios = np.maximum(gaps[1:] / gaps[:-1], gaps[:-1] / gaps[1:])
    return bool((np.abs(ratios - ratios.round()) < 0.04).mean() > _ON_A_LATTICE)
