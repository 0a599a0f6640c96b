"""Which agents of a PettingZoo env learn, and who plays the others."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

from tianshou_ext.envs.several.opponents import by_seat
from tianshou_ext.envs.several.parallel import as_parallel
from tianshou_ext.envs.several.seats import SeatEnv
from tianshou_ext.envs.several.teams import Tidied, WithOpponents
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.own import RANDOM, SELF
from tianshou_ext.settings.references import find, reference_to


def is_contest(env: ParallelEnv | AECEnv) -> bool:
    """Where the agents could act at once, only PettingZoo's own classic games are known to be contests."""
    in_turn = not (isinstance(env, ParallelEnv) or getattr(env, "metadata", {}).get("is_parallelizable"))
    return in_turn or type(env.unwrapped).__module__.startswith("pettingzoo.classic")


@dataclass(frozen=True)
class Opponents:
    load: Callable[[str], object] | None = None
    """Gives the agent in a run folder. Without it, that opponent plays at random."""
    evaluating: bool = False
    """A policy's score against itself says nothing, so then "self" plays at random."""
    shown: tuple[str, ...] = ()
    """The agents that a trained team expects to see, whoever plays them."""

    def _player(self, who: object) -> object:
        if isinstance(who, str) and who in (SELF, RANDOM):
            return RANDOM if self.evaluating else who
        if isinstance(who, str) and os.path.exists(who):
            return self.load(who) if self.load else RANDOM
        return copy.deepcopy(who) if hasattr(who, "act_for") else find(who, "opponents")

    def team(self, env: ParallelEnv | AECEnv, opponents: object) -> ParallelEnv | AECEnv:
        if opponents is None or opponents == SELF:
            return env
        if not isinstance(opponents, Mapping):
            example = {str(env.possible_agents[-1]): reference_to(opponents)}
            raise UsageError(f"Say which agents the opponents play, by name or prefix, as in opponents={example}.")
        fixed = {agent: who for agent, who in by_seat(opponents, env.possible_agents).items() if who != SELF}
        return WithOpponents(as_parallel(env), {agent: self._player(who) for agent, who in fixed.items()}, self.shown)

    def one_seat(self, env: ParallelEnv | AECEnv, opponents: object, algorithm: str) -> SeatEnv:
        agents = env.possible_agents
        together = isinstance(env, ParallelEnv)
        contest = is_contest(env)
        if opponents is None and not contest and len(agents) > 1:
            raise UsageError(
                f"This is a multi-agent env, which {algorithm} cannot drive. Use mappo or maddpg, or set opponents "
                "to say who plays the other agents."
            )
        if isinstance(opponents, Mapping):
            chosen = by_seat(opponents, agents)
            seats = [agent for agent in agents if agent not in chosen] or [a for a in agents if chosen[a] == SELF]
            if len(seats) > 1 and not contest:
                raise UsageError(
                    f"{algorithm} learns one seat, but opponents leaves {', '.join(map(str, seats))}. "
                    "Name all but one, or use mappo."
                )
        else:
            chosen = dict.fromkeys(agents, opponents or SELF)
            seats = agents
        others = [agent for agent in agents if [agent] != list(seats)]
        players = {agent: self._player(chosen.get(agent, SELF)) for agent in others}
        partners = [agent for agent in others if chosen.get(agent, SELF) == SELF]
        return SeatEnv(parallel_to_aec(Tidied(env)) if together else env, seats, players, self.evaluating, partners)
