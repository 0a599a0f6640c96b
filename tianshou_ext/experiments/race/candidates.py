"""The settings that are worth trying beside a single run's, the most promising first."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.keywords import SETTINGS
from tianshou_ext.store.race_file import Candidate

_HORIZON_FACTOR = 4
_SHORTEST_HORIZON = 10
_LONGEST_HORIZON = 1000
_LONG_EPISODE = 16


def candidates_for(plan: Plan, task: Task) -> list[Candidate]:
    """`plan` is that of the single run, fitted to the `task`. None changes a setting that the user gave."""
    first = Candidate(f"the usual {plan.algorithm}", plan.algorithm)
    algorithms = list(_other_algorithms(plan))
    horizons = list(_horizons(plan, task))
    found = [*algorithms[:2], *horizons, *_invited(plan, task), *algorithms[2:]]
    for other, horizon in itertools.product(algorithms, horizons):
        lesson = f"{other.lesson} {horizon.lesson}"
        found.append(Candidate(f"{other.name} with {horizon.name}", other.algorithm, horizon.settings, lesson))
    given = {name for layer in plan.layers for name in layer} - {"start_from"}
    return [first, *(own for own in found if given.isdisjoint(own.settings) and _resolves(plan, own))]


def plan_of(plan: Plan, candidate: Candidate, **more: object) -> Plan:
    """The baseline stays, also for one that does not start from it."""
    kept = {"baseline": plan.run.baseline} if "start_from" in candidate.settings else {}
    made = Plan.resolve(candidate.algorithm, plan.env, *plan.layers, candidate.settings | kept | more)
    return dataclasses.replace(made, references=made.references | {"env": plan.env_name})


def _resolves(plan: Plan, candidate: Candidate) -> bool:
    with contextlib.suppress(UsageError):
        return bool(plan_of(plan, candidate))
    return False


def _remembers(algorithm: str) -> bool:
    return "sequence_length" in SETTINGS[algorithm]


def _other_algorithms(plan: Plan) -> Iterator[Candidate]:
    """The nearest with a memory comes first, since no probe can tell that one is needed."""
    others = [name for name in plan.rivals if name != plan.algorithm]
    with_memory = [name for name in others if _remembers(name)][:1]
    for name in dict.fromkeys([*with_memory, *others]):
        helped = "Memory helped. " if _remembers(name) and not _remembers(plan.algorithm) else ""
        yield Candidate(name, name, lesson=f"{helped}{name} beat {plan.algorithm}.")


def _horizons(plan: Plan, task: Task) -> Iterator[Candidate]:
    usual = round(1 / max(1 - plan.config.gamma, 1 / _LONGEST_HORIZON))
    # Beyond a few episodes, all horizons are alike.
    longest = min(_LONGEST_HORIZON, 5 * (task.known_limit or _LONGEST_HORIZON))
    shorter = max(min(usual, task.known_limit or usual) // _HORIZON_FACTOR, _SHORTEST_HORIZON)
    for horizon in (min(usual * _HORIZON_FACTOR, longest), shorter):
        if max(horizon / usual, usual / horizon) >= 1.5:
            name = f"a horizon of {horizon} steps"
            settings = {"gamma": round(1 - 1 / horizon, 4)}
            yield Candidate(name, plan.algorithm, settings, f"{name.capitalize()} beat {usual}.")


def _invited(plan: Plan, task: Task) -> Iterator[Candidate]:
    """By what random play showed."""
    assert plan.probe is not None
    episodes = plan.probe.episodes
    algorithm = plan.algorithm
    rewards = np.concatenate([[], *(episode.rewards for episode in episodes)])
    if plan.run.rule is not None:
        yield Candidate("a start from nothing", algorithm, {"start_from": None}, "Starting from the rule held it back.")
    if len(rewards) and np.mean(rewards > 0) < 0.05:  # A prize may lie where random play does not go.
        if np.ptp(rewards):
            yield Candidate("a novelty bonus", algorithm, {"novelty": 1.0}, "A bonus for new states helped.")
        else:
            yield Candidate("no novelty bonus", algorithm, {"novelty": 0.0}, "The bonus for new states did harm.")
    ended = [episode.rewards for episode in episodes if not episode.cut and episode.length >= _LONG_EPISODE]
    if ended and plan.config.share_late_pay and all(not np.ptp(own[:-1]) and own[-1] != own[0] for own in ended):
        yield Candidate("pay left at the end", algorithm, {"share_late_pay": False}, "Spreading the late pay did harm.")
    if plan.config.field_decay:
        yield Candidate("no field decay", algorithm, {"field_decay": 0.0}, "Dropping fields did harm.")
    if "optimism" in SETTINGS[algorithm] and not any(episode.terminated for episode in episodes):
        yield Candidate("optimism", algorithm, {"optimism": True}, "Exploring for longer helped.")
