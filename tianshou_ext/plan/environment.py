"""The one place where a run's env is made and wrapped."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from pettingzoo import AECEnv, ParallelEnv

from tianshou_ext.envs.logged import UNASKED, WithTotals, summed_up
from tianshou_ext.envs.make import POOL, AnyEnv, build_env
from tianshou_ext.envs.native import NativeEnvs
from tianshou_ext.envs.order import InOrder, TeamInOrder, is_reordered, ordered_like
from tianshou_ext.envs.several.opponents import by_seat
from tianshou_ext.envs.several.parallel import TURN_BASED, ParallelEnvAdapter, PlainTeam, as_parallel
from tianshou_ext.envs.several.seats import RIVAL, SEAT_INFO_KEYS, PreviousBySeat, SeatEnv
from tianshou_ext.envs.several.teams import TupleTeam, is_tuple_team
from tianshou_ext.envs.shown import Shown
from tianshou_ext.envs.vector import RunEnvs, make_vector_env
from tianshou_ext.envs.workers import InlineWorker, Make
from tianshou_ext.envs.wrappers import FlatActions, PreviousActionReward, layers, with_masks_in_info
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.seating import Seating
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.own import Wrapper
from tianshou_ext.settings.references import call_problem, find, reference_to
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.spaces.masks import INFO_KEYS
from tianshou_ext.spaces.structured import ActionFormat, is_structured

Envs = RunEnvs | NativeEnvs
_MADE = "_tianshou_ext_made"


def open_env(
    plan: Plan, seating: Seating, extra_kwargs: Values | None = None, plain: bool = False, shown: bool = False
) -> gym.Env | NativeEnvs:
    """The plan's env, wrapped as its policy expects. With `plain`, observations and actions stay the env's own.

    With `shown`, a rule can look at them in that form too.
    """
    kwargs = plan.run.env_kwargs | (extra_kwargs or {})
    if _is_pool(plan):
        kwargs = {"num_envs": plan.run.num_envs, "seed": plan.run.seed * 10_007 % 2**30} | kwargs
    made = build_env(plan.env, copy.deepcopy(kwargs))  # An env may change its arguments.
    try:
        env = adapted(plan, seating, with_wrappers(made, plan.run.wrappers), plain, shown)
    except BaseException:
        made.close()
        raise
    vars(env)[_MADE] = (made,)  # In a tuple, so that nothing that searches an env's attributes follows it.
    return env


def as_made(env: gym.Env | NativeEnvs) -> AnyEnv:
    """Of one from `open_env`: the user's env, before any wrapper of the run's."""
    return vars(env)[_MADE][0]


def with_wrappers(env: AnyEnv, wrappers: Sequence[Wrapper]) -> AnyEnv:
    for code, keywords in wrappers:
        wrapper = find(code, "wrappers")
        if problem := call_problem(wrapper, env, **keywords) or _vector_problem(wrapper, env):
            raise UsageError(f"The wrapper {reference_to(wrapper)} cannot be applied with {keywords}: {problem}.")
        if not isinstance(env := wrapper(env, **keywords), AnyEnv):
            raise UsageError(f"The wrapper {reference_to(wrapper)} returned {type(env).__name__}, not an env.")
    return env


def adapted(plan: Plan, seating: Seating, env: AnyEnv, plain: bool, shown: bool = False) -> gym.Env | NativeEnvs:
    """Behind the package's own wrappers."""
    return (_for_team if plan.entry.algorithm.multi_agent else _for_one)(plan, seating, env, plain, shown)


def _vector_problem(wrapper: object, env: object) -> str:
    for_one = isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
    return "it is for one env, and this is a vector" if for_one and isinstance(env, VectorEnv) else ""


def _is_pool(plan: Plan) -> bool:
    return isinstance(plan.env, str) and plan.env.startswith(POOL)


def _as_team(env: AnyEnv) -> AnyEnv:
    return TupleTeam(env) if isinstance(env, gym.Env) and not isinstance(env, VectorEnv) and is_tuple_team(env) else env


def _opponents(plan: Plan, env: Any) -> object:
    if not plan.kept_opponents:
        return plan.run.opponents
    chosen = by_seat(plan.kept_opponents, env.possible_agents) | by_seat(
        cast(dict, plan.run.opponents), env.possible_agents
    )
    return {str(agent): who for agent, who in chosen.items()}


def _for_team(plan: Plan, seating: Seating, env: AnyEnv, plain: bool, shown: bool) -> gym.Env:
    env = env.env if isinstance(env, ParallelEnvAdapter) else env
    env = _as_team(env)
    if isinstance(env, VectorEnv):
        raise UsageError(f"{plan.algorithm} cannot drive a vector env. Give it one PettingZoo env, and set num_envs.")
    if isinstance(env, AECEnv) and not getattr(env, "metadata", {}).get("is_parallelizable"):
        raise UsageError(f"{plan.algorithm} needs agents that act at once. {TURN_BASED}")
    if isinstance(env, gym.Env):
        raise UsageError(f"{plan.algorithm} needs a PettingZoo env. For one agent use ppo, dqn, redq or rnn-sac.")
    team = seating.team(env, _opponents(plan, env))
    if (then := plan.trained_on) and then.agents:
        team = TeamInOrder(as_parallel(team), then.observation_space, then.action_space)
    adapter = ParallelEnvAdapter(team, state=plan.config.reads_state)
    adapter.log((*plan.run.info_keys, *UNASKED))
    return PlainTeam(adapter) if plain else Shown(adapter) if shown else adapter


def _for_one(plan: Plan, seating: Seating, env: AnyEnv, plain: bool, shown: bool) -> gym.Env | NativeEnvs:
    env = env.env if isinstance(env, ParallelEnvAdapter) else env
    env = _as_team(env) if plan.run.opponents is not None else env
    if seated := isinstance(env, ParallelEnv | AECEnv):
        env = seating.one_seat(env, _opponents(plan, env), plan.algorithm)
    elif plan.run.opponents is not None:
        kind = "a vector env has" if isinstance(env, VectorEnv) else "this one has"
        raise UsageError(f"opponents needs an env with several agents, and {kind} one.")
    if isinstance(env, VectorEnv):
        native = NativeEnvs(env, (*plan.run.info_keys, *UNASKED))
        native.whole_infos = plain
        if plain:
            return native
        if then := plan.trained_on:
            seen, taken = native.own_spaces
            native.own_spaces = ordered_like(seen, then.observation_space), ordered_like(taken, then.action_space)
        interface = interface_of(plan, native)
        native.actions, native.previous = interface.action_format(), interface.previous()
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


def open_training_envs(plan: Plan, seating: Seating, native: bool) -> Envs:
    run = plan.run
    if native:
        return cast(NativeEnvs, open_env(plan, seating))
    make, keys = (
        cast(Make, functools.partial(open_env, plan.for_env_workers(), seating, shown=run.rule is not None)),
        (*INFO_KEYS, *AGENT_INFO_KEYS, *SEAT_INFO_KEYS, *run.info_keys, *UNASKED),
    )
    return make_vector_env(make, run.num_envs, run.vector_env, keys, run.num_envs)


def open_evaluation_envs(
    plan: Plan,
    seating: Seating,
    most: int,
    seed: tuple[int, int],
    extra_kwargs: Values | None = None,
    plain: bool = False,
) -> Envs:
    """As many as the env allows, up to `most`."""
    if _is_pool(plan):
        pool_seed = int(np.random.SeedSequence(seed).generate_state(1)[0] >> 2)
        extra_kwargs = {"num_envs": most, "seed": pool_seed} | (extra_kwargs or {})
    ready = [open_env(plan, seating, extra_kwargs, plain)]
    if isinstance(ready[0], NativeEnvs):
        return ready[0]
    make = cast(Make, lambda: ready.pop() if ready else open_env(plan, seating, extra_kwargs, plain))
    return make_vector_env(make, most, "inline", (), 1)


def local_envs(envs: Envs) -> list[gym.Env | NativeEnvs]:
    """Those that live in this process."""
    if isinstance(envs, NativeEnvs):
        return [envs]
    return [worker.env for worker in envs.workers if isinstance(worker, InlineWorker)]


def check_distinct(*groups: Envs) -> None:
    cores = [_core(env) for envs in groups for env in local_envs(envs)]
    if len(set(map(id, cores))) < len(cores):
        raise UsageError("The env factory returned the same env twice. It must build a new one each time it is called.")


def _core(env: gym.Env | NativeEnvs) -> object:
    core = cast(Any, _made(env)).unwrapped
    return core.env.unwrapped if isinstance(core, ParallelEnvAdapter | SeatEnv) else core


def _made(env: gym.Env | NativeEnvs) -> object:
    return env.envs if isinstance(env, NativeEnvs) else env


def interface_of(plan: Plan, env: gym.Env | NativeEnvs) -> Interface:
    """`env` comes from `open_env`."""
    env = env.env if isinstance(env, PlainTeam) else env
    if isinstance(env, ParallelEnvAdapter):
        actions = {agent.name: agent.env_space for agent in env.format.action_space.agents}
        return Interface(env.format.observation_spaces, actions, env.format.state_space)
    if isinstance(env, NativeEnvs):
        observations, action = env.own_spaces
    else:
        raw = env.env if isinstance(env, PreviousActionReward) and any(plan.run.previous) else env
        observations, action = raw.observation_space, (raw.env if isinstance(raw, FlatActions) else raw).action_space
    one_choice = plan.entry.algorithm.one_choice and is_structured(action)
    return Interface(observations, action, None, *plan.run.previous, one_choice)


def all_layers(env: gym.Env | NativeEnvs) -> list[object]:
    """Outermost first. Those of a vector's copies come after its own."""
    return [*layers(env.envs), *env.layers_of_copies()] if isinstance(env, NativeEnvs) else list(layers(env))


def stated_time_limit(env: gym.Env | NativeEnvs, inner: list[object]) -> int | None:
    limits = [layer._max_episode_steps for layer in inner if isinstance(layer, gym.wrappers.TimeLimit)]
    return min(filter(None, [*limits, env.time_limit if isinstance(env, NativeEnvs) else None]), default=None)
