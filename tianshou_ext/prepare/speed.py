"""Settling `device`, `compile` and `vector_env`, where they are "auto", and the precision."""

import dataclasses
import itertools

from tianshou_ext.engine.compiling.compiler import has_compiler
from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.engine.steps import LONGEST_UNROLLING
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.prepare.description import Description
from tianshou_ext.prepare.environment import trains_in_atari_vector
from tianshou_ext.prepare.probing import SLOW_STEP

_LARGE_UPDATE = 5e7
"""Hidden weights times batch size, from which a GPU wins even eagerly."""
_WORKERS_START = 10.0
"""Seconds of stepping that it takes to repay starting the subprocesses."""
_REPAID_AFTER = 80_000
_TAPED_FIRST = 40_000
"""In updates. Over the first, a build would save about its own time, so a run that is stopped early never waits."""
_DECISIONS_PER_UPDATE = 10
"""A build saves about as much on one update as on so many calls of the policy."""


def _repays_building(plan: Plan) -> bool:
    """From the settings alone, since compiled sums round differently and a seed must fix the result."""
    values = plan.values()
    unrolled = values.get("sequence_length", 0) + values.get("burn_in", 0)
    return unrolled <= LONGEST_UNROLLING and _work(plan.run) >= _REPAID_AFTER


def _work(run: RunSettings) -> float:
    """In updates."""
    return run.total_updates + (run.steps - run.random_steps) / run.num_envs / _DECISIONS_PER_UPDATE


def with_device_settled(plan: Plan, env: Description) -> Plan:
    """`plan` is fitted to the env. Without graphs, a GPU is up to 5 times slower than a CPU on small networks."""
    if resolve_device(plan.run.device).type != "cuda":
        return plan
    if plan.run.device == "auto" and not plan.run.compile and not _is_large(plan, env):
        why = "It stays off the GPU, where networks as small as these would be slower without compile."
        return plan.setting(device="cpu").remarking(why)
    if "precision" in plan.given:
        return plan
    config = dataclasses.replace(plan.config, precision="tf32")
    return dataclasses.replace(plan, config=config, chosen=plan.chosen | {"precision": "tf32"})


def _is_large(plan: Plan, env: Description) -> bool:
    values = plan.values()
    widths = max(values["hidden_sizes"], values.get("critic_hidden_sizes") or (), key=sum)
    weights = values.get("ensemble_size", 1) * sum(a * b for a, b in itertools.pairwise(widths))
    is_unknown = values["encoder"] is not None
    return is_unknown or env.task.image_side >= LARGE_IMAGE or weights * plan.run.batch_size >= _LARGE_UPDATE


def with_compiling_settled(plan: Plan) -> Plan:
    """CUDA gets graphs, without which a small network is slower there than on a CPU.

    On a CPU, the user's own layers may do what a trace cannot follow.
    """
    if "compile" not in plan.open:
        return plan
    if resolve_device(plan.run.device).type == "cuda":
        return plan.setting(compile=True).recording(compile_after=None)
    if plan.values()["encoder"] is not None or (plan.run.recipe == "classic" and "compile" not in plan.given):
        return plan.with_run(compile=False)
    if (repays := _repays_building(plan)) and not has_compiler():
        plan = plan.remarking("No C++ compiler was found. With one, this run would end sooner.")
    if not (repays and has_compiler()):
        return plan.setting(compile=True).recording(compile_after=None)
    after = int(plan.run.steps * _TAPED_FIRST / _work(plan.run))
    return plan.setting(compile=True).recording(compile_after=0 if plan.budgeted else after)


def repays_workers(plan: Plan) -> bool:
    """`plan` has been probed."""
    assert plan.probe is not None
    seconds = plan.seconds if "steps" in plan.open else plan.run.steps * plan.probe.step_seconds
    return not plan.probe.stays_inline and usable_cores() > 1 and seconds >= 2 * _WORKERS_START


def with_workers_settled(plan: Plan) -> Plan:
    """`plan` has been probed."""
    assert plan.probe is not None
    if "vector_env" not in plan.open:
        return plan
    if trains_in_atari_vector(plan):
        return plan.with_run(vector_env="inline")
    if plan.run.num_envs > 1 and repays_workers(plan):
        return plan.with_run(vector_env="subprocess").remarking(f"Its {plan.run.num_envs} envs step in subprocesses.")
    if plan.probe.step_seconds >= SLOW_STEP and plan.probe.stays_inline and usable_cores() > 1:
        plan = plan.remarking(f"The env is slow, but stays in this process, as {plan.probe.stays_inline}.")
    return plan.with_run(vector_env="inline")
