"""From a table to `Logs`: putting its rows in order, and finding where episodes and gaps are."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from gymnasium.spaces import Dict

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.logs import cells
from tianshou_ext.logs.files import table_of
from tianshou_ext.logs.record import Logs

MOST_COLUMNS = 1000
_LONGEST_EPISODE = 1000
_USUAL_PIECE = 200
"""Longer episodes, and a record with none, are cut into pieces of so many steps."""


def read_logs(
    source: object,
    *,
    observations: Sequence[str],
    actions: Sequence[str],
    reward: str,
    episode: str | None = None,
    time: str | None = None,
    end: str | None = None,
    costs: Sequence[str] = (),
    spaces: Mapping[str, object] | None = None,
    episode_length: int | None = None,
    decimal: str | None = None,
) -> Logs:
    """Logs from a CSV file, a Parquet file or a DataFrame. A row holds what was seen, then done, and what that earned.

    `episode` names a column that tells episodes apart, `time` one that orders the rows and shows gaps, and `end` one
    that is true in an episode's last row. `costs` are for `limits`. `spaces` gives a column `(low, high)` or a list of
    choices, in place of what its values suggest. A long record is cut into episodes of `episode_length` rows.
    `decimal` is a CSV file's decimal mark. With it, the other of "." and "," may separate thousands.
    """
    seen, taken, costs = (_names(own) for own in (observations, actions, costs))
    reward = str(reward or "").strip()
    episode, time, end = (own if own is None else str(own).strip() for own in (episode, time, end))
    spaces = dict(spaces or {})
    _check_roles(seen, taken, reward, costs, spaces)
    if decimal not in (None, ".", ","):
        raise UsageError(f'decimal must be "." or ",", not {decimal!r}.')
    if episode_length is not None and not (isinstance(episode_length, int) and episode_length > 1):
        raise UsageError(f"episode_length must be a whole number of at least 2, not {episode_length!r}.")
    measured = [*seen, *taken, reward, *costs]
    names = list(dict.fromkeys([*measured, *(own for own in (episode, time, end) if own)]))
    texts = [own for own in (episode, time) if own and own not in measured]
    texts += [name for name, own in spaces.items() if isinstance(own, list) and any(isinstance(x, str) for x in own)]
    table = table_of(source, names, texts, decimal)
    filled = np.flatnonzero(table.notna().any(axis=1))
    if not len(filled):
        raise UsageError("The logs have no rows.")
    table = table.iloc[filled[0] : filled[-1] + 1]
    read = {name: cells.values_and_space(table[name], name in taken, spaces.get(name)) for name in (*seen, *taken)}
    values = np.column_stack([*(own for own, _ in read.values()), *(cells.numbers(table[x]) for x in (reward, *costs))])
    order = _ordered(table, episode, time, decimal)
    ends = np.zeros(len(table)) if end is None else np.nan_to_num(cells.numbers(table[end]))
    if end is not None:
        cells.refuse(table[end], ~np.isin(ends, (0, 1)), "which is neither true nor false.")
    values = values[order.rows]
    complete = ~np.isnan(values).any(1)
    course = _course(order, ends[order.rows] != 0, bool(episode or end), end is not None, episode_length)
    goes_on = course.goes_on & complete & np.r_[complete[1:], False]
    if not goes_on.any():
        raise UsageError("No two complete rows of the logs follow each other in one episode. Check episode and time.")
    parts = np.split(values[complete], np.cumsum([len(seen), len(taken), 1]), axis=1)
    return Logs(
        Dict([(name, read[name][1]) for name in seen]),
        Dict([(name, read[name][1]) for name in taken]),
        reward,
        costs,
        observations=parts[0],
        actions=parts[1],
        rewards=parts[2][:, 0],
        costs=parts[3],
        episode=course.episode[complete],
        step=course.step[complete],
        goes_on=goes_on[complete],
        terminated=course.terminated[complete],
        episode_length=course.length,
        gaps=course.gaps,
        incomplete_rows=len(table) - int(complete.sum()),
    )


def _names(given: Sequence[str]) -> list[str]:
    return [str(name).strip() for name in ([given] if isinstance(given, str) else given)]


def _check_roles(seen: list[str], taken: list[str], reward: object, costs: list[str], spaces: Mapping) -> None:
    if not (seen and taken and reward):
        raise UsageError("Name at least one column for each of observations, actions and reward.")
    if len(seen) + len(taken) + len(costs) > MOST_COLUMNS:
        raise UsageError(f"Logs may have up to {MOST_COLUMNS:,} columns of observations, actions and costs.")
    for names in ([*seen, *taken, reward], costs):
        if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise UsageError(f"The column {twice[0]!r} is named twice. An observation is known before the action.")
    for name in spaces.keys() - {*seen, *taken}:
        raise unknown("column of observations or actions", name, [*seen, *taken])


class _Order(NamedTuple):
    rows: np.ndarray
    """The table's, by episode and then by time. Those that lack either are left out."""
    begins: np.ndarray
    """Whether a row is the first under its name of an episode."""
    elapsed: np.ndarray
    """Since the row before, in usual steps."""

    @property
    def is_gap(self) -> np.ndarray:
        return ~self.begins & (np.abs(self.elapsed - 1) >= 0.5)


def _ordered(table: pd.DataFrame, episode: str | None, time: str | None, decimal: str | None) -> _Order:
    names = np.zeros(len(table), int) if episode is None else pd.factorize(cells.texts(table[episode]))[0]
    if time is None:
        order = _by(names, np.arange(len(table), dtype=float))
        returns = np.r_[False, np.diff(np.cumsum(names >= 0)[order.rows]) > 1] & ~order.begins
        if episode is not None:
            why = "after rows of other episodes. Name the column of the time, or give each episode its own name."
            cells.refuse(table[episode].iloc[order.rows], returns, why)
        return order._replace(elapsed=np.diff(order.rows, prepend=-1.0))
    orders = [_by(names, own) for own in cells.readings_of_time(table[time], decimal)]
    order = min(orders, key=lambda own: own.is_gap.sum())  # With day and month swapped, each new day is a gap.
    why = "as an earlier row has. Name the column of the episode, or if clocks were set back, give times in UTC."
    cells.refuse(table[time].iloc[order.rows], ~order.begins & (order.elapsed == 0), why)
    return order


def _by(names: np.ndarray, times: np.ndarray) -> _Order:
    known = np.flatnonzero((names >= 0) & ~np.isnan(times))
    began = pd.Series(times[known]).groupby(names[known]).transform("min").to_numpy()
    rows = known[np.lexsort((times[known], names[known], began))]
    begins = np.diff(names[rows], prepend=-1) != 0
    elapsed = np.diff(times[rows], prepend=0.0)
    within = elapsed[~begins & (elapsed > 0)]
    return _Order(rows, begins, elapsed / (np.quantile(within, 0.5, method="lower") if len(within) else 1))


class _Course(NamedTuple):
    episode: np.ndarray
    step: np.ndarray
    goes_on: np.ndarray
    terminated: np.ndarray
    length: int
    gaps: int


def _course(order: _Order, ends: np.ndarray, has_episodes: bool, has_ends: bool, length: int | None) -> _Course:
    """An episode that stops before the longest does has ended, unless a column of ends says otherwise."""
    begins = order.begins | np.r_[False, ends[:-1]]
    is_gap = order.is_gap & ~begins
    clock = np.cumsum(np.where(begins, 1, order.elapsed.round().clip(1)).astype(np.int64))
    step = clock - np.maximum.accumulate(np.where(begins, clock, 0))
    longest = int(step.max(initial=0)) + 1
    length = min(length or (longest if has_episodes and longest <= _LONGEST_EPISODE else _USUAL_PIECE), longest)
    is_last = np.r_[begins[1:], True]
    if not has_ends:
        ends = is_last & (longest <= length) & (np.arange(len(step)) < len(step) - 1)
    new = begins | (np.diff(step // length, prepend=0) != 0)
    goes_on = np.r_[~(new | is_gap)[1:], False]
    return _Course(np.cumsum(new) - 1, step % length, goes_on, ends & (step + 1 < longest), length, int(is_gap.sum()))
