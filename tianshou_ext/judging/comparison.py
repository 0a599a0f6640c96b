"""Several players on the same episodes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tianshou_ext.envs.make import EnvSource
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.inference.evaluation import AFTER_TRAINING, Evaluation, check_episodes, evaluation_plan, scores_of
from tianshou_ext.inference.intervals import mean_band, mean_interval
from tianshou_ext.judging.arena import Arena, Played, open_arena
from tianshou_ext.judging.limits import broken, mean_costs
from tianshou_ext.judging.words import number, table, with_interval
from tianshou_ext.plan.choice import plan_for_env
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.limits import Limits, total_of
from tianshou_ext.settings.own import Code, read_players
from tianshou_ext.store.folder import CONFIG
from tianshou_ext.store.verdict_file import Difference


def paired(ours: np.ndarray, theirs: np.ndarray, repeated: bool, confidence: float = 0.95) -> Difference:
    """Over the episodes that both played. One that is `repeated` is a single observation, and gives no interval."""
    count = min(len(ours), len(theirs))
    gaps = ours[:count] - theirs[:count]
    if repeated or count < 2:
        return Difference(float(gaps.mean()) if count else np.nan, np.nan, np.nan)
    low, high = mean_interval(gaps, confidence) if gaps.any() else mean_band(gaps)
    # The binomial interval of gaps that are 0 or 1 lies above 0, as if the other could never win an episode.
    plain_low, plain_high = mean_band(gaps, confidence)
    return Difference(float(gaps.mean()), float(min(low, plain_low)), float(max(high, plain_high)))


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
        return paired(self.scores[a], self.scores[b], {a, b} <= self.repeating)

    def rows(self) -> list[list[str]]:
        """The table's cells, its header first."""
        first, keys = next(iter(self)), list(dict.fromkeys(key for result in self.values() for key in result.info))
        keys = [key for key in keys if f"info/{key}" != self.score and key not in map(total_of, self.limits)]
        limited = [f"{key}, at most {number(bound)}" for key, bound in self.limits.items()]
        lines = [
            ["player", "return" if self.score == "mean" else self.score, f"less {first}", *limited, "length", *keys]
        ]
        for name, result in self.items():
            low, high = (np.nan, np.nan) if name in self.repeating else mean_interval(self.scores[name])
            gap = "" if name == first else with_interval(*self.difference(name, first))
            given = (values[~np.isnan(values)] for values in (result.info.get(key, np.zeros(1)) for key in keys))
            logged = [number(values.mean()) if len(values) else "" for values in given]
            costs = mean_costs(result, self.limits, name in self.repeating)
            spent = [
                with_interval(*cost) + ", over" * (key in broken(costs, self.limits)) for key, cost in costs.items()
            ]
            score = with_interval(self.scores[name].mean(), low, high)
            lines.append([name, score, gap, *spent, number(result.lengths.mean()), *logged])
        return lines

    def __str__(self) -> str:
        count = len(next(iter(self.scores.values())))
        return "\n".join([table(self.rows()), f"Means over {count} episodes, with 95% intervals.", *self.notes])

    __repr__ = __str__


def comparison_of(arena: Arena, played: Mapping[str, Played], notes: Sequence[str] = ()) -> Comparison:
    results = {name: arena.evaluation(own) for name, own in played.items()}
    repeating, notes = frozenset(name for name, own in played.items() if own.repeats), list(notes)
    if repeating:
        notes.append(
            f"Every episode was the same for {', '.join(sorted(repeating))}, so there is no interval. "
            "If that episode was trained on, this is a training score."
        )
    scores = {name: scores_of(result, arena.plan) for name, result in results.items()}
    return Comparison(results, scores, arena.plan.run.score, repeating, notes, arena.plan.run.limits)


def ignores_seed(arena: Arena, seed: int | None) -> bool:
    """Whether the start of a random episode differs when it is played again."""
    first, second = (arena.play("random", "", [seed], max_steps=20).identities for _ in range(2))
    return first != second


def plan_for_players(players: Mapping[str, object], again: Values) -> Plan:
    """The env is the one given, or else that of the runs among the players."""
    folders = (
        who if os.path.isdir(who) else os.path.dirname(who)
        for who in players.values()
        if isinstance(who, str) and os.path.exists(who)
    )
    plans = [evaluation_plan(folder, again) for folder in folders if os.path.exists(os.path.join(folder, CONFIG))]
    if not plans:
        if again["env"] is None:
            raise UsageError("None of the players is a run folder, so say where they play, with env.")
        return plan_for_env(
            again["env"], {name: value for name, value in again.items() if name not in ("env", "encoder")}
        )
    for name in ("env", "env_kwargs", "wrappers", "opponents"):
        if (
            again.get(name) is None
            and again["env"] is None
            and len(seen := {str(plan.recorded()[name]) for plan in plans}) > 1
        ):
            raise UsageError(
                f"The runs differ in their {name}: {' and '.join(sorted(seen))}. Give {name} to choose one."
            )
    return plans[0].with_run(limits=next((plan.run.limits for plan in plans if plan.run.limits), {}))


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

    The env is that of the runs, unless one is given.
    """
    check_episodes(episodes, seed)
    if not isinstance(players, Mapping) or not players or any(who is None for who in players.values()):
        raise UsageError('players must be a dict of players by name, such as {"agent": run, "rule": my_rule}.')
    read = {str(name): read_players(who, f"The player {name!r}") for name, who in players.items()}
    again = {"env": env, "env_kwargs": env_kwargs, "log_info": log_info, "encoder": encoder}
    plan = plan_for_players(read, again | {"wrappers": wrappers, "opponents": opponents})
    with open_arena(plan, min(episodes, plan.run.eval_envs), stream := (seed, AFTER_TRAINING)) as arena:
        ready = {name: arena.player(who, f"The player {name!r}", encoder, best) for name, who in read.items()}
        seeds = arena.seeds(stream, episodes)
        played = {name: arena.play(who, f"The player {name!r}", seeds) for name, who in ready.items()}
        return comparison_of(arena, played, [UNPAIRED] * ignores_seed(arena, seeds[0]))


UNPAIRED = "The env ignores its seed, so the players met different episodes, and pairing them gains nothing."
