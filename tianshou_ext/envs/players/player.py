"""Whoever plays an episode, behind one protocol: random play, a trained agent, or the user's rule."""

import copy
import reprlib
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.envs.players.rules import Rule, SharedState, own_copy, resets_of, takes_info
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.spaces.by_column import is_by_column, with_indices, with_labels
from tianshou_ext.spaces.joint import AgentActions, JointActionSpace, legal_options, random_action, random_joint_action
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.spaces.structured import is_structured, parts_of
from tianshou_ext.tree import Info, Raw, map_nested


class Player(Protocol):
    """Plays one episode at a time. Observations and actions are as the env has them."""

    def reset(self, rng: np.random.Generator) -> None:
        """An episode begins. All the player's chance comes from `rng`."""

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        """`reward` and `info` came with `obs`."""


class RandomPlayer:
    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._actions: JointActionSpace | AgentActions
        if isinstance(action_space, JointActionSpace):
            self._actions = action_space
        else:
            self._actions = AgentActions("", action_space, 0)
        self._stack = stacker(observation_space)

    def reset(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        if isinstance(self._actions, JointActionSpace):
            return random_joint_action(self._actions, self._stack([obs]), self._rng)
        return random_action(self._actions, self._stack([obs]), info, self._rng)


class AgentPlayer:
    """A trained agent, in the seat of `agent` if it is a team's."""

    def __init__(self, trained: Any, agent: Hashable = None) -> None:
        self._trained = trained
        self._agent = agent

    def reset(self, rng: np.random.Generator) -> None:
        self._trained.reset()

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        return self._trained.act_for(self._agent, obs, reward, info)


class Slipping:
    """Now and then another player makes its move."""

    def __init__(self, player: Player, other: Player, chance: float) -> None:
        self._player = player
        self._other = other
        self._chance = chance

    def reset(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._player.reset(rng)
        self._other.reset(rng)

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        meant = self._player.act(obs, reward, info)  # Its memory must see every turn.
        return self._other.act(obs, reward, info) if self._rng.random() < self._chance else meant


class RulePlayer:
    """A function of the observation, and perhaps of `info`. It gets copies, which it may write into."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._resets = resets_of(rule)
        self._takes_info = takes_info(rule)

    def reset(self, rng: np.random.Generator) -> None:
        for reset in self._resets:
            reset()

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        if self._takes_info:
            return self._rule(copy.deepcopy(obs), map_nested(_copied_if_array, info))
        return self._rule(copy.deepcopy(obs))


class _ByColumn:
    """The player sees and gives a table's own labels."""

    def __init__(self, player: Player, observation_space: Space, action_space: Space) -> None:
        self._player = player
        self._seen = observation_space
        self._taken = action_space

    def reset(self, rng: np.random.Generator) -> None:
        self._player.reset(rng)

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        return with_indices(self._taken, self._player.act(with_labels(self._seen, obs), reward, info))


def _copied_if_array(value: Raw) -> Raw:
    """Whatever else `info` holds may be large, or impossible to copy."""
    return value.copy() if isinstance(value, np.ndarray) else value


def rule_player(rule: Rule, observation_space: Space | None, name: str, alone: bool) -> RulePlayer:
    """A class gives a new rule. One that plays `alone` is never in two episodes at once, so it need not be copied."""
    if isinstance(rule, type):
        return RulePlayer(rule())
    try:
        return RulePlayer(own_copy(rule, None if alone else observation_space, name))
    except SharedState:
        if not alone:
            raise
        return RulePlayer(rule)


class LegalActions:
    """Gives a player's action in the env's own types, or says what is wrong with it."""

    def __init__(self, observation_space: Space, action_space: Space, name: str, clipped: set[str]) -> None:
        """`clipped` has the names of the players that have had their warning, which each gets once."""
        self.name = name
        self._actions = AgentActions(name, action_space, 0)
        self._clipped = clipped
        self._stack = stacker(observation_space)

    def __call__(self, given: Raw, obs: Raw, info: Info) -> Raw:
        space = self._actions.env_space
        try:
            action = self._conformed(given, space)
        except (TypeError, ValueError, LookupError):
            raise self._refusal(given, f"which is not in {space}", obs) from None
        legal = legal_options(self._actions, self._stack([obs]), info) if self._actions.counts else None
        if legal is not None and legal.any() and self._actions.from_env(action)[self._actions.box_size :][~legal].any():
            raise self._refusal(given, "which its mask forbids", obs)
        return action

    def _refusal(self, action: Raw, why: str, obs: Raw) -> UsageError:
        return UsageError(f"{self.name} chose {action!r}, {why}. The observation was {shown(obs)}.")

    def _conformed(self, action: Raw, space: Any) -> Raw:
        if is_structured(space):
            if len(action) != len(space):
                raise ValueError
            parts = {key: self._conformed(action[key], part) for key, part in parts_of(space).items()}
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        array = stacker(space)([action])[0]
        if not isinstance(space, spaces.Box):
            if not space.contains(array):
                raise ValueError
            return int(array) if isinstance(space, spaces.Discrete) else array
        return within_bounds(array, space, self.name, self._clipped)


def within_bounds(array: np.ndarray, space: spaces.Box, name: str, clipped: set[str]) -> np.ndarray:
    """A player's action, or a batch of them, clipped. `clipped` has the names of those who have had their warning."""
    if not np.isfinite(inside := array.clip(space.low, space.high)).all():
        raise ValueError("it gave a value that is not finite.")
    if name not in clipped and (inside != array).any():
        clipped.add(name)
        warnings.warn(f"{name} goes beyond the bounds of {space}, and is clipped to them.", stacklevel=3)
    return inside


def shown(obs: Raw) -> str:
    form = reprlib.Repr()
    form.maxother = 300
    form.maxdict = 20
    form.maxlist = 20
    form.maxtuple = 20
    return form.repr(obs)


class CheckedPlayer:
    """Its errors say who failed, and on which observation."""

    def __init__(self, player: Player, legal: Callable[[Raw, Raw, Info], Raw], name: str) -> None:
        self._player = player
        self._legal = legal
        self._name = name

    def reset(self, rng: np.random.Generator) -> None:
        self._player.reset(rng)

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        try:
            action = self._player.act(obs, reward, info)
        except Exception as error:  # It keeps its type, which the caller may be catching.
            error.add_note(f"{self._name} raised that. The observation was {shown(obs)}.")
            raise
        return self._legal(action, obs, info)


def player_for(
    who: Any,
    observation_space: Space,
    action_space: Space,
    name: str,
    clipped: set[str],
    agent: Hashable = None,
    alone: bool = False,
) -> Player:
    """`who` is "random", an `Agent` or a rule. `name` starts a sentence about it."""
    if isinstance(who, str) and who == RANDOM:
        return RandomPlayer(observation_space, action_space)
    player: Player
    player = AgentPlayer(who, agent) if hasattr(who, "act_for") else rule_player(who, observation_space, name, alone)
    if is_by_column(observation_space):
        player = _ByColumn(player, observation_space, action_space)
    return CheckedPlayer(player, LegalActions(observation_space, action_space, name, clipped), name)


def opponent_for(who: object, env: Any, agent: Hashable) -> Player:
    """For one agent of a PettingZoo env."""
    name = f"The opponent that plays {agent}"
    return player_for(who, env.observation_space(agent), env.action_space(agent), name, set(), agent)
