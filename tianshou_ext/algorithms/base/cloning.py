"""Fitting a policy to the advice in a buffer, with no use of rewards (behaviour cloning)."""

import math
from typing import NamedTuple

import numpy as np
import torch
from tianshou.algorithm.optim import AdamOptimizerFactory
from torch import Tensor

from tianshou_ext.algorithms.base.expert_actions import ExpertActions, expert_rows, imitation_loss
from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.recurrent import RecurrentPolicy
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.engine.target import Target
from tianshou_ext.losses.reduce import mean_weights, weighted_mean
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.sequences import split_into_sequences
from tianshou_ext.spaces.warp import ActionWarp
from tianshou_ext.tree import Fields, leaves

_PASSES = 60
_FEWEST_STEPS = 60
_FIRST_STEPS = 240
_MOST_STEPS = 600
_BATCH = 256
_RATE = 5e-3
_LARGE = 2000
_LARGE_BATCH = 64
_LARGE_RATE = 5e-4
"""For observations of more than so many numbers."""
_SEQUENCE = 16
_REMEMBERINGS = 4
_RESTS = 0.01
"""The share of the advice at a bound from which the copy must be able to reach it."""
_NOISE = 0.4
"""Of exploration, in spreads of the copied actions."""


class Likeness(NamedTuple):
    """How close a copy is. Each is None where the action has no such part."""

    agreement: float | None
    """The share of choices that are the same."""
    error: float | None
    """The root mean square error of Box values, in their own spreads."""
    unexplained: float
    """Its errors as a share of those of the best constant action."""


class BehaviourCloning:
    def __init__(self, algorithm: Learner) -> None:
        self.algorithm = algorithm
        self.policy = algorithm.policy
        self.expert_actions = ExpertActions(algorithm.policy)
        self._memory = np.zeros(0)
        """The actor's, from before each row in time order."""

    def warp(self, rows: Rows) -> bool:
        """Bring the policy's scale, and the rows' actions with it, to that of the advice. Says whether it changed."""
        actions = self.policy.actions
        is_box = self.expert_actions.columns.column_is_box
        if not is_box.any() or actions.bound != "clip" or not (self.expert_actions.columns.is_joint or actions.scaling):
            return False
        mean, spread = (values[: actions.size] for values in self.expert_actions.moments(rows))
        act, counts = self.expert_actions.wanted(rows, expert_rows(rows))
        sides = (self.expert_actions.at_bounds(act) * counts)[:, : actions.size]
        rests = np.array([(sides == side).mean(0) >= _RESTS for side in (-1, 1)])
        if warp := ActionWarp.around(mean, spread, actions.bounded, is_box[: actions.size], rests):
            actions.warp = warp
            index = rows.ordered()[0]
            for column in (rows.columns["act"], rows.optional("policy", "expert_action")):
                column[index] = warp.inward(column[index])
        return warp is not None

    def measure(self, rows: Rows) -> np.ndarray:
        """The unit of each column's error, which an off-policy algorithm goes on using."""
        unit = self.expert_actions.unit(rows)
        self.algorithm.progress["expert_scale"] = unit.tolist()
        return unit

    def fit(self, rows: Rows, effort: float = 1.0) -> None:
        """Exploration then starts at the scale of the advice, or at that of the fit's errors if they are larger."""
        first = "expert_scale" not in self.algorithm.progress
        algorithm = self.algorithm
        policy = self.policy
        unit = self.measure(rows)
        index, position, valid = self._samples(rows)
        large = sum(leaf.size for leaf in leaves(rows.observations("obs", index[:1]))) > _LARGE
        size, rate = (_LARGE_BATCH, _LARGE_RATE) if large else (_BATCH, _RATE)
        steps = int(effort * np.clip(_PASSES * valid.sum() / size, _FEWEST_STEPS, _MOST_STEPS))
        steps = max(steps, _FIRST_STEPS * first)
        optimizer = Optimizer(policy, AdamOptimizerFactory(lr=rate), max_grad_norm=1.0)
        optimizer.field_decay = algorithm.settings.field_decay
        with policy.imitating():
            for step in range(steps):
                if step % -(-steps // _REMEMBERINGS) == 0:
                    self._remember(rows)
                optimizer.set_lr(rate * min(1, (step + 1) / 20) * (1 + math.cos(math.pi * step / steps)) / 2)
                drawn = algorithm.rng.integers(len(valid), size=max(1, min(len(valid), size // valid[0].size)))
                batch = self._batch(rows, index, position[drawn])
                batch |= {"expert": self.expert_actions.gather(rows, index[position[drawn]], algorithm.progress)}
                batch = policy.runner.tensors(batch | {"weight": mean_weights(valid[drawn])})
                loss = imitation_loss(self._mean_or_logits(batch), batch["expert"], policy.label_smoothing)
                minimize(weighted_mean(loss, batch["weight"]), optimizer)
        for target in algorithm.modules():
            if isinstance(target, Target):
                target.follow()
        act, wanted, counts = self._beside_expert(rows, expert_rows(rows))
        error = np.sqrt((np.square(act - wanted) * counts).sum(0) / counts.sum(0).clip(1))
        # From a bound, small steps show little: half are clipped, and the env may ignore the rest.
        at_bounds = (np.abs(self.expert_actions.at_bounds(wanted)) * counts).sum(0) / counts.sum(0).clip(1)
        at_bounds *= (
            not (policy.actions.warp and policy.actions.warp.is_narrow)
            and policy.actions.is_box
            and policy.actions.bounded.all()
        )
        policy.explore_by(np.max([_NOISE * unit, error, at_bounds], 0).clip(max=1))

    def likeness(self, rows: Rows, index: np.ndarray) -> Likeness:
        """On the rows at `index`."""
        act, wanted, counts = self._beside_expert(rows, index)
        columns = self.expert_actions.columns
        agreement = None
        error = None
        shares = []
        if (box := counts & columns.column_is_box).any():
            error = math.sqrt(np.square((act - wanted) / self.expert_actions.unit(rows))[box].mean())
            shares.append(error**2)
        if (asked := counts & ~columns.column_is_box & (wanted > 0)).any():
            usual = columns.one_hot(act, np.broadcast_to(asked.sum(0), act.shape), counts)
            agreement = float(act[asked].mean())
            shares.append((1 - agreement) / max(1 - usual[asked].mean(), 0.05))
        return Likeness(agreement, error, max(shares, default=0.0))

    def _beside_expert(self, rows: Rows, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The policy's actions, the advice, and which of their columns count."""
        index, position, valid = self._samples(rows)
        self._remember(rows)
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
        (wanted, counts) = self.expert_actions.wanted(rows, index[position][valid])
        limit = np.where(self.policy.actions.bounded.all() if self.policy.actions.is_box else False, 1, np.inf)
        return (
            self.expert_actions.columns.one_hot(mean_or_logits.clip(-limit, limit), mean_or_logits, counts),
            wanted,
            counts,
        )

    def _samples(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in time order. Then, for each step or sequence that trains, its places there and which are valid."""
        index, same_episode = rows.ordered()
        if not isinstance(self.policy, RecurrentPolicy):
            return index, np.arange(len(index)), np.ones(len(index), bool)
        pieces = split_into_sequences(same_episode, _SEQUENCE)
        return index, pieces.index, pieces.valid

    def _batch(self, rows: Rows, index: np.ndarray, position: np.ndarray) -> Fields:
        batch = {"obs": rows.inputs("obs", index[position], self.policy.mask_size)[0]}
        return batch | ({"actor": self._memory[position[:, 0]]} if position.ndim > 1 else {})

    def _mean_or_logits(self, batch: Fields) -> Tensor:
        return self.policy.mean_or_logits(self.policy.output(batch | {"obs": self.policy.normalized(batch["obs"])}))

    @torch.no_grad()
    def _remember(self, rows: Rows) -> None:
        if isinstance(self.policy, RecurrentPolicy):
            self._memory = self.policy.remember(rows)
