"""Everything a run trains with, built and checked before its folder is touched."""

import contextlib
import dataclasses
import functools
import os

import gymnasium as gym
from torch import nn

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.collect.collector import FastCollector
from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.process import flushed_denormals, seeded_globals, torch_threads, usable_cores
from tianshou_ext.envs.vector import make_vector_env
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import MAX_ENVS, scored_agents
from tianshou_ext.nets.layers import EnsembleLinear
from tianshou_ext.plan.environment import Description, check_distinct, describe, open_env, open_envs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.training.storage import make_buffer

_LARGE_UPDATE = 5e7
"""Trained weights times batch size above which more threads pay for their overhead."""
_MAX_THREADS = 8


@dataclasses.dataclass(frozen=True)
class Setup:
    plan: Plan
    env: Description
    algorithm: Learner
    collector: FastCollector
    eval_envs: list[gym.Env]


def build(plan: Plan, stack: contextlib.ExitStack) -> Setup:
    """`stack` closes the envs and restores the process's settings."""
    if resolve_device(plan.run.device).type == "meta":
        raise UsageError("device must be auto, cpu, cuda or cuda:N, not 'meta'.")
    stack.enter_context(seeded_globals(plan.run.seed))
    stack.enter_context(torch_threads(1))
    env = describe(plan)
    plan = plan.fitted(env.task)
    run = plan.run
    scored_agents(plan, env.interface.agents)
    algorithm = plan.entry.algorithm.from_spaces(
        *env.interface.policy_spaces(), seed=run.seed, device=run.device, compile=run.compile, **plan.config.to_dict()
    )
    buffer = make_buffer(run, env, algorithm.policy)
    algorithm.check_buffer(buffer)
    envs = make_vector_env(functools.partial(open_env, plan), run.num_envs, run.vector_env)
    stack.callback(envs.close)
    eval_envs = open_envs(stack, plan, min(run.eval_episodes, MAX_ENVS)) if run.eval_every else []
    if run.vector_env == "inline":
        check_distinct([*eval_envs, *(vars(worker)["env"] for worker in envs.workers)])
    collector = FastCollector(algorithm, envs, buffer, exploration_noise=True, seed=run.seed)
    stack.enter_context(torch_threads(run.threads or default_threads(algorithm, run.batch_size)))
    stack.enter_context(flushed_denormals())
    return Setup(plan, env, algorithm, collector, eval_envs)


def check_plan(plan: Plan) -> None:
    """Raise whatever starting this run would raise."""
    with contextlib.ExitStack() as stack:
        build(plan.with_run(vector_env="inline", eval_every=0), stack)


def default_threads(algorithm: nn.Module, batch_size: int) -> int:
    layers = [m for m in algorithm.modules() if isinstance(m, nn.Linear | EnsembleLinear | nn.RNNBase)]
    weights = sum(p.numel() for layer in layers for p in layer.parameters() if p.requires_grad)
    if weights * batch_size < _LARGE_UPDATE:
        return 1
    # Half the cores: torch's threads spin, and slow down a hundredfold if they must share a core.
    limit = int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or _MAX_THREADS)
    return max(1, min(usable_cores() // 2, limit))
