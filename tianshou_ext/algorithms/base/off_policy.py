"""The update loop of the off-policy algorithms."""

import copy
import functools
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from tianshou.algorithm.algorithm_base import OffPolicyAlgorithm, TrainingStats
from tianshou.data import PrioritizedReplayBuffer, ReplayBuffer
from tianshou.data.types import RolloutBatchProtocol
from torch import Tensor

from tianshou_ext.algorithms.base.batches import Batch
from tianshou_ext.algorithms.base.expert_actions import ExpertActions, imitation_loss
from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.algorithms.base.rewards import make_hindsight
from tianshou_ext.algorithms.base.settings import GoalLearning, OffPolicyLearning
from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.envs.goals import Goals
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import mean_weights, weighted_mean
from tianshou_ext.losses.td import td_loss
from tianshou_ext.replay.rows import Rows, her_part
from tianshou_ext.replay.transitions import Relabelled, transitions
from tianshou_ext.settings.declared import Values
from tianshou_ext.tree import Fields

_VALUES = {"q_mean", "q_min", "q_max"}
_IN_REWARD_UNITS = {*_VALUES, "td_error", "alpha"}
_REMEMBERED_STEPS = 100
"""The horizon of PopArt's moving averages, in gradient steps."""
_CATCH_UP_ROWS = 1024
_CATCH_UP_BURST = 8


class OffPolicyLearner(Learner, OffPolicyAlgorithm, ABC):
    """Subclasses gather a batch on the host in `_gather`, and run their steps on it in `_learn`.

    `batches.py` describes a batch. A step's `td` output is |TD error| per sample. Steps work with normalised values,
    and what is reported is converted back to the env's units.
    """

    settings: OffPolicyLearning
    constructor_options = ("gradient_steps",)

    def __init__(
        self,
        policy: BasePolicy,
        settings: Values,
        seed: int | None,
        compile: bool,
        gradient_steps: int,
    ) -> None:
        super().__init__(policy, settings, seed, compile)
        if not isinstance(gradient_steps, int) or gradient_steps < 1:
            raise UsageError(f"gradient_steps must be a whole number of at least 1, not {gradient_steps!r}.")
        self.gradient_steps = gradient_steps
        # Statistics keep their last value through updates that skip a delayed step.
        self.progress["latest"] = {}
        self._last_td: list[Tensor] = []

    @property
    def last_td_errors(self) -> np.ndarray:
        """|TD error| of each sample in the latest gradient step."""
        return self._in_env_units(self._last_td[0]) if self._last_td else np.zeros(0, np.float32)

    def td_errors(self, buffer: ReplayBuffer, indices: ArrayLike) -> np.ndarray:
        """|TD error| of the rows at `indices`, in the env's units. Changes nothing."""
        batch = self._batch(Rows(buffer), np.asarray(indices), copy.deepcopy(self.rng))
        with self.runner.predicting():
            return self._in_env_units(self._critic_loss(self.runner.tensors(batch))[1]["td"])

    def _in_env_units(self, td: Tensor) -> np.ndarray:
        return td.cpu().numpy() * self.reward_pipeline.popart.scale.mean().item()

    def update(self, buffer: ReplayBuffer, sample_size: int | None) -> TrainingStats:
        """Make `gradient_steps` steps, each on a fresh sample of `sample_size` transitions."""
        self.check_buffer(buffer)
        if self.reward_pipeline.hindsight is None or self.reward_pipeline.hindsight.goals is None:
            self._take_goals_from(buffer)
        started = time.monotonic()
        rows = Rows(buffer)
        collected: dict[str, list[Tensor]] = defaultdict(list)
        # On an accelerator, priorities wait for the end of the burst so that the host never blocks.
        pending: list[tuple[np.ndarray, Tensor]] = []
        with self._learning_mode():
            self._catch_up(rows)
            for index, batch in self._batches(rows, sample_size):
                td = self._gradient_step(batch, collected)
                self._step_lr_schedulers()
                if isinstance(buffer, PrioritizedReplayBuffer):
                    pending.append((index, td))
                    if td.device.type == "cpu":
                        _write_priorities(buffer, pending)
        stats = self._report(rows, collected)
        _write_priorities(buffer, pending)
        stats.train_time = time.monotonic() - started
        return stats

    def _take_goals_from(self, buffer: ReplayBuffer) -> None:
        """Take over a Tianshou HER buffer's reward function and share, as its own relabelling ignores terminations."""
        if (her := her_part(buffer)) is None:
            return
        if not isinstance(self.settings, GoalLearning):
            raise UsageError(f"{type(self).__name__} cannot learn from a HER buffer. Use DQN or REDQ.")
        self.reward_pipeline.return_decomposition = None
        self.reward_pipeline.hindsight = self.reward_pipeline.hindsight or make_hindsight(
            self.policy, her.future_p, self.settings.gamma
        )
        self.reward_pipeline.hindsight.goals = Goals.of_batches(her.compute_reward_fn)

    def pretrain_critic(self, buffer: ReplayBuffer, batch_size: int, steps: int) -> None:
        """Pretrain the critic on `buffer`, with the actor frozen. The lr decays to 0, as DQN acts with its critic."""
        rates = {optimizer: optimizer.get_lr() for optimizer in self.optimizers()}
        before = self.gradient_steps
        for done in range(0, steps, _CATCH_UP_BURST):
            for optimizer, rate in rates.items():
                learns = optimizer in self._critic_optimizers()
                optimizer.set_lr(rate * min(1, 3 * (1 - done / steps)) if learns else 0.0)
            self.gradient_steps = min(_CATCH_UP_BURST, steps - done)
            self.update(buffer, batch_size)
        for optimizer, rate in rates.items():
            optimizer.set_lr(rate)
        self.gradient_steps = before

    @abstractmethod
    def _critic_optimizers(self) -> list[Optimizer]: ...

    @functools.cached_property
    def _expert_actions(self) -> ExpertActions:
        return ExpertActions(self.policy)

    def _expert_batch(self, rows: Rows, index: np.ndarray) -> Fields:
        """What a batch of the rows at `index` needs for `_imitation_loss`, while that has any weight."""
        if not self.imitation:
            return {}
        expert_actions = self._expert_actions.gather(rows, index, self.progress)
        return {"expert": expert_actions, "imitation": np.array(self.imitation, np.float32)}

    def _imitation_loss(self, mean_or_logits: Tensor, batch: Batch, weight: Tensor, std: Tensor) -> Tensor:
        """Scalar: L = imitation std mean(`imitation_loss`). `std` is that of the values, so the weight has no unit."""
        loss = imitation_loss(mean_or_logits, batch["expert"], self.policy.label_smoothing)
        return batch["imitation"] * std * weighted_mean(loss, weight)

    def _batches(self, rows: Rows, sample_size: int | None) -> Iterator[tuple[np.ndarray, Fields]]:
        """Each gradient step's indices and batch, drawn after the step before, which may change the priorities."""
        for _ in range(self.gradient_steps):
            index = rows.sample(self.rng, self._draws(sample_size)) if sample_size else rows.ordered()[0]
            yield index, self._batch(rows, index, self.rng)

    def _catch_up(self, rows: Rows) -> None:
        """Bring the running statistics up to date with the buffer."""
        normalizer = self.policy.normalizer
        if normalizer is not None and 2 * normalizer.count < rows.count:  # Most rows never passed the policy.
            index = rows.ordered()[0]
            for part in np.array_split(index, -(-len(index) // _CATCH_UP_ROWS)):
                self.policy.update_normalizer(rows.inputs("obs", part, self.policy.mask_size)[0])
        before = self.reward_pipeline.popart.scale
        self.reward_pipeline.catch_up(rows)
        self._scale_changed(before)

    def forget_buffer(self) -> None:
        super().forget_buffer()
        self._scale_changed(self.reward_pipeline.popart.scale)

    def _scale_changed(self, before: np.ndarray) -> None:
        """Update whatever else is kept in normalised values, after PopArt's scale may have changed from `before`."""

    def _td_loss(self, q: Tensor, target: Tensor, batch: Batch) -> Tensor:
        """`td_loss`, shaped like `q`. The Huber delta is in the env's units, so it is divided by PopArt's scale."""
        delta = self.settings.huber_loss_delta
        return td_loss(q, target, delta * batch["inverse_scale"] if delta and self.settings.return_scaling else delta)

    @property
    def _cuts_n_step(self) -> bool:
        return self.settings.cut_n_step and self.settings.n_step > 1

    def _target_moments(self, target: Tensor, weight: Tensor, dim: int | None = None) -> dict[str, Tensor]:
        if not self.settings.return_scaling:
            return {}
        return {
            "target_mean": weighted_mean(target, weight, dim),
            "target_square": weighted_mean(target.square(), weight, dim),
        }

    def _gradient_step(self, batch: Fields, collected: dict[str, list[Tensor]]) -> Tensor:
        self.progress["updates"] += 1
        outputs = self._learn(batch)
        self._last_td[:] = [outputs.pop("td")]
        for name, value in outputs.items():
            collected[name].append(value)
        return self._last_td[0]

    def _report(self, rows: Rows, collected: dict[str, list[Tensor]]) -> TrainingStats:
        means = self._fetch_means(collected)
        mean = means.pop("target_mean", None)
        square = means.pop("target_square", None)
        popart = self.reward_pipeline.popart
        if (centering := self.reward_pipeline.centering) is not None:
            shift = popart.shift + centering.mean_value
            for name in means.keys() & _IN_REWARD_UNITS:
                means[name] = (popart.scale * means[name] + (shift if name in _VALUES else 0)).tolist()
        if mean is not None:
            rate = 1 - (1 - 1 / _REMEMBERED_STEPS) ** len(collected["target_mean"])
            self._follow_targets(float(np.mean(mean)), float(np.mean(square)), rate)
        self.progress["latest"] = self.progress["latest"] | means
        return self._stats(rows, self.progress["latest"])

    def _stats(self, rows: Rows, values: Values) -> TrainingStats:
        return self.Stats(**values)

    def _draws(self, sample_size: int) -> int:
        return sample_size

    def _batch(self, rows: Rows, index: np.ndarray, rng: np.random.Generator) -> Fields:
        return self._weighted(self._gather(rows, index, rng), rows.importance(index))

    def _weighted(self, batch: Fields, importance: np.ndarray | None) -> Fields:
        batch["weight"], batch["loss_weight"] = self._weights(batch.pop("valid"), importance)
        if self.settings.return_scaling:
            popart = self.reward_pipeline.popart
            batch["reward"] = popart.normalized_reward(batch["reward"], batch["discount"])
            batch["inverse_scale"] = 1 / popart.scale[..., None]
        return batch

    def _weights(self, valid: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        weight = mean_weights(valid)
        return weight, weight if importance is None else (weight.T * importance).T

    def _transitions(self, rows: Rows, index: np.ndarray, rng: np.random.Generator, soft: bool = False) -> Fields:
        def relabel(window: np.ndarray) -> Relabelled | None:
            """HER, except in `td_errors`, and for rows whose expert action is being imitated."""
            if self.reward_pipeline.hindsight is None or rng is not self.rng:
                return None
            free = ~rows.optional("policy", "has_expert_action")[index] if self.imitation else np.ones(len(index), bool)
            return self.reward_pipeline.relabel(rows, rng, free, window)

        settings = self.settings
        return transitions(
            rows,
            index,
            n_step=settings.n_step,
            gamma=settings.gamma,
            read=self.reward_pipeline.read,
            mask_size=self.policy.mask_size,
            soft=soft,
            cuts=settings.cut_n_step,
            relabel=relabel,
        )

    @abstractmethod
    def _gather(self, rows: Rows, index: np.ndarray, rng: np.random.Generator) -> Fields:
        """The arrays and the noise for one step, and `valid`."""

    @abstractmethod
    def _critic_loss(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its detached statistics with `td`."""

    @abstractmethod
    def _learn(self, batch: Fields) -> dict[str, Tensor]:
        """Run the steps that are due on this batch."""

    def _update_with_batch(self, batch: RolloutBatchProtocol) -> TrainingStats:
        collected: dict[str, list[Tensor]] = defaultdict(list)
        with self._as_sampled() as (rows, indices):
            self._catch_up(rows)
            batch.weight = self._gradient_step(self._batch(rows, indices, self.rng), collected)
        return self._report(rows, collected)


def _write_priorities(buffer: ReplayBuffer, pending: list[tuple[np.ndarray, Tensor]]) -> None:
    if pending:
        errors = torch.stack([td for _, td in pending]).cpu().numpy()
        for (index, _), error in zip(pending, errors, strict=True):
            if np.isfinite(error).all():  # Otherwise the update is about to be refused.
                buffer.update_weight(index, error)
        pending.clear()
