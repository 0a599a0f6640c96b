"""Keeping a run's limits by Lagrangian relaxation: the learner gets r - sum_k lambda_k c_k.

This feeds each multiplier the episodes' costs, and hands the multipliers to the reward pipeline. Users see them as
prices.

Where steps are paid until a mistake ends the episode, a multiplier that outweighs a step's pay teaches the policy to
fail at once, and it never recovers. There the learner's episode ends whenever the budget is spent (Sun et al. 2021).
That forfeits the pay to come, so a cost is never worse than failing.
"""

import functools
from collections.abc import Callable

import numpy as np

from tianshou_ext.inference.evaluation import CHECKING, Evaluation, costs_of
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.table import COSTS
from tianshou_ext.rewards.lagrange import LagrangeMultiplier
from tianshou_ext.settings.limits import total_of
from tianshou_ext.spaces.infos import Infos, info_column
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.training.periodic.run_state import RunState

_ADAPTATIONS = 200
_MOST_ROUNDS = 4
_FEWEST_STEPS = 10
"""Of random play, that a budget must last. If every action spends it at once, ending the episode teaches nothing."""
_PRICED_FROM = 0.5
"""Where budgets end episodes, the share of the run after which a multiplier helps, if it is still needed."""


def _is_unclear(costs: np.ndarray, bound: float) -> bool:
    error = costs.std() / len(costs) ** 0.5
    return bool(error > 0.05 * abs(bound) and abs(costs.mean() - bound) < 3 * error)


class Lagrangian:
    """Its state lives in the `RunState`. With no limits it does nothing."""

    def __init__(self, setup: Setup, state: RunState) -> None:
        self.setup = setup
        self.limits = setup.plan.run.limits
        self._state = state.lagrangian
        if not self._state.multipliers:
            self._state.multipliers = [LagrangeMultiplier(bound) for bound in self.limits.values()]
            if self.limits and (probe := setup.plan.probe):
                self._state.ends_episodes = probe.pays_for_living() and probe.lasts_within(self.limits, _FEWEST_STEPS)
        self.multipliers = self._state.multipliers
        setup.collector.budgets = np.array([*self.limits.values()]) if self._state.ends_episodes else None
        self._charge()

    def episodes_ended(self, infos: Infos) -> None:
        if self.limits:
            costs = [info_column(infos, total_of(key), 0.0) for key in self.limits]
            self._state.costs += np.array(costs, np.float64).T.tolist()

    def check(self, play: Callable[[int], Evaluation]) -> list[Evaluation]:
        """Measure the deployed policy, in more rounds of fresh episodes while a cost may lie on either side."""
        rounds: list[Evaluation] = []
        costs: list[np.ndarray] = []
        while len(rounds) < (_MOST_ROUNDS if any(map(_is_unclear, costs, self.limits.values())) else bool(self.limits)):
            rounds.append(play(CHECKING + _MOST_ROUNDS * self.setup.collector.collect_step + len(rounds)))
            costs = [np.concatenate([costs_of(result, self.limits)[key] for result in rounds]) for key in self.limits]
        for multiplier, own in zip(self.multipliers, costs, strict=True):
            multiplier.check(own.tolist())
        return rounds

    def adapt(self) -> None:
        """Call between a collection and its update."""
        state = self._state
        step = self.setup.collector.collect_step
        run = self.setup.plan.run
        steps = max(run.total_at(step), 1)
        if not self.limits or (step - state.adapted_at) * _ADAPTATIONS < steps:
            return
        if state.costs:
            for multiplier, costs in zip(self.multipliers, zip(*state.costs, strict=True), strict=True):
                multiplier.trained(costs, (step - state.measured_at) / steps)
            state.costs = []
            state.measured_at = step
        share = (step - max(state.adapted_at, run.steps_to_copy)) / steps
        for column, multiplier in enumerate(self.multipliers):
            # It waits for the first check, or an untrained policy's exploring would teach it to do nothing.
            ready = multiplier.checked or not (multiplier.bound and run.eval_every) or run.is_live
            if ready and not (state.ends_episodes and step < _PRICED_FROM * steps):
                multiplier.adapt(step / steps, share, functools.partial(self._sizes, column))
        state.adapted_at = step
        self._charge()

    def _charge(self) -> None:
        pipeline = self.setup.algorithm.reward_pipeline
        pipeline.multipliers = np.array([multiplier.value for multiplier in self.multipliers])

    def _sizes(self, column: int) -> tuple[float, float, float]:
        rows = Rows(self.setup.collector.buffer)
        index = rows.everything()
        rewards = rows.columns["rew"][index]
        if (outside_noise := self.setup.algorithm.reward_pipeline.outside_noise) is not None:
            rewards = rewards - outside_noise.of_rows(rows, index).mean(1)
        costs = rows.optional("info", COSTS)[index, column]
        cost_size = float(np.abs(costs).sum() / max(np.count_nonzero(costs), 1))
        return float(rewards.std() if np.ptp(rewards) else abs(rewards[0])), cost_size, float(costs.std())

    def row(self) -> dict[str, float]:
        """Its cells in metrics.csv."""
        return {
            f"train/price/{key}": multiplier.value
            for key, multiplier in zip(self.limits, self.multipliers, strict=True)
        }
