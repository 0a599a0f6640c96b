"""A run's limits, as the judges see them: whether the env gives the costs, and who keeps them."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tianshou_ext.collect.episodes import Episode
from tianshou_ext.envs.logged import summed_up
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.envs.several.seats import SEAT_INFO_KEYS
from tianshou_ext.inference.evaluation import CHOOSING, Evaluation, costs_of
from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.judging.arena import Arena
from tianshou_ext.judging.words import number, with_interval
from tianshou_ext.settings.limits import Limits, total_of
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.store.verdict_file import Difference
from tianshou_ext.tree import Info, Raw

Costs = dict[str, Difference]
"""By key, an episode's mean sum and its interval."""
_SEARCHED_STEPS = 2000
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
    return [key for key, cost in costs.items() if cost.mean > limits[key]]


def costs_in_words(costs: Mapping[str, Difference], limits: Limits) -> str:
    return "; ".join(
        f"{key} is {with_interval(*costs[key])} an episode, {'over' if costs[key].mean > bound else 'within'} "
        f"the limit of {number(bound)}"
        for key, bound in limits.items()
    )


def is_unclear(costs: Mapping[str, Difference], limits: Limits) -> bool:
    """Whether the episodes leave open if the limits hold: no cost is plainly over, and some may be on either side."""
    over = [costs[key].mean > bound and costs[key].low >= bound - _SLACK * abs(bound) for key, bound in limits.items()]
    within = [
        costs[key].mean <= bound and costs[key].high <= bound + _SLACK * abs(bound) for key, bound in limits.items()
    ]
    return not (any(over) or all(within))


class Missing(NamedTuple):
    keys: set[str]
    found: list[str]
    """The keys that `info` held in their place."""


def missing_costs(arena: Arena, until: float) -> Missing | None:
    """Random play looks for each limited key in the `info` of its steps, at most until that time."""
    run, held, first = arena.plan.run, set[object](), arena.steps

    def missing() -> set[str]:
        return {key for key in run.limits if total_of(key) not in held}

    def watch(episode: Episode, obs: Raw, action: Raw, info: Info) -> None:
        if episode.length:  # What reset() gives costs nothing.
            held.update(info, *info.get(AGENT_INFOS, {}).values())

    def is_over(steps: int = 0) -> bool:
        return not missing() or arena.steps - first >= min(_SEARCHED_STEPS, run.steps) or time.monotonic() > until

    for seed in arena.seeds((run.seed, CHOOSING), _SEARCHED_STEPS) if run.limits else ():
        arena.play(RANDOM, "", [seed], max_steps=is_over, watch=watch)
        if is_over():
            break
    ours = {AGENT_INFOS, *AGENT_INFO_KEYS, *SEAT_INFO_KEYS, *summed_up(run.info_keys)}
    return Missing(missing(), sorted(map(repr, held - ours))) if missing() else None
