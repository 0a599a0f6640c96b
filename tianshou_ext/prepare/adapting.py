"""Putting the user's wrappers around an env, and then those that give it the form which a policy expects."""

from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
from gymnasium.vector import VectorEnv
from pettingzoo import AECEnv, ParallelEnv

from tianshou_ext.envs.batched.env import batched_in
from tianshou_ext.envs.batched.teams import JointVector
from tianshou_ext.envs.by_column import as_columns
from tianshou_ext.envs.logged import UNASKED, WithTotals, summed_up
from tianshou_ext.envs.make import AnyEnv
from tianshou_ext.envs.order import InOrder, TeamInOrder, is_reordered, ordered_like
from tianshou_ext.envs.several.opponents import by_seat
from tianshou_ext.envs.several.parallel import TURN_BASED, ParallelEnvAdapter, PlainTeam, as_parallel
from tianshou_ext.envs.several.seats import RIVAL, PreviousBySeat
from tianshou_ext.envs.several.teams import TupleTeam, is_tuple_team
from tianshou_ext.envs.shown import Shown
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.wrappers import FlatActions, PreviousActionReward, with_masks_in_info
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.settings.own import Wrapper
from tianshou_ext.settings.references import call_problem, find, reference_to
from tianshou_ext.spaces.by_column import is_by_column
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.spaces.structured import ActionFormat, is_structured


def with_wrappers(env: AnyEnv, wrappers: Sequence[Wrapper]) -> AnyEnv:
    for code, keywords in wrappers:
        wrapper = find(code, "wrappers")
        if problem := call_problem(wrapper, env, **keywords) or _vector_problem(wrapper, env):
            raise UsageError(f"The wrapper {reference_to(wrapper)} cannot be applied with {keywords}: {problem}.")
        if not isinstance(env := wrapper(env, **keywords), AnyEnv):
            raise UsageError(f"The wrapper {reference_to(wrapper)} returned {type(env).__name__}, not an env.")
    return env


def adapted(plan: Plan, opponents: Opponents, env: AnyEnv, plain: bool, shown: bool = False) -> gym.Env | NativeEnvs:
    """Behind the package's own wrappers."""
    return (_for_team if plan.entry.algorithm.multi_agent else _for_one)(plan, opponents, env, plain, shown)


def _vector_problem(wrapper: object, env: object) -> str:
    for_one = isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
    return "it is for one env, and this is a vector" if for_one and isinstance(env, VectorEnv) else ""


def _as_team(env: AnyEnv) -> AnyEnv:
    return TupleTeam(env) if isinstance(env, gym.Env) and not isinstance(env, VectorEnv) and is_tuple_team(env) else env


def _opponents(plan: Plan, env: Any) -> object:
    if not plan.kept_opponents:
        return plan.run.opponents
    chosen = by_seat(plan.kept_opponents, env.possible_agents) | by_seat(
        cast(dict, plan.run.opponents), env.possible_agents
    )
    return {str(agent): who for agent, who in chosen.items()}


def holds_teams(env: object) -> bool:
    return bool((batched := batched_in(env)) and batched.simulator.agents)


def _batched_team(plan: Plan, env: VectorEnv, plain: bool) -> NativeEnvs:
    if plan.run.opponents is not None or plan.config.reads_state:
        raise UsageError("A batched team takes neither opponents nor use_state. All its agents learn.")
    native = NativeEnvs(env if plain else JointVector(env), (*plan.run.info_keys, *UNASKED, *AGENT_INFO_KEYS))
    native.whole_infos = plain
    return native


def _for_team(plan: Plan, opponents: Opponents, env: AnyEnv, plain: bool, shown: bool) -> gym.Env | NativeEnvs:
    env = env.env if isinstance(env, ParallelEnvAdapter) else env
    env = _as_team(env)
    if isinstance(env, VectorEnv) and holds_teams(env):
        return _batched_team(plan, env, plain)
    if isinstance(env, VectorEnv):
        raise UsageError(f"{plan.algorithm} cannot drive a vector env. Give it one PettingZoo env, and set num_envs.")
    if isinstance(env, AECEnv) and not getattr(env, "metadata", {}).get("is_parallelizable"):
        raise UsageError(f"{plan.algorithm} needs agents that act at once. {TURN_BASED}")
    if isinstance(env, gym.Env):
        raise UsageError(f"{plan.algorithm} needs a PettingZoo env. For one agent use ppo, dqn, redq or rnn-sac.")
    team = opponents.team(env, _opponents(plan, env))
    if (then := plan.trained_on) and then.agents:
        team = TeamInOrder(as_parallel(team), then.observation_space, then.action_space)
    adapter = ParallelEnvAdapter(team, state=plan.config.reads_state)
    adapter.log((*plan.run.info_keys, *UNASKED))
    return PlainTeam(adapter) if plain else Shown(adapter) if shown else adapter


def _for_one(plan: Plan, opponents: Opponents, env: AnyEnv, plain: bool, shown: bool) -> gym.Env | NativeEnvs:
    env = env.env if isinstance(env, ParallelEnvAdapter) else env
    if holds_teams(env):
        raise UsageError(
            f"Each copy of this env holds a team, and {plan.algorithm} is for one agent. Use mappo or maddpg."
        )
    env = _as_team(env) if plan.run.opponents is not None else env
    if seated := isinstance(env, ParallelEnv | AECEnv):
        env = opponents.one_seat(env, _opponents(plan, env), plan.algorithm)
    elif plan.run.opponents is not None:
        kind = "a vector env has" if isinstance(env, VectorEnv) else "this one has"
        raise UsageError(f"opponents needs an env with several agents, and {kind} one.")
    if (then := plan.trained_on) and is_by_column(then.observation_space):
        env = as_columns(env, then.observation_space, then.action_space)
    if isinstance(env, VectorEnv):
        native = NativeEnvs(env, (*plan.run.info_keys, *UNASKED))
        native.whole_infos = plain
        if plain:
            return native
        if then := plan.trained_on:
            seen, taken = native.own_spaces
            native.own_spaces = ordered_like(seen, then.observation_space), ordered_like(taken, then.action_space)
        interface = interface_of(plan, native)
        native.actions = interface.action_format()
        native.previous = interface.previous()
        native.observation_space, native.action_space = interface.policy_spaces()
        return native
    env = with_masks_in_info(env)
    env = WithTotals(env, plan.run.info_keys, unless=RIVAL) if summed_up(plan.run.info_keys) else env
    if plain:
        return env
    env = Shown(env) if shown else env
    if (then := plan.trained_on) and (
        is_reordered(env.observation_space, then.observation_space) or is_reordered(env.action_space, then.action_space)
    ):
        env = InOrder(env, then.observation_space, then.action_space)
    if is_structured(env.action_space):
        env = FlatActions(env, ActionFormat(env.action_space, plan.entry.algorithm.one_choice))
    action, reward = plan.run.previous
    return (
        (PreviousBySeat if seated else PreviousActionReward)(env, action=action, reward=reward)
        if action or reward
        else env
    )


def interface_of(plan: Plan, env: gym.Env | NativeEnvs) -> Interface:
    """`env` comes from `open_env`."""
    env = env.env if isinstance(env, PlainTeam) else env
    if isinstance(env, ParallelEnvAdapter):
        actions = {agent.name: agent.env_space for agent in env.format.action_space.agents}
        return Interface(env.format.observation_spaces, actions, env.format.state_space)
    if isinstance(env, NativeEnvs) and holds_teams(env.envs):
        by_agent: Any = env.envs.env if isinstance(env.envs, JointVector) else env.envs
        return Interface(dict(by_agent.single_observation_space), dict(by_agent.single_action_space))
    if isinstance(env, NativeEnvs):
        observations, action = env.own_spaces
    else:
        raw = env.env if isinstance(env, PreviousActionReward) and any(plan.run.previous) else env
        observations = raw.observation_space
        action = (raw.env if isinstance(raw, FlatActions) else raw).action_space
    one_choice = plan.entry.algorithm.one_choice and is_structured(action)
    return Interface(observations, action, None, *plan.run.previous, one_choice)
