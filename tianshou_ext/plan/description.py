"""All that setting up a run needs to know of its env, from one copy of it and some random play."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.envs.goals import Goals, goals_of
from tianshou_ext.envs.native import NativeEnvs
from tianshou_ext.envs.results import checked_reset
from tianshou_ext.envs.several.parallel import ParallelEnvAdapter
from tianshou_ext.envs.several.seats import SeatEnv
from tianshou_ext.envs.wrappers import MaskInInfo
from tianshou_ext.plan import probe
from tianshou_ext.plan.deadline import shows_deadline
from tianshou_ext.plan.environment import all_layers, interface_of, open_env, stated_time_limit
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.problems import space_problem, wrapper_problem
from tianshou_ext.plan.seating import Seating
from tianshou_ext.settings.names import AUTO
from tianshou_ext.spaces.masks import INFO_KEYS, mask_size
from tianshou_ext.tree import Tree

PROBES_SHARE = 0.1
"""Of a run's steps for each probe, and of its `max_seconds` for them all."""


@dataclass(frozen=True)
class Description:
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
    own_seats: int
    """How many the policy may play in one game of self-play."""
    finite_horizon: bool
    """The setting, or what "auto" makes of it."""


def _probe_steps(plan: Plan, copies: int) -> int:
    """Steps may be costly. Only where sequences or teams depend on an episode's length is it worth a fixed price."""
    share = min(probe.MOST_STEPS, int(PROBES_SHARE * plan.run.steps) // copies)
    needed = plan.entry.algorithm.multi_agent or "sequence_length" in plan.values()
    return max(probe.MOST_STEPS // copies, share) if needed else share


def describe(plan: Plan) -> Description:
    """Open one copy of the env, play a little in it, and close it."""
    with contextlib.closing(open_env(plan, Seating())) as env:
        interface, inner, seed = interface_of(plan, env), all_layers(env), plan.run.seed
        if isinstance(env, NativeEnvs):
            info, from_method, count = env.reset(seed)[1][0], env.masks_from_method, len(env)
        else:
            info, count = checked_reset(env.reset(seed=seed))[1], None
            if not plan.run.seed_episodes:
                probe.warn_if_unrepeatable(env, seed)
            from_method = any(isinstance(layer, MaskInInfo) for layer in inner)
        masks_in_info = mask_size(env.action_space) > 0 and not info.keys().isdisjoint(INFO_KEYS)
        masks_in_info |= isinstance(env, ParallelEnvAdapter) and env.format.saw_mask_in_info
        stacks_frames = isinstance(env, FrameStackObservation) and isinstance(env.observation_space, gym.spaces.Box)
        game = next((layer for layer in inner if isinstance(layer, SeatEnv)), None)
        goals = None if game else goals_of(env.observation_space, inner)
        limit = plan.values().get("episode_length") or stated_time_limit(env, inner)
        task = Task(env.observation_space, env.action_space, limit, goals=goals is not None)
        task = dataclasses.replace(task, self_play=bool(game and game.self_play))
        problem, finite, seen = space_problem(interface, info) or wrapper_problem(inner), False, None
        until = time.monotonic() + PROBES_SHARE * (plan.run.max_seconds or math.inf)
        play = functools.partial(probe.RandomPlay, env, seed, _probe_steps(plan, count or 1), until)
        if not problem:
            plan.entry.algorithm.check_actions(env.action_space)
            task, finite, deadline = _with_episode_length(plan, task, play(), is_game=game is not None)
            if count is None:
                seen = probe.random_observations(play()) if plan.run.earlier_run is not None else None
                task = _with_game_length(plan, task, game, until) if game else _with_reward_kind(plan, task, play)
            task = dataclasses.replace(task, deadline=deadline)
        unknown = task.self_play and plan.run.cooperative is None
        return Description(
            interface,
            masks_in_info,
            from_method,
            stacks_frames,
            task,
            seats=list(map(str, game.seats)) if game else [],
            native_count=count,
            problem=problem,
            seen=seen,
            cooperative=bool(game and unknown and probe.is_cooperative(game.env, seed, until)),
            goals=goals,
            own_seats=game.own_seats if game else 1,
            finite_horizon=finite if plan.run.finite_horizon == AUTO else bool(plan.run.finite_horizon),
        )


def _with_episode_length(
    plan: Plan, task: Task, play: probe.RandomPlay, is_game: bool
) -> tuple[Task, bool, int | None]:
    """The task with a measured length, whether its time limit ends it, and if so after how many steps."""
    bounds, finite = probe.field_bounds(play.env.observation_space), plan.run.finite_horizon
    measures = task.time_limit is None and "episode_length" in plan.chosen and not is_game
    played = probe.observed_episodes(play) if measures or (finite == AUTO and bounds.size) else []
    if measures:
        length = probe.longest_episode([own.episode for own in played])
        task = dataclasses.replace(task, time_limit=length, measured=True)
    if finite == AUTO:
        finite = bool(played) and shows_deadline(played, task.time_limit, bounds)
    longest = max((own.episode.length for own in played if own.episode.truncated), default=None)
    return task, bool(finite), (task.time_limit or longest) if finite else None


def _with_reward_kind(plan: Plan, task: Task, play: Callable[[], probe.RandomPlay]) -> Task:
    if "waves" in plan.chosen and task.is_place and not task.goals:
        task = dataclasses.replace(task, flat=probe.pays_alike(play()))
    if plan.algorithm == "ppo" and "gamma" in plan.chosen and task.discount(1) > 0.99:
        task = dataclasses.replace(task, living_pays=probe.pays_for_living(play()))
    return task


def _with_game_length(plan: Plan, task: Task, game: SeatEnv, until: float) -> Task:
    if not (task.is_board and "gamma" in plan.chosen):
        return task
    return dataclasses.replace(task, game_moves=probe.game_moves(game.env, plan.run.seed, until))
