"""Evaluating a policy in the middle of its run, and keeping it."""

import copy
import dataclasses
import warnings
from collections.abc import Callable

import numpy as np

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.collect.episodes import Cut
from tianshou_ext.collect.stepping import stepper_for
from tianshou_ext.engine.global_rng import restore_global_rng
from tianshou_ext.envs.several.seats import seat_partners
from tianshou_ext.inference.agent import Agent
from tianshou_ext.inference.evaluation import DURING_TRAINING, Evaluation, Match, score_of, walks_through_data
from tianshou_ext.inference.ranges import Ranges
from tianshou_ext.prepare.environment import local_envs
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.store.policy_file import SavedPolicy
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.training.periodic.run_state import RunState

_RANDOM_MOVES = 0.1
"""The share of random moves in a duel, without which two policies would play one game over and over."""


def play(
    setup: Setup,
    policy: BasePolicy,
    state: RunState,
    on_step: Callable[[], None] = lambda: None,
    stream: int = DURING_TRAINING,
    episodes: int | None = None,
    cut: Cut | None = None,
) -> Evaluation:
    """Leaves training as it was, even where it borrows the training envs. `state` remembers if that fails."""
    run = setup.plan.run
    collector = setup.collector
    envs = stepper_for(setup.eval_envs) if setup.eval_envs else collector.stepper
    if run.cooperative and setup.eval_envs:
        seat_partners(local_envs(setup.eval_envs), _agent(setup, policy))
    before = setup.generators.state()
    seeds = not (state.replay_failed or run.is_live)
    try:
        if setup.eval_envs and walks_through_data(setup.plan, setup.eval_envs):
            envs.count = 1  # Each copy would play the same records.
        match = Match(policy, envs, setup.plan, setup.env.interface.agents, (run.seed, stream), on_step, cut=cut)
        result = match.play(episodes or run.eval_episodes, None if run.seed_episodes else envs.count if seeds else 0)
    finally:
        restore_global_rng(before)
        if setup.eval_envs is None and not seeds:
            collector.reset_env()
    if setup.eval_envs is None and seeds and collector.replay():
        state.replay_failed = True  # Seeding it each time could keep it at the start of its data.
        warnings.warn(
            "The training episode could not be replayed after evaluation had borrowed its env. From now on, each "
            "evaluation cuts that episode and plays the env's next ones, without seeding it.",
            stacklevel=2,
        )
    return result


def _agent(setup: Setup, policy: BasePolicy) -> Agent:
    """It plays as it would once saved, also if it is made within a training step."""
    policy = copy.deepcopy(policy)
    policy.is_within_training_step = False
    return Agent(dataclasses.replace(saved_policy(setup, None, {}), policy=policy))


def lead_over_best(setup: Setup, state: RunState, on_step: Callable[[], None]) -> float | None:
    """The policy's score against the best so far, less that one's against it. None if no duel decides."""
    run = setup.plan.run
    policy = setup.algorithm.policy
    if state.champion is None or not has_duels(setup):
        return None
    assert setup.eval_envs is not None
    envs = local_envs(setup.eval_envs)
    best = copy.deepcopy(policy)
    scores = []
    best.load_state_dict(state.champion)
    try:
        for one, other in ((policy, best), (best, policy)):
            seat_partners(envs, _agent(setup, other), _RANDOM_MOVES)
            scores.append(score_of(play(setup, one, state, on_step, episodes=run.duel_episodes), setup.plan))
    finally:
        seat_partners(envs, RANDOM)
    return scores[0] - scores[1]


def has_duels(setup: Setup) -> bool:
    run = setup.plan.run
    return bool(run.duel_episodes and setup.env.task.self_play and not run.cooperative)


def summary(result: Evaluation, info_defaults: dict[str, float]) -> dict[str, float]:
    """The means that go into a row of metrics.csv."""
    values = {"return": result.mean, "return_std": result.std}
    values |= {f"{agent}/return": float(returns.mean()) for agent, returns in result.agent_returns.items()}
    for seat, counts in result.outcomes.items():
        values |= {f"{seat}/{name}": count / sum(counts.values()) for name, count in counts.items()}
    given = {key: last[~np.isnan(last)] for key, last in result.info.items()}
    info = info_defaults | {key: float(last.mean()) for key, last in given.items() if len(last)}
    return values | {f"info/{key}": value for key, value in info.items()}


def saved_policy(setup: Setup, score: float | None, ranges: Ranges) -> SavedPolicy:
    plan = setup.plan
    env = setup.env
    collector = setup.collector
    needs_info = env.masks_in_info or "mask" in getattr(collector.buffer, "policy", {})
    parts = (plan.algorithm, plan.config, env.interface, setup.algorithm.policy)
    return SavedPolicy(
        *parts, needs_info, collector.collect_step, score, env.masks_from_method, plan.recorded(), ranges
    )
