"""Several players on the same episodes, round by round, for as long as an allowance lasts."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tianshou_ext.collect.cutoff import Cutoff
from tianshou_ext.inference.evaluation import episode_seeds, scores_of
from tianshou_ext.inference.intervals import paired
from tianshou_ext.inference.observed import MOST_VALUES
from tianshou_ext.judging.play.arena import Arena, Pairing, Played
from tianshou_ext.judging.play.data import DataUse, data_use
from tianshou_ext.judging.play.limits import Costs, mean_costs
from tianshou_ext.store.verdict_file import Difference

LOOKS = (10, 20, 40, 80, 160, 320, 640)
"""After so many episodes the answer may be plain already."""
EARLY = 0.999
LAST = 0.957
"""The confidence of an early look, and of the last. Together they leave at most 5% for a wrong answer."""
_ROUND_SHARE = 0.1
"""Of the allowance: what one player's round of episodes may take before they count as endless."""
NAMES = {"agent": "The agent", "baseline": "The baseline"}


class OutOfTime(Exception):
    pass


@dataclass
class Allowance:
    """It lasts until both its `seconds` and its `steps` are spent, but never beyond `deadline`."""

    seconds: float = math.inf
    steps: float = math.inf
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    began: float = field(default_factory=lambda: time.monotonic())
    taken: int = 0
    parent: "Allowance | None" = None

    def spend(self, steps: int) -> None:
        self.taken += steps
        if self.parent:
            self.parent.spend(steps)

    @property
    def step_seconds(self) -> float:
        """So far."""
        if self.parent:
            return self.parent.step_seconds
        return max(time.monotonic() - self.began, 1e-9) / max(self.taken, 1)

    @property
    def steps_left(self) -> float:
        now = time.monotonic()
        each = self.step_seconds
        return min(max(self.steps - self.taken, (self.began + self.seconds - now) / each), (self.deadline - now) / each)

    def part(self, share: float) -> "Allowance":
        """Of what is left. Spending it spends this one too."""
        now = time.monotonic()
        seconds = max(self.began + self.seconds - now, 0)
        steps = max(self.steps - self.taken, 0)
        return Allowance(share * seconds, share * steps, now + share * (self.deadline - now), parent=self)


@dataclass(frozen=True)
class Lengths:
    """What is known of the episodes before any is played."""

    usual: float = 1.0
    shortest_cut: float = math.inf


class Contest:
    """Every player has always played the same episodes. A round that the allowance cuts short counts for nobody."""

    def __init__(
        self,
        arena: Arena,
        players: Mapping[str, object],
        stream: tuple[int, int],
        most: int,
        allowance: Allowance | None = None,
        lengths: Lengths | None = None,
    ) -> None:
        self.arena = arena
        self.players = dict(players)
        self.most = most
        self.allowance = allowance or Allowance()
        lengths = lengths or Lengths()
        self.pairing = arena.take_pairing(len(players), self.allowance.spend, self.allowance.steps_left)
        self.played = {name: Played() for name in players}
        seconds = _ROUND_SHARE * self.allowance.steps_left * self.allowance.step_seconds
        self.cutoff = Cutoff(arena.plan.run.eval_max_steps, lengths.shortest_cut, seconds)
        self.data = DataUse()
        self.cluster = 1
        """So many episodes of a vector env are played at once, and may share their luck if it ignores its seed."""
        if self.pairing is Pairing.NONE and arena.native and not arena.batched:
            self.cluster = min(arena.stepper.count, max(1, most // LOOKS[0]), LOOKS[0])
        walks = arena.walks and not arena.native
        self._seeds = iter(episode_seeds(stream, 2 * most + 1, 1 if walks else None))
        self._order = np.random.default_rng(stream)
        self._usual_length = lengths.usual

    @property
    def count(self) -> int:
        return len(next(iter(self.played.values())).episodes)

    @property
    def is_cut_short(self) -> bool:
        """Whether endless episodes were cut sooner than `eval_max_steps` asks."""
        return self.cutoff.length < self.arena.plan.run.eval_max_steps

    def affords(self) -> float:
        """About how many more episodes each can play."""
        lengths = [self._usual_length] * len(self.played)
        if self.count:
            lengths = [sum(e.length for e in own.episodes) / self.count for own in self.played.values()]
        return self.allowance.steps_left / float(np.minimum(lengths, self.cutoff.length).sum())

    def drop(self, name: str) -> None:
        """Before any round."""
        del self.players[name], self.played[name]

    def play_up_to(self, count: int) -> bool:
        """Says whether the allowance lasted."""
        while self.count < count:
            if (affordable := self.affords()) < 1 and self.count:
                return False
            size = self.cluster
            if self.pairing is Pairing.BY_SEED or self.arena.batched:
                size = int(max(1, min(self.arena.stepper.count, affordable)))
            try:
                more = self.play_round(min(size, count - self.count))
            except OutOfTime:
                return False
            for name, own in more.items():
                self.played[name].add(own)
            if any(episode.length > self.cutoff.length for own in self.played.values() for episode in own.episodes):
                self.played = {name: Played() for name in self.players}  # The cut is to be the same for all.
        return True

    def play_round(self, size: int, whole: bool = False) -> dict[str, Played]:
        """The players go in a random order, so that an env that drifts from episode to episode favours none."""
        seeds = [next(self._seeds) for _ in range(size)]
        names = list(self.players)
        played = {}

        def on_step(steps: int) -> None:
            if self.allowance.steps_left < steps:
                raise OutOfTime
            self.allowance.spend(steps)

        for place in self._order.permutation(len(names)).tolist():
            name = names[place]
            played[name] = self.arena.play(
                self.players[name],
                NAMES.get(name, f"The player {name!r}"),
                seeds,
                copy_id={Pairing.BY_SEED: None, Pairing.BY_COPY: place}.get(self.pairing, 0),
                whole=whole,
                fields=self.played[name].field_values < MOST_VALUES,
                max_steps=self.cutoff,
                on_step=on_step,
            )
        return {name: played[name] for name in names}

    def looks(self) -> list[int]:
        """A round of a batched simulator takes as long for few episodes as for many."""
        first = self.arena.stepper.count if self.arena.batched else 0
        return [*(look * self.cluster for look in LOOKS if first <= look * self.cluster < self.most), self.most]

    def weigh_data(self, known: np.ndarray | None, trained_here: bool = False) -> None:
        """`known` is what the first player was trained on."""
        self.data = data_use(self.played, self.arena.fields.names, known, trained_here)

    def scores(self, name: str) -> np.ndarray:
        return scores_of(self.arena.evaluation(self.played[name]), self.arena.plan) if self.count else np.zeros(0)

    def is_exact(self, *names: str) -> bool:
        """Whether the env has no chance for these, so that their one episode is all that there is to know."""
        return all(self.played[name].repeats for name in names)

    def difference(self, a: str, b: str, confidence: float = 0.95) -> Difference:
        repeated = self.is_exact(a, b)
        return paired(self.scores(a), self.scores(b), repeated, confidence, self.cluster, self.data.distinct)

    def costs(self, name: str) -> Costs:
        limits = self.arena.plan.run.limits
        played = self.played[name]
        return mean_costs(self.arena.evaluation(played), limits, played.repeats) if self.count else {}
