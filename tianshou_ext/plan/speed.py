"""Settling `compile="auto"` and `vector_env="auto"`."""

import contextlib
import dataclasses

from tianshou_ext.engine.compiler import has_compiler
from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.global_rng import OwnGenerators, global_rng_text
from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.engine.steps import LONGEST_UNROLLING
from tianshou_ext.envs.native import NativeEnvs
from tianshou_ext.envs.portable import portable
from tianshou_ext.envs.results import checked_reset
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.environment import interface_of, open_env
from tianshou_ext.plan.plan import Plan, StepCost
from tianshou_ext.plan.probe import step_seconds
from tianshou_ext.plan.problems import space_problem
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.plan.seating import Seating

SLOW_STEP = 1e-3
"""Seconds. A message to a subprocess and back takes about a tenth of this."""
_WORKERS_START = 10.0
"""Seconds of stepping that it takes to repay starting the subprocesses."""
_REPAID_AFTER, _TAPED_FIRST = 80_000, 40_000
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


def with_cost(plan: Plan) -> Plan:
    """Times a moment of random play, and looks for what would go wrong in another process."""
    if plan.cost is not None:
        return plan
    with OwnGenerators(plan.run.seed):
        with contextlib.closing(open_env(plan, Seating())) as env:
            if isinstance(env, NativeEnvs):
                return dataclasses.replace(plan, cost=StepCost(0.0, "it is a vector already"))
            untouched = global_rng_text()
            if problem := space_problem(interface_of(plan, env), checked_reset(env.reset(seed=plan.run.seed))[1]):
                raise UsageError(problem)
            plan.entry.algorithm.check_actions(env.action_space)
            before, seconds = _as_sent(plan), step_seconds(env, plan.run.seed)
        stays = ""
        if seconds < SLOW_STEP:
            stays = "it is fast"
        elif global_rng_text() != untouched:
            stays = "it draws from a global random generator, which subprocesses would not share"
        elif before is None:
            stays = "it cannot be pickled"
        elif plan.run.callbacks:
            stays = "your callbacks may share state with it"
        else:
            open_env(plan, Seating()).close()  # Making a copy may leave a trace too.
            stays = "it changes data that it shares with your script" * (_as_sent(plan) != before)
    return dataclasses.replace(plan, cost=StepCost(seconds, stays))


def _as_sent(plan: Plan) -> bytes | None:
    """What a subprocess would get: the env's code, with the script's data that it can reach."""
    with contextlib.suppress(UsageError):
        return portable(plan.for_env_workers())
    return None


def repays_workers(plan: Plan) -> bool:
    """`plan` comes from `with_cost`."""
    assert plan.cost is not None
    seconds = plan.seconds if "steps" in plan.open else plan.run.steps * plan.cost.seconds
    return not plan.cost.stays and usable_cores() > 1 and seconds >= 2 * _WORKERS_START


def with_workers_settled(plan: Plan) -> Plan:
    if "vector_env" not in plan.open:
        return plan
    if min(plan.run.num_envs, usable_cores()) == 1 and plan.cost is None:
        return plan.with_run(vector_env="inline")
    plan = with_cost(plan)
    assert plan.cost is not None
    if plan.run.num_envs > 1 and repays_workers(plan):
        return plan.with_run(vector_env="subprocess").remarking(f"Its {plan.run.num_envs} envs step in subprocesses.")
    if plan.cost.seconds >= SLOW_STEP and plan.cost.stays and usable_cores() > 1:
        plan = plan.remarking(f"The env is slow, but stays in this process, as {plan.cost.stays}.")
    return plan.with_run(vector_env="inline")
