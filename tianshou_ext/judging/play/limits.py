"""A run's limits, as the judges see them: who keeps them."""

from collections.abc import Mapping

import numpy as np

from tianshou_ext.inference.evaluation import Evaluation, costs_of
from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.judging.play.words import number, with_interval
from tianshou_ext.settings.limits import Limits, is_over
from tianshou_ext.store.verdict_file import Difference

Costs = dict[str, Difference]
"""By key, an episode's mean sum and its interval."""
_SLACK = 0.1
"""The share of a bound by which a cost's interval may reach across it."""


def mean_costs(result: Evaluation, limits: Limits, repeats: bool = False) -> Costs:
    """An episode that `repeats` is one observation, and gives no interval."""
    costs = {}
    for key, own in costs_of(result, limits).items():
        low, high = (np.nan, np.nan) if repeats else mean_interval(own)
        floor = 0.0 if own.min() >= 0 else -np.inf  # So that one breach of a bound of 0 is plain.
        costs[key] = Difference(float(own.mean()), float(np.maximum(low, floor)), high)
    return costs


def broken(costs: Mapping[str, Difference], limits: Limits) -> list[str]:
    return [key for key, cost in costs.items() if is_over(cost.mean, limits[key])]


def costs_in_words(costs: Mapping[str, Difference], limits: Limits) -> str:
    return "; ".join(
        f"{key} is {with_interval(*costs[key])} an episode, {'over' if is_over(costs[key].mean, bound) else 'within'} "
        f"the limit of {number(bound)}"
        for key, bound in limits.items()
    )


def is_unclear(costs: Mapping[str, Difference], limits: Limits) -> bool:
    """Whether the episodes leave open if the limits hold: no cost is plainly over, and some may be on either side."""
    beyond = broken(costs, limits)
    over = [key in beyond and costs[key].low >= bound - _SLACK * abs(bound) for key, bound in limits.items()]
    within = [key not in beyond and costs[key].high <= bound + _SLACK * abs(bound) for key, bound in limits.items()]
    return not (any(over) or all(within))
