"""A run's limits, as the judges see them: whether the env gives the costs, and who keeps them."""

import itertools
from collections.abc import Mapping

import numpy as np

from tianshou_ext.envs.logged import summed_up
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.envs.several.seats import SEAT_INFO_KEYS
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import CHOOSING, Evaluation, costs_of
from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.judging.arena import open_arena
from tianshou_ext.judging.words import number, with_interval
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.limits import Limits, total_of
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.store.verdict_file import Difference

Costs = dict[str, Difference]
"""By key, an episode's mean sum and its interval."""
_SEARCHED_STEPS = 2000


def mean_costs(result: Evaluation, limits: Limits, repeats: bool = False) -> Costs:
    """An episode that `repeats` is one observation, and gives no interval."""
    return {
        key: Difference(float(own.mean()), *((np.nan, np.nan) if repeats else mean_interval(own)))
        for key, own in costs_of(result, limits).items()
    }


def broken(costs: Mapping[str, Difference], limits: Limits) -> list[str]:
    return [key for key, bound in limits.items() if costs[key].mean > bound]


def costs_in_words(costs: Mapping[str, Difference], limits: Limits) -> str:
    return "; ".join(
        f"{key} is {with_interval(*costs[key])} an episode, {'over' if costs[key].mean > bound else 'within'} "
        f"the limit of {number(bound)}"
        for key, bound in limits.items()
    )


def try_limits(plan: Plan) -> None:
    """A cost that the env never reports would read as 0, and its limit as kept. So random play looks for each."""
    missing, held = set(plan.run.limits), set[object]()
    if not missing:
        return
    with open_arena(plan, 1, stream := (plan.run.seed, CHOOSING)) as arena:
        for seed, most in zip(
            arena.seeds(stream, _SEARCHED_STEPS), itertools.chain([1], itertools.repeat(None)), strict=False
        ):
            played = arena.play(RANDOM, "", [seed], whole=True, max_steps=most)
            for info in (*played.traces[0].infos, played.episodes[0].info):
                held.update(info, *info.get(AGENT_INFOS, {}).values())
            if not (missing := {key for key in missing if held.isdisjoint((key, total_of(key)))}):
                return
            if most is None and arena.steps >= min(_SEARCHED_STEPS, plan.run.steps):
                break
    ours = {AGENT_INFOS, *AGENT_INFO_KEYS, *SEAT_INFO_KEYS, *summed_up(plan.run.info_keys)}
    raise UsageError(
        f"limits names {min(missing)!r}, but info never held it in {arena.steps:,} steps of random play. It held "
        f"{', '.join(sorted(map(repr, held - ours))) or 'nothing'}. Report a rare cost as 0 on other steps."
    )
