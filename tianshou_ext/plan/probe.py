"""The record of a run's one stretch of random play, and what the plan concludes from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tianshou_ext.algorithms.base.recipe import LONGEST_PROBE
from tianshou_ext.collect.episodes import Episode
from tianshou_ext.envs.several.seats import RETURNS
from tianshou_ext.plan.deadline import Observed
from tianshou_ext.settings.limits import Limits, total_of
from tianshou_ext.tree import Tree


@dataclass
class Probe:
    observed: list[Observed] = field(default_factory=list)
    bounds: np.ndarray = field(default_factory=lambda: np.zeros((2, 0)))
    """[2, field], of the fields in `observed`."""
    observations: Tree | None = None
    """In the form that the policy sees. Only kept for a run that starts from another's normaliser."""
    info_keys: set[object] = field(default_factory=set)
    """Those that its steps gave."""
    step_seconds: float = 0.0
    """Of one step in this process, with its share of the resets. 0 for a vector env."""
    stays_inline: str = "it is fast"
    """Why the env's copies should not go to subprocesses, or nothing."""

    @property
    def episodes(self) -> list[Episode]:
        return [own.episode for own in self.observed]

    @property
    def steps(self) -> int:
        return sum(episode.length for episode in self.episodes)

    def time_limit(self) -> int | None:
        """The episodes' length, where that shows a limit. Random play often fails early, so unequal lengths do not."""
        episodes = self.episodes
        if episodes and episodes[0].cut and episodes[0].length == LONGEST_PROBE:
            return LONGEST_PROBE
        lengths = [episode.length for episode in episodes if not episode.cut]
        truncated = [episode.length for episode in episodes if episode.truncated]
        all_equal = len(set(lengths)) == 1 and (len(lengths) > 1 or truncated)
        truncated_at_longest = len(truncated) > 1 and set(truncated) == {max(lengths)}
        return max(lengths) if all_equal or truncated_at_longest else None

    def has_constant_reward(self) -> bool:
        """Whether the episodes ran to their time limit with one reward for every step."""
        episodes = self.episodes
        rewards = {reward for episode in episodes for reward in episode.rewards}
        return len(rewards) == 1 and any(e.truncated for e in episodes) and not any(e.terminated for e in episodes)

    def pays_for_living(self) -> bool:
        """Whether most steps were paid, and some episode terminated sooner than another ended."""
        episodes = self.episodes
        longest = max((episode.length for episode in episodes), default=0)
        fails = any(episode.terminated and episode.length < longest for episode in episodes)
        return fails and bool(np.median([reward for episode in episodes for reward in episode.rewards]) > 0)

    def lasts_within(self, limits: Limits, steps: int) -> bool:
        """Whether so many steps keep every limit, on average."""
        totals = {key: sum(episode.info.get(total_of(key), 0.0) for episode in self.episodes) for key in limits}
        return all(steps * totals[key] <= bound * self.steps for key, bound in limits.items())

    def missing_costs(self, limits: Limits) -> set[str]:
        """The limited keys that no step gave."""
        return {key for key in limits if total_of(key) not in self.info_keys}


def is_cooperative(games: Sequence[Episode]) -> bool | None:
    """Whether these games paid all the seats alike. None while they have hardly paid at all."""
    returns = [set(game.info.get(RETURNS, ())) for game in games]
    if any(len(own) > 1 for own in returns):
        return False
    paid = set[float]().union(*returns, *(game.rewards for game in games))
    return True if len(paid) > 1 and paid != {0.0, 0.5} else None  # Half a point each is a draw.
