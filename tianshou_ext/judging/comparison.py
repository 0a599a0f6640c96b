"""Several players on the same episodes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from tianshou_ext.envs.copies import shared_copies
from tianshou_ext.envs.make import EnvSource
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.inference.evaluation import (
    AFTER_TRAINING,
    Evaluation,
    check_episodes,
    evaluation_plan,
    refuse_only_simulating,
)
from tianshou_ext.inference.intervals import mean_interval, paired
from tianshou_ext.inference.observed import read_observed
from tianshou_ext.judging.outcome import UNPAIRED, gave_costs
from tianshou_ext.judging.play.arena import Pairing, open_arena
from tianshou_ext.judging.play.contest import Contest
from tianshou_ext.judging.play.limits import broken, mean_costs
from tianshou_ext.judging.play.words import number, table, with_interval
from tianshou_ext.judging.play.wrapping import stored_wrappers
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.choice import plan_for_env
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.limits import Limits, total_of
from tianshou_ext.settings.own import Code, read_players
from tianshou_ext.store.config_file import CONFIG
from tianshou_ext.store.folder import folder_of
from tianshou_ext.store.verdict_file import Difference


@dataclass(frozen=True)
class Comparison(Mapping[str, Evaluation]):
    """Each player's `Evaluation`, by name. Printing it gives a table."""

    evaluations: dict[str, Evaluation]
    scores: dict[str, np.ndarray]
    """What `difference` compares: each episode's return, or the `score` that the first run was trained for."""
    score: str = "mean"
    repeating: frozenset[str] = frozenset()
    """The players for whom every episode was the same."""
    notes: list[str] = field(default_factory=list)
    limits: Limits = field(default_factory=dict)
    """Those of the first run that has any."""
    cluster: int = 1
    distinct: float = 1.0
    """These two say how far the episodes are independent. See `intervals.paired`."""

    def __getitem__(self, name: str) -> Evaluation:
        return self.evaluations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.evaluations)

    def __len__(self) -> int:
        return len(self.evaluations)

    def difference(self, a: str, b: str) -> Difference:
        """The mean of a less b on the same episodes, with its 95% interval."""
        for name in {a, b} - self.scores.keys():
            raise unknown("player", str(name), self.scores)
        return paired(self.scores[a], self.scores[b], {a, b} <= self.repeating, 0.95, self.cluster, self.distinct)

    def rows(self) -> list[list[str]]:
        """The table's cells, its header first."""
        first = next(iter(self))
        keys = list(dict.fromkeys(key for result in self.values() for key in result.info))
        keys = [key for key in keys if f"info/{key}" != self.score and key not in map(total_of, self.limits)]
        limited = [f"{key}, at most {number(bound)}" for key, bound in self.limits.items()]
        lines = [
            [
                "player",
                "return" if self.score == "mean" else self.score,
                f"{first} less this",
                *limited,
                "length",
                *keys,
            ]
        ]
        for name, result in self.items():
            low, high = (np.nan, np.nan) if name in self.repeating else mean_interval(self.scores[name])
            gap = "" if name == first else with_interval(*self.difference(first, name))
            given = (values[~np.isnan(values)] for values in (result.info.get(key, np.zeros(1)) for key in keys))
            logged = [number(values.mean()) if len(values) else "" for values in given]
            costs = mean_costs(result, self.limits, name in self.repeating)
            spent = [
                with_interval(*cost) + (", over" if key in broken(costs, self.limits) else "")
                for key, cost in costs.items()
            ]
            score = with_interval(self.scores[name].mean(), low, high)
            lines.append([name, score, gap, *spent, number(result.lengths.mean()), *logged])
        return lines

    def __str__(self) -> str:
        count = len(next(iter(self.scores.values())))
        return "\n".join([table(self.rows()), f"Means over {count} episodes, with 95% intervals.", *self.notes])

    __repr__ = __str__


def comparison_of(contest: Contest) -> Comparison:
    results = {name: contest.arena.evaluation(own) for name, own in contest.played.items()}
    repeating = frozenset(filter(contest.is_exact, results))
    run = contest.arena.plan.run
    notes = [UNPAIRED] if contest.pairing is Pairing.NONE else []
    if repeating:
        notes.append(
            f"Every episode was the same for {', '.join(sorted(repeating))}, so there is no interval. "
            "If that episode was trained on, this is a training score."
        )
    if contest.data.seen:
        notes.append(f"{contest.data.seen} replays data that a run was trained on, so that run's score proves nothing.")
    if run.limits and not gave_costs(contest):
        notes.append("No step reported one of the limited costs, which therefore reads as 0.")
    scores = {name: contest.scores(name) for name in results}
    return Comparison(results, scores, run.score, repeating, notes, run.limits, contest.cluster, contest.data.distinct)


def _runs_among(players: Mapping[str, object]) -> dict[str, str]:
    paths = {name: who for name, who in players.items() if isinstance(who, str) and os.path.exists(who)}
    return {name: who for name, who in paths.items() if (folder_of(who) / CONFIG).exists()}


def plan_for_players(players: Mapping[str, object], again: Values) -> Plan:
    """The env is the one given, or else the one that the runs among the players are evaluated on."""
    for path in _runs_among(players).values() if again["env"] is None else ():
        refuse_only_simulating(path)
    plans = [evaluation_plan(path, again) for path in _runs_among(players).values()]
    if not plans:
        if again["env"] is None:
            raise UsageError("None of the players is a run folder, so say where they play, with env.")
        return plan_for_env(again["env"], {name: value for name, value in again.items() if name != "env"})
    for name in ("env", "env_kwargs", "opponents"):
        if (
            again.get(name) is None
            and again["env"] is None
            and len(seen := {str(plan.recorded()[name]) for plan in plans}) > 1
        ):
            raise UsageError(
                f"The runs differ in their {name}: {' and '.join(sorted(seen))}. Give {name} to choose one."
            )
    return plans[0].with_run(limits=next((plan.run.limits for plan in plans if plan.run.limits), {}))


@shared_copies(only_simulators=True)
def compare(
    players: Mapping[str, object],
    *,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    episodes: int = 100,
    seed: int = 0,
    log_info: Sequence[str] = (),
    best: bool = False,
    encoder: Code | None = None,
    wrappers: Sequence[object] | None = None,
    opponents: object = None,
) -> Comparison:
    """Play the same episodes with each of `players`: run folders, agents, rules and "random", by name.

    The env is the one that the runs are evaluated on, unless one is given.
    """
    check_episodes(episodes, seed)
    if not isinstance(players, Mapping) or not players or any(who is None for who in players.values()):
        raise UsageError('players must be a dict of players by name, such as {"agent": run, "rule": my_rule}.')
    read = {str(name): read_players(who, f"The player {name!r}") for name, who in players.items()}
    again = {"env": env, "env_kwargs": env_kwargs, "log_info": log_info, "encoder": encoder}
    plan = plan_for_players(read, again | {"wrappers": wrappers, "opponents": opponents})
    runs = _runs_among(read)
    stream = (seed, AFTER_TRAINING)
    # Where the runs agree on their wrappers, those that are given replace them.
    alike = len({repr(stored_wrappers(path)) for path in runs.values()}) == 1
    copies = max(min(episodes, plan.run.eval_envs), len(read) if plan.run.eval_envs > 1 else 1)
    with open_arena(plan, copies, stream) as arena:
        ready = {
            name: (arena.own_player if name in runs and alike else arena.player)(who, f"The player {name!r}", best)
            for name, who in cast(dict[str, str], read).items()
        }
        if arena.other_tasks and wrappers is None:
            raise UsageError(
                f"The runs differ in their wrappers. {arena.other_tasks[0]} had others that make the task, as by "
                "changing its rewards or its length. Give wrappers to choose those that all are scored behind."
            )
        contest = Contest(arena, ready, stream, episodes)
        contest.play_up_to(episodes)
        contest.weigh_data(
            read_observed(folder_of(runs[first]), arena.fields) if (first := next(iter(read))) in runs else None
        )
        return comparison_of(contest)
