"""The one place where a buffer's rows become the rewards that are learnt from."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tianshou_ext.errors import UsageError
from tianshou_ext.replay.rows import COSTS, Rows
from tianshou_ext.replay.transitions import Relabelled
from tianshou_ext.rewards.centering import RewardCentering
from tianshou_ext.rewards.hindsight import Hindsight
from tianshou_ext.rewards.novelty import Novelty
from tianshou_ext.rewards.popart import PopArt
from tianshou_ext.rewards.return_decomposition import ReturnDecomposition

_GOAL_EVERY = 32


class RewardPipeline:
    """Transforms rewards as they are read, so the buffer keeps the env's. A team's have the agent on a last axis."""

    def __init__(
        self,
        popart: PopArt,
        clip: float | None,
        return_decomposition: ReturnDecomposition | None = None,
        novelty: Novelty | None = None,
        hindsight: Hindsight | None = None,
    ) -> None:
        self.popart = popart
        self.clip = clip
        self.team = bool(popart.scale.ndim)
        self.return_decomposition = return_decomposition
        self.novelty = novelty
        self.hindsight = hindsight
        self.centering = RewardCentering(popart.gamma) if popart.enabled else None
        stages = {
            "popart": popart if popart.enabled else None,
            "centering": self.centering,
            "return_decomposition": return_decomposition,
            "novelty": novelty,
            "hindsight": hindsight,
        }
        self.saved = {name: stage for name, stage in stages.items() if stage is not None}
        """The stages that have a state, by their names in a checkpoint."""
        self.prices = np.zeros(0)
        """The Lagrange multiplier of each cost in a row's `info.costs`. In a team, every agent gets the penalty."""
        self._changed: tuple[np.ndarray, np.ndarray] | None = None

    def read(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """r = decomposed(clip(r_env)) + novelty bonus - multipliers . costs - mean, at `index`, in the env's units."""
        return self._uncentered(rows, index) - (self.centering.step_reward if self.centering else 0.0)

    def _uncentered(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        rewards = self._clipped(rows, index)
        for stage in (self.return_decomposition, self.novelty):
            if stage is not None:
                rewards = stage(rows, index, rewards)
        if not self.prices.any():
            return rewards
        penalty = rows.optional("info", COSTS)[index] @ self.prices
        return rewards - (penalty[..., None] if self.team else penalty)

    def relabel(self, rows: Rows, rng: np.random.Generator, free: np.ndarray, window: np.ndarray) -> Relabelled | None:
        """HER's goals for some of the `free` samples. Cost penalties and the bonus do not depend on the goal."""
        if self.hindsight is None or not (new := self.hindsight.relabel(rows, window, rng, free)):
            return None
        window = window[new.chosen]
        return new._replace(reward=self.read(rows, window) - self._clipped(rows, window) + self._clip(new.reward))

    def catch_up(self, rows: Rows, all_new: bool = False) -> None:
        """Show each stage the new rows, before an update. With `all_new`, the buffer was emptied since the last."""
        if all_new:
            for part in (self.popart, self.centering, self.return_decomposition, self.novelty):
                if part is not None:
                    part.forget_rows()
        if self.hindsight is not None:
            self.hindsight.catch_up(rows)
        for stage in (self.return_decomposition, self.novelty):
            if stage is not None and stage.catch_up(rows, self._clipped, once=all_new):
                self.popart.start_again()
                if self.centering is not None:
                    self.centering.start_again()
        if self.centering is not None and self.hindsight is None and self.centering.catch_up(rows, self._uncentered):
            self.popart.start_again()
        self.popart.catch_up(rows, self.read if self.hindsight is None else self._with_some_goals)

    def forget_buffer(self) -> None:
        """The next update will get another buffer than the last, perhaps from another env."""
        for part in (self.popart, self.centering, self.return_decomposition, self.novelty, self.hindsight):
            if part is not None:
                part.forget_buffer()

    def _with_some_goals(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """`read`, with some rows rewarded as if at their goal. PopArt must know that reward before it is earned."""
        rewards = self.read(rows, index)
        some = index % _GOAL_EVERY == 0
        if self.hindsight is not None and self.hindsight.state["sound"] and some.any():
            rewards[some] = self._clip(self.hindsight.at_goal(rows, index[some]))
        return rewards

    def _clipped(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        return self._clip(self._given(rows, index))

    def _clip(self, rewards: np.ndarray) -> np.ndarray:
        return rewards if self.clip is None else rewards.clip(-self.clip, self.clip)

    def _given(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        column = rows.optional("info", "agent_rewards") if self.team else rows.columns["rew"]
        if column is None:
            raise UsageError("The buffer has no info['agent_rewards']. Fill it from a ParallelEnvAdapter.")
        if self._changed is None:
            return column[index]
        changed, values = self._changed
        stored = rows.columns["rew"][index]
        place = changed.searchsorted(index).clip(max=len(changed) - 1)
        rewards = np.where(changed[place] == index, values[place], stored)
        return column[index] + (rewards - stored)[..., None] if self.team else rewards

    @contextlib.contextmanager
    def changed(self, index: np.ndarray, rewards: np.ndarray) -> Iterator[None]:
        """Read these rows with the rewards that a Tianshou wrapper gave them. A team's agents each get the change."""
        order = np.argsort(index)
        self._changed = index[order], rewards[order]
        try:
            yield
        finally:
            self._changed = None
