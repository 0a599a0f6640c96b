"""Keeping a run's limits: telling each price what the episodes cost, and handing the prices to the reward's way."""

import functools
from collections.abc import Callable

import numpy as np

from tianshou_ext.inference.evaluation import CHECKING, Evaluation, costs_of
from tianshou_ext.replay.rows import COSTS, Rows
from tianshou_ext.rewards.lagrange import LagrangeMultiplier
from tianshou_ext.settings.limits import total_of
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.training.periodic.run_state import RunState
from tianshou_ext.tree import Info

_ADAPTATIONS = 200
_MOST_ROUNDS = 4


def _is_unclear(costs: np.ndarray, bound: float) -> bool:
    error = costs.std() / len(costs) ** 0.5
    return bool(error > 0.05 * abs(bound) and abs(costs.mean() - bound) < 3 * error)


class Lagrangian:
    """Its state lives in the `RunState`. With no limits it does nothing."""

    def __init__(self, setup: Setup, state: RunState) -> None:
        self.setup = setup
        self.limits = setup.plan.run.limits
        self._kept = state.lagrangian
        if not self._kept.multipliers:
            self._kept.multipliers = [LagrangeMultiplier(bound) for bound in self.limits.values()]
        self.prices = self._kept.multipliers
        self._charge()

    def episode_ended(self, info: Info) -> None:
        if self.limits:
            self._kept.costs.append([float(info.get(total_of(key), 0.0)) for key in self.limits])

    def check(self, play: Callable[[int], Evaluation]) -> list[Evaluation]:
        """Measure the deployed policy, in more rounds of fresh episodes while a cost may lie on either side."""
        rounds: list[Evaluation] = []
        costs: list[np.ndarray] = []
        while len(rounds) < (_MOST_ROUNDS if any(map(_is_unclear, costs, self.limits.values())) else bool(self.limits)):
            rounds.append(play(CHECKING + _MOST_ROUNDS * self.setup.collector.collect_step + len(rounds)))
            costs = [np.concatenate([costs_of(result, self.limits)[key] for result in rounds]) for key in self.limits]
        for price, own in zip(self.prices, costs, strict=True):
            price.check(own.tolist())
        return rounds

    def adapt(self) -> None:
        """Call between a collection and its update."""
        kept = self._kept
        step = self.setup.collector.collect_step
        run = self.setup.plan.run
        steps = max(run.total_at(step), 1)
        if not self.limits or (step - kept.adapted_at) * _ADAPTATIONS < steps:
            return
        if kept.costs:
            for price, costs in zip(self.prices, zip(*kept.costs, strict=True), strict=True):
                price.trained(costs, (step - kept.measured_at) / steps)
            kept.costs = []
            kept.measured_at = step
        share = (step - max(kept.adapted_at, run.steps_to_copy)) / steps
        for column, price in enumerate(self.prices):
            # An untrained policy's exploring must not teach it to do nothing, so the price waits for the first check.
            if price.checked or not (price.bound and run.eval_every) or run.is_live:
                price.adapt(step / steps, share, functools.partial(self._sizes, column))
        kept.adapted_at = step
        self._charge()

    def _charge(self) -> None:
        self.setup.algorithm.reward_pipeline.prices = np.array([price.value for price in self.prices])

    def _sizes(self, column: int) -> tuple[float, float, float]:
        rows = Rows(self.setup.collector.buffer)
        index = rows.ordered()[0]
        rewards = rows.columns["rew"][index]
        costs = rows.optional("info", COSTS)[index, column]
        cost_size = float(np.abs(costs).sum() / max(np.count_nonzero(costs), 1))
        return float(rewards.std() if np.ptp(rewards) else abs(rewards[0])), cost_size, float(costs.std())

    def row(self) -> dict[str, float]:
        """Its cells in metrics.csv."""
        return {f"train/price/{key}": price.value for key, price in zip(self.limits, self.prices, strict=True)}
