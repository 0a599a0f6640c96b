"""The `limits` setting: a bound on an episode's sum of each of some keys of `info`."""

import math
from collections.abc import Mapping
from typing import Any

from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Declaration, Shapes
from tianshou_ext.settings.literals import read_pairs

Limits = dict[str, float]
_ROUNDING = 1e-6
"""The share of a bound by which a sum of float32 costs that just meets it may exceed it."""


def total_of(key: str) -> str:
    """The name under which an episode's sum is logged."""
    return f"{key}:sum"


def _pairs(text: str) -> list[tuple[str, object]]:
    """Keys stay as they are typed, since they are the env's."""
    if text.lstrip().startswith("{"):
        return list(read_pairs(text).items())
    return [word.rpartition("=")[::2] for word in text.replace(",", " ").split() if word.lower() != "none"]


def _read(value: Any) -> Limits:
    if not isinstance(value, Mapping | str | None):
        raise UsageError(f'limits must be a dict of bounds by key of info, such as {{"breach": 1}}, not {value!r}.')
    limits: Limits = {}
    for key, bound in _pairs(value) if isinstance(value, str) else (value or {}).items():
        try:
            number = math.nan if isinstance(bound, bool) else float(bound)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            number = math.nan
        if not (isinstance(key, str) and key and math.isfinite(number)):
            raise UsageError(f"Each of limits is a key of info and a finite number, not {key!r} and {bound!r}.")
        if key in limits:
            raise UsageError(f"limits has {key!r} twice.")
        limits[key] = number
    return dict(sorted(limits.items()))


def limits_setting(help: str, shapes: Shapes) -> Any:
    return Declaration(help, shapes, form="KEY=BOUND ...", read=_read, store=dict).field({})


def is_over(cost: float, bound: float) -> bool:
    return cost > bound + _ROUNDING * abs(bound)


def excess(costs: Mapping[str, float], limits: Limits) -> float:
    """How far these mean costs are beyond the limits, in shares of the bounds. 0 if they keep them all."""
    return sum((costs[key] - bound) / (abs(bound) or 1) for key, bound in limits.items() if is_over(costs[key], bound))
