"""The one place where a buffer's rows become the rewards that are learnt from."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tianshou_ext.errors import UsageError
from tianshou_ext.replay.rows import COSTS, Rows
from tianshou_ext.rewards.late_pay import LatePay
from tianshou_ext.rewards.scales import Scale


class RewardWay:
    """The buffer keeps what the env gave. A team's rewards have the agent on a last axis."""

    def __init__(self, scale: Scale, clip: float | None, late_pay: LatePay | None = None) -> None:
        self.scale, self.clip, self.late_pay, self.team = scale, clip, late_pay, bool(scale.unit.ndim)
        self.saved = scale.saved | ({} if late_pay is None else {"late_pay": late_pay})
        """All that it has learnt, under the names that these parts have in a checkpoint."""
        self.prices = np.zeros(0)
        """Of each cost in a row's `info.costs`. They are charged when the row is read, and a team pays together."""
        self._changed: tuple[np.ndarray, np.ndarray] | None = None

    def read(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """Of the rows at `index`, in the env's units."""
        rewards = self._clipped(rows, index)
        rewards = rewards if self.late_pay is None else self.late_pay(rows, index, rewards)
        if not self.prices.any():
            return rewards
        charge = rows.optional("info", COSTS)[index] @ self.prices
        return rewards - (charge[..., None] if self.team else charge)

    def catch_up(self, rows: Rows, all_new: bool = False) -> None:
        """Call before an update. With `all_new`, the buffer was emptied since the last."""
        for part in (self.scale, self.late_pay) if all_new else ():
            if part is not None:
                part.forget_rows()
        if self.late_pay is not None and self.late_pay.catch_up(rows, self._clipped):
            self.scale.start_again()
        self.scale.catch_up(rows, self.read)

    def _clipped(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        rewards = self._given(rows, index)
        return rewards if self.clip is None else rewards.clip(-self.clip, self.clip)

    def _given(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        column = rows.optional("info", "agent_rewards") if self.team else rows.columns["rew"]
        if column is None:
            raise UsageError("The buffer has no info['agent_rewards']. Fill it from a ParallelEnvAdapter.")
        if self._changed is None:
            return column[index]
        (changed, values), stored = self._changed, rows.columns["rew"][index]
        place = changed.searchsorted(index).clip(max=len(changed) - 1)
        rewards = np.where(changed[place] == index, values[place], stored)
        return column[index] + (rewards - stored)[..., None] if self.team else rewards

    @contextlib.contextmanager
    def changed(self, index: np.ndarray, rewards: np.ndarray) -> Iterator[None]:
        """With the rewards that a Tianshou wrapper gave these rows. In a team, every agent gets the difference."""
        order = np.argsort(index)
        self._changed = index[order], rewards[order]
        try:
            yield
        finally:
            self._changed = None
