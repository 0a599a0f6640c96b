"""Advantages and value targets for a rollout."""

import torch
from torch import Tensor

from tianshou_ext.algorithms.ppo.rollout import Rollout
from tianshou_ext.losses.reduce import mean_weights, spread_of, weighted_mean
from tianshou_ext.replay.returns import gae
from tianshou_ext.replay.table import gather
from tianshou_ext.rewards.popart import normalized_reward
from tianshou_ext.tree import Fields


class Advantages:
    """All its tensors are [row] or [row, agent], in time order and in normalised values."""

    def __init__(self, rollout: Rollout, gamma: float, fitted: Fields) -> None:
        """`fitted` is the reward pipeline's."""
        self.rollout = rollout
        self.gamma = gamma
        self.valid = rollout.by_row(rollout.valid)
        discount = (~rollout.terminated).double() * gamma
        self.rewards = normalized_reward(rollout.rewards, discount, fitted).float().where(self.valid, 0.0)
        self.discount = discount.float()
        self.values = torch.zeros_like(self.rewards)
        self.td_errors = self.advantages = self.rewards

    def estimate(self, values: Tensor | None, gae_lambda: float) -> None:
        """GAE from the critic's values of `critic_inputs`. It goes into the samples, where the old values stay."""
        rollout = self.rollout
        if values is not None:
            self.values = gather(values, rollout.value_place)
            self.td_errors = self.rewards.addcmul(self.discount, gather(values, rollout.next_value_place)) - self.values
        self.advantages = gae(self.td_errors, rollout.same_episode, self.gamma * gae_lambda, rollout.longest)
        rollout.samples["advantage"] = rollout.by_sample(self.advantages)
        rollout.samples["value_target"] = rollout.by_sample(self.values + self.advantages)
        if "value" not in rollout.samples:
            rollout.samples["value"] = rollout.by_sample(self.values)

    def statistics(self) -> dict[str, Tensor]:
        """The targets' moments, for PopArt, and 1 - Var(target - V) / Var(target)."""
        weight = mean_weights(self.valid)
        targets = self.values + self.advantages
        spread = spread_of(targets, weight)
        return {
            "target_mean": weighted_mean(targets, weight),
            "target_spread": spread,
            "explained_variance": (1 - (spread_of(self.advantages, weight) / spread).square()).where(spread > 0, 0.0),
        }
