"""Whether a run becomes a race, and how large a one."""

import contextlib
import itertools

from gymnasium import spaces

from tianshou_ext.envs.vector.portable import portable
from tianshou_ext.errors import UsageError, last_line
from tianshou_ext.experiments.race.candidates import candidates_for
from tianshou_ext.experiments.race.halving import HEATS_SHARE, heats_for, most_challengers
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.choice import ENOUGH_STEPS, ON_POLICY_STEP
from tianshou_ext.prepare.description import describe
from tianshou_ext.prepare.environment import open_env
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.prepare.probing import SLOW_STEP, probed
from tianshou_ext.prepare.random_play import RandomPlay
from tianshou_ext.prepare.speed import repays_workers
from tianshou_ext.settings.names import AUTO
from tianshou_ext.store.race_file import Candidate, Race

SCORING_SHARE = 0.08
"""Of the shortest run's time."""
_SHORTEST_SECONDS = 25.0
_FEWEST_STEPS = 20_000
"""That a timed heat must have room for."""
_EPISODES = (5, 100)
_USUAL_LENGTH = 200
_TRIAL_STEPS = 10


def race_for(plan: Plan, workers: int) -> Race | str:
    """Or why there is none. `workers` is how many runs the machines can train at once."""
    wanted = plan.run.candidates
    if wanted == 1 or not plan.rivals:
        return ""
    why = _obstacle(plan)
    race = why or _sized(probed(plan), workers)
    if isinstance(race, Race):
        race = _why_not_copied(plan) or race
    if isinstance(race, str) and wanted != AUTO:
        raise UsageError(f"candidates is {wanted}, but there can be no race, as {race}. Leave it out.")
    return race


def _obstacle(plan: Plan) -> str:
    if not plan.run.eval_envs:
        return "eval_envs=0 says that there are no further copies of the env"
    if plan.run.callbacks or plan.run.logger is not None:
        return "your callbacks or your logger follow one run in this process"
    return "" if plan.run.steps else "it takes no steps"


def _sized(plan: Plan, workers: int) -> Race | str:
    assert plan.probe is not None
    wanted = plan.run.candidates
    timed = "steps" in plan.open
    step_seconds = plan.probe.step_seconds + ON_POLICY_STEP
    if wanted == AUTO and (workers < 2 or not (timed or "steps" in plan.given)):
        return "there is one core" if workers < 2 else ""
    if wanted == AUTO and not timed and plan.probe.step_seconds >= SLOW_STEP:
        return "the env is slow and steps is given, so its steps are what is scarce"
    if wanted == AUTO and "vector_env" in plan.open and repays_workers(plan):
        return "the env is slow, so its copies can use the cores"
    task = describe(plan).task
    if task.self_play:
        return "in self-play no score tells which candidate is the strongest"
    # A race in steps is the same on every machine.
    lanes = max(workers, 2) if timed else 2
    lanes = lanes if wanted == AUTO else min(lanes, int(wanted))
    budget = plan.seconds * min(workers / lanes, 1) if timed else plan.run.steps / lanes
    size = task.action_values if isinstance(task.action_space, spaces.Box) else 1
    shortest = max(_SHORTEST_SECONDS, _FEWEST_STEPS * step_seconds) if timed else ENOUGH_STEPS * size
    if wanted == AUTO and HEATS_SHARE * budget < 2 * shortest:
        return "the budget is too small to split"
    candidates = candidates_for(plan.setting(steps=int(budget / step_seconds if timed else budget)).fitted(task), task)
    count = (
        int(wanted)
        if wanted != AUTO
        else max(min(len(candidates), 1 + most_challengers(lanes, budget, shortest)), lanes)
    )
    seeds = (
        Candidate("another seed", plan.algorithm, {"seed": (plan.run.seed + i) % 2**32})
        for i in itertools.count(10_001)
    )
    candidates = list(itertools.islice(itertools.chain(candidates, seeds), count))
    heats = heats_for(count - 1, lanes, budget, shortest)
    length = task.known_limit or max([_USUAL_LENGTH, *(episode.length for episode in plan.probe.episodes)])
    affordable = (
        SCORING_SHARE * (shortest / (plan.probe.step_seconds + ON_POLICY_STEP / 5) if timed else shortest) / length
    )
    episodes = int(min(max(affordable, _EPISODES[0]), _EPISODES[1]))
    return Race(candidates, heats, lanes, budget, timed, episodes, plan.run.seed)


def _why_not_copied(plan: Plan) -> str:
    """What would go wrong with a copy of the env in each of several processes."""
    try:
        before = portable(plan.for_env_workers())
        portable(plan)
    except UsageError:
        return "the env, or something else that you gave, cannot be pickled"
    with contextlib.closing(open_env(plan, Opponents(evaluating=True))) as env:
        RandomPlay(env, plan.run.seed, _TRIAL_STEPS).episodes(plan.run.seed)
        if not hasattr(env, "batched") or env.batched is None:
            try:
                open_env(plan, Opponents()).close()
            except Exception as error:
                return f"a second copy of the env does not open ({last_line(error)})"
    return "" if portable(plan.for_env_workers()) == before else "the env changes data that it shares with your script"
