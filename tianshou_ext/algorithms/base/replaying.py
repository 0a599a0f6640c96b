"""From a replay buffer to the steps of an off-policy algorithm, a burst of updates at a time."""

import copy
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from tianshou.data import PrioritizedReplayBuffer, ReplayBuffer
from torch import Tensor

from tianshou_ext.algorithms.base.expert_actions import ExpertActions
from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.settings import OffPolicyLearning
from tianshou_ext.engine.bursts import Packed
from tianshou_ext.engine.device import as_tensor
from tianshou_ext.engine.steps import LONGEST_BURST
from tianshou_ext.losses.reduce import mean_weights
from tianshou_ext.replay.buffers import RowWriter
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.table import Table
from tianshou_ext.replay.transitions import Relabelled, Rewards, transitions
from tianshou_ext.rewards.popart import normalized_reward
from tianshou_ext.tree import Fields, stack, take, tree_map

_BYTES_AT_ONCE = 2**22
"""Of observations, where the host gathers the batches of several updates together."""
_UPDATES_TO_MOVE = 8
"""After so many calls in a row on another buffer, the steps are tied to that one."""
Relabel = Callable[[Tensor], Relabelled | None] | None


class _Reads(NamedTuple):
    """The tensors that the steps sample from by themselves."""

    buffer: weakref.ref
    table: Table
    columns: dict[str, Tensor]
    """The reward pipeline's."""
    fixed: tuple[object, ...]
    """What else a recorded step has built in."""


class Replaying(Learner, ABC):
    """Subclasses say what to `_gather` from a buffer's table, what `_noise` to draw, and what `_step` does with both.

    A step samples and gathers its own batch where the buffer is one of ours and lies on the same device. Otherwise the
    host runs the same code ahead of the steps, and sends them their batches. `batches.py` describes a batch. A step's
    `td` output is |TD error| per sample.
    """

    settings: OffPolicyLearning
    needs_obs_next: ClassVar[bool] = False
    _updates_elsewhere = 0

    @functools.cached_property
    def _expert_actions(self) -> ExpertActions:
        return ExpertActions(self.policy)

    def _rows(self, buffer: ReplayBuffer) -> Rows:
        rows = Rows(buffer)
        if self.needs_obs_next:
            rows.require_obs_next(type(self).__name__)
        return rows

    def batch_of(self, buffer: ReplayBuffer, indices: ArrayLike) -> Fields:
        """What the next step would get for these rows, with their own goals. Changes nothing."""
        index = np.asarray(indices)[None]
        rows = self._rows(buffer)
        each = stack([self._noise(copy.deepcopy(self.rng), index.size)]) | self._gathered_ahead(
            rows, index, relabels=False
        )
        return self._batch(self.runner.tensors(take(each, 0) | self._shared(rows)))

    def _bursts(self, rows: Rows, sample_size: int | None) -> tuple[list[Packed], list[np.ndarray]]:
        """The outputs of `gradient_steps` updates, and the indices of those whose rows the host drew."""
        outputs: list[Packed] = []
        drawn = []
        size = self._draws(sample_size) if sample_size else rows.count
        inside = bool(sample_size) and self._steps_can_read(rows)
        left = self.gradient_steps
        while left:
            count = min(left, self._longest_burst())
            each = stack([self._noise(self.rng, size) | {"draws": self.rng.random(size)} for _ in range(count)])
            if inside:
                outputs += self._burst(count, each, self._shared(rows, for_gathering=True))
            else:
                draws = each.pop("draws")
                drawn.append(rows.sample(draws) if sample_size else rows.everything()[None].repeat(count, 0))
                outputs += self._burst_on(rows, drawn[-1], each)
            self._step_lr_schedulers()
            self._after_burst(rows, size)
            left -= count
        return outputs, drawn

    def _steps_can_read(self, rows: Rows) -> bool:
        """Whether the steps are to sample by themselves. They are then tied to this buffer's tensors."""
        buffer = rows.buffer
        runner = self.runner
        reads = runner.reads
        if not (isinstance(buffer, RowWriter) and buffer.is_kept_on(runner.device)) or buffer._sample_avail:
            return False
        if self.reward_pipeline.hindsight is not None:  # It calls the env's own functions.
            return False
        is_other = reads is not None and reads.buffer() is not buffer and reads.buffer() is not None
        vars(self)["_updates_elsewhere"] = elsewhere = self._updates_elsewhere + 1 if is_other else 0
        if 0 < elsewhere < _UPDATES_TO_MOVE:
            return False  # Steps that went to and fro between two buffers would be prepared again and again.
        if reads is not None and reads.table is not buffer.views.tables.get(runner.device):
            runner.forget()  # First, or the device would hold two copies of the rows.
            reads = None
        table = buffer.table(runner.device)
        if not runner.compile and runner.device.type == "cpu" and table.priorities is None:
            return False  # Eagerly, it is faster to gather a whole burst's batches at once.
        columns = self.reward_pipeline.columns(table)
        fixed = self.settings, self.reward_pipeline.clip, table.priorities and buffer._weight_norm
        if (
            reads is None
            or reads.table is not table
            or reads.fixed != fixed
            or [*map(id, reads.columns.values())] != [*map(id, columns.values())]
        ):
            if reads is not None:
                runner.forget()
            runner.reads = _Reads(weakref.ref(buffer), table, columns, fixed)
            runner.changes += table.priorities.tensors if table.priorities else []
        return True

    def _burst_on(self, rows: Rows, index: np.ndarray, noise: Fields) -> list[Packed]:
        """An update for each row of `index`, on batches that the host gathers."""
        together = max(
            1, _BYTES_AT_ONCE // (rows.table.observation_bytes * self.settings.rows_per_update(index.shape[1]))
        )
        outputs = []
        for first in range(0, len(index), together):
            part = slice(first, first + together)
            each = take(noise, part) | self._gathered_ahead(rows, index[part])
            outputs += self._burst(len(index[part]), each, self._shared(rows))
        return outputs

    def _burst(self, count: int, each: Fields, shared: Fields) -> list[Packed]:
        first = self.progress["updates"] + 1
        critic = (self._update_critic,)
        delay = self._actor_delay
        pattern = tuple(
            (*critic, self._update_actor) if delay and update % delay == 0 else critic
            for update in range(first, first + count)
        )
        outputs = self.runner.burst(pattern, each, shared)
        self.progress["updates"] += count
        return outputs

    def _shared(self, rows: Rows, for_gathering: bool = False) -> Fields:
        """The inputs that are the same for all updates of a burst."""
        shared: Fields = {}
        if self.settings.return_scaling:
            shared["inverse_scale"] = 1 / self.reward_pipeline.popart.scale[..., None]
        if self.imitation:
            shared |= {
                "imitation": np.array(self.imitation),
                "expert_layout": self._expert_actions.layout(self.progress),
            }
        if for_gathering:
            shared["terms"] = self.reward_pipeline.terms()
            if isinstance(rows.buffer, PrioritizedReplayBuffer):
                shared["terms"] |= {"beta": np.array(rows.buffer._beta, np.float64)}
        return shared

    def _gathered_ahead(self, rows: Rows, index: np.ndarray, relabels: bool = True) -> Fields:
        """[update, B, ...] arrays: `_gathered` for all these indices at once, on the host."""
        flat = index.reshape(-1)
        relabel = None
        if relabels and self.reward_pipeline.hindsight is not None:  # Except where the expert's action is imitated.
            free = ~rows.optional("policy", "has_expert_action")[flat] if self.imitation else np.ones(len(flat), bool)
            relabel = functools.partial(self.reward_pipeline.relabel, rows, self.rng, free)
        layout = tree_map(as_tensor, self._expert_actions.layout(self.progress)) if self.imitation else None
        fitted = self.reward_pipeline.fitted_on_host(rows)
        batch = self._gathered(rows.table, as_tensor(flat), fitted, layout, relabel)
        batch = tree_map(lambda x: x.numpy().reshape(*index.shape, *x.shape[1:]), batch)
        return batch if (importance := rows.importance(index)) is None else batch | {"importance": importance}

    # The steps.

    def _gathered(
        self, table: Table, index: Tensor, fitted: Fields, expert_layout: Fields | None, relabel: Relabel = None
    ) -> Fields:
        batch = self._gather(table, index, functools.partial(self.reward_pipeline.rewards, table, fitted), relabel)
        batch["reward"] = normalized_reward(batch["reward"], batch["discount"], fitted)
        trained = batch.pop("index", index)
        if expert_layout is not None:
            batch["expert"] = self._expert_actions.gather(table, trained, expert_layout)
        return batch

    def _batch(self, inputs: Fields, for_actor: bool = False) -> Any:
        """The batch of one update, from its inputs."""
        batch = inputs | inputs.get("actor", {}) if for_actor else dict(inputs)
        if "draws" in inputs:
            buffer, table, columns, _ = self.runner.reads
            batch["index"] = index = table.sample(inputs["draws"])
            layout = inputs.get("expert_layout")
            if for_actor:
                gathered = self._gather_for_actor(table, index)
                gathered |= {} if layout is None else {"expert": self._expert_actions.gather(table, index, layout)}
            else:
                gathered = self._gathered(table, index, inputs["terms"] | columns, layout)
                if table.priorities is not None:
                    gathered["importance"] = table.importance(index, inputs["terms"]["beta"], buffer()._weight_norm)
            batch |= self.runner.narrowed(gathered)
        return self._weighted(batch)

    def _weighted(self, batch: Fields) -> Fields:
        """With `weight` and `loss_weight`, from `valid` and `importance`, either of which may be left out."""
        if "valid" in batch:
            weight = mean_weights(batch["valid"])
        else:
            weight = batch["act"].new_full(batch["act"].shape[:1], 1 / batch["act"].shape[0], dtype=torch.float32)
        importance = batch.get("importance")
        scaled = weight if importance is None else weight * importance.view(-1, *[1] * (weight.ndim - 1))
        return batch | {"weight": weight, "loss_weight": scaled}

    def _update_critic(self, inputs: Fields) -> dict[str, Tensor]:
        batch = self._batch(inputs)
        stats = self._step(batch)
        if "index" in batch and (priorities := self.runner.reads.table.priorities) is not None:
            priorities.update(batch["index"], stats["td"])
        return stats

    def _update_actor(self, inputs: Fields) -> dict[str, Tensor]:
        """It samples with the critic's draws. Those give the same rows, unless their priorities have just changed."""
        return self._actor_step(self._batch(inputs, for_actor=True))

    # What a subclass defines, or may.

    def _draws(self, sample_size: int) -> int:
        return sample_size

    def _longest_burst(self) -> int:
        """How many updates may follow before the host has work to do."""
        return 1 if self._scheduled else LONGEST_BURST

    def _after_burst(self, rows: Rows, size: int) -> None:
        """That work."""

    @property
    def _actor_delay(self) -> int:
        """`_actor_step` follows every so many `_step`s. 0: never."""
        return 0

    def _noise(self, rng: np.random.Generator, size: int) -> Fields:
        """The random inputs of one update on a batch of that size. `_actor_step` gets those under `actor` instead."""
        return {}

    def _gather(self, table: Table, index: Tensor, rewards: Rewards, relabel: Relabel) -> Fields:
        """[B, ...] fields of the rows at `index`. If other rows than those train, it gives them as `index`."""
        settings = self.settings
        return transitions(
            table,
            index,
            n_step=settings.n_step,
            gamma=settings.gamma,
            rewards=rewards,
            mask_size=self.policy.mask_size,
            soft=self.policy.distribution is not None,
            cuts=settings.cut_n_step,
            relabel=relabel,
        )

    def _gather_for_actor(self, table: Table, index: Tensor) -> Fields:
        return {"obs": table.inputs("obs", index, self.policy.mask_size)[0], "act": table.read(index, "act")}

    @abstractmethod
    def _step(self, batch: Any) -> dict[str, Tensor]:
        """One gradient step of the critics."""

    def _actor_step(self, batch: Any) -> dict[str, Tensor]:
        raise NotImplementedError
