"""The one place where a run's env is made, wrapped and described."""

import contextlib
import copy
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import FrameStackObservation
from pettingzoo import AECEnv, ParallelEnv

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.envs.goals import Goals, goals_of
from tianshou_ext.envs.logged import UNASKED, WithTotals, summed_up
from tianshou_ext.envs.make import POOL, AnyEnv, build_env
from tianshou_ext.envs.native import NativeEnvs
from tianshou_ext.envs.order import InOrder, TeamInOrder, is_reordered, ordered_like
from tianshou_ext.envs.results import checked_reset
from tianshou_ext.envs.several.opponents import by_seat
from tianshou_ext.envs.several.parallel import TURN_BASED, ParallelEnvAdapter, PlainTeam, as_parallel
from tianshou_ext.envs.several.seats import RIVAL, SEAT_INFO_KEYS, PreviousBySeat, SeatEnv
from tianshou_ext.envs.several.teams import TupleTeam, is_tuple_team
from tianshou_ext.envs.shown import Shown
from tianshou_ext.envs.vector import RunEnvs, make_vector_env
from tianshou_ext.envs.workers import InlineWorker, Make
from tianshou_ext.envs.wrappers import FlatActions, MaskInInfo, PreviousActionReward, layers, with_masks_in_info
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.probe import (
    MOST_STEPS,
    game_moves,
    is_cooperative,
    longest_random_episode,
    pays_alike,
    pays_for_living,
    random_observations,
    warn_if_unrepeatable,
)
from tianshou_ext.plan.problems import space_problem, wrapper_problem
from tianshou_ext.plan.seating import Seating
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.references import call_problem, find, reference_to
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.spaces.masks import INFO_KEYS, mask_size
from tianshou_ext.spaces.structured import ActionFormat, is_structured
from tianshou_ext.tree import Tree

Envs = RunEnvs | NativeEnvs


@dataclass(frozen=True)
class Description:
    """All that setting up a run needs to know of its env."""

    interface: Interface
    masks_in_info: bool
    masks_from_method: bool
    stacks_frames: bool
    task: Task
    seats: list[str]
    """Those that the learner takes in turn, in a PettingZoo env with one learning policy."""
    native_count: int | None
    """How many envs it holds, if it is a vector itself."""
    problem: str
    """Why no new run should start on it, or nothing."""
    seen: Tree | None
    """Observations of random play, for a run that starts from another's normaliser."""
    cooperative: bool
    """Whether random games of self-play paid all the seats alike."""
    goals: Goals | None
    """Of a copy that is closed, so that asking it disturbs no episode, wherever the run's envs live."""
    own_seats: int = 1
    """How many the policy may play in one game of self-play."""


def open_env(
    plan: Plan, seating: Seating, extra_kwargs: Values | None = None, plain: bool = False, shown: bool = False
) -> gym.Env | NativeEnvs:
    """The plan's env, wrapped as its policy expects. With `plain`, observations and actions stay the env's own.

    With `shown`, a rule can look at them in that form too.
    """
    kwargs = plan.run.env_kwargs | (extra_kwargs or {})
    if _is_pool(plan):
        kwargs = {"num_envs": plan.run.num_envs, "seed": plan.run.seed * 10_007 % 2**30} | kwargs
    wrappers = [(find(code, "wrappers"), keywords) for code, keywords in plan.run.wrappers]
    env = build_env(plan.env, copy.deepcopy(kwargs))  # An env may change its arguments.
    try:
        for wrapper, keywords in wrappers:
            if problem := call_problem(wrapper, env, **keywords) or _vector_problem(wrapper, env):
                raise UsageError(f"The wrapper {reference_to(wrapper)} cannot be applied with {keywords}: {problem}.")
            if not isinstance(wrapped := wrapper(env, **keywords), AnyEnv):
                raise UsageError(f"The wrapper {reference_to(wrapper)} returned {type(wrapped).__name__}, not an env.")
            env = wrapped
        return (_for_team if plan.entry.algorithm.multi_agent else _for_one)(plan, seating, env, plain, shown)
    except BaseException:
        env.close()
        raise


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


def probe_steps(plan: Plan) -> int:
    """Steps may be costly. Only where sequences or teams depend on an episode's length is it worth a fixed price."""
    needed = plan.entry.algorithm.multi_agent or "sequence_length" in plan.values()
    return MOST_STEPS if needed else min(MOST_STEPS, plan.run.steps // 10)


def describe(plan: Plan) -> Description:
    """Open one copy of the env, start an episode in it, and close it."""
    with contextlib.closing(open_env(plan, Seating())) as env:
        interface, inner = interface_of(plan, env), list(layers(_made(env)))
        if isinstance(env, NativeEnvs):
            info, from_method = env.reset(plan.run.seed)[1][0], env.masks_from_method
            limit, count = env.time_limit, len(env)
            inner += layers(next(iter(getattr(env.envs.unwrapped, "envs", ())), None))
        else:
            info, limit, count = checked_reset(env.reset(seed=plan.run.seed))[1], None, None
            if not plan.run.seed_episodes:
                warn_if_unrepeatable(env, plan.run.seed)
            from_method = any(isinstance(layer, MaskInInfo) for layer in inner)
        limits = [limit, *(layer._max_episode_steps for layer in inner if isinstance(layer, gym.wrappers.TimeLimit))]
        masks_in_info = mask_size(env.action_space) > 0 and not info.keys().isdisjoint(INFO_KEYS)
        masks_in_info |= isinstance(env, ParallelEnvAdapter) and env.format.saw_mask_in_info
        stacks_frames = isinstance(env, FrameStackObservation) and isinstance(env.observation_space, gym.spaces.Box)
        game = next((layer for layer in inner if isinstance(layer, SeatEnv)), None)
        limit = plan.values().get("episode_length") or min(filter(None, limits), default=None)
        problem, measured = space_problem(interface, info) or wrapper_problem(inner), False
        playable = not (problem or isinstance(env, NativeEnvs))
        if limit is None and "episode_length" in plan.chosen and playable and not game:
            plan.entry.algorithm.check_actions(env.action_space)
            limit, measured = longest_random_episode(cast(gym.Env, env), plan.run.seed, probe_steps(plan)), True
        adapts = plan.run.earlier_run is not None and playable
        seen = random_observations(cast(gym.Env, env), plan.run.seed, probe_steps(plan)) if adapts else None
        goals = None if game else goals_of(env.observation_space, inner)
        both, self_play = (env.observation_space, env.action_space), bool(game and game.self_play)
        task = Task(*both, limit, measured=measured, self_play=self_play, goals=goals is not None)
        if "waves" in plan.chosen and task.is_place and playable and not (game or goals):
            plan.entry.algorithm.check_actions(env.action_space)
            task = dataclasses.replace(task, flat=pays_alike(cast(gym.Env, env), plan.run.seed, probe_steps(plan)))
        if plan.algorithm == "ppo" and "gamma" in plan.chosen and task.discount(1) > 0.99 and playable and not game:
            plan.entry.algorithm.check_actions(env.action_space)
            living_pays = pays_for_living(cast(gym.Env, env), plan.run.seed, probe_steps(plan))
            task = dataclasses.replace(task, living_pays=living_pays)
        if game and playable and task.is_board and "gamma" in plan.chosen:
            task = dataclasses.replace(task, game_moves=game_moves(game.env, plan.run.seed))
        unknown = task.self_play and plan.run.cooperative is None
        cooperative = bool(game and unknown and is_cooperative(game.env, plan.run.seed))
        seats = list(map(str, game.seats)) if game else []
        about = interface, masks_in_info, from_method, stacks_frames, task, seats, count, problem, seen, cooperative
        return Description(*about, goals, game.own_seats if game else 1)
