"""Everything a run trains with, built and checked before its folder is touched."""

import contextlib
import dataclasses
import functools
from typing import Any

import gymnasium as gym

from tianshou_ext.algorithms.base.device import resolve_device
from tianshou_ext.data.collector import FastCollector
from tianshou_ext.env_results import checked_reset
from tianshou_ext.envs.parallel import ParallelEnvAdapter
from tianshou_ext.envs.vector import make_vector_env
from tianshou_ext.errors import UsageError
from tianshou_ext.runs.evaluation import open_envs, scored_agents
from tianshou_ext.runs.interface import Interface, check_distinct, training_env
from tianshou_ext.runs.plan import Plan
from tianshou_ext.runs.process import default_threads, flushed_denormals, seeded_globals, torch_threads
from tianshou_ext.runs.settings import OffPolicyRun
from tianshou_ext.runs.storage import make_buffer


@dataclasses.dataclass(frozen=True)
class Setup:
    plan: Plan
    interface: Interface
    algorithm: Any
    collector: FastCollector
    eval_envs: list[gym.Env]
    masks_in_info: bool


def whole_rounds(steps: int, num_envs: int) -> int:
    """`steps` rounded up so that every env takes the same number."""
    return -(-steps // num_envs) * num_envs


def build(plan: Plan, stack: contextlib.ExitStack) -> Setup:
    """`stack` closes the envs and restores the process's settings."""
    run, settings = plan.run, plan.config.to_dict()
    if resolve_device(run.device).type == "meta":
        raise UsageError("device must be auto, cpu, cuda or cuda:N, not 'meta'.")
    if run.anneal_lr and not isinstance(run, OffPolicyRun) and settings["lr_schedule"] is None:
        settings["lr_schedule"] = ((0, settings["lr"]), (run.steps, 0.0))
    stack.enter_context(seeded_globals(run.seed))
    stack.enter_context(torch_threads(1))
    with contextlib.closing(training_env(plan)) as probe:
        interface = Interface.of(plan, probe)
        scored_agents(plan, interface.agents)
        algorithm = plan.entry.algorithm.from_spaces(
            probe.observation_space,
            probe.action_space,
            seed=run.seed,
            device=run.device,
            compile=run.compile,
            **settings,
        )
        info = checked_reset(probe.reset(seed=run.seed))[1]
        masks_in_info = algorithm.policy.mask_size > 0 and "action_mask" in info
        masks_in_info |= isinstance(probe, ParallelEnvAdapter) and probe.format.saw_mask_in_info
        buffer = make_buffer(run, probe, algorithm.policy, whole_rounds(run.collect_steps, run.num_envs))
    if isinstance(run, OffPolicyRun):
        algorithm.check_buffer(buffer)
    envs = make_vector_env(functools.partial(training_env, plan), run.num_envs, run.vector_env)
    stack.callback(envs.close)
    if run.vector_env == "inline":
        check_distinct([probe, *(vars(worker)["env"] for worker in envs.workers)])
    collector = FastCollector(algorithm, envs, buffer, exploration_noise=True, seed=run.seed)
    eval_envs = open_envs(stack, plan, run.eval_episodes) if run.eval_every else []
    stack.enter_context(torch_threads(run.threads or default_threads(algorithm, run.batch_size)))
    stack.enter_context(flushed_denormals())
    return Setup(plan, interface, algorithm, collector, eval_envs, masks_in_info)


def check_plan(plan: Plan) -> None:
    """Raise whatever starting this run would raise."""
    with contextlib.ExitStack() as stack:
        build(plan.with_run(vector_env="inline", eval_every=0), stack)
