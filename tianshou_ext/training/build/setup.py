"""Everything a run trains with, built and checked before its folder is touched."""

import contextlib
import dataclasses
import functools
import os
import warnings

import torch
from torch import nn

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.recipe import is_watched, steps_for_batched
from tianshou_ext.collect.collector import FastCollector
from tianshou_ext.collect.other_seats import OtherSeats
from tianshou_ext.collect.self_play import SelfPlay
from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.global_rng import OwnGenerators, restore_global_rng, seeded_state
from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.engine.process import flushed_denormals, torch_threads
from tianshou_ext.envs.goals import INTERFACE
from tianshou_ext.envs.players.rules import SharedState, own_copy
from tianshou_ext.envs.results import old_api_explained
from tianshou_ext.errors import UsageError, last_line
from tianshou_ext.inference.agent import load_opponent
from tianshou_ext.inference.evaluation import DURING_TRAINING, scored_agents
from tianshou_ext.nets.layers import EnsembleLinear
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.description import Description, describe
from tianshou_ext.prepare.environment import Envs, batched_env, check_distinct, open_evaluation_envs, open_training_envs
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.prepare.probing import probed
from tianshou_ext.prepare.speed import with_compiling_settled, with_device_settled, with_workers_settled
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.limits import total_of
from tianshou_ext.settings.names import AUTO
from tianshou_ext.spaces.privileged import usual_critic_only
from tianshou_ext.spaces.warp import BLIND_REACH
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.training.build.storage import buffer_device, check_sizes, make_buffer
from tianshou_ext.training.build.warm_start import inherited_settings

_LARGE_UPDATE = 5e7
"""Trained weights times batch size above which more threads pay for their overhead."""
_MAX_THREADS = 8
_SNAPSHOTS = 20
_FEWEST_ROUNDS = 2
_USUAL_ROUNDS = 8
"""Of whole episodes in every copy of a batched simulator, between two evaluations. Each takes a round itself."""
_SHORTEST_GUESS = 100
"""At the length of episodes with no time limit, which a trained agent may make longer than random play does."""
_NO_BOUNDS = f"Its actions have no bounds, so it keeps them within {BLIND_REACH:g} of 0. For larger ones, state bounds."
_DEADLINE = "The observation shows when an episode ends, so nothing after that counts (finite_horizon)."


@dataclasses.dataclass(frozen=True)
class Setup:
    plan: Plan
    env: Description
    algorithm: Learner
    collector: FastCollector
    envs: Envs
    eval_envs: Envs | None
    """None if evaluation borrows the training envs."""
    generators: OwnGenerators


def with_probe(plan: Plan) -> Plan:
    """The probe sees the env's parts in the order of any run that this one starts from."""
    if plan.run.earlier_run is not None and plan.trained_on is None:
        plan = dataclasses.replace(plan, trained_on=read_policy(plan.run.earlier_run)["interface"], probe=None)
    return probed(plan)


def build(plan: Plan, stack: contextlib.ExitStack, new: bool = True, env: Description | None = None) -> Setup:
    """`stack` closes the envs and restores the process's settings. A run that is not `new` is spared some checks.

    `env` spares describing it again.
    """
    if resolve_device(plan.run.device).type == "meta":
        raise UsageError("device must be auto, cpu, cuda or cuda:N, not 'meta'.")
    if (device := resolve_device(plan.run.device)).type == "cuda":
        torch.cuda.init()  # So that its generator is seeded and restored with the others.
        stack.enter_context(torch.cuda.device(device))  # Or pinned memory would open a context on GPU 0.
    generators = stack.enter_context(OwnGenerators(plan.run.seed))
    stack.enter_context(torch_threads(1))
    plan = with_probe(plan)
    env = env or describe(plan)
    load = functools.partial(load_opponent, encoder=plan.values()["encoder"])
    restore_global_rng(seeded_state(plan.run.seed))  # How the env was probed must not shape the run.
    if new and env.problem:
        raise UsageError(env.problem)
    plan = with_workers_settled(plan)
    known = _vector_size(plan, env) | ({"cooperative": env.cooperative} if plan.run.cooperative is None else {})
    if new and "num_envs" not in known | plan.given and not _can_be_copied(plan.run.rule):
        known["num_envs"] = 1
    if plan.run.finite_horizon == AUTO:
        known["finite_horizon"] = env.finite_horizon
        plan = plan.remarking(_DEADLINE) if env.finite_horizon else plan
    if new and plan.run.is_live and plan.run.eval_every and not env.native_count:
        known |= {name: value for name, value in _rare_evaluations(plan, env).items() if name not in plan.given}
    plan = with_compiling_settled(plan.fitted(env.task, **known | (inherited_settings(plan, env) if new else {})))
    plan = with_device_settled(plan, env)
    plan = _with_whole_episodes(plan, env) if env.batched and not plan.run.holds_out else plan
    run = plan.run
    scored_agents(plan, env.interface.agents)
    check_sizes(plan, env)
    algorithm = plan.entry.algorithm.from_spaces(
        *env.interface.policy_spaces(), seed=run.seed, device=run.device, compile=run.compile, **plan.config.to_dict()
    )
    if algorithm.policy.actions.warp and not run.imitates and not run.earlier_run:
        plan = plan.remarking(_NO_BOUNDS)
    for runner in (algorithm.runner, algorithm.policy.runner):
        runner.defers = run.record.compile_after != 0
    if algorithm.reward_pipeline.hindsight is not None:
        if env.goals is None:
            raise UsageError(f"hindsight needs an env with goals: {INTERFACE}.")
        algorithm.reward_pipeline.hindsight.goals = env.goals
    device, why_not = buffer_device(plan, env, algorithm)
    plan = plan.remarking(why_not) if why_not else plan
    buffer = make_buffer(run, env, device)
    algorithm.check_buffer(buffer)
    envs = stack.enter_context(
        contextlib.closing(open_training_envs(plan, Opponents(load), env.native_count is not None))
    )
    check_distinct(envs)
    collector = FastCollector(
        algorithm, envs, buffer, exploration_noise=True, seed=run.seed, seed_episodes=run.seed_episodes
    )
    collector.finite_horizon = bool(run.finite_horizon)
    collector.staggers = env.batched and not run.finite_horizon
    collector.replays = not run.is_live
    collector.totals = list(map(total_of, run.limits))
    eval_envs = _evaluation_envs(plan, Opponents(load, evaluating=True), envs, stack)
    if env.task.self_play:
        if run.eval_every and eval_envs is None:
            raise UsageError("Self-play is evaluated against another opponent, so it needs eval_envs of its own.")
        every = max(1, run.total_at(0) // _SNAPSHOTS)
        policy = algorithm.policy
        on_policy = run.updates_by(0) is None
        others = OtherSeats(run.num_envs, policy.mask_size, collector.store_aside, on_policy) if run.all_seats else None
        collector.stepper = SelfPlay(collector.stepper, policy, run.seed, run.opponent_pool, every, others)
    stack.enter_context(torch_threads(run.threads or default_threads(algorithm, run.batch_size)))
    stack.enter_context(flushed_denormals())
    return Setup(plan, env, algorithm, collector, envs, eval_envs, generators)


def _rare_evaluations(plan: Plan, env: Description) -> Values:
    """For a live run, where they take their steps from training. They get about a tenth."""
    assert plan.probe is not None
    length = env.task.known_limit or max((episode.length for episode in plan.probe.episodes), default=1)
    episodes = plan.given.get("eval_episodes") or min(max(plan.run.steps // (40 * length), 1), plan.run.eval_episodes)
    return {"eval_episodes": episodes, "eval_every": max(plan.run.eval_every, 10 * episodes * length)}


def _can_be_copied(rule: object) -> bool:
    try:
        if callable(rule):
            own_copy(rule, None, "")
    except SharedState:
        return False
    return True


def _vector_size(plan: Plan, env: Description) -> Values:
    if env.native_count is None:
        return {}
    if plan.given.get("num_envs", env.native_count) != env.native_count or plan.run.vector_env != "inline":
        raise UsageError(
            f"The env is a vector of {env.native_count} already. Leave out num_envs and vector_env, "
            "and set its size where it is made."
        )
    usual = {
        "steps": steps_for_batched(env.native_count, env.task.known_limit),
        "eval_episodes": min(env.native_count, 64),
        "critic_only": usual_critic_only(env.interface.observation_space),
    }
    return {"num_envs": env.native_count} | {k: v for k, v in usual.items() if env.batched and k not in plan.given}


def _with_whole_episodes(plan: Plan, env: Description) -> Plan:
    """An evaluation in the training simulator cuts its episodes. Too many would hide their later steps for good."""
    probed_lengths = [episode.length for episode in plan.probe.episodes] if plan.probe else []
    length = env.task.known_limit or max([_SHORTEST_GUESS, *probed_lengths])
    needs_many = "eval_every" in plan.given or is_watched(plan.given) or plan.run.imitates or plan.run.limits
    least = (_FEWEST_ROUNDS if needs_many else _USUAL_ROUNDS) * length * plan.run.num_envs
    if not 0 < plan.run.eval_every < least:
        return plan
    why = f"Evaluations borrow the simulator and cut its episodes, so they come only every {least:,} steps."
    return (plan.remarking(why) if "eval_every" in plan.given else plan).setting(eval_every=least)


def _evaluation_envs(plan: Plan, opponents: Opponents, training: Envs, stack: contextlib.ExitStack) -> Envs | None:
    run = plan.run
    if not (run.eval_every and (run.eval_envs or batched_env(training))):
        return None
    try:
        most = min(run.eval_episodes, run.eval_envs)
        envs = open_evaluation_envs(
            plan.held_out(), opponents, most, (run.seed, DURING_TRAINING), at_once=run.eval_episodes
        )
    except Exception as error:  # The same call has just worked for training, unless this env is another.
        if run.holds_out:
            raise
        warnings.warn(
            f"No further copy of the env would open ({last_line(error)}), so evaluation borrows the training "
            "envs. Set eval_envs=0 to ask for that.",
            stacklevel=2,
        )
        return None
    stack.callback(envs.close)
    check_distinct(training, envs)
    return envs


@old_api_explained()
def check_plan(plan: Plan) -> None:
    """Raise whatever starting this run would raise, apart from its device, where it would open a context."""
    with contextlib.ExitStack() as stack:
        build(plan.with_run(device="cpu", vector_env="inline", eval_envs=min(plan.run.eval_envs, 1)), stack)


def default_threads(algorithm: nn.Module, batch_size: int) -> int:
    layers = [m for m in algorithm.modules() if isinstance(m, nn.Linear | EnsembleLinear | nn.RNNBase)]
    weights = sum(p.numel() for layer in layers for p in layer.parameters() if p.requires_grad)
    if weights * batch_size < _LARGE_UPDATE:
        return 1
    # Half the cores: torch's threads spin, and slow down a hundredfold if they must share a core.
    limit = int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or _MAX_THREADS)
    return max(1, min(usable_cores() // 2, limit))
