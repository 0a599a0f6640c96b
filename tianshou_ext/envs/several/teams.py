"""Other forms of a team's env, as PettingZoo parallel envs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from tianshou_ext.envs.players.player import opponent_for
from tianshou_ext.envs.results import checked_reset, checked_step
from tianshou_ext.errors import UsageError
from tianshou_ext.tree import Info, Raw

_MOST_EPISODES_WITHOUT = 100
_MOST_STEPS_WITHOUT = 100_000


def is_tuple_team(env: object) -> bool:
    seen, taken = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    return isinstance(seen, spaces.Tuple) and isinstance(taken, spaces.Tuple) and len(seen) == len(taken)


class TupleTeam(ParallelEnv):
    """A Gymnasium env with a Tuple of observations and of actions, an entry per agent, as in Level-Based Foraging.

    A reward or a flag that comes as one value is every agent's.
    """

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self.metadata = env.metadata
        self.render_mode = env.render_mode
        seen = cast(spaces.Tuple, env.observation_space)
        taken = cast(spaces.Tuple, env.action_space)
        self._spaces = {f"agent_{i}": pair for i, pair in enumerate(zip(seen, taken, strict=True))}
        self.possible_agents = list(self._spaces)

    @property
    def unwrapped(self) -> gym.Env:
        return self.env.unwrapped

    def observation_space(self, agent: str) -> Space:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> Space:
        return self._spaces[agent][1]

    def _each(self, values: Raw, name: str, shared: bool = True) -> dict[str, Raw]:
        values = [values] * len(self._spaces) if shared and np.ndim(values) == 0 else values
        if len(values) != len(self._spaces):
            raise UsageError(f"The env gave {len(values)} {name} for {len(self._spaces)} agents.")
        return {agent: value for agent, value in zip(self._spaces, values, strict=True) if agent in self.agents}

    def _infos(self, info: Info) -> dict[str, Info]:
        masks = self._each(info["action_mask"], "action masks", shared=False) if "action_mask" in info else {}
        return {agent: info | ({"action_mask": masks[agent]} if masks else {}) for agent in self.agents}

    def reset(self, seed: int | None = None, options: Info | None = None) -> Raw:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        self.agents = list(self.possible_agents)
        self._last = dict[str, Raw]()
        return self._each(obs, "observations", shared=False), self._infos(info)

    def step(self, actions: dict[str, Raw]) -> Raw:
        self._last |= actions  # The env still wants an action from an agent that has finished.
        obs, reward, terminated, truncated, info = checked_step(
            self.env.step(tuple(self._last[agent] for agent in self._spaces))
        )
        ends = self._each(terminated, "terminated flags"), self._each(truncated, "truncated flags")
        result = self._each(obs, "observations", shared=False), self._each(reward, "rewards"), *ends, self._infos(info)
        self.agents = [agent for agent in self.agents if not (ends[0][agent] or ends[1][agent])]
        return result

    def render(self) -> Raw:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class Tidied(BaseParallelWrapper):
    """As PettingZoo's own conversion to turns needs it: with metadata, and an entry for each agent and nothing else."""

    def __init__(self, env: ParallelEnv) -> None:
        super().__init__(env)
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, seed: int | None = None, options: Info | None = None) -> Raw:
        obs, infos = checked_reset(self.env.reset(seed=seed, options=options))
        return {agent: obs[agent] for agent in self.env.agents}, {a: infos.get(a) or {} for a in self.env.agents}

    def step(self, actions: dict[Hashable, Raw]) -> Raw:
        obs, rewards, terminations, truncations, infos = checked_step(self.env.step(actions))
        agents = [agent for agent in obs if agent in self.env.possible_agents]
        defaults = ((obs, None), (rewards, 0.0), (terminations, False), (truncations, False))
        parts = [{agent: part.get(agent, default) for agent in agents} for part, default in defaults]
        return *parts, {agent: infos.get(agent) or {} for agent in agents}


class WithOpponents(BaseParallelWrapper):
    """Fixed opponents play some agents. Those are hidden from the team, unless they are among `shown`."""

    def __init__(self, env: ParallelEnv, opponents: Mapping[Hashable, object], shown: Sequence[str] = ()) -> None:
        super().__init__(env)
        self.players = {agent: opponent_for(who, env, agent) for agent, who in opponents.items()}
        self.possible_agents = [a for a in env.possible_agents if a not in self.players or str(a) in shown]
        self.rng = np.random.default_rng()

    @property
    def agents(self) -> list[Hashable]:
        return [agent for agent in self.env.agents if agent in self.possible_agents]

    def _own(self, *results: Mapping) -> tuple[dict, ...]:
        return tuple(
            {k: v for k, v in result.items() if k in self.possible_agents or k not in self.players}
            for result in results
        )

    def reset(self, seed: int | None = None, options: Info | None = None) -> Raw:
        """An episode that ends before any of the team has joined it is left out."""
        self.rng = self.rng if seed is None else np.random.default_rng([seed, 1])
        for attempt in range(_MOST_EPISODES_WITHOUT):
            for player in self.players.values():
                player.reset(self.rng)
            obs, infos = checked_reset(self.env.reset(seed=None if attempt else seed, options=options))
            self._seen: tuple[Mapping, Mapping, Mapping] = obs, {}, infos
            self._to_join = set(self.possible_agents)
            result = self._wait_for_the_team((obs, {}, {}, {}, infos))
            if self.agents:
                self._owed = result[1]
                return self._own(result[0], result[4])
        raise UsageError(f"None of {self.possible_agents} joined any of {_MOST_EPISODES_WITHOUT} episodes.")

    def step(self, actions: dict[Hashable, Raw]) -> Raw:
        obs, rewards, *rest = self._wait_for_the_team(self._step_all(actions))
        rewards = _summed(rewards, self._owed)
        self._owed = {}
        return self._own(obs, rewards, *rest)

    def _step_all(self, actions: dict[Hashable, Raw]) -> Sequence[Raw]:
        obs, rewards, infos = self._seen
        theirs = {
            agent: player.act(obs[agent], rewards.get(agent, 0.0), infos.get(agent) or {})
            for agent, player in self.players.items()
            if agent in self.env.agents
        }
        result = checked_step(self.env.step(actions | theirs))
        self._seen = result[0], result[1], result[4]
        return result

    def _wait_for_the_team(self, result: Sequence[Raw]) -> Sequence[Raw]:
        """While only opponents are in play and one of the team has yet to join, their steps count as part of this."""
        for _ in range(_MOST_STEPS_WITHOUT):
            self._to_join -= set(self.agents)
            if self.agents or not (self._to_join and self.env.agents):
                return result
            later = self._step_all({})
            merged = [{**before, **after} for before, after in zip(result, later, strict=True)]
            result = merged[0], _summed(result[1], later[1]), *merged[2:]
        raise UsageError(f"The opponents played {_MOST_STEPS_WITHOUT:,} steps, and none of the team joined.")


def _summed(rewards: Mapping, more: Mapping) -> Mapping:
    if not more:
        return rewards
    return {agent: rewards.get(agent, 0.0) + more.get(agent, 0.0) for agent in {**rewards, **more}}
