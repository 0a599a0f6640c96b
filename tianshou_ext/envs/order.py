"""Parts and agents in the order that a run was trained with. A later process may list them in another."""

from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.masks import INFO_KEYS
from tianshou_ext.spaces.observations import raw_paths
from tianshou_ext.tree import Info, Raw


def ordered_like(space: Any, like: object) -> Space:
    if isinstance(space, spaces.Dict) and isinstance(like, spaces.Dict) and set(space.spaces) == set(like.spaces):
        return spaces.Dict([(key, ordered_like(space[key], like[key])) for key in like.spaces])
    if isinstance(space, spaces.Tuple) and isinstance(like, spaces.Tuple) and len(space) == len(like):
        return spaces.Tuple(map(ordered_like, space, like))
    return space


def is_reordered(space: Space, like: object) -> bool:
    return raw_paths(ordered_like(space, like), "") != raw_paths(space, "")


def refuse_flat_mask(*sources: Raw) -> None:
    """For an action whose parts have changed places. Each source is an observation or an info."""
    for source in sources:
        masks = [source.get(key) for key in INFO_KEYS] if isinstance(source, Mapping) else []
        if any(mask is not None and not isinstance(mask, Mapping) for mask in masks):
            raise UsageError(
                "The env lists its action's parts in another order than in training, and its action mask does not "
                "name them. List them as before, or give the mask as a dict by part."
            )


class InOrder(gym.Wrapper):
    def __init__(self, env: gym.Env, observation_space: Space, action_space: Space) -> None:
        super().__init__(env)
        self.observation_space = ordered_like(env.observation_space, observation_space)
        self.action_space = ordered_like(env.action_space, action_space)
        self._moved = is_reordered(env.action_space, action_space)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Raw:
        result = self.env.reset(seed=seed, options=options)
        refuse_flat_mask(*result if self._moved else ())
        return result


class TeamInOrder(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, observation_spaces: dict[str, Space], action_spaces: dict[str, Space]) -> None:
        super().__init__(env)
        names = {agent: repr(agent) if repr(agent) in action_spaces else str(agent) for agent in env.possible_agents}
        places = {name: place for place, name in enumerate(action_spaces)}
        self.possible_agents = sorted(names, key=lambda agent: places.get(names[agent], len(places)))
        self._seen = {
            a: ordered_like(env.observation_space(a), observation_spaces.get(name)) for a, name in names.items()
        }
        self._taken = {a: ordered_like(env.action_space(a), action_spaces.get(name)) for a, name in names.items()}

    def observation_space(self, agent: Hashable) -> Space:
        return self._seen[agent]

    def action_space(self, agent: Hashable) -> Space:
        return self._taken[agent]

    def reset(self, seed: int | None = None, options: Info | None = None) -> Raw:
        result = self.env.reset(seed=seed, options=options)
        for agent in self.env.agents:
            if is_reordered(self.env.action_space(agent), self._taken[agent]):
                refuse_flat_mask(*(part.get(agent) for part in result if part))
        return result
