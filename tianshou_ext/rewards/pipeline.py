"""The one place where a buffer's rows become the rewards that are learnt from."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.engine.device import as_tensor, send
from tianshou_ext.errors import UsageError
from tianshou_ext.replay.buffers import rewrite
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.table import COSTS, Table, gather
from tianshou_ext.replay.transitions import Relabelled
from tianshou_ext.rewards.centering import RewardCentering
from tianshou_ext.rewards.hindsight import Hindsight
from tianshou_ext.rewards.novelty import Novelty, novelty_bonus
from tianshou_ext.rewards.outside.stage import OutsideNoise
from tianshou_ext.rewards.popart import PopArt
from tianshou_ext.rewards.return_decomposition import ReturnDecomposition
from tianshou_ext.tree import Array, Fields

_GOAL_EVERY = 32


class RewardPipeline:
    """Transforms rewards as they are read, so the buffer keeps the env's. A team's have the agent on a last axis.

    Its stages are fitted on the host, in `catch_up`. What they find reaches a step in two parts: the small `terms` as
    inputs, and the large `columns` as tensors that stay on the device.
    """

    def __init__(
        self,
        popart: PopArt,
        clip: float | None,
        return_decomposition: ReturnDecomposition | None = None,
        novelty: Novelty | None = None,
        hindsight: Hindsight | None = None,
        outside_noise: OutsideNoise | None = None,
    ) -> None:
        self.popart = popart
        self.clip = clip
        self.team = bool(popart.scale.ndim)
        self.return_decomposition = return_decomposition
        self.novelty = novelty
        self.hindsight = hindsight
        self.outside_noise = outside_noise
        self.centering = RewardCentering(popart.gamma, popart.scale.shape) if popart.enabled else None
        stages = {
            "popart": popart if popart.enabled else None,
            "centering": self.centering,
            "return_decomposition": return_decomposition,
            "novelty": novelty,
            "hindsight": hindsight,
            "outside_noise": outside_noise,
        }
        self.saved = {name: stage for name, stage in stages.items() if stage is not None}
        """The stages that have a state, by their names in a checkpoint."""
        self.multipliers = np.zeros(0)
        """The Lagrange multiplier of each cost in a row's `info.costs`. In a team, every agent gets the penalty."""

    def terms(self) -> dict[str, np.ndarray]:
        """In float64. A stage that stands aside keeps its terms, with no effect, so that the step stays the same."""
        terms = {"multipliers": self.multipliers} if len(self.multipliers) else {}
        if self.centering is not None:
            terms |= {"shift": self.popart.shift, "scale": self.popart.scale, "step_reward": self.centering.step_reward}
        for stage in (self.return_decomposition, self.novelty):
            if stage is not None:
                terms |= stage.terms()
        return terms

    def columns(self, table: Table) -> dict[str, Tensor]:
        """On the table's device. They are the same tensors from call to call, until a stage begins its work."""
        stages = (stage for stage in (self.return_decomposition, self.outside_noise, self.novelty) if stage is not None)
        return {name: mirror.on(table.device) for stage in stages for name, mirror in stage.mirrors(table.size).items()}

    def rewards(self, table: Table, fitted: Fields, index: Tensor) -> Tensor:
        """r = decomposed(clip(r_env)) - outside noise + novelty bonus - multipliers . costs - mean.

        It is that of the rows at `index`, in the env's units. `fitted` has the tensors of `terms` and of `columns`.
        """
        rewards = table.read(index, *(("info", "agent_rewards") if self.team else ("rew",)))
        if rewards is None:
            raise UsageError("The buffer has no info['agent_rewards']. Fill it from a ParallelEnvAdapter.")
        rewards = self._clip(rewards.double())
        if "shares" in fitted:
            rewards = gather(fitted["shares"], index).view(rewards.shape).where(fitted["sharing"], rewards)
        if "outside_noise" in fitted:
            rewards = rewards - gather(fitted["outside_noise"], index).view(rewards.shape)
        if "cells" in fitted or "raw_bonus" in fitted:
            rewards = rewards + novelty_bonus(fitted, index).view(rewards.shape)
        if "multipliers" in fitted:
            rewards = rewards - (table.read(index, "info", COSTS) * fitted["multipliers"]).sum(-1, keepdim=self.team)
        return rewards - fitted["step_reward"] if "step_reward" in fitted else rewards

    def fitted(self, table: Table) -> Fields:
        """For reading rewards outside a step."""
        return send(self.terms(), table.device) | self.columns(table)

    def fitted_on_host(self, rows: Rows) -> Fields:
        """`fitted`, also for another buffer than the stages have followed."""
        return self.fitted(rows.table) | ({} if self.novelty is None else self.novelty.on_demand(rows))

    def read(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """`rewards`, on the host."""
        return self.rewards(rows.table, self.fitted_on_host(rows), as_tensor(index)).numpy()

    def _uncentered(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        return self.read(rows, index) + (self.centering.step_reward if self.centering else 0.0)

    def _clipped(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        return self.rewards(rows.table, {}, as_tensor(index)).numpy()

    def _decomposed(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        fitted = {name: value for name, value in self.fitted(rows.table).items() if name in ("shares", "sharing")}
        return self.rewards(rows.table, fitted, as_tensor(index)).numpy()

    def _clip(self, rewards: Array) -> Array:
        return rewards if self.clip is None else rewards.clip(-self.clip, self.clip)

    def relabel(self, rows: Rows, rng: np.random.Generator, free: np.ndarray, window: Tensor) -> Relabelled | None:
        """HER's goals for some of the `free` samples. Cost penalties and the bonus do not depend on the goal."""
        if self.hindsight is None or not (new := self.hindsight.relabel(rows, window.numpy(), rng, free)):
            return None
        chosen = window[new.chosen].numpy()
        others = torch.from_numpy(self.read(rows, chosen) - self._clipped(rows, chosen))
        return new._replace(reward=others + self._clip(new.reward))

    def catch_up(self, rows: Rows, all_new: bool = False) -> None:
        """Show each stage the new rows, before an update. With `all_new`, the buffer was emptied since the last."""
        if all_new:
            for part in (self.popart, self.centering, self.return_decomposition, self.outside_noise, self.novelty):
                if part is not None:
                    part.forget_rows()
        if self.hindsight is not None:
            self.hindsight.catch_up(rows)
        changed = bool(self.return_decomposition and self.return_decomposition.catch_up(rows, self._clipped, all_new))
        if self.outside_noise is not None:
            if changed:
                self.outside_noise.start_again()
            changed |= self.outside_noise.catch_up(rows, self._decomposed, all_new)
        changed |= bool(self.novelty and self.novelty.catch_up(rows, self._clipped, once=all_new))
        if changed:
            self.popart.start_again()
            if self.centering is not None:
                self.centering.start_again()
        if self.centering is not None and self.hindsight is None and self.centering.catch_up(rows, self._uncentered):
            self.popart.start_again()
        self.popart.catch_up(rows, self.read if self.hindsight is None else self._with_some_goals)

    def forget_buffer(self) -> None:
        """The next update will get another buffer than the last, perhaps from another env."""
        for part in (
            self.popart,
            self.centering,
            self.return_decomposition,
            self.outside_noise,
            self.novelty,
            self.hindsight,
        ):
            if part is not None:
                part.forget_buffer()

    def _with_some_goals(self, rows: Rows, index: np.ndarray) -> np.ndarray:
        """`read`, with some rows rewarded as if at their goal. PopArt must know that reward before it is earned."""
        rewards = self.read(rows, index)
        some = index % _GOAL_EVERY == 0
        if self.hindsight is not None and self.hindsight.state["sound"] and some.any():
            rewards[some] = self._clip(self.hindsight.at_goal(rows, index[some]))
        return rewards

    @contextlib.contextmanager
    def changed(self, rows: Rows, index: np.ndarray, rewards: np.ndarray) -> Iterator[None]:
        """Read these rows with the rewards that a Tianshou wrapper gave them. A team's agents each get the change."""
        stored = {"rew": rows.columns["rew"][index]}
        changed: Fields = {"rew": rewards}
        if self.team and (column := rows.optional("info", "agent_rewards")) is not None:
            changed["info"] = {"agent_rewards": column[index] + (rewards - stored["rew"])[:, None]}
            stored["info"] = {"agent_rewards": column[index]}
        rewrite(rows.buffer, changed, index)
        try:
            yield
        finally:
            rewrite(rows.buffer, stored, index)
