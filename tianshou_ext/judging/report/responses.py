"""How an agent's actions respond to the observation fields that move them most."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tianshou_ext.inference.agent import Agent
from tianshou_ext.judging.fields import MOST_ELEMENTS, arrays, columns, element_name
from tianshou_ext.tree import Info, Raw, to_array

_ROWS = 12
_POINTS = 9
_MOST_FIELDS = 300


@dataclass(frozen=True)
class Response:
    action: str
    field: str
    values: np.ndarray
    taken: np.ndarray
    """[value, situation]: the action in some real situations, with this one field set to each value."""
    is_choice: bool

    @property
    def strength(self) -> float:
        moves = np.diff(self.taken, axis=0)
        return float((moves != 0).mean() if self.is_choice else np.ptp(self.taken, axis=0).mean())


def _with(obs: Raw, path: tuple[Raw, ...], place: tuple[int, ...], value: float) -> Raw:
    if not path:
        changed = to_array(obs).copy()
        changed[place] = value
        return changed
    parts = dict(obs) if isinstance(obs, Mapping) else dict(enumerate(obs))
    parts[path[0]] = _with(parts[path[0]], path[1:], place, value)
    return parts if isinstance(obs, Mapping) else tuple(parts.values())


def responses(agent: Agent, seen: list[Raw], infos: list[Info], per_action: int) -> dict[str, list[Response]]:
    """By action. An agent with memory answers as at an episode's first step."""
    whole = [i for i, obs in enumerate(seen) if not isinstance(obs, Mapping) or obs.keys() == seen[0].keys()]
    picked = [whole[i] for i in np.unique(np.linspace(0, len(whole) - 1, _ROWS).astype(int))]
    observed = columns(seen, "obs")
    agent = copy.deepcopy(agent)
    found = dict[str, list[Response]]()
    fields = [
        (element_name(name, array, place), path, place, array.dtype.kind == "f")
        for name, path, array in arrays(seen[0], "obs")
        if array.size <= MOST_ELEMENTS and array.ndim < 3 and "mask" not in str(path[-1:])
        for place in np.ndindex(array.shape)
    ]
    for name, path, place, continuous in fields[:_MOST_FIELDS]:
        levels = np.unique(observed[name][~np.isnan(observed[name])])
        if len(levels) < 2:
            continue
        spots = np.unique(np.linspace(0, len(levels) - 1, _POINTS).round().astype(int))
        values = np.linspace(levels[0], levels[-1], _POINTS) if continuous and len(levels) > _POINTS else levels[spots]
        agent.reset()
        rows = [_with(seen[i], path, place, value) for value in values for i in picked]
        actions = agent.act_rows(rows, None, [infos[i] for i in picked] * len(values), deterministic=True)
        choices = {part for part, _, array in arrays(actions[0], "action") if array.dtype.kind != "f"}
        for action, taken in columns(list(actions), "action").items():
            is_choice = action in choices or action.rpartition("[")[0] in choices
            found.setdefault(action, []).append(
                Response(action, name, values, taken.reshape(len(values), -1), is_choice)
            )
    ranked = {action: sorted(own, key=lambda response: -response.strength) for action, own in found.items()}
    return {
        action: [response for response in own[:per_action] if response.strength > 0] for action, own in ranked.items()
    }
