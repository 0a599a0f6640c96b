"""One seat of a game whose agents take turns, as an ordinary env."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv

from tianshou_ext.envs.players import opponent_for
from tianshou_ext.envs.results import scalars
from tianshou_ext.envs.wrappers import PreviousActionReward, Step
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.own import SELF
from tianshou_ext.tree import Info, Raw

SEAT = "tianshou_ext/seat"
"""Whose observation this is."""
RIVAL = "tianshou_ext/rival"
"""There if self-play must move for that seat."""
SEAT_REWARD = "tianshou_ext/seat_reward"
"""What that seat got since its last turn."""
OUTCOME = "tianshou_ext/outcome"
"""At the end: 1, 0 or -1, as the learner's return is above, at or below the best of the others'."""
SEAT_INFO_KEYS = (SEAT, RIVAL, SEAT_REWARD, OUTCOME)


class SeatEnv(gym.Env):
    """The learner takes one of `seats`, drawn for each episode. Its reward is all that it got until its next turn.

    Fixed opponents move in here. Where the opponent is "self", the turn is handed out with `RIVAL` in its info.
    """

    def __init__(self, env: AECEnv, seats: Sequence[Hashable], opponents: Mapping[Hashable, object]) -> None:
        self.env, self.seats = env, list(seats)
        self.players = {agent: opponent_for(who, env, agent) for agent, who in opponents.items() if who != SELF}
        self.observation_space, self.action_space = env.observation_space(seats[0]), env.action_space(seats[0])
        ours = [agent for agent in env.possible_agents if agent in seats or agent not in self.players]
        for agent in ours:
            if (env.observation_space(agent), env.action_space(agent)) != (self.observation_space, self.action_space):
                raise UsageError(
                    f"One policy cannot play both {seats[0]} and {agent}, whose spaces differ. Say who plays one of "
                    f"them, as in opponents={{{str(agent)!r}: 'random'}}."
                )
        self.self_play = len(ours) > 1 and any(agent not in self.players for agent in ours)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        # Apart from the game's own generator, which gets the same seed.
        super().reset(seed=None if seed is None else seed + 2**32)
        self.env.reset(seed=seed, options=options)
        self.seat = self.seats[self.np_random.integers(len(self.seats))]
        self._returns: dict[Hashable, float] = dict.fromkeys(self.env.possible_agents, 0.0)
        self._owed, self._ending = 0.0, cast(Step | None, None)
        for player in self.players.values():
            player.reset(self.np_random)
        self._has_moved = False
        obs, _, _, _, info = self._shown(self._advance())
        return obs, info

    def step(self, action: Raw) -> Step:
        if self._ending is not None:
            return self._ending
        self._has_moved |= self.env.agent_selection == self.seat
        self.env.step(action)
        return self._shown(self._advance())

    def _shown(self, step: Step) -> Step:
        """What comes before the learner's first turn, the game's end included, is told after that turn."""
        obs, reward, terminated, truncated, info = step
        if self._has_moved:
            return step
        self._owed, self._ending = self._owed + float(reward), step if terminated or truncated else None
        return obs, 0.0, False, False, info

    def _advance(self) -> Step:
        """Play on until the learner or its own kind must move, or the learner's game is over."""
        env = self.env
        while env.agents:
            agent, (obs, reward, terminated, truncated, info) = env.agent_selection, env.last()
            reward = scalars([reward], np.float64, "reward").item()
            self._returns[agent] += reward
            info = {**info, SEAT: str(agent), SEAT_REWARD: reward}
            if agent == self.seat:
                reward, self._owed = reward + self._owed, 0.0
                return (
                    obs,
                    reward,
                    bool(terminated),
                    bool(truncated),
                    self._ended(info) if terminated or truncated else info,
                )
            if terminated or truncated:
                env.step(None)
            elif agent in self.players:
                env.step(self.players[agent].act(obs, reward, info))
            else:
                return obs, 0.0, False, False, info | {RIVAL: True}
        raise UsageError(f"The game ended without a last turn for {self.seat}, in which it would learn of the end.")

    def _ended(self, info: Info) -> Info:
        unread = {agent: self.env._cumulative_rewards.get(agent, 0.0) for agent in self.env.agents}
        others = [total + unread.get(agent, 0.0) for agent, total in self._returns.items() if agent != self.seat]
        return info | {OUTCOME: int(np.sign(self._returns[self.seat] - max(others, default=0.0)))}

    def render(self) -> Raw:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class PreviousBySeat(PreviousActionReward):
    """Each seat sees its own previous action and reward."""

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        obs, info = super().reset(seed=seed, options=options)
        self._mover, self._actions = info[SEAT], dict[str, Raw]()
        return obs, info

    def step(self, action: Raw) -> Step:
        self._actions[self._mover] = action
        obs, reward, terminated, truncated, info = self.env.step(copy.copy(action))
        self._mover = seat = info[SEAT]
        past = (self._actions[seat], info[SEAT_REWARD]) if seat in self._actions else ()
        return self.format.extend(obs, *past), reward, terminated, truncated, info
