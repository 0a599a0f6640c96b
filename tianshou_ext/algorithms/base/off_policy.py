"""The update loop of the off-policy algorithms."""

import copy
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from tianshou.algorithm.algorithm_base import OffPolicyAlgorithm, TrainingStats
from tianshou.data import PrioritizedReplayBuffer, ReplayBuffer
from tianshou.data.types import RolloutBatchProtocol
from torch import Tensor

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.policy import BasePolicy, TeamPolicy
from tianshou_ext.algorithms.base.settings import OffPolicyLearning
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import mean_weights
from tianshou_ext.losses.td import td_loss
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.scaling import ReturnScale
from tianshou_ext.replay.transitions import transitions
from tianshou_ext.settings import Values
from tianshou_ext.tree import State, Tree

_IN_REWARD_UNITS = {"q_mean", "q_min", "q_max", "td_error", "alpha"}
_CATCH_UP_ROWS = 1024


class OffPolicyLearner(Learner, OffPolicyAlgorithm, ABC):
    """Subclasses gather a batch on the host in `_gather`, and run their steps on it in `_learn`.

    A batch has `weight`, which averages statistics over its valid elements, and `loss_weight`,
    which also holds the importance weights. A step's `td` output is |TD error| per sample.

    With `return_scaling` a step works in units of `scale`. Its batch's rewards are in them, and
    `per_unit` converts a setting that is in the env's. What is reported is converted back.
    """

    settings: OffPolicyLearning
    _constructor_options = ("gradient_steps",)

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
        agents = (len(policy.team.agents),) if isinstance(policy, TeamPolicy) else ()
        scaling = self.settings.return_scaling
        self.returns = ReturnScale(self.settings.gamma, self.settings.reward_clip, agents) if scaling else None
        self.scale = np.ones(agents)

    @property
    def last_td_errors(self) -> np.ndarray:
        """|TD error| of each sample in the latest gradient step."""
        return self._in_env_units(self._last_td[0]) if self._last_td else np.zeros(0, np.float32)

    def td_errors(self, buffer: ReplayBuffer, indices: ArrayLike) -> np.ndarray:
        """|TD error| of the rows at `indices`, in the env's units. Changes nothing."""
        batch = self._batch(Rows(buffer), np.asarray(indices), copy.deepcopy(self.rng))
        with torch.no_grad():
            return self._in_env_units(self._critic_loss(self.runner.tensors(batch))[1]["td"])

    def _in_env_units(self, td: Tensor) -> np.ndarray:
        return td.cpu().numpy() * self.scale.mean().item()

    def update(self, buffer: ReplayBuffer, sample_size: int | None) -> TrainingStats:
        """Make `gradient_steps` steps, each on a fresh sample of `sample_size` transitions."""
        self.check_buffer(buffer)
        started, rows = time.monotonic(), Rows(buffer)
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

    def _batches(self, rows: Rows, sample_size: int | None) -> Iterator[tuple[np.ndarray, dict[str, Tree]]]:
        """Each is drawn after the step before it, which may have changed the priorities."""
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
        if self.returns is not None:
            self.returns.observe(rows, self._rewards(rows))
            self._rescale(self.returns.scale)

    def forget_buffer(self) -> None:
        if self.returns is not None:
            self.returns.newest = self.returns.newest[:0]
            self.scale = self.returns.scale
            self._rescale(self.scale)

    def _rewards(self, rows: Rows) -> np.ndarray:
        return rows.columns["rew"]

    def _rescale(self, scale: np.ndarray) -> None:
        vars(self)["scale"] = scale

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        self.scale = np.array(state.get("scale", self.scale))

    def get_extra_state(self) -> State:
        return super().get_extra_state() | ({} if self.returns is None else {"scale": self.scale.tolist()})

    def _td_loss(self, q: Tensor, target: Tensor, batch: dict[str, Tree]) -> Tensor:
        delta = self.settings.huber_loss_delta
        return td_loss(q, target, delta * batch["per_unit"] if delta and "per_unit" in batch else delta)

    def _gradient_step(self, batch: dict[str, Tree], collected: dict[str, list[Tensor]]) -> Tensor:
        self.progress["updates"] += 1
        outputs = self._learn(batch)
        self._last_td[:] = [outputs.pop("td")]
        for name, value in outputs.items():
            collected[name].append(value)
        return self._last_td[0]

    def _report(self, rows: Rows, collected: dict[str, list[Tensor]]) -> TrainingStats:
        means = self._fetch_means(collected)
        if self.returns is not None:
            means |= {name: (self.scale * means[name]).tolist() for name in means.keys() & _IN_REWARD_UNITS}
        self.progress["latest"] = self.progress["latest"] | means
        return self._stats(rows, self.progress["latest"])

    def _stats(self, rows: Rows, values: Values) -> TrainingStats:
        return self.Stats(**values)

    def _draws(self, sample_size: int) -> int:
        return sample_size

    def _batch(self, rows: Rows, index: np.ndarray, rng: np.random.Generator) -> dict[str, Tree]:
        return self._weighted(self._gather(rows, index, rng), rows.importance(index))

    def _weighted(self, batch: dict[str, Tree], importance: np.ndarray | None) -> dict[str, Tree]:
        batch["weight"], batch["loss_weight"] = self._weights(batch.pop("valid"), importance)
        if self.returns is not None:
            batch["per_unit"] = per_unit = 1 / (self.scale[:, None] if self.scale.ndim else self.scale[None])
            batch["reward"] = batch["reward"] * per_unit
        return batch

    def _weights(self, valid: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        weight = mean_weights(valid)
        return weight, weight if importance is None else (weight.T * importance).T

    def _transitions(self, rows: Rows, index: np.ndarray, soft: bool = False) -> dict[str, Tree]:
        settings = self.settings
        return transitions(
            rows,
            index,
            n_step=settings.n_step,
            gamma=settings.gamma,
            reward_clip=settings.reward_clip,
            mask_size=self.policy.mask_size,
            soft=soft,
        )

    @abstractmethod
    def _gather(self, rows: Rows, index: np.ndarray, rng: np.random.Generator) -> dict[str, Tree]:
        """The arrays and the noise for one step, and `valid`."""

    @abstractmethod
    def _critic_loss(self, batch: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its detached statistics with `td`."""

    @abstractmethod
    def _learn(self, batch: dict[str, Tree]) -> dict[str, Tensor]:
        """Run the steps that are due on this batch."""

    # Tianshou's wrapper algorithms sample by themselves, and call these two instead of `update`.

    def _preprocess_batch(
        self, batch: RolloutBatchProtocol, buffer: ReplayBuffer, indices: np.ndarray
    ) -> RolloutBatchProtocol:
        self._sampled = (buffer, indices)
        return batch

    def _update_with_batch(self, batch: RolloutBatchProtocol) -> TrainingStats:
        buffer, indices = vars(self).pop("_sampled")
        rows = Rows(buffer)
        collected: dict[str, list[Tensor]] = defaultdict(list)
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
