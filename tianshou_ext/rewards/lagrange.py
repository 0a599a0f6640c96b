"""The price of one limited cost: a Lagrange multiplier under PID control (after Stooke et al. 2020), with no unit.

The controller moves the price's logarithm. Its error lies between -1 and 1, and its time is the share of the run that
has passed, so one set of gains serves every env and every budget.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

_FIRST, _LOWEST, _HIGHEST = map(math.log, (0.1, 0.003, 300.0))
"""In spreads of the reward for a typical cost. Below the lowest, the price is 0."""
_FIRST_FOR_NOTHING = math.log(3.0)
"""For a bound of 0. There is nothing to trade, and a policy that has grown sure of a costly choice tries no other."""
_RISE = 40.0
_FALL = 20.0
_PROPORTIONAL = 0.5
_FORESIGHT = 0.03
_DAMPING = 4.0
_SLOWEST = 8.0
_LARGEST_CHANGE = 0.5
"""Between two updates. A critic that cannot follow the price reinforces whatever the policy does already."""
_SETTLES_FROM = 0.5
_SETTLED = 0.8
"""Between these shares of the run the price ceases to fall, so that the run ends on the right side of the bound."""
_MEMORY = 0.015
_CHECK_SHARE = 0.5
_MARGIN_IN_SPREADS = 0.5
_MOST_MARGIN = 0.25


@dataclass
class LagrangeMultiplier:
    """Its fields are plain values, which a checkpoint keeps."""

    bound: float
    value: float = 0.0
    """In rewards per cost."""
    scale: float = 0.0
    """What the logarithm is relative to. 0 until it has been measured."""
    cost_size: float = 0.0
    dominant_value: float = math.inf
    """The price at which the charges vary as much as the rewards."""
    integral: float | None = None
    """None while the price is off."""
    over: bool = True
    crossed_at: float = 0.0
    """The side of its aim that the cost is on, and the integral when it came there."""
    pending: float = 0.0
    """A change of the integral that is still to be made."""
    recent: float | None = None
    earlier: float | None = None
    """The training episodes' mean cost, and the same with a longer memory."""
    least: float = math.inf
    most: float = -math.inf
    """Of any episode's cost."""
    checked: list[float] = field(default_factory=list)
    """Smoothed over the checks: the deployed policy's mean cost, its variance, and `recent` at the time."""

    def trained(self, costs: Sequence[float], share: float) -> None:
        """Takes the costs of the training episodes that ended in the latest `share` of the run."""
        mean = self._seen(costs)
        self.recent = _towards(self.recent, mean, 1 - math.exp(-share / _MEMORY))
        self.earlier = _towards(self.earlier, mean, 1 - math.exp(-share / (_MEMORY + _FORESIGHT)))

    def check(self, costs: Sequence[float]) -> None:
        """Takes the costs of episodes that were played as they will be in use."""
        mean = self._seen(costs)
        now = [mean, float(np.var(costs)), mean if self.recent is None else self.recent]
        self.checked = [_towards(old, new, _CHECK_SHARE) for old, new in zip(self.checked or now, now, strict=True)]

    def _seen(self, costs: Sequence[float]) -> float:
        self.least = float(min(self.least, *costs))
        self.most = float(max(self.most, *costs))
        return float(np.mean(costs))

    def expected(self, trust: float = 1.0) -> float | None:
        """The deployed policy's cost: that of the checks, moved by what training has shown since.

        `trust` is how far a falling cost is expected to go on falling.
        """
        if self.recent is None or self.earlier is None:
            return self.checked[0] if self.checked else None
        ahead = max(self.recent + trust * min(self.recent - self.earlier, 0), self.least)
        if not self.checked:
            return ahead
        deployed, _, then = self.checked
        follows = deployed / then if 0 <= deployed < then else 1.0  # Exploring causes the rest of its cost.
        return max(deployed + follows * (ahead - then), self.least)

    def error(self, cost: float) -> float:
        """It aims a little under the bound, since the mean of a few episodes is uncertain."""
        spread = math.sqrt(self.checked[1]) if self.checked else 0.0
        aim = self.bound - min(_MARGIN_IN_SPREADS * spread, _MOST_MARGIN * abs(self.bound))
        size = abs(cost) + (abs(aim) or 0.2 * self.cost_size)
        size = min(size, self.most - self.least) or size  # A part that every episode pays says nothing.
        return min(max((cost - aim) / size, -1.0), 1.0) if size else 0.0

    def adapt(self, progress: float, share: float, sizes: Callable[[], tuple[float, float, float]]) -> None:
        """After another `share` of the run. `sizes` measures the rewards' spread, a typical cost and its spread."""
        unsettled = min(max((_SETTLED - progress) / (_SETTLED - _SETTLES_FROM), 0), 1)
        if (cost := self.expected(unsettled)) is None or (self.integral is None and cost <= self.bound):
            return
        if not self.scale or self.integral is None:
            reward_size, cost_size, cost_spread = sizes()
            self.cost_size = cost_size or abs(cost) + abs(self.bound) or self.cost_size
            self.scale = reward_size / self.cost_size
            self.dominant_value = reward_size / cost_spread if reward_size and cost_spread else math.inf
        error = self.error(cost)
        # Once the charges drown the rewards, a higher price gets no quicker answer. A bound of 0 has no overshoot.
        integrated_error = (
            min(error, 1 / min(1 + _DAMPING * self.value / self.dominant_value, _SLOWEST)) if self.bound else error
        )
        gain = _RISE if error > 0 else _FALL * unsettled
        if self.integral is None:
            self.integral = self.crossed_at = _FIRST if self.bound else _FIRST_FOR_NOTHING
            self.over = True
            self.pending = 0.0
        else:
            self._take_back_half(self.integral, error, unsettled)
            wanted = self.pending + min(gain * share, _LARGEST_CHANGE) * integrated_error
            change = min(max(wanted, -_LARGEST_CHANGE), _LARGEST_CHANGE)
            integral = min(self.integral + change, _HIGHEST)
            self.pending = wanted - change
            self.integral = None if integral < _LOWEST else integral
        # Until the first reward, the cost is all that there is to learn from, and any unit will do.
        unit = self.scale or 1 / self.cost_size
        self.value = 0.0 if self.integral is None else unit * math.exp(self.integral + _PROPORTIONAL * error)

    def _take_back_half(self, integral: float, error: float, unsettled: float) -> None:
        """A policy answers late, so the price has gone too far by the time that the cost crosses its aim.

        The right price lies between this crossing's and the last one's (Woodward 2000).
        """
        if (error > 0) != self.over:
            back = (self.crossed_at - integral) / 2 * (1 if error > 0 else unsettled)
            self.over = error > 0
            self.pending = back
            self.crossed_at = integral + back


def _towards(old: float | None, new: float, share: float) -> float:
    return new if old is None else old + share * (new - old)
