"""The update loop of the off-policy algorithms."""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from tianshou.algorithm.algorithm_base import OffPolicyAlgorithm, TrainingStats
from tianshou.data import PrioritizedReplayBuffer, ReplayBuffer
from tianshou.data.types import RolloutBatchProtocol
from torch import Tensor

from tianshou_ext.algorithms.base.batches import Batch
from tianshou_ext.algorithms.base.expert_actions import imitation_loss
from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.algorithms.base.replaying import Replaying
from tianshou_ext.algorithms.base.rewards import make_hindsight
from tianshou_ext.algorithms.base.settings import GoalLearning
from tianshou_ext.engine.bursts import fetch
from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.envs.goals import Goals
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import weighted_mean
from tianshou_ext.losses.td import td_loss
from tianshou_ext.replay.rows import Rows, her_part
from tianshou_ext.settings.declared import Values
from tianshou_ext.tree import stack

_VALUES = {"q_mean", "q_min", "q_max"}
_IN_REWARD_UNITS = {*_VALUES, "td_error", "alpha"}
_REMEMBERED_STEPS = 100
"""The horizon of PopArt's moving averages, in gradient steps."""
_CATCH_UP_ROWS = 1024
_CATCH_UP_BURST = 8


class OffPolicyLearner(Replaying, OffPolicyAlgorithm, ABC):
    """Steps work with normalised values, and what is reported is converted back to the env's units."""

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
        self._last_td = [np.zeros(0, np.float32)]
        """In a list, since setting a module's attribute is slow."""

    @property
    def last_td_errors(self) -> np.ndarray:
        """|TD error| of each sample in the latest gradient step."""
        return self._in_env_units(self._last_td[0])

    def td_errors(self, buffer: ReplayBuffer, indices: ArrayLike) -> np.ndarray:
        """|TD error| of the rows at `indices`, in the env's units. Changes nothing."""
        batch = self.batch_of(buffer, indices)
        with self.runner.predicting():
            return self._in_env_units(self._critic_loss(batch)[1]["td"].numpy(force=True))

    def _in_env_units(self, td: np.ndarray) -> np.ndarray:
        return td * self.reward_pipeline.popart.scale.mean().item()

    def update(self, buffer: ReplayBuffer, sample_size: int | None) -> TrainingStats:
        """Make `gradient_steps` steps, each on a fresh sample of `sample_size` transitions."""
        self.check_buffer(buffer)
        if self.reward_pipeline.hindsight is None or self.reward_pipeline.hindsight.goals is None:
            self._take_goals_from(buffer)
        started = time.monotonic()
        rows = self._rows(buffer)
        with self._learning_mode():
            self._catch_up(rows)
            outputs, drawn = self._bursts(rows, sample_size)
        stats = self._report(rows, fetched := fetch(outputs))
        if drawn and isinstance(buffer, PrioritizedReplayBuffer):
            buffer.update_weight(np.concatenate(drawn, axis=None), fetched["td"].reshape(-1))
        stats.train_time = time.monotonic() - started
        return stats

    def _take_goals_from(self, buffer: ReplayBuffer) -> None:
        """Take over a Tianshou HER buffer's reward function and share, as its own relabelling ignores terminations."""
        if (her := her_part(buffer)) is None:
            return
        if not isinstance(self.settings, GoalLearning):
            raise UsageError(f"{type(self).__name__} cannot learn from a HER buffer. Use DQN or REDQ.")
        self.reward_pipeline.return_decomposition = self.reward_pipeline.outside_noise = None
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

    def _imitation_loss(self, mean_or_logits: Tensor, batch: Batch, weight: Tensor, std: Tensor) -> Tensor:
        """Scalar: L = imitation std mean(`imitation_loss`). `std` is that of the values, so the weight has no unit."""
        loss = imitation_loss(mean_or_logits, batch["expert"], batch["expert_layout"], self.policy.label_smoothing)
        return batch["imitation"] * std * weighted_mean(loss, weight)

    def _catch_up(self, rows: Rows) -> None:
        """Bring the running statistics up to date with the buffer."""
        normalizer = self.policy.normalizer
        if normalizer is not None and 2 * normalizer.count < rows.count:  # Most rows never passed the policy.
            index = rows.everything()
            for part in np.array_split(index, -(-len(index) // _CATCH_UP_ROWS)):
                self.policy.update_normalizer(rows.seen("obs", part, self.policy.mask_size))
        pipeline = self.reward_pipeline
        before = pipeline.popart.scale
        pipeline.catch_up(rows)
        if pipeline.popart.enabled:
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

    def _report(self, rows: Rows, outputs: dict[str, np.ndarray]) -> TrainingStats:
        if outputs:
            self._last_td[0] = outputs["td"][-1]
        means = self._means({name: values for name, values in outputs.items() if name != "td"})
        mean = means.pop("target_mean", None)
        square = means.pop("target_square", None)
        popart = self.reward_pipeline.popart
        if (centering := self.reward_pipeline.centering) is not None:
            shift = popart.shift + centering.mean_value
            for name in means.keys() & _IN_REWARD_UNITS:
                means[name] = (popart.scale * means[name] + (shift if name in _VALUES else 0)).tolist()
        if mean is not None:
            rate = 1 - (1 - 1 / _REMEMBERED_STEPS) ** len(outputs["target_mean"])
            self._follow_targets(float(np.mean(mean)), float(np.mean(square)), rate)
        self.progress["latest"] = self.progress["latest"] | means
        return self._stats(rows, self.progress["latest"])

    def _stats(self, rows: Rows, values: Values) -> TrainingStats:
        return self.Stats(**values)

    def _update_with_batch(self, batch: RolloutBatchProtocol) -> TrainingStats:
        with self._as_sampled() as (rows, indices):
            self._catch_up(rows)
            outputs = fetch(self._burst_on(rows, indices[None], stack([self._noise(self.rng, len(indices))])))
            self._after_burst(rows, len(indices))
        batch.weight = torch.tensor(outputs["td"][0])
        return self._report(rows, outputs)

    @abstractmethod
    def _critic_loss(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its detached statistics with `td`."""
