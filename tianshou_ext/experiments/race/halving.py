"""Successive halving (Jamieson and Talwalkar 2016), as arithmetic on a `Race`. Nothing here trains.

The first candidate is what a single run would take. It keeps one lane for the whole budget, so a race costs it almost
nothing. The others share the remaining lanes, in heats and then a final. Each heat is a whole short run, whose
learning rate has fallen to 0 when it is scored. So every round starts anew, with settings that fit its own budget.
"""

import math

import numpy as np

from tianshou_ext.inference.intervals import paired
from tianshou_ext.judging.play.words import number
from tianshou_ext.store.race_file import Candidate, Race, Result

HEATS_SHARE = 0.45
_SEED_STRIDE = 1_000_003
_TRUST_IN_A_RISE = 0.5


def most_challengers(lanes: int, budget: float, shortest: float) -> int:
    """For which no run is shorter than `shortest`."""
    return (lanes - 1) * max(int(HEATS_SHARE * budget / shortest), int(budget >= shortest))


def heats_for(challengers: int, lanes: int, budget: float, shortest: float) -> list[int]:
    """As many halvings as lead down to the final's lanes, or fewer if the first heats would be too short."""
    rounds = max(math.ceil(math.log2(challengers / (lanes - 1))), 0)
    while rounds > 1 and HEATS_SHARE * budget / rounds / math.ceil(challengers / (lanes - 1)) < shortest:
        rounds -= 1
    return [math.ceil(challengers * ((lanes - 1) / challengers) ** (done / rounds) - 1e-9) for done in range(rounds)]


def share_of(race: Race, run: Result) -> float:
    """Of a lane's budget."""
    if not (run.candidate or run.seed != race.seed) or not race.heats:
        return 1.0
    if run.round == len(race.heats):
        return 1 - HEATS_SHARE
    return HEATS_SHARE / len(race.heats) / math.ceil(race.heats[run.round] / (race.lanes - 1))


def promise(run: Result, candidate: Candidate) -> float:
    """Its score, and a part of what it gained over its second half, so that a slow starter is not dropped for that.

    A novelty bonus fades in that half. The more harm it did, the more the score then rises, so that earns no credit.
    """
    steps, scores = np.array(run.curve).reshape(2, -1)
    late = steps >= steps.max(initial=0) / 2
    if late.sum() < 3 or candidate.settings.get("novelty"):
        return run.score
    return run.score + _TRUST_IN_A_RISE * max(np.polyfit(steps[late] / steps.max(), scores[late], 1)[0] / 2, 0.0)


def next_runs(race: Race) -> list[Result]:
    """Those that can begin, now that the race has these `runs`."""
    final = len(race.heats)
    if not race.runs:
        count = race.heats[0] if race.heats else len(race.candidates) - 1
        return [Result(0, final, race.seed), *(Result(i + 1, 0, race.seed) for i in range(count))]
    latest = max(run.round for run in race.runs[1:])
    runs = [run for run in race.runs[1:] if run.round == latest]
    if latest == final or not all(run.is_over for run in runs):
        return []
    runs.sort(key=lambda run: (run.excess, -promise(run, race.candidates[run.candidate])))
    ranked = [run.candidate for run in runs if run.scores]
    if latest + 1 < final and ranked:
        return [Result(candidate, latest + 1, race.seed) for candidate in ranked[: race.heats[latest + 1]]]
    # Half of the final's lanes go to further seeds of the best, since one seed in a few lands far below the rest.
    best = [*ranked[: math.ceil((race.lanes - 1) / 2)], 0]
    places = [(best[i % len(best)], i // len(best)) for i in range(race.lanes)]
    further = [(candidate, (race.seed + _SEED_STRIDE * lap) % 2**32) for candidate, lap in places]
    return [Result(candidate, final, seed) for candidate, seed in further if candidate or seed != race.seed][
        : race.lanes - 1
    ]


def winner(race: Race) -> Result | None:
    """Limits first. Among equals, the first candidate."""
    finalists = [run for run in race.runs if run.round == len(race.heats) and run.scores]
    return min(finalists, key=lambda run: (run.excess, -run.score), default=None)


def summary(race: Race, best: Result) -> str:
    first = race.runs[0]
    won = race.candidates[best.candidate]
    opening = f"{len(race.candidates)} candidates raced, and {won.name} won"
    if best is first:
        rivals = [run for run in race.runs[1:] if run.round == first.round and run.scores]
        second = min(rivals, key=lambda run: (run.excess, -run.score), default=None)
        beside = f", against {number(second.score)} for {race.candidates[second.candidate].name}" if second else ""
        return f"{opening} with {number(best.score)}{beside}. None of the changes helped."
    if not first.scores:
        return f"{opening} with {number(best.score)}. The usual choice failed, and race.json says why."
    scores = f"{opening} with {number(best.score)}, against {number(first.score)} for {race.candidates[0].name}."
    if best.excess < first.excess:
        return f"{scores} It {'came closer to' if best.excess else 'kept'} the limits, which come first."
    ours, theirs = np.array(best.scores), np.array(first.scores)
    if np.ptp(ours - theirs) and not paired(ours, theirs, repeated=False).low > 0:
        return f"{scores} That lead may be chance."
    return f"{scores} {won.lesson or 'Another seed did better.'}"
