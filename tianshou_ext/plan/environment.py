"""The one place where a run's env is made, wrapped and described."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym
from gymnasium.wrappers import FrameStackObservation

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.envs.make import make_env
from tianshou_ext.envs.parallel import ParallelEnvAdapter
from tianshou_ext.envs.results import checked_reset
from tianshou_ext.envs.wrappers import PreviousActionReward
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.spaces.masks import mask_size


@dataclass(frozen=True)
class Description:
    """All that setting up a run needs to know of its env."""

    interface: Interface
    masks_in_info: bool
    stacks_frames: bool
    task: Task


def open_env(plan: Plan, **extra_kwargs: object) -> gym.Env:
    """The plan's env, wrapped as its policy expects."""
    env = make_env(plan.env, **(plan.run.env_kwargs | extra_kwargs))
    several = isinstance(env, ParallelEnvAdapter) or not isinstance(env, gym.Env)
    if several != plan.entry.algorithm.multi_agent:
        env.close()
        if several:
            raise UsageError(f"This is a multi-agent env, which {plan.algorithm} cannot drive. Use maddpg.")
        raise UsageError(f"{plan.algorithm} needs a PettingZoo env. For one agent use ppo, dqn, redq or rnn-sac.")
    if several:
        inner = env.env if isinstance(env, ParallelEnvAdapter) else env
        return ParallelEnvAdapter(inner, state=plan.config.reads_state)
    action, reward = plan.run.previous
    return PreviousActionReward(env, action=action, reward=reward) if action or reward else env


def open_envs(stack: contextlib.ExitStack, plan: Plan, count: int, **extra_kwargs: object) -> list[gym.Env]:
    envs = [stack.enter_context(contextlib.closing(open_env(plan, **extra_kwargs))) for _ in range(count)]
    check_distinct(envs)
    return envs


def check_distinct(envs: Sequence[gym.Env]) -> None:
    cores = [(env.env if isinstance(env, ParallelEnvAdapter) else env).unwrapped for env in envs]
    if len(set(map(id, cores))) < len(cores):
        raise UsageError("The env factory returned the same env twice. It must build a new one each time it is called.")


def interface_of(plan: Plan, env: gym.Env) -> Interface:
    """`env` comes from `open_env`."""
    if isinstance(env, ParallelEnvAdapter):
        actions = {agent.name: agent.space for agent in env.format.action_space.agents}
        return Interface(env.format.observation_spaces, actions, env.format.state_space)
    raw = env.env if isinstance(env, PreviousActionReward) and any(plan.run.previous) else env
    return Interface(raw.observation_space, env.action_space, None, *plan.run.previous)


def describe(plan: Plan) -> Description:
    """Open one copy of the env, start an episode in it, and close it."""
    with contextlib.closing(open_env(plan)) as env:
        info = checked_reset(env.reset(seed=plan.run.seed))[1]
        masks_in_info = mask_size(env.action_space) > 0 and "action_mask" in info
        masks_in_info |= isinstance(env, ParallelEnvAdapter) and env.format.saw_mask_in_info
        stacks_frames = isinstance(env, FrameStackObservation) and isinstance(env.observation_space, gym.spaces.Box)
        task = Task(env.observation_space, env.action_space, _time_limit(env))
        return Description(interface_of(plan, env), masks_in_info, stacks_frames, task)


def _time_limit(env: gym.Env) -> int | None:
    """The tightest that any `TimeLimit` around the env states."""
    limits = []
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    return min(limits, default=None)
