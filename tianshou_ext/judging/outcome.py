"""What a contest between the agent and its yardsticks shows, and how to say it."""

import math
from typing import Literal, cast

from tianshou_ext.envs.logged import summed_up
from tianshou_ext.judging.play.arena import Pairing
from tianshou_ext.judging.play.contest import EARLY, LOOKS, Contest
from tianshou_ext.judging.play.limits import broken, costs_in_words, is_unclear
from tianshou_ext.judging.play.players import Constant, constant_action, in_words
from tianshou_ext.judging.play.words import number, with_interval
from tianshou_ext.settings.own import RANDOM
from tianshou_ext.store.verdict_file import Outcome

Yardstick = Literal["baseline", "constant", "random"]
_FEWEST = 3
_FEWEST_FOR_A_LIMIT = 5
_NARROW = 0.1
"""Of the gain over the better of random play and the constant action: how far a `level` interval reaches from 0."""
_NEGLIGIBLE = 1e-3
"""Of the same. A copy of a rule may lead or trail it by a hair in every episode, and is level all the same."""
_ENOUGH_ALIKE = LOOKS[1]
_ENOUGH_FOR_LEVEL = LOOKS[3]
"""The episodes after which play may end: if they were all the same, and if nothing rare is to be missed."""
UNPAIRED = "The env ignores its seed, so the players met different episodes."


class Standing:
    """The agent's, after the episodes so far."""

    def __init__(self, contest: Contest, confidence: float, costs_seen: bool = True) -> None:
        """`costs_seen` says whether the env reports every limited cost."""
        self.contest = contest
        self.count = contest.count
        self.limits = contest.arena.plan.run.limits
        yardsticks = cast(list[Yardstick], [name for name in contest.players if name != "agent"])
        self.gaps = {name: contest.difference("agent", name, confidence) for name in yardsticks}
        self.scores = {name: float(contest.scores(name).mean()) for name in contest.players if self.count}
        self.costs = {name: contest.costs(name) for name in self.scores if self.limits}
        self.keeps = {name: not (self.costs and broken(self.costs[name], self.limits)) for name in contest.players}
        self.within_limits = self._within_limits() if costs_seen else None
        hardest = min(yardsticks, key=lambda name: (not self.keeps[name], self._wins(name), self.gaps[name].mean))
        self.against: Yardstick = "baseline" if "baseline" in yardsticks else hardest

    def _within_limits(self) -> bool | None:
        if not self.limits:
            return True
        exact = self.contest.is_exact("agent")
        if not exact and (self.count < _FEWEST or is_unclear(self.costs["agent"], self.limits)):
            return None
        if not self.keeps["agent"]:
            return False
        whole = not (self.contest.is_cut_short and any(e.cut for e in self.contest.played["agent"].episodes))
        return True if whole and (exact or self.count >= _FEWEST_FOR_A_LIMIT) else None

    def _wins(self, name: Yardstick) -> bool:
        return self.by_score(name) == "better"

    def by_score(self, name: Yardstick) -> Outcome:
        """Whatever the limits and the data."""
        gap = self.gaps[name]
        if self.contest.is_exact("agent", name):
            rounding = 1e-9 * abs(self.scores[name])
            return "better" if gap.mean > rounding else "worse" if gap.mean < -rounding else "level"
        if self.count < _FEWEST or math.isnan(gap.low):
            return "unknown"
        floor = max((self.scores[simple] for simple in (RANDOM, "constant") if simple in self.scores), default=math.inf)
        gain = max(self.scores["agent"], self.scores[name]) - floor
        reach = max(abs(gap.low), abs(gap.high))
        if (gap.low > 0 or gap.high < 0) and reach > _NEGLIGIBLE * gain:
            return "better" if gap.low > 0 else "worse"
        if gap.low == gap.high:
            return "level" if self.count >= LOOKS[0] else "unknown"
        return "level" if reach <= _NARROW * gain else "unknown"

    @property
    def outcome(self) -> Outcome:
        """Neither `better` nor `level` unless the limits were seen to hold, on data that the agent had not met."""
        by_score = self.by_score(self.against)
        if by_score == "worse" or (self.within_limits is False and self.keeps[self.against]):
            return "worse"
        return by_score if self.within_limits and not self.contest.data.seen else "unknown"

    def sentence(self, name: Yardstick, signed: bool) -> str:
        gap = self.gaps[name]
        who = self.who(name)
        outcome = self.by_score(name)
        if outcome == "better":
            return f"better than {who} by {with_interval(*gap)}"
        if outcome == "worse" and not signed:
            return f"worse than {who} by {with_interval(-gap.mean, -gap.high, -gap.low)}"
        if outcome != "worse" and name != self.against:
            return f"not plainly better than {who}"
        relation = {"worse": "worse than", "level": "level with", "unknown": "neither plainly better nor worse than"}
        return f"{relation[outcome]} {who}: the difference is {with_interval(*gap)}"

    def who(self, name: str) -> str:
        if name == "constant":
            kind = cast(Constant, self.contest.players[name]).kind
            return f"always choosing {in_words(constant_action(self.contest.arena.interface.action_space, kind))}"
        return {"agent": "the agent", "baseline": "your baseline", RANDOM: "random play"}[name]

    def summary(self, signed: bool = False) -> str:
        """With `signed`, a loss is a negative difference, as in a table."""
        if not self.count:
            return f"Nothing is known, as there was room for no whole episode. {self._how_to_play_more}"
        others = [name for name in self.gaps if name != self.against and self.keeps[name] and not self._wins(name)]
        others = [name for name in others if not self._wins(self.against) or self.gaps[name].mean <= 0]
        told = [self.against, *others] if self.against == "baseline" else [self.against]
        text = ", and ".join(self.sentence(name, signed) for name in told)
        if self.within_limits is False:
            lines = [f"It breaks the limits. Apart from that, it is {text}."]
        elif self.outcome == "unknown" and self.contest.data.seen:
            lines = [f"It is not known whether it is any good. On data that it was trained on, it is {text}."]
        elif self.within_limits is None:
            lines = [f"It is not known whether it keeps the limits. Apart from that, it is {text}."]
        else:
            lines = [f"{text[0].upper()}{text[1:]}."]
        if self.costs:
            for name in ("agent", self.against):
                lines.append(f"For {self.who(name)}, {costs_in_words(self.costs[name], self.limits)}.")
        return " ".join([*lines, *self._caveats()])

    @property
    def _how_to_play_more(self) -> str:
        return "Raise steps." if self.contest.arena.plan.run.is_live else "Raise verdict_episodes."

    def _caveats(self) -> list[str]:
        contest = self.contest
        lines = []
        count = self.count
        if (score := contest.arena.plan.run.score) != "mean":
            lines.append(f"The score is {score}.")
        if contest.is_cut_short:
            lines.append(f"Episodes may never end, so all were cut after {contest.cutoff.length:,} steps.")
        if contest.pairing is Pairing.NONE:
            lines.append(UNPAIRED)
        if contest.is_exact("agent", self.against):
            lines.append("The env showed no chance, so this is the exact result of its one episode.")
        elif self.by_score(self.against) == "unknown" and contest.data.distinct < 1:
            worth = number(round(count * contest.data.distinct, 1))
            lines.append(f"The episodes overlap, and hold the data of about {worth}. Hold out more data to tell.")
        elif self.by_score(self.against) == "unknown" or self.within_limits is None:
            lines.append(
                f"{count:,} episode{' is' if count == 1 else 's are'} too few to tell. {self._how_to_play_more}"
            )
        return lines


def is_settled(contest: Contest) -> bool:
    """Whether more episodes would change nothing. Then the early confidence is the one to report."""
    standing = Standing(contest, EARLY)
    count = contest.count // contest.cluster
    deciding = ["baseline"] if "baseline" in standing.gaps else list(standing.gaps)
    if contest.is_exact("agent", *deciding):
        return count >= _ENOUGH_ALIKE
    if standing.limits and (count < _ENOUGH_FOR_LEVEL or standing.within_limits is None):
        return False
    if contest.is_exact("agent") and count < _ENOUGH_ALIKE and any(map(contest.is_exact, deciding)):
        return False
    plain = {"better", "worse", "level"} if count >= _ENOUGH_FOR_LEVEL else {"better", "worse"}
    outcomes = [standing.by_score(cast(Yardstick, name)) for name in deciding]
    return all(outcome in plain for outcome in outcomes) or standing.by_score(standing.against) == "worse"


def gave_costs(contest: Contest) -> bool:
    """Whether some step of some player reported each limited cost."""
    totals = summed_up(contest.arena.plan.run.info_keys)
    wanted = [key for key, (name, _) in totals.items() if name in contest.arena.plan.run.limits]
    return all(any(key in e.info for own in contest.played.values() for e in own.episodes) for key in wanted)
