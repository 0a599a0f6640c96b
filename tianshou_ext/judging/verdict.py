"""The verdict at the end of a run: its agent against the user's baseline, random play and a constant action."""

import contextlib
import dataclasses
import math
import warnings
from typing import Any, Literal, cast

import numpy as np

from tianshou_ext.errors import last_line
from tianshou_ext.inference.evaluation import CHOOSING, VERDICT, scores_of
from tianshou_ext.judging import findings
from tianshou_ext.judging.arena import Arena, Played, open_arena
from tianshou_ext.judging.comparison import paired
from tianshou_ext.judging.limits import Costs, broken, costs_in_words, mean_costs
from tianshou_ext.judging.lineups import CONSTANTS, Constant, Trained, constant_action, in_words
from tianshou_ext.judging.words import with_interval
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.settings.references import is_unnamed
from tianshou_ext.store import folder
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.store.verdict_file import Difference, Finding, Verdict
from tianshou_ext.tree import Tree, leaves

LOOKS = (10, 20, 40, 80)
"""After so many episodes the answer may be plain already."""
EARLY, LAST = 0.999, 0.954
"""The confidence of an early look, and of the last. Together they leave at most 5% for a wrong answer."""
_USUAL_EPISODES, SHARE_OF_STEPS, _CHOOSING_EPISODES, _FEWEST = 100, 5, 3, 3
NAMES = {"agent": "The agent", "baseline": "The baseline"}
_WHO = {"agent": "the agent", "baseline": "your baseline", RANDOM: "random play", "constant": "the constant action"}


def outcome_of(difference: Difference) -> Literal["better", "level", "worse"]:
    return "better" if difference.low > 0 else "worse" if difference.high < 0 else "level"


class _OutOfSteps(Exception):
    pass


class Hearing:
    """Plays within a budget of steps. The budget goes first to the agent and to the yardstick that decides."""

    def __init__(self, run: folder.Run, arena: Arena) -> None:
        self.run, self.arena, self.plan, self.metrics = run, arena, arena.plan, run.metrics()
        settings, steps = self.plan.run, self.metrics["step"][-1]
        self.most = settings.verdict_episodes or _USUAL_EPISODES
        self.budget = math.inf if settings.verdict_episodes or not steps else steps // SHARE_OF_STEPS
        lengths = self.metrics["train/length"][~np.isnan(self.metrics["train/length"])]
        self.length = min(lengths.max(initial=0) or steps or 1, settings.eval_max_steps)
        if settings.limits and self.budget < 3 * LOOKS[0] * self.length:  # A cost that was not seen is not kept.
            self.most, self.budget = LOOKS[0], math.inf
        self.lengths = (
            {"agent": min(lengths[-1], self.length), "random": min(lengths[0], self.length)} if len(lengths) else {}
        )
        self.seeds = arena.seeds((settings.seed, VERDICT), self.most)
        self.encoder, self.limits = self.plan.values()["encoder"], settings.limits
        self.players = {"agent": arena.player(str(run.path), NAMES["agent"], self.encoder)}
        self.played: dict[str, Played] = {}
        self.tried: list[Played] = []
        self.plain: set[str] = set()
        """The yardsticks whose difference was plain at an early look."""

    def affords(self, *names: str) -> float:
        """How many more episodes these can each play."""
        return (self.budget - self.arena.steps) / sum(self.lengths.get(name, self.length) for name in names)

    def _play(self, who: object, name: str, seeds: list[int | None], most_steps: float = math.inf) -> Played:
        end = min(self.budget, self.arena.steps + most_steps)

        def within_budget() -> None:
            if self.arena.steps + min(self.arena.stepper.count, len(seeds)) > end:
                raise _OutOfSteps

        played, count = Played(), len(seeds) if self.arena.walks else self.arena.stepper.count
        with contextlib.suppress(_OutOfSteps):
            for first in range(0, len(seeds), count or 1):
                played.add(
                    self.arena.play(who, NAMES.get(name, name), seeds[first : first + count], on_step=within_budget)
                )
        if played.episodes:
            self.lengths[name] = np.mean([episode.length for episode in played.episodes])
        return played

    def play_up_to(self, name: str, count: int) -> None:
        own = self.played.setdefault(name, Played())
        if self.arena.walks and len(own.episodes) < count:  # It must go through the same records from their start.
            self.played[name] = max(
                own, self._play(self.players[name], name, self.seeds[:count]), key=lambda p: len(p.episodes)
            )
        else:
            own.add(self._play(self.players[name], name, self.seeds[len(own.episodes) : count]))

    def scores(self, played: Played | None) -> np.ndarray:
        return scores_of(self.arena.evaluation(played), self.plan) if played and played.episodes else np.zeros(0)

    def difference(self, name: str, confidence: float | None = None, of: str = "agent") -> Difference:
        ours, theirs = self.played.get(of, Played()), self.played.get(name, Played())
        confidence = confidence or (EARLY if name in self.plain else LAST)
        return paired(self.scores(ours), self.scores(theirs), ours.repeats and theirs.repeats, confidence)

    def costs(self, played: Played) -> Costs:
        return mean_costs(self.arena.evaluation(played), self.limits, played.repeats)

    def keeps_limits(self, played: Played) -> bool:
        return not (self.limits and played.episodes and broken(self.costs(played), self.limits))

    def choose_constant(self) -> None:
        """On other episodes, with up to a third of the steps. Under a mask or in a game, none is always legal."""
        space = self.arena.interface.action_space
        kinds = list({repr(constant_action(space, kind)): kind for kind in reversed(CONSTANTS)}.values())[::-1]
        if self.arena.is_game or self.arena.has_masks() or self.affords("agent", "random", "constant") < 2 * _FEWEST:
            return
        episodes = int(min(_CHOOSING_EPISODES, self.affords("constant") / 3 / len(kinds)))
        seeds, found = self.arena.seeds((self.plan.run.seed, CHOOSING), episodes), {}
        for kind in kinds if episodes else ():
            with contextlib.suppress(Exception):  # An env need not survive an action that no policy would hold.
                # Doing nothing may never end an episode, and must not take the others' steps.
                played = self._play(Constant(kind), "trial", seeds, self.budget / 3 / len(kinds))
                if played.episodes:
                    self.tried.append(played)
                    found[kind] = (self.keeps_limits(played), self.scores(played).mean()), self.lengths["trial"]
        if found:
            best = max(found, key=lambda kind: found[kind][0])
            self.players["constant"], self.lengths["constant"] = Constant(best), found[best][1]
        elif not episodes:
            self.players["constant"] = Constant(kinds[0])

    def _find_players(self) -> None:
        if (baseline := self.plan.run.baseline) is not None and any(map(is_unnamed, leaves(cast(Tree, baseline)))):
            warnings.warn(
                f"The baseline {baseline} cannot be imported. To compare with it, pass baseline= again.", stacklevel=2
            )
        elif baseline is not None:
            self.players["baseline"] = self.arena.player(baseline, NAMES["baseline"], self.encoder)
            if baseline is self.plan.run.rule:  # It had its warning when it was copied.
                self.arena.clipped.add(NAMES["baseline"])
        self.choose_constant()
        self.players[RANDOM] = RANDOM

    def hear(self) -> None:
        self._find_players()
        simple = [name for name in (RANDOM, "constant") if name in self.players]
        deciding = ["baseline"] if "baseline" in self.players else simple
        if others := [name for name in simple if name not in deciding]:
            count = int(min(LOOKS[0], self.most, self.affords(*others) / 3))
            for name in others if count >= _FEWEST else ():
                self.play_up_to(name, count)
        done = 0
        for look in [*(count for count in LOOKS if count < self.most), self.most]:
            names = ["agent", *(name for name in deciding if name not in self.plain)]
            count = int(min(look, done + self.affords(*names)))
            for name in names:
                self.play_up_to(name, count)
            if (done := count) < look or look == self.most:
                break
            self.plain |= {name for name in names[1:] if outcome_of(self.difference(name, EARLY)) != "level"}
            if self.plain >= set(deciding) or all(self.played[name].repeats for name in names):
                break
        if self.limits and not self.played["agent"].repeats:  # A plain return does not make a cost plain.
            self.play_up_to("agent", int(min(self.most, done + self.affords("agent"))))

    def hear_everyone(self) -> None:
        """All the episodes for all the players, with no early answer."""
        self._find_players()
        for name in self.players:
            self.play_up_to(name, self.most)

    def beats_agent(self, name: str, who: object, least: float = 0.1) -> Difference | None:
        """The lead of another form of the agent, if it is plain, and above the share `least` of the agent's gain."""
        self.players[name] = who
        self.play_up_to(name, int(min(len(self.played["agent"].episodes), LOOKS[1], self.affords("agent"))))
        lead, gain = self.difference("agent", 0.99, of=name), abs(np.nan_to_num(self.difference(RANDOM).mean))
        certain = lead.low > 0 or (self.played[name].repeats and lead.mean > 0)
        return lead if certain and lead.mean > least * gain and self.keeps_limits(self.played[name]) else None

    def findings(self, outcome: str) -> list[Finding]:
        agent, returns = self.played["agent"], self.metrics["train/return"]
        everyone = [episode.total for own in (*self.played.values(), *self.tried) for episode in own.episodes]
        found = [
            self._over_the_limits(),
            None if self.arena.is_game else findings.repeated_episodes(agent),
            findings.reward_never_varies(np.r_[everyone, returns[~np.isnan(returns)]]) if len(agent.episodes) else None,
            findings.late_reward(agent),
            findings.ends_early(agent, self.played.get(RANDOM), self.tried),
            findings.cut_episodes(agent, self.plan.run.eval_max_steps),
            findings.still_improving(self.metrics),
        ]
        if (
            "constant" in self.played
            and not self.difference("constant").mean > 0.1 * abs(np.nan_to_num(self.difference(RANDOM).mean))
            and outcome_of(self.difference("constant")) != "better"
        ):
            found.append(findings.stuck_action(agent, self.arena.interface))
        if len(agent.episodes) >= _FEWEST:
            found += [self._collapsed() or self._below_the_copy(outcome), self._sampling_is_better(outcome)]
        return [finding for finding in found if finding]

    def _over_the_limits(self) -> Finding | None:
        if self.keeps_limits(self.played["agent"]):
            return None
        advice = "Train for more steps, or check that the bounds can be kept at all."
        if (best := self.run.path / folder.BEST).exists():
            advice = (
                f"No policy of this run met the limits, and best.npz came closest. {advice}"
                if read_policy(best).get("excess")
                else "best.npz kept them when it was evaluated. Check that with compare, and use it with best=True."
            )
        return Finding("over_the_limit", f"The final policy breaks the limits. {advice}")

    def _collapsed(self) -> Finding | None:
        curve = self.metrics["eval/score"][~np.isnan(self.metrics["eval/score"])]
        if (
            len(curve) < 2
            or curve.max() - curve[-1] <= 0.2 * np.ptp(curve)
            or not (self.run.path / folder.BEST).exists()
        ):
            return None
        lead = self.beats_agent("best", self.arena.player(str(self.run.path), "best.npz", self.encoder, best=True))
        copied = ", the copy that the run started from," * bool(self.plan.run.imitates and curve.argmax() == 0)
        return lead and Finding(
            "collapsed",
            f"best.npz{copied} beats the final policy by {with_interval(*lead)}. Use it, with best=True, or train "
            "again with a lower lr.",
        )

    def _below_the_copy(self, outcome: str) -> Finding | None:
        """best.npz was picked on few episodes, so it is named only if it is no worse than the copy on these."""
        path, steps = self.run.path, self.metrics["step"]
        if (outcome == "better" and self.plan.run.rule) or len(steps) < 2 or not (path / folder.COPY).exists():
            return None
        files = [name for name in (folder.COPY, folder.BEST) if (path / name).exists()]
        leads = {}
        for name in files:
            if not (lead := self.beats_agent(name, self.arena.player(str(path / name), name, self.encoder), 0.01)):
                break
            leads[name] = lead
        if not leads:
            return None
        better = max(reversed(leads), key=lambda name: leads[name].mean)
        return Finding(
            "collapsed",
            "The final policy is worse than the copy that the run started from, by "
            f"{with_interval(*leads[folder.COPY])}. "
            f"Use {better}, as in load({str(path / better)!r}), or train again with more steps or a lower lr.",
        )

    def _sampling_is_better(self, outcome: str) -> Finding | None:
        agent, returns = cast(Trained, self.players["agent"]), self.metrics["train/return"]
        returns, own = returns[~np.isnan(returns)][-3:], np.mean([e.total for e in self.played["agent"].episodes])
        if agent.sampled or not len(returns) or returns.mean() <= own:
            return None
        lead = self.beats_agent("sampled", dataclasses.replace(agent, sampled=True))
        return lead and Finding(
            "sampling_is_better",
            f"Sampling its actions beats taking the likeliest by {with_interval(*lead)}. Deploy it with "
            "deterministic=False. This often means that the observation hides something, so try recurrent-ppo too.",
        )

    def sentence(self, name: str, first: bool) -> str:
        gap, constant = self.difference(name), self.players.get("constant")
        action = constant and in_words(
            constant_action(self.arena.interface.action_space, cast(Constant, constant).kind)
        )
        who = f"always choosing {action}" if name == "constant" else _WHO[name]
        if (outcome := outcome_of(gap)) == "better":
            return f"better than {who} by {with_interval(*gap)}"
        if outcome == "worse":
            return f"worse than {who} by {with_interval(-gap.mean, -gap.high, -gap.low)}"
        return f"level with {who}: the difference is {with_interval(*gap)}" if first else f"no better than {who}"

    def verdict(self) -> Verdict:
        gaps = {name: self.difference(name) for name in ("baseline", "constant", RANDOM) if name in self.played}
        known = {name: gap for name, gap in gaps.items() if not math.isnan(gap.mean)}
        keeps = {name: self.keeps_limits(self.played[name]) for name in ("agent", *gaps)}
        against = (
            "baseline"
            if "baseline" in self.players
            else min(
                known,
                key=lambda name: (not keeps[name], outcome_of(known[name]) == "better", known[name].mean),
                default=RANDOM,
            )
        )
        gap, count = gaps[against], min(len(self.played[name].episodes) for name in ("agent", against))
        others = [name for name in known if name != against and keeps[name] and outcome_of(known[name]) != "better"]
        others = (
            [name for name in others if outcome_of(gap) != "better" or known[name].mean <= 0]
            if against == "baseline"
            else []
        )
        text = ", and ".join(self.sentence(name, name == against) for name in (against, *others))
        lines = [f"{text[0].upper()}{text[1:]}."] if count else []
        costs = {name: self.costs(self.played[name]) for name in ("agent", *known) if count and self.limits}
        if costs:
            lines[0] = lines[0] if keeps["agent"] else f"It breaks the limits. Apart from that, it is {text}."
            for name in (name for name in ("agent", against) if name in costs):
                lines.append(f"For {_WHO[name]}, {costs_in_words(costs[name], self.limits)}.")
        if self.plan.run.score != "mean" and count:
            lines.append(f"The score is {self.plan.run.score}.")
        if count > 1 and math.isnan(gap.low):
            lines.append("Every episode was the same, so there is no interval, and that counts as level.")
        elif count < LOOKS[0] and outcome_of(gap) == "level" and count < self.most:
            lines.append(
                f"A fifth of the run's steps paid for {count} episode{'s' * (count != 1)} each, too few to tell. "
                "Set verdict_episodes to play more, or use compare."
            )
        scores = {name: float(self.scores(self.played[name]).mean()) for name in ("agent", *known) if count}
        kind = cast(Constant, self.players["constant"]).kind if "constant" in known else None
        outcome = "level" if outcome_of(gap) == "better" and not keeps["agent"] else outcome_of(gap)
        return Verdict(
            outcome,
            cast(Any, against),
            gap,
            " ".join(lines),
            self.findings(outcome),
            scores,
            count,
            kind,
            keeps["agent"],
            costs,
        )


def judge(run: folder.Run, plan: Plan) -> None:
    """Write verdict.json. The run is saved already, so a failure here is only a warning."""
    try:
        with open_arena(plan, plan.run.eval_envs, (plan.run.seed, VERDICT)) as arena:
            hearing = Hearing(run, arena)
            hearing.hear()
            hearing.verdict().write(run.path / folder.VERDICT)
    except Exception as error:
        cause = " ".join([last_line(error), *getattr(error, "__notes__", ())])
        warnings.warn(f"The run is saved, but its verdict failed: {cause}", stacklevel=2)


def try_baseline(plan: Plan) -> None:
    """A baseline that cannot even be found, or does not fit, should not wait for the end of the run to say so."""
    if plan.run.baseline is not None and plan.run.gives_verdict and not is_unnamed(plan.run.baseline):
        with open_arena(plan, 1, (plan.run.seed, VERDICT)) as arena:
            arena.lineup(
                arena.player(plan.run.baseline, NAMES["baseline"], plan.values()["encoder"]), NAMES["baseline"]
            )
