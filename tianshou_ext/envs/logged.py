"""The values in `info` that are logged for an episode: at its last step, or summed up over all its steps."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import gymnasium as gym
import numpy as np

from tianshou_ext.envs.results import checked_reset, checked_step, scalars
from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.infos import Column, InfoColumns
from tianshou_ext.tree import Info, Raw, to_array

UNASKED = ("is_success", "success")
"""Logged wherever an env gives them. An episode that ends without one has failed."""
_WAYS = ("sum", "mean", "min", "max")


def summed_up(keys: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Those of the form KEY:sum, each with its two parts."""
    parts = {key: key.rpartition(":") for key in keys}
    return {key: (name, way) for key, (name, _, way) in parts.items() if name and way in _WAYS}


def number(value: Raw, key: str) -> float:
    return scalars([value], np.float64, f"info[{key!r}]").item()


class Totals:
    """Of one episode so far. Steps that lack a key are left out."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.wanted = summed_up(keys)
        self.names = {name for name, _ in self.wanted.values()}
        self.reset()

    def reset(self) -> None:
        self._seen: dict[str, tuple[float, int, float, float]] = {}

    def added_to(self, info: Mapping[str, Raw], counts: bool = True) -> Info:
        """`info`, with the totals. A key that it has as written wins."""
        if counts:
            for name in self.names & info.keys():
                if not math.isfinite(value := number(info[name], name)):
                    raise _not_finite(name, info[name])
                total, count, least, most = self._seen.get(name, (0.0, 0, value, value))
                self._seen[name] = total + value, count + 1, min(least, value), max(most, value)
        ways = {name: (total, total / count, *ends) for name, (total, count, *ends) in self._seen.items()}
        return {key: ways[name][_WAYS.index(way)] for key, (name, way) in self.wanted.items() if name in ways} | {
            **info
        }


class VectorTotals:
    """`Totals` of all the envs of a vector at once."""

    _EMPTY = np.array([0.0, 0.0, np.inf, -np.inf])[:, None]

    def __init__(self, keys: Sequence[str], count: int) -> None:
        self.wanted = summed_up(keys)
        self._seen = {name: self._EMPTY.repeat(count, 1) for name, _ in self.wanted.values()}
        self.names = set(self._seen)

    def reset(self, envs: np.ndarray | slice = slice(None)) -> None:
        for seen in self._seen.values():
            seen[:, envs] = self._EMPTY

    def added_to(self, infos: InfoColumns, counts: np.ndarray) -> InfoColumns:
        for name in self.names & infos.columns.keys():
            envs = infos.columns[name].given & counts
            values = scalars(cast(Sequence, infos.columns[name].values[envs]), np.float64, f"info[{name!r}]")
            if not np.isfinite(values).all():
                raise _not_finite(name, values[~np.isfinite(values)][0])
            total, count, least, most = self._seen[name][:, envs]
            self._seen[name][:, envs] = total + values, count + 1, np.minimum(least, values), np.maximum(most, values)
        totals = {}
        for key, (name, way) in self.wanted.items():
            total, count, *ends = self._seen[name].copy()
            totals[key] = Column((total, total / count.clip(1), *ends)[_WAYS.index(way)], count > 0)
        return InfoColumns(infos.count, totals) | infos


def _not_finite(name: str, value: Raw) -> UsageError:
    return UsageError(f"info[{name!r}] is to be summed up over the episode, but it is {value}.")


class WithTotals(gym.Wrapper):
    def __init__(self, env: gym.Env, keys: Sequence[str], unless: str) -> None:
        """Steps whose `info` has the key `unless` are not the agent's."""
        super().__init__(env)
        self._totals = Totals(keys)
        self._unless = unless

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        self._totals.reset()
        return checked_reset(self.env.reset(seed=seed, options=options))

    def step(self, action: Raw) -> Raw:
        *rest, info = checked_step(self.env.step(action))
        return *rest, self._totals.added_to(info, self._unless not in info)


def last_values(info: Info, keys: Sequence[str], cut: bool = False) -> dict[str, float]:
    """What is logged of an episode's last `info`. NaN stands for a value that a `cut` episode has not reached yet.

    The sum of a key that no step gave is 0, and its mean, least and most are NaN.
    """
    values = {}
    totals = summed_up(keys)
    for key in keys:
        if key in info:
            values[key] = number(info[key], key)
            if not math.isfinite(values[key]):
                raise UsageError(f"info[{key!r}] is to be logged, but at an episode's last step it is {info[key]}.")
        elif key in UNASKED or (key in totals and totals[key][1] == "sum"):
            values[key] = 0.0
        elif cut or key in totals:
            values[key] = math.nan
        else:
            raise UsageError(
                f"info[{key!r}] is to be logged, but an episode's last step did not give it. For a value that "
                f"comes at other steps, log {key}:sum, :mean, :min or :max."
            )
    return values | {key: number(info[key], key) for key in UNASKED if is_number(info.get(key))}


def is_number(value: Raw) -> bool:
    """In any form with one element."""
    try:
        array = to_array(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return array.size == 1 and array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
