"""Behaviour cloning: fitting a policy to the expert actions in a buffer, with no use of rewards."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tianshou.algorithm.optim import AdamOptimizerFactory
from torch import Tensor

from tianshou_ext.algorithms.base.expert_actions import ExpertActions, expert_rows, imitation_loss
from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.recurrent import RecurrentPolicy
from tianshou_ext.engine.device import CPU, as_tensor, send
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.engine.target import Target
from tianshou_ext.losses.reduce import mean_weights, weighted_mean
from tianshou_ext.replay.buffers import rewrite
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.sequences import split_into_sequences
from tianshou_ext.spaces.warp import ActionWarp
from tianshou_ext.tree import Fields, leaves

_PASSES = 60
_MIN_STEPS = 60
_MIN_FIRST_STEPS = 240
_MAX_STEPS = 600
_BATCH = 256
_RATE = 5e-3
# Observations of more than so many numbers get a smaller batch and learning rate.
_LARGE = 2000
_LARGE_BATCH = 64
_LARGE_RATE = 5e-4
_SEQUENCE = 16
_MEMORY_REFRESHES = 4
_SATURATED_SHARE = 0.01
"""The share of expert actions at a bound from which the clone must be able to reach it."""
_EXPLORATION_STD = 0.4
"""In standard deviations of the expert's actions."""


class Likeness(NamedTuple):
    """How close a clone is to the expert. A field is None where the action has no such part."""

    agreement: float | None
    """The share of choices that are the same."""
    error: float | None
    """The root mean square error of Box values, in standard deviations of the expert's."""
    unexplained: float
    """Its errors as a share of those of the best constant action."""


class BehaviourCloning:
    def __init__(self, algorithm: Learner) -> None:
        self.algorithm = algorithm
        self.policy = algorithm.policy
        self.expert_actions = ExpertActions(algorithm.policy)
        self._memory = np.zeros(0)
        """The actor's recurrent state before each row, in time order."""

    def warp(self, rows: Rows) -> bool:
        """Fit an `ActionWarp` to the expert's actions, and convert the rows' actions. Says whether one was needed."""
        actions = self.policy.actions
        is_box = self.expert_actions.columns.column_is_box
        if not is_box.any() or actions.bound != "clip" or not (self.expert_actions.columns.is_joint or actions.scaling):
            return False
        if (blind := actions.warp) is not None:  # It only stood in for bounds that the actions lack.
            actions.warp = None
            _convert_actions(rows, blind.outward)
        mean, std = (values[: actions.size] for values in self.expert_actions.moments(rows))
        act, counted = self.expert_actions.read(rows, expert_rows(rows))
        sides = (self.expert_actions.at_bounds(act) * counted)[:, : actions.size]
        saturates = np.array([(sides == side).mean(0) >= _SATURATED_SHARE for side in (-1, 1)])
        if warp := ActionWarp.around(mean, std, actions.bounded, is_box[: actions.size], saturates):
            actions.warp = warp
            _convert_actions(rows, warp.inward)
        return warp is not None or blind is not None

    def measure(self, rows: Rows) -> np.ndarray:
        """Record and return the scale of each column's error, which an off-policy algorithm goes on using."""
        scale = self.expert_actions.scale(rows)
        self.algorithm.progress["expert_scale"] = scale.tolist()
        return scale

    def fit(self, rows: Rows, effort: float = 1.0) -> None:
        """Minimise `imitation_loss`. Exploration then starts at the expert's scale, or the fit's error if larger."""
        first = "expert_scale" not in self.algorithm.progress
        algorithm = self.algorithm
        policy = self.policy
        scale = self.measure(rows)
        index, position, valid = self._samples(rows)
        large = sum(leaf.size for leaf in leaves(rows.observations("obs", index[:1]))) > _LARGE
        size, rate = (_LARGE_BATCH, _LARGE_RATE) if large else (_BATCH, _RATE)
        steps = int(effort * np.clip(_PASSES * valid.sum() / size, _MIN_STEPS, _MAX_STEPS))
        if first:
            steps = max(steps, _MIN_FIRST_STEPS)
        optimizer = Optimizer(policy, AdamOptimizerFactory(lr=rate), max_grad_norm=1.0)
        optimizer.field_decay = algorithm.settings.field_decay
        layout = send(self.expert_actions.layout(algorithm.progress), CPU)
        with policy.imitating():
            for step in range(steps):
                if step % -(-steps // _MEMORY_REFRESHES) == 0:
                    self._refresh_memory(rows)
                optimizer.set_lr(rate * min(1, (step + 1) / 20) * (1 + math.cos(math.pi * step / steps)) / 2)
                drawn = algorithm.rng.integers(len(valid), size=max(1, min(len(valid), size // valid[0].size)))
                batch = self._batch(rows, index, position[drawn])
                batch["expert"] = self.expert_actions.gather(rows.table, as_tensor(index[position[drawn]]), layout)
                batch = policy.runner.tensors(
                    batch | {"weight": mean_weights(as_tensor(valid[drawn])), "layout": layout}
                )
                loss = imitation_loss(
                    self._mean_or_logits(batch), batch["expert"], batch["layout"], policy.label_smoothing
                )
                minimize(weighted_mean(loss, batch["weight"]), optimizer)
        for target in algorithm.modules():
            if isinstance(target, Target):
                target.follow()
        act, expert, counted = self._compare_with_expert(rows, expert_rows(rows))
        error = np.sqrt((np.square(act - expert) * counted).sum(0) / counted.sum(0).clip(1))
        std = np.maximum(_EXPLORATION_STD * scale, error)
        actions = policy.actions
        if actions.is_box and actions.bounded.all() and not (actions.warp and actions.warp.is_narrow):
            # At a bound, small noise shows little: half of it is clipped, and the env may ignore the rest.
            at_bounds = (np.abs(self.expert_actions.at_bounds(expert)) * counted).sum(0) / counted.sum(0).clip(1)
            std = np.maximum(std, at_bounds)
        policy.set_exploration_std(std.clip(max=1))

    def likeness(self, rows: Rows, index: np.ndarray) -> Likeness:
        """Compare the policy with the expert on the rows at `index`."""
        act, expert, counted = self._compare_with_expert(rows, index)
        columns = self.expert_actions.columns
        agreement = None
        error = None
        shares = []
        if (box := counted & columns.column_is_box).any():
            error = math.sqrt(np.square((act - expert) / self.expert_actions.scale(rows))[box].mean())
            shares.append(error**2)
        if (asked := counted & ~columns.column_is_box & (expert > 0)).any():
            usual = columns.one_hot(act, np.broadcast_to(asked.sum(0), act.shape), counted)
            agreement = float(act[asked].mean())
            shares.append((1 - agreement) / max(1 - usual[asked].mean(), 0.05))
        return Likeness(agreement, error, max(shares, default=0.0))

    def _compare_with_expert(self, rows: Rows, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The policy's actions, the expert's, and which of their columns count."""
        index, position, valid = self._samples(rows)
        self._refresh_memory(rows)
        valid = valid & np.isin(index[position], chosen)
        needed = valid.reshape(len(valid), -1).any(1)
        position = position[needed]
        valid = valid[needed]
        runner = self.policy.runner
        with runner.predicting():
            parts = np.array_split(position, -(-position.size // _BATCH))
            found = [
                self._mean_or_logits(runner.tensors(self._batch(rows, index, part))).cpu().numpy() for part in parts
            ]
        mean_or_logits = np.concatenate(found)[valid]
        expert, counted = self.expert_actions.read(rows, index[position][valid])
        limit = np.where(self.policy.actions.bounded.all() if self.policy.actions.is_box else False, 1, np.inf)
        if self.policy.actions.bound == "tanh":  # Both are values from before the tanh.
            limit = np.asarray(self.policy.imitation_limit)
            expert = expert.clip(-limit, limit)
        return (
            self.expert_actions.columns.one_hot(mean_or_logits.clip(-limit, limit), mean_or_logits, counted),
            expert,
            counted,
        )

    def _samples(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in time order. Then, for each step or sequence that trains, its places there and which are valid."""
        index, same_episode = rows.ordered()
        if not isinstance(self.policy, RecurrentPolicy):
            return index, np.arange(len(index)), np.ones(len(index), bool)
        pieces = split_into_sequences(as_tensor(same_episode), _SEQUENCE)
        return index, pieces.index.numpy(), pieces.valid.numpy()

    def _batch(self, rows: Rows, index: np.ndarray, position: np.ndarray) -> Fields:
        batch = {"obs": rows.seen("obs", index[position], self.policy.mask_size)}
        return batch | ({"actor": self._memory[position[:, 0]]} if position.ndim > 1 else {})

    def _mean_or_logits(self, batch: Fields) -> Tensor:
        return self.policy.mean_or_logits(self.policy.output(batch | {"obs": self.policy.normalized(batch["obs"])}))

    @torch.no_grad()
    def _refresh_memory(self, rows: Rows) -> None:
        if isinstance(self.policy, RecurrentPolicy):
            self._memory = self.policy.remember(rows)


def _convert_actions(rows: Rows, convert: Callable[[np.ndarray], np.ndarray]) -> None:
    index = rows.everything()
    taken, shown = (convert(own[index]) for own in (rows.columns["act"], rows.optional("policy", "expert_action")))
    rewrite(rows.buffer, {"act": taken, "policy": {"expert_action": shown}}, index)
