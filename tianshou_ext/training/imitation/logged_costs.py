"""The limited costs in the `infos` of a recorded episode."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tianshou_ext.envs.logged import number
from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Raw


def logged_costs(infos: Raw, keys: Sequence[str], count: int, agents: Sequence[str]) -> np.ndarray:
    """[step, key], with NaN where a step lacks the key. A team's cost is the mean over the agents who give it."""
    if infos is None:
        raise UsageError("infos is missing, and limits needs the costs in it.")
    series = [infos, *(_of_agent(infos, agent) for agent in agents)]
    found = np.array([[_column(own, key, count) for key in keys] for own in series])
    return np.ma.masked_invalid(found).mean(0).filled(np.nan).T


def is_table(infos: Raw) -> bool:
    """Whether it has a list for each key, and not a dict for each step."""
    return isinstance(infos, Mapping) or hasattr(infos, "columns")


def _of_agent(infos: Raw, agent: str) -> Raw:
    def own(by_agent: Raw) -> Raw:
        return next((value for key, value in (by_agent or {}).items() if str(key) == agent), {})

    return own(infos) if isinstance(infos, Mapping) else list(map(own, infos))


def _column(infos: Raw, key: str, count: int) -> list[float]:
    """With an entry for each observation, the first is that of reset(), which costs nothing."""
    if is_table(infos):
        values = list(infos[key]) if key in infos else [None] * count
    else:
        values = [(info or {}).get(key) for info in infos]
    if len(values) not in (count, count + 1):
        raise UsageError(f"infos[{key!r}] has {len(values)} entries, and needs one for each step or each observation.")
    costs = [None if value is None else number(value, key) for value in values[-count:]]
    for step, cost in enumerate(costs):
        if cost is not None and not math.isfinite(cost):
            raise UsageError(f"infos[{key!r}] is {cost} at step {step}. Write 0 for no cost.")
    return [math.nan if cost is None else cost for cost in costs]
