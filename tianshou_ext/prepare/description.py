"""All that setting up a run needs to know of its env, from one copy of it and from the probe."""

import contextlib
import dataclasses
from dataclasses import dataclass

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.envs.goals import Goals, goals_of
from tianshou_ext.envs.results import checked_reset
from tianshou_ext.envs.several.parallel import ParallelEnvAdapter
from tianshou_ext.envs.several.seats import SeatEnv
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.wrappers import MaskInInfo
from tianshou_ext.plan.deadline import shows_deadline
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.probe import Probe, is_cooperative
from tianshou_ext.prepare.adapting import interface_of
from tianshou_ext.prepare.environment import all_layers, batched_env, open_env, stated_time_limit
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.prepare.probing import probed
from tianshou_ext.prepare.problems import space_problem, wrapper_problem
from tianshou_ext.prepare.resets import warn_if_unrepeatable
from tianshou_ext.settings.names import AUTO
from tianshou_ext.spaces.masks import INFO_KEYS, mask_size
from tianshou_ext.tree import Tree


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
    batched: bool
    """Whether it is a simulator that steps its copies as tensors."""
    problem: str
    """Why no new run should start on it, or nothing."""
    seen: Tree | None
    """Observations of random play, for a run that starts from another's normaliser."""
    cooperative: bool
    """Whether random games of self-play paid all the seats alike."""
    goals: Goals | None
    """Of a copy in this process, wherever the run's envs live."""
    own_seats: int
    """How many the policy may play in one game of self-play."""
    finite_horizon: bool
    """The setting, or what "auto" makes of it."""


def describe(plan: Plan) -> Description:
    """Probes the env, unless the plan has done that."""
    probe = probed(plan).probe
    assert probe is not None
    with contextlib.closing(open_env(plan, Opponents())) as env:
        interface = interface_of(plan, env)
        inner = all_layers(env)
        seed = plan.run.seed
        if isinstance(env, NativeEnvs):
            info = env.reset(seed)[1][0]
            from_method = env.masks_from_method
            count = len(env)
        else:
            info = checked_reset(env.reset(seed=seed))[1]
            count = None
            if not plan.run.seed_episodes:
                warn_if_unrepeatable(env, seed)
            from_method = any(isinstance(layer, MaskInInfo) for layer in inner)
        masks_in_info = mask_size(env.action_space) > 0 and not info.keys().isdisjoint(INFO_KEYS)
        masks_in_info |= isinstance(env, ParallelEnvAdapter) and env.format.saw_mask_in_info
        stacks_frames = isinstance(env, FrameStackObservation) and isinstance(env.observation_space, gym.spaces.Box)
        game = next((layer for layer in inner if isinstance(layer, SeatEnv)), None)
        goals = None if game else goals_of(env.observation_space, inner)
        limit = plan.values().get("episode_length") or stated_time_limit(env, inner)
        task = Task(env.observation_space, env.action_space, limit, goals=goals is not None)
        batched = batched_env(env)
        task = dataclasses.replace(task, self_play=bool(game and game.self_play))
        problem = space_problem(interface, info) or wrapper_problem(inner)
        if not problem:
            plan.entry.algorithm.check_actions(env.action_space)
    stated = batched is not None and batched.simulator.states_finite_horizon
    task, finite_horizon = _with_episode_length(plan, task, probe, game is not None, stated)
    if task.self_play and probe.observed:
        task = dataclasses.replace(task, game_moves=probe.steps / len(probe.observed))
    elif not game and probe.observed:
        flat = task.is_place and not task.goals and probe.has_constant_reward()
        task = dataclasses.replace(task, flat=flat)
    return Description(
        interface,
        masks_in_info,
        from_method,
        stacks_frames,
        task,
        seats=list(map(str, game.seats)) if game else [],
        native_count=count,
        batched=batched is not None,
        problem=problem,
        seen=None if count and not batched else probe.observations,
        cooperative=task.self_play and bool(is_cooperative(probe.episodes)),
        goals=goals,
        own_seats=game.own_seats if game else 1,
        finite_horizon=finite_horizon,
    )


def _with_episode_length(plan: Plan, task: Task, probe: Probe, is_game: bool, stated: bool) -> tuple[Task, bool]:
    """The task with a measured length and its deadline, and whether its time limit ends it, which may be `stated`."""
    if task.time_limit is None and "episode_length" in plan.chosen and not is_game:
        task = dataclasses.replace(task, time_limit=probe.time_limit(), measured=True)
    finite = plan.run.finite_horizon
    if finite == AUTO:
        finite = stated or (probe.bounds.size > 0 and shows_deadline(probe.observed, task.time_limit, probe.bounds))
    longest = max((episode.length for episode in probe.episodes if episode.truncated), default=None)
    return dataclasses.replace(task, deadline=(task.time_limit or longest) if finite else None), bool(finite)
