"""Where to cut episodes that may never end, so that they fit into a time."""

import math
import time
from dataclasses import dataclass


@dataclass
class Cutoff:
    """A `Cut` at `length`. That falls to where a round stands once it has taken `seconds`, but not below `shortest`."""

    length: int
    shortest: float = math.inf
    seconds: float = math.inf
    _began: float = 0.0

    def __call__(self, steps: int) -> bool:
        if steps == 1:
            self._began = time.monotonic()
        if self.shortest <= steps < self.length and time.monotonic() - self._began > self.seconds:
            self.length = self.shortest = steps
            self.seconds = math.inf
        return steps >= self.length


def shortest_cut(time_limit: int | None, longest_ended: float) -> float:
    """An episode counts as endless only if no limit is known, and it far outlasts those that have ended."""
    return math.inf if time_limit else max(2 * longest_ended, 10)
