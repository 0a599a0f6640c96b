"""The Lagrange multiplier of one limited cost, under scale-free PID control (after Stooke et al. 2020).

multiplier = scale exp(integral + K_p error). The error lies between -1 and 1, and time is the share of the run that
has passed, so one set of gains serves every env and every budget.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tianshou_ext.settings.limits import is_over

_LOG_START, _LOG_MIN, _LOG_MAX = map(math.log, (0.1, 0.003, 300.0))
"""The integral's start and limits, as logs of a multiple of `scale`. Below the minimum, the multiplier is 0."""
_LOG_START_AT_ZERO_BOUND = math.log(3.0)
"""Higher, since there is nothing to trade, and a policy that has grown sure of a costly choice tries no other."""
_RISE_GAIN = 40.0
_FALL_GAIN = 20.0
_PROPORTIONAL_GAIN = 0.5
_LOOKAHEAD = 0.03
_DAMPING = 4.0
_MAX_SLOWDOWN = 8.0
_MAX_CHANGE = 0.5
"""The integral's largest step. A critic that cannot follow the multiplier reinforces what the policy does already."""
# Between these shares of the run the multiplier ceases to fall, so that the run ends on the right side of the bound.
_SETTLE_START = 0.5
_SETTLE_END = 0.8
_TIME_CONSTANT = 0.015
_CHECK_RATE = 0.5
_MARGIN_IN_STDS = 0.5
_MAX_MARGIN = 0.25


@dataclass
class LagrangeMultiplier:
    """The multiplier and its controller's state, as plain values that a checkpoint keeps."""

    bound: float
    value: float = 0.0
    """The multiplier, in reward per unit of cost."""
    scale: float = 0.0
    """The rewards' standard deviation over a typical cost. 0 until it has been measured."""
    cost_size: float = 0.0
    dominant_value: float = math.inf
    """The multiplier at which the penalties vary as much as the rewards."""
    integral: float | None = None
    """None while the multiplier is off."""
    over: bool = True
    crossed_at: float = 0.0
    """Whether the cost is `over` its setpoint, and the integral when it last crossed it."""
    pending: float = 0.0
    """A change of the integral that is still to be made."""
    recent: float | None = None
    earlier: float | None = None
    """Moving averages of the training episodes' cost: `recent` is the faster, and `earlier` the slower."""
    least: float = math.inf
    most: float = -math.inf
    """The `least` and the `most` that any episode has cost."""
    checked: list[float] = field(default_factory=list)
    """Smoothed over the evaluations: the deployed policy's mean cost, its variance, and `recent` at the time."""

    def trained(self, costs: Sequence[float], share: float) -> None:
        """Takes the costs of the training episodes that ended in the latest `share` of the run."""
        mean = self._seen(costs)
        self.recent = _moving_average(self.recent, mean, 1 - math.exp(-share / _TIME_CONSTANT))
        self.earlier = _moving_average(self.earlier, mean, 1 - math.exp(-share / (_TIME_CONSTANT + _LOOKAHEAD)))

    def check(self, costs: Sequence[float]) -> None:
        """Takes the costs of evaluation episodes, which the policy played as it will be deployed."""
        mean = self._seen(costs)
        now = [mean, float(np.var(costs)), mean if self.recent is None else self.recent]
        self.checked = [
            _moving_average(old, new, _CHECK_RATE) for old, new in zip(self.checked or now, now, strict=True)
        ]

    def _seen(self, costs: Sequence[float]) -> float:
        self.least = float(min(self.least, *costs))
        self.most = float(max(self.most, *costs))
        return float(np.mean(costs))

    def expected(self, trust: float = 1.0) -> float | None:
        """The deployed policy's estimated cost: that of the evaluations, moved by what training has shown since.

        `trust` is how far a falling cost is extrapolated, which is the controller's derivative term.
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
        """(cost - setpoint) / size, in [-1, 1]. The setpoint is under the bound, as a few episodes' mean is noisy."""
        std = math.sqrt(self.checked[1]) if self.checked else 0.0
        setpoint = self.bound - min(_MARGIN_IN_STDS * std, _MAX_MARGIN * abs(self.bound))
        size = abs(cost) + (abs(setpoint) or 0.2 * self.cost_size)
        size = min(size, self.most - self.least) or size  # A part that every episode pays says nothing.
        return min(max((cost - setpoint) / size, -1.0), 1.0) if size else 0.0

    def adapt(self, progress: float, share: float, sizes: Callable[[], tuple[float, float, float]]) -> None:
        """One PID step, for another `share` of the run. `sizes` gives the rewards' std, a typical cost and its std."""
        unsettled = min(max((_SETTLE_END - progress) / (_SETTLE_END - _SETTLE_START), 0), 1)
        cost = self.expected(unsettled)
        if cost is None or (self.integral is None and not is_over(cost, self.bound)):
            return
        if not self.scale or self.integral is None:
            reward_size, cost_size, cost_std = sizes()
            self.cost_size = cost_size or abs(cost) + abs(self.bound) or self.cost_size
            self.scale = reward_size / self.cost_size
            self.dominant_value = reward_size / cost_std if reward_size and cost_std else math.inf
        error = self.error(cost)
        integrated_error = error
        # Once penalties drown the rewards, a higher multiplier gets no quicker answer. A bound of 0 has no overshoot.
        if self.bound:
            integrated_error = min(error, 1 / min(1 + _DAMPING * self.value / self.dominant_value, _MAX_SLOWDOWN))
        gain = _RISE_GAIN if error > 0 else _FALL_GAIN * unsettled
        if self.integral is None:
            self.integral = self.crossed_at = _LOG_START if self.bound else _LOG_START_AT_ZERO_BOUND
            self.over = True
            self.pending = 0.0
        else:
            self._take_back_half(self.integral, error, unsettled)
            wanted = self.pending + min(gain * share, _MAX_CHANGE) * integrated_error
            change = min(max(wanted, -_MAX_CHANGE), _MAX_CHANGE)
            integral = min(self.integral + change, _LOG_MAX)
            self.pending = wanted - change
            self.integral = None if integral < _LOG_MIN else integral
        # Until the first reward, the cost is all that there is to learn from, and any scale will do.
        scale = self.scale or 1 / self.cost_size
        self.value = 0.0 if self.integral is None else scale * math.exp(self.integral + _PROPORTIONAL_GAIN * error)

    def _take_back_half(self, integral: float, error: float, unsettled: float) -> None:
        """When the cost crosses its setpoint, undo half of the integral's change since the last crossing.

        A policy responds late, so the right multiplier lies between those of the two crossings (Woodward 2000).
        """
        if (error > 0) != self.over:
            back = (self.crossed_at - integral) / 2 * (1 if error > 0 else unsettled)
            self.over = error > 0
            self.pending = back
            self.crossed_at = integral + back


def _moving_average(old: float | None, new: float, share: float) -> float:
    return new if old is None else old + share * (new - old)
