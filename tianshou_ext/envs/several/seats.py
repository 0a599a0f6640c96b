"""One seat of a game whose agents take turns, as an ordinary env."""

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import cast

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv

from tianshou_ext.envs.players.player import Slipping, opponent_for
from tianshou_ext.envs.results import scalars
from tianshou_ext.envs.wrappers import PreviousActionReward, Step, layers
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.own import RANDOM, SELF
from tianshou_ext.tree import Info, Raw

SEAT = "tianshou_ext/seat"
"""Whose observation this is."""
RIVAL = "tianshou_ext/rival"
"""There if self-play must move for that seat."""
SEAT_REWARD = "tianshou_ext/seat_reward"
"""What that seat got since its last turn."""
OUTCOME = "tianshou_ext/outcome"
"""Once the game is over: -1 if another seat's return is higher, 0 if all are equal, and else 1."""
RETURNS = "tianshou_ext/returns"
"""With it, the returns of all who took part."""
LAST_REWARDS = "tianshou_ext/last_rewards"
"""At the learner's end in self-play, what each other seat whose game has terminated got since its last move."""
SEAT_INFO_KEYS = (SEAT, RIVAL, SEAT_REWARD, OUTCOME, LAST_REWARDS)
_MOST_MOVES_AFTER = 100_000


class SeatEnv(gym.Env):
    """The learner takes one of `seats`, drawn for each episode. Its reward is all that it got until its next turn.

    Fixed opponents move in here. Where the opponent is "self", the turn is handed out with `RIVAL` in its info.
    """

    def __init__(
        self,
        env: AECEnv,
        seats: Sequence[Hashable],
        opponents: Mapping[Hashable, object],
        plays_out: bool = False,
        partners: Sequence[Hashable] = (),
    ) -> None:
        """With `plays_out`, the others finish a game that the learner has left. `partners` would be its own kind."""
        self.env = env
        self.seats = list(seats)
        self.plays_out = plays_out
        self.partners = partners
        self._accumulates = False
        self.players = {agent: opponent_for(who, env, agent) for agent, who in opponents.items() if who != SELF}
        self.observation_space = env.observation_space(seats[0])
        self.action_space = env.action_space(seats[0])
        ours = [agent for agent in env.possible_agents if agent in seats or agent not in self.players]
        for agent in ours:
            if (env.observation_space(agent), env.action_space(agent)) != (self.observation_space, self.action_space):
                raise UsageError(
                    f"One policy cannot play both {seats[0]} and {agent}, whose spaces differ. Say who plays one of "
                    f"them, as in opponents={{{str(agent)!r}: 'random'}}."
                )
        self.self_play = len(ours) > 1 and any(agent not in self.players for agent in ours)
        self.own_seats = len(ours) if self.self_play else 1
        """How many the learner's policy may play in one game."""
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        # Apart from the game's own generator, which gets the same seed.
        super().reset(seed=None if seed is None else seed + 2**32)
        self.env.reset(seed=seed, options=options)
        self.seat = self.seats[self.np_random.integers(len(self.seats))]
        self._returns: dict[Hashable, float] = {}
        self._left: dict[Hashable, float] = {}
        self._owed = 0.0
        self._ending = cast(Step | None, None)
        for player in self.players.values():
            player.reset(self.np_random)
        self._has_moved = False
        obs, _, _, _, info = self._shown(self._advance())
        return obs, info

    def step(self, action: Raw) -> Step:
        if self._ending is not None:
            return self._ending
        self._has_moved |= self.env.agent_selection == self.seat
        self._move(action)
        return self._shown(self._advance())

    def _shown(self, step: Step) -> Step:
        """What comes before the learner's first turn, the game's end included, is told after that turn."""
        obs, reward, terminated, truncated, info = step
        if self._has_moved:
            return step
        self._owed = self._owed + float(reward)
        self._ending = step if terminated or truncated else None
        return obs, 0.0, False, False, info

    def _move(self, action: Raw) -> None:
        env = self.env
        env.step(action)
        self._accumulates = self._accumulates or any(map(np.any, env._cumulative_rewards.values()))
        if not self._accumulates and any(map(np.any, getattr(env, "rewards", {}).values())):
            raise UsageError(
                f"The env has set the rewards {env.rewards}, but last() would give 0. "
                "End its step() with self._accumulate_rewards()."
            )

    def _turn(self) -> tuple[Hashable, Raw, float, bool, bool, Info]:
        agent = self.env.agent_selection
        (obs, reward, terminated, truncated, info) = self.env.last()
        reward = scalars([reward], np.float64, "reward").item()
        self._returns[agent] = self._returns.get(agent, 0.0) + reward
        self._last = obs, {**(info or {}), SEAT: str(agent), SEAT_REWARD: reward}
        return agent, obs, reward, bool(terminated), bool(truncated), self._last[1]

    def _advance(self) -> Step:
        """Play on until the learner or its own kind must move, or the learner's game is over."""
        while self.env.agents:
            agent, obs, reward, terminated, truncated, info = self._turn()
            if agent == self.seat:
                reward = reward + self._owed
                self._owed = 0.0
                if (terminated or truncated) and self.plays_out:
                    obs = copy.deepcopy(obs)
                    info = info | self._result()
                elif (terminated or truncated) and self.self_play:
                    info = info | {LAST_REWARDS: self._last_rewards()}
                return obs, reward, terminated, truncated, info
            if terminated or truncated:
                self._left |= {agent: reward} if terminated else {}
                self.env.step(None)
            elif agent in self.players:
                self._move(self.players[agent].act(obs, reward, info))
            else:
                return obs, 0.0, False, False, info | {RIVAL: True}
        if self.seat in self._returns or not self._returns:
            raise UsageError(f"The game ended without a last turn for {self.seat}, in which it would learn of the end.")
        return self._last[0], 0.0, True, False, self._last[1]  # Its seat never joined this game.

    def _last_rewards(self) -> dict[str, float]:
        env = self.env
        unread = {agent: env._cumulative_rewards.get(agent, 0.0) for agent in env.agents if env.terminations.get(agent)}
        return {str(agent): np.asarray(reward, float).item() for agent, reward in (self._left | unread).items()}

    def _result(self) -> Info:
        """The learner has left. The others play on, since any of them may yet pass it."""
        env = self.env
        totals = self._returns
        for move in range(_MOST_MOVES_AFTER):
            if all(env.terminations.get(agent) or env.truncations.get(agent) for agent in env.agents):
                break
            agent, obs, reward, terminated, truncated, info = (
                self._turn() if move else (self.seat, None, 0.0, True, True, {})
            )
            env.step(None if terminated or truncated else self.players[agent].act(obs, reward, info))
        unread = {agent: env._cumulative_rewards.get(agent, 0.0) for agent in env.agents if agent != self.seat}
        returns = {
            agent: totals.get(agent, 0.0) + np.asarray(unread.get(agent, 0.0)).item() for agent in totals | unread
        }
        best = max(returns.values())
        worst = min(returns.values())
        outcome = -1 if returns[self.seat] < best else int(best > worst) if len(returns) > 1 else int(np.sign(best))
        return {OUTCOME: outcome, RETURNS: list(returns.values())}

    def render(self) -> Raw:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def seat_partners(envs: Iterable[object], who: object, slips: float = 0.0) -> None:
    """Give `who` the seats that self-play would fill, each with a copy of its own. `slips` of its moves are random."""
    for game in (layer for env in envs for layer in layers(env) if isinstance(layer, SeatEnv)):
        for agent in game.partners:
            player = opponent_for(copy.deepcopy(who) if hasattr(who, "act_for") else who, game.env, agent)
            game.players[agent] = Slipping(player, opponent_for(RANDOM, game.env, agent), slips) if slips else player


class PreviousBySeat(PreviousActionReward):
    """Each seat sees its own previous action and reward."""

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        obs, info = super().reset(seed=seed, options=options)
        self._mover = info[SEAT]
        self._actions = dict[str, Raw]()
        return obs, info

    def step(self, action: Raw) -> Step:
        self._actions[self._mover] = action
        obs, reward, terminated, truncated, info = self.env.step(copy.copy(action))
        self._mover = seat = info[SEAT]
        past = (self._actions[seat], info[SEAT_REWARD]) if seat in self._actions else ()
        return self.format.extend(obs, *past), reward, terminated, truncated, info
