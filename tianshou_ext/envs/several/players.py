"""Who plays the seats that do not learn."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.spaces.joint import AgentActions, legal_options, random_action
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.tree import Info, Raw

SELF, RANDOM = "self", "random"


class Player:
    """One seat's fixed opponent: random, a function of the observation, or a trained agent."""

    def __init__(self, env: AECEnv | ParallelEnv, agent: Hashable, who: object) -> None:
        self.agent, self.who = agent, who
        self._actions = AgentActions(str(agent), env.action_space(agent), 0)
        self._stack = stacker(env.observation_space(agent), f"The observation of {agent}")

    def reset(self) -> None:
        if hasattr(self.who, "act_for"):
            self.who.reset()  # type: ignore[attr-defined]

    def act(self, obs: Raw, reward: Raw, info: Info, rng: np.random.Generator) -> Raw:
        who, space, seen = cast(Any, self.who), self._actions.env_space, self._stack([obs])
        if who == RANDOM:
            return random_action(space, seen, info, rng)
        action = who.act_for(self.agent, obs, reward, info) if hasattr(who, "act_for") else who(obs)
        try:
            stacker(space)([action])
            columns = self._actions.from_env(action)
        except (UsageError, TypeError, ValueError, IndexError):
            raise UsageError(
                f"The opponent that plays {self.agent} chose {action!r}, which is not in {space}."
            ) from None
        legal = legal_options(self._actions, seen, info)
        if legal is not None and legal.any() and columns[self._actions.box_size :][~legal].any():
            raise UsageError(f"The opponent that plays {self.agent} chose {action!r}, which its mask forbids.")
        return action


def plays(key: str, agent: str, agents: Collection[str]) -> bool:
    """A key is an agent's name, or else a prefix of names."""
    return agent == key if key in agents else agent.startswith(key)


def by_seat(opponents: Mapping[Hashable, object], agents: Sequence[Hashable]) -> dict[Hashable, object]:
    """The longest key that fits wins."""
    names, chosen = [str(agent) for agent in agents], dict[Hashable, object]()
    for key in sorted(opponents, key=lambda key: len(str(key))):
        seats = [a for a, name in zip(agents, names, strict=True) if plays(str(key), name, names)]
        if not seats:
            raise unknown("agent in opponents", str(key), names, f"The agents are {', '.join(names)}.")
        chosen |= dict.fromkeys(seats, opponents[key])
    if all(chosen.get(agent, SELF) != SELF for agent in agents):
        raise UsageError("opponents names every agent, so none is left for this run to play.")
    return chosen
