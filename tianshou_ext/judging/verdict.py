"""The verdict at the end of a run: its agent against the user's baseline, random play and a constant action."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from tianshou_ext.collect.cutoff import shortest_cut
from tianshou_ext.envs.copies import extra_steps
from tianshou_ext.errors import last_line
from tianshou_ext.inference.evaluation import CHOOSING, DELIVERING, SAMPLING, VERDICT
from tianshou_ext.inference.observed import read_observed
from tianshou_ext.judging import findings
from tianshou_ext.judging.delivery import choose_policy
from tianshou_ext.judging.estimate import verdict_from_logs
from tianshou_ext.judging.outcome import Standing, gave_costs, is_settled
from tianshou_ext.judging.play.arena import Arena, Played, open_arena
from tianshou_ext.judging.play.contest import EARLY, LAST, LOOKS, NAMES, Allowance, Contest, Lengths
from tianshou_ext.judging.play.limits import broken
from tianshou_ext.judging.play.players import CONSTANTS, Constant, Trained, constant_action
from tianshou_ext.judging.play.words import with_interval
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import VERDICT_SHARE
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store import folder
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.store.verdict_file import Difference, Finding, Verdict
from tianshou_ext.tree import Tree, leaves

SECONDS = 10.0
"""A verdict may go on until it has taken both so long and `VERDICT_SHARE` of the run's steps."""
_MOST_EPISODES = 1000
_CHOOSING_EPISODES = 3
_DELIVERY_SHARE = 1 / 3
_CONSTANTS_SHARE = 1 / 4
"""Of the allowance that is left."""
_NO_DIFFERENCE = Difference(math.nan, math.nan, math.nan)


def lacks_baseline(plan: Plan) -> bool:
    """Whether the run has one that cannot be imported, and was not given it again."""
    return any(map(is_unnamed, leaves(cast(Tree, plan.run.baseline))))


class FinalEvaluation:
    """Of one of a run's policies. Call `choose_constant`, then `begin`, play the contest, and ask for the `verdict`."""

    def __init__(self, run: folder.Run, plan: Plan, allowance: Allowance) -> None:
        self.run = run
        self.plan = plan
        self.allowance = allowance
        self.metrics = run.metrics()
        self.constant: Constant | None = None
        self.tried: list[Played] = []

    def column(self, name: str) -> np.ndarray:
        values = self.metrics.get(name, np.zeros(0))
        return values[~np.isnan(values)]

    def lengths(self, arena: Arena) -> Lengths:
        trained = self.column("train/length")
        limit = arena.time_limit
        return Lengths(trained[-1] if len(trained) else limit or 1, shortest_cut(limit, trained.max(initial=0)))

    def choose_constant(self, arena: Arena) -> None:
        """The best of a few, on episodes of their own. Under a mask or in a game, none is always legal."""
        space = arena.interface.action_space
        lengths = self.lengths(arena)
        kinds = list({repr(constant_action(space, kind)): kind for kind in reversed(CONSTANTS)}.values())[::-1]
        allowance = self.allowance.part(_CONSTANTS_SHARE)
        found = {}
        arena.take_pairing(0, allowance.spend, allowance.steps_left)
        if arena.is_game or arena.has_masks() or allowance.steps_left < len(kinds) * lengths.usual:
            return
        for done, kind in enumerate(kinds):
            own = allowance.part(1 / (len(kinds) - done))
            stream = (self.plan.run.seed, CHOOSING)
            trial = Contest(arena, {"constant": Constant(kind)}, stream, _CHOOSING_EPISODES, own, lengths)
            with contextlib.suppress(Exception):  # An env need not survive an action that no policy would hold.
                trial.play_up_to(_CHOOSING_EPISODES)
                # Doing nothing may never end an episode, and must not take the others' time.
                never_ends = any(e.cut for e in trial.played["constant"].episodes) and len(self.column("train/length"))
                if trial.count and not never_ends:
                    self.tried.append(trial.played["constant"])
                    keeps = not broken(trial.costs("constant"), self.plan.run.limits)
                    found[kind] = keeps, trial.scores("constant").mean()
        self.constant = Constant(max(found, key=found.__getitem__)) if found else None

    def begin(self, arena: Arena, policy: str, most: int, with_baseline: bool) -> Contest:
        """Beside a baseline, the simple yardsticks play only if that leaves enough for the two that matter."""
        players = {"agent": arena.own_player(self.run.path / policy)}
        if with_baseline:
            players["baseline"] = arena.player(self.plan.run.baseline, NAMES["baseline"])
            if self.plan.run.baseline is self.plan.run.rule:  # It had its warning when it was copied.
                arena.clipped.add(NAMES["baseline"])
        players |= ({"constant": self.constant} if self.constant else {}) | {RANDOM: RANDOM}
        contest = Contest(arena, players, (self.plan.run.seed, VERDICT), most, self.allowance, self.lengths(arena))
        if with_baseline:
            for name in ("constant", RANDOM):
                if name in players and contest.affords() < min(most, LOOKS[0]):
                    contest.drop(name)
        return contest

    def hear(self, contest: Contest) -> Standing:
        """Play until the answer is plain, or the episodes or the allowance are used up."""
        known = read_observed(self.run.path, contest.arena.fields)
        for look in contest.looks():
            lasted = contest.play_up_to(look)
            if not contest.data.seen:
                contest.weigh_data(known, not self.plan.run.holds_out)
            if lasted and look < contest.most and is_settled(contest):
                return self.standing(contest, EARLY)
            if not lasted or contest.data.distinct < 1 / LOOKS[0]:  # More episodes would hold no more data.
                break
        return self.standing(contest, LAST)

    def standing(self, contest: Contest, confidence: float) -> Standing:
        """A cost that this env never reports would read as 0."""
        probe = self.plan.probe
        seen = gave_costs(contest) or (probe is not None and not probe.missing_costs(self.plan.run.limits))
        return Standing(contest, confidence, seen)

    def verdict(self, standing: Standing, policy: str, why: Finding | None, signed: bool = False) -> Verdict:
        unseen = dict.fromkeys(standing.limits, _NO_DIFFERENCE)
        return Verdict(
            standing.outcome,
            standing.against,
            standing.gaps[standing.against],
            standing.summary(signed),
            [finding for finding in (standing.contest.data.finding, why, *self._findings(standing)) if finding],
            standing.scores,
            standing.count,
            self.constant.kind if self.constant and "constant" in standing.scores else None,
            standing.within_limits,
            standing.costs or {name: unseen for name in standing.contest.players if unseen},
            policy,
            read_policy(self.run.path / folder.FINAL)["step"],
        )

    def _findings(self, standing: Standing) -> list[Finding | None]:
        contest = standing.contest
        arena = standing.contest.arena
        agent = contest.played["agent"]
        everyone = [episode.total for own in (*contest.played.values(), *self.tried) for episode in own.episodes]
        found = [
            findings.over_the_limit() if standing.within_limits is False else None,
            None if arena.is_game else findings.repeated_episodes(agent),
            findings.reward_never_varies(np.r_[everyone, self.column("train/return")]) if standing.count else None,
            findings.late_reward(agent),
            findings.ends_early(agent, contest.played.get(RANDOM), self.tried),
            findings.restless_action(agent, contest.played.get("baseline"), arena.interface),
            findings.cut_episodes(agent, contest.cutoff.length),
            findings.still_improving({name: self.column(name) for name in ("eval/score", "train/return")}),
        ]
        if "constant" in standing.scores and standing.by_score("constant") != "better":
            gain = abs(standing.gaps[RANDOM].mean) if RANDOM in standing.gaps else 0.0
            if standing.gaps["constant"].mean <= 0.1 * gain:
                found.append(findings.stuck_action(agent, arena.interface))
        return [*found, self._sampling_is_better(standing)]

    def _sampling_is_better(self, standing: Standing) -> Finding | None:
        contest = standing.contest
        returns = self.column("train/return")[-3:]
        agent = cast(Trained, contest.players["agent"])
        played = contest.played["agent"].episodes
        if agent.sampled or len(played) < 3 or not len(returns) or returns.mean() <= np.mean([e.total for e in played]):
            return None
        players = {"agent": agent, "sampled": dataclasses.replace(agent, sampled=True)}
        stream = (0, SAMPLING)
        duel = Contest(contest.arena, players, stream, LOOKS[1], self.allowance, self.lengths(contest.arena))
        duel.play_up_to(min(len(played), LOOKS[1]))
        lead = duel.difference("sampled", "agent", 0.99)
        gain = standing.gaps.get("random", _NO_DIFFERENCE).mean
        if not lead.low > 0 or lead.mean <= 0.1 * abs(gain) or broken(duel.costs("sampled"), standing.limits):
            return None
        return Finding(
            "sampling_is_better",
            f"Sampling its actions beats taking the likeliest by {with_interval(*lead)}. Deploy it with "
            "deterministic=False. This often means that the observation hides something, so try recurrent-ppo too.",
        )


def _allowance(run: folder.Run, plan: Plan, deadline: float) -> Allowance:
    steps = read_policy(run.path / folder.FINAL)["step"]
    if plan.run.is_live:
        return Allowance(0, plan.run.steps - steps - extra_steps(), deadline)
    if plan.run.verdict_episodes:
        return Allowance()
    seconds = min(SECONDS, max(1.0, VERDICT_SHARE * (plan.run.max_seconds or math.inf)))
    return Allowance(seconds, VERDICT_SHARE * steps, deadline)


@contextlib.contextmanager
def arenas_for(plan: Plan) -> Iterator[Callable[[], Arena]]:
    """Gives a function for the arena of each stage. It is the same one, unless its copies have got out of step."""
    opened: list[Arena] = []
    with contextlib.ExitStack() as stack:

        def arena() -> Arena:
            if not opened or opened[-1].is_out_of_step:
                stack.close()
                opened.append(stack.enter_context(open_arena(plan, plan.run.eval_envs, (plan.run.seed, VERDICT))))
            return opened[-1]

        yield arena


def _judged(run: folder.Run, plan: Plan, deadline: float, with_baseline: bool) -> Verdict:
    evaluation = FinalEvaluation(run, plan, _allowance(run, plan, deadline))
    settings = plan.run
    with arenas_for(plan.held_out()) as next_arena:
        arena = next_arena()
        share = evaluation.allowance.part(_DELIVERY_SHARE)
        policy, why = choose_policy(run.path, arena, (settings.seed, DELIVERING), share, evaluation.lengths(arena))
        if plan.only_simulates:
            return verdict_from_logs(run.path, plan, policy, with_baseline)
        evaluation.choose_constant(arena)
        contest = evaluation.begin(next_arena(), policy, settings.verdict_episodes or _MOST_EPISODES, with_baseline)
        return evaluation.verdict(evaluation.hear(contest), policy, why)


def _without_baseline(verdict: Verdict, cause: str) -> Verdict:
    summary = f"It is not known whether it beats your baseline, which {cause}. {verdict.summary}"
    return dataclasses.replace(
        verdict, outcome="unknown", against="baseline", difference=_NO_DIFFERENCE, summary=summary, estimate=None
    )


def judge(run: folder.Run, plan: Plan, deadline: float = math.inf) -> None:
    """Write verdict.json. The run is saved already, so a failure here is only a warning."""
    if plan.run.is_live and run.verdict is not None and run.verdict.policy:
        return  # It is up to date, and has had its steps.
    has_baseline = plan.run.baseline is not None
    cause = ""
    if has_baseline and lacks_baseline(plan):
        cause = "cannot be imported"
        warnings.warn(
            f"The baseline {plan.run.baseline} {cause}. To compare with it, pass baseline= again.", stacklevel=2
        )
        if run.verdict is not None and "baseline" in run.verdict.scores:
            return
    for with_baseline in (True, False) if has_baseline and not cause else (False,):
        try:
            verdict = _judged(run, plan, deadline, with_baseline)
        except Exception as error:
            told = " ".join([last_line(error), *getattr(error, "__notes__", ())])
            warnings.warn(f"The run is saved, but its verdict failed: {told}", stacklevel=2)
            cause = "failed"
        else:
            (_without_baseline(verdict, cause) if cause else verdict).write(run.path / folder.VERDICT)
            return
