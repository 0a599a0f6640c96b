"""Everyone who can be compared, as batched players of the env's own observations and actions."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from tianshou_ext.collect.episodes import BatchedPlayers, Players
from tianshou_ext.envs.batched.env import BatchedEnv
from tianshou_ext.envs.batched.rules import BatchedRule
from tianshou_ext.envs.players.player import CheckedPlayer, LegalActions, Player, player_for, rule_player
from tianshou_ext.envs.several.opponents import by_seat
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.errors import UsageError, last_line
from tianshou_ext.inference.agent import Agent, load_opponent
from tianshou_ext.plan.interface import Interface
from tianshou_ext.settings.own import RANDOM, Code
from tianshou_ext.settings.references import find
from tianshou_ext.spaces.infos import Infos, boxed
from tianshou_ext.spaces.structured import is_structured, parts_of
from tianshou_ext.tree import Info, Raw

CONSTANTS = ("zero", "middle", "lowest", "highest")


def constant_action(space: Any, kind: str) -> Raw:
    """For a team, `space` is a dict by agent."""
    if isinstance(space, dict) or is_structured(space):
        parts = {
            key: constant_action(part, kind)
            for key, part in (space if isinstance(space, dict) else parts_of(space)).items()
        }
        return tuple(parts.values()) if isinstance(space, spaces.Tuple) else parts
    if isinstance(space, spaces.Box):
        near_zero = np.zeros(space.shape).clip(space.low, space.high)
        low, high = (np.where(np.abs(end) < 1e30, end, near_zero) for end in (space.low, space.high))
    else:
        counts = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
        low = np.zeros(space.shape) + getattr(space, "start", 0)
        high = low + (space.n if counts is None else counts) - 1
    value = {"zero": np.zeros(space.shape).clip(low, high), "middle": (low + high) / 2, "lowest": low, "highest": high}[
        kind
    ]
    return int(value) if isinstance(space, spaces.Discrete) else np.asarray(value).astype(space.dtype)


def in_words(action: Raw) -> str:
    if isinstance(action, dict | tuple):
        parts = dict.fromkeys(map(in_words, action.values() if isinstance(action, dict) else action))
        return next(iter(parts)) if len(parts) == 1 else f"({', '.join(parts)})"
    values = np.ravel(action)
    shown = values[:1] if (values == values[0]).all() else values[:6]
    return " ".join(f"{value:g}" for value in shown) + (" ..." if len(shown) == 6 < len(values) else "")


@dataclass(frozen=True)
class Constant:
    kind: str


@dataclass(frozen=True)
class Trained:
    agent: Agent
    sampled: bool = False
    envs: Sequence[Any] | None = None
    """An arena's copies behind the agent's own wrappers, if those are not the arena's."""


class _ConstantPlayer:
    def __init__(self, action: Raw, team: bool) -> None:
        self._action = action
        self._team = team

    def reset(self, rng: np.random.Generator) -> None:
        pass

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        return copy.deepcopy(
            {agent: self._action[name] for agent, name in agent_names(obs, self._action).items()}
            if self._team
            else self._action
        )


def agent_names(agents: Any, known: Any) -> dict[Hashable, str]:
    return {agent: repr(agent) if repr(agent) in known else str(agent) for agent in agents}


class _OnePerAgent:
    def __init__(self, players: Mapping[str, Player]) -> None:
        self._players = players

    def reset(self, rng: np.random.Generator) -> None:
        for player in self._players.values():
            player.reset(rng)

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        rewards = dict(zip(self._players, info["agent_rewards"], strict=True))
        return {
            agent: self._players[name].act(obs[agent], rewards[name], info[AGENT_INFOS][agent])
            for agent, name in agent_names(obs, self._players).items()
        }


class _OneRule:
    """For a whole team, from the observations by agent to the actions by agent. Or else for each agent by itself.

    Its first call shows which.
    """

    def __init__(self, rule: Any, interface: Interface, name: str, clipped: set[str], alone: bool) -> None:
        seen = interface.observation_space
        taken = interface.action_space
        self._whole = rule_player(rule, None, name, alone)
        self._name = name
        self._checks = {a: LegalActions(seen[a], taken[a], f"{name}, for {a},", clipped) for a in interface.agents}
        self._make_each = lambda: _team_player(dict.fromkeys(interface.agents, rule), interface, name, clipped, False)
        self._player: Player | None = None

    def reset(self, rng: np.random.Generator) -> None:
        self._rng = rng
        (self._player or self._whole).reset(rng)

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        if self._player is not None:
            return self._player.act(obs, reward, info)
        whole = CheckedPlayer(_WithAgentInfos(self._whole), self._legal, self._name)
        try:
            actions = whole.act(obs, reward, info)
            self._player = whole
        except Exception as for_all:
            try:
                each = self._make_each()
                each.reset(self._rng)
                actions = each.act(obs, reward, info)
                self._player = each
            except Exception as for_one:
                for_all.add_note(f"As a rule for one agent, it fails too: {last_line(for_one)}")
                raise for_all from None
        return actions

    def _legal(self, actions: Raw, obs: Raw, info: Info) -> Raw:
        if not (isinstance(actions, Mapping) and obs.keys() <= actions.keys()):
            raise UsageError(f"{self._name} must give a dict with an action for each of {list(obs)}, not {actions!r}.")
        names = agent_names(obs, self._checks).items()
        return {agent: self._checks[own](actions[agent], obs[agent], info[AGENT_INFOS][agent]) for agent, own in names}


class _WithAgentInfos:
    def __init__(self, player: Player) -> None:
        self._player = player

    def reset(self, rng: np.random.Generator) -> None:
        self._player.reset(rng)

    def act(self, obs: Raw, reward: Raw, info: Info) -> Raw:
        return self._player.act(obs, reward, info[AGENT_INFOS])


def _team_player(who: Any, interface: Interface, name: str, clipped: set[str], alone: bool) -> Player:
    seen = interface.observation_space
    taken = interface.action_space
    agents = interface.agents
    if not (isinstance(who, Mapping) or (isinstance(who, str) and who == RANDOM)):
        return _OneRule(who, interface, name, clipped, alone)
    chosen: dict[Any, Any] = by_seat(who, agents, name) if isinstance(who, Mapping) else dict.fromkeys(agents, who)
    if missing := [agent for agent in agents if agent not in chosen]:
        raise UsageError(f"{name} names no player for {', '.join(missing)}.")
    players = {}
    for agent in agents:
        one = chosen[agent]
        only = alone and sum(other is one for other in chosen.values()) == 1
        one = copy.deepcopy(one.agent) if isinstance(one, Trained) else one
        players[agent] = player_for(one, seen[agent], taken[agent], f"{name}, for {agent},", clipped, agent, only)
    return _OnePerAgent(players)


class _AgentLineup:
    """A trained agent acts for all the envs at once. Those that have ended go on showing their last observation."""

    def __init__(self, who: Trained, in_rounds: bool, team: bool) -> None:
        """`in_rounds` says that every reset begins a new round, in which no earlier episode goes on."""
        self._agent = who.agent
        self._sampled = who.sampled
        self._in_rounds = in_rounds
        self._team = team
        self._rows: dict[int, tuple[Raw, float, Info]] = {}

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None]) -> None:
        if self._in_rounds or len(ids) >= len(self._rows):
            self._agent.reset(seeds[0])
            self._rows = {}
        else:
            self._agent.reset(rows=list(ids))

    def act(self, ids: np.ndarray, obs: Any, rewards: np.ndarray, infos: Infos) -> np.ndarray:
        infos = [info[AGENT_INFOS] for info in infos] if self._team else infos
        self._rows |= zip(ids.tolist(), zip(obs, rewards, infos, strict=True), strict=True)
        rows, earned, told = zip(*self._rows.values(), strict=True)
        actions = self._agent.act_rows(rows, earned, told, deterministic=not self._sampled)
        return boxed([actions[env] for env in ids])


class _EachOrAll:
    """A rule is one for each copy if it can play one, and else one for the whole batch. Its first call shows which."""

    def __init__(self, make_each: Callable[[int], BatchedPlayers], whole: BatchedRule, count: int) -> None:
        self._make_each = make_each
        self._whole = whole
        self._count = count
        self._players: BatchedPlayers | None = None

    def reset(self, ids: Sequence[int], seeds: Sequence[int | None]) -> None:
        self._first = ids, seeds
        if self._players is not None:
            self._players.reset(ids, seeds)

    def act(self, ids: np.ndarray, obs: Any, rewards: np.ndarray, infos: Infos) -> np.ndarray:
        if self._players is not None:
            return self._players.act(ids, obs, rewards, infos)
        try:
            trial = self._make_each(2)  # Of two, each gets its own copy of a rule with state.
            trial.reset([0], [0])
            trial.act(np.zeros(1, int), obs[:1], rewards[:1], [infos[0]])
            failure = None
        except Exception as error:
            failure = error
        self._players = self._whole if failure else self._make_each(self._count)
        try:
            self._players.reset(*self._first)
            return self._players.act(ids, obs, rewards, infos)
        except Exception as error:
            if failure:
                error.add_note(f"It got the whole batch, since it fails on one copy too: {last_line(failure)}")
            raise


def batched_players(
    who: Any,
    name: str,
    interface: Interface,
    count: int,
    lockstep: bool,
    seed: int | np.random.Generator | None,
    clipped: set[str],
    simulator: BatchedEnv | None = None,
) -> BatchedPlayers:
    """`who` is "random", a `Constant`, a `Trained` agent, a rule, or for a team a dict of players by agent.

    With `seed`, a player's chance follows from that, and not from the episodes' seeds. With `simulator`, a rule
    may also be one for its whole batch.
    """
    team = bool(interface.agents)
    rng = None if seed is None else np.random.default_rng(seed)
    if simulator is not None and callable(who):
        each = functools.partial(batched_players, who, name, interface, lockstep=lockstep, seed=rng, clipped=clipped)
        return _EachOrAll(lambda count: each(count=count), BatchedRule(who, simulator, name, clipped), count)
    if isinstance(who, Trained):
        return _AgentLineup(who, not lockstep, team)
    if isinstance(who, Constant):
        return Players([_ConstantPlayer(constant_action(interface.action_space, who.kind), team)] * count)
    if team:
        return Players([_team_player(who, interface, name, clipped, count == 1) for _ in range(count)], rng)
    if isinstance(who, Mapping):
        raise UsageError(f"{name} is a dict of players by agent, but here one policy plays. Give one player.")
    both = interface.observation_space, interface.action_space
    return Players([player_for(who, *both, name, clipped, alone=count == 1) for _ in range(count)], rng)


def found_player(who: object, name: str, interface: Interface, encoder: object = None, best: bool = False) -> object:
    """From the form that `read_players` gives to the one that `batched_players` takes."""
    if isinstance(who, Mapping):
        return {agent: _found(one, name, encoder, best) for agent, one in who.items()}
    if isinstance(found := _found(who, name, encoder, best), Trained):
        own = found.agent.interface
        given = {key: getattr(interface, key) for key in ("observation_space", "action_space")}
        try:
            own.check_same(dataclasses.replace(own, **given))
        except UsageError as error:
            raise UsageError(f"{name} does not fit this env. {error}") from None
    return found


def _found(who: object, name: str, encoder: object, best: bool) -> object:
    if isinstance(who, str) and who != RANDOM and (os.path.exists(who) or os.path.isabs(who)):
        agent = load_opponent(who, cast(Code | None, encoder), best)
        sampled = not agent.policy.deterministic_eval
    elif isinstance(who, Agent):
        agent = copy.deepcopy(who)
        sampled = False
    else:
        return who if isinstance(who, str) and who == RANDOM else find(who, name)
    agent.ranges = {}
    return Trained(agent, sampled)
