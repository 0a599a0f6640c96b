"""Advantages and value targets for a rollout."""

from dataclasses import dataclass

import numpy as np

from tianshou_ext.algorithms.ppo.adaptive_lambda import td_noise_in
from tianshou_ext.algorithms.ppo.rollout import Rollout
from tianshou_ext.replay.returns import gae
from tianshou_ext.rewards.popart import PopArt


@dataclass
class Advantages:
    """All its arrays are [row], in time order and in the env's units."""

    rollout: Rollout
    rewards: np.ndarray
    popart: PopArt
    gamma: float

    def __post_init__(self) -> None:
        self.values = np.zeros(len(self.rewards))
        self.next_values = np.zeros(len(self.rewards))
        self.advantages = np.zeros(len(self.rewards))

    @property
    def scale(self) -> np.ndarray:
        """PopArt's scale, for the agent of each row."""
        return self.popart.scale.reshape(-1)[self.rollout.agent]

    @property
    def shift(self) -> np.ndarray:
        return self.popart.shift.reshape(-1)[self.rollout.agent]

    @property
    def returns(self) -> np.ndarray:
        return self.values + self.advantages

    def normalized(self, values: np.ndarray) -> np.ndarray:
        return (values - self.shift) / self.scale

    def take_values(self, values: np.ndarray, next_values: np.ndarray) -> None:
        """Set V(s) and V(s') from the critic's normalised outputs. V(s') is 0 after termination."""
        self.values = self.shift + self.scale * values.astype(np.float64)
        self.next_values = self.shift + self.scale * next_values.astype(np.float64)
        self.next_values[self.rollout.terminated] = 0

    def td_noise(self, before: float, with_rewards: bool) -> float:
        """The running estimate that `lambda_for` takes, from this rollout's TD errors."""
        errors = (self.rewards + self.gamma * self.next_values - self.values) / self.scale
        return td_noise_in(
            errors, self.rollout.same_episode, before, self.rewards / self.scale if with_rewards else None
        )

    def estimate(self, gae_lambda: float) -> None:
        self.advantages = gae(
            self.rewards, self.values, self.next_values, self.rollout.same_episode, self.gamma, gae_lambda
        )

    def store(self) -> None:
        """Put the advantages and the normalised targets in the rollout. The old values stay the first estimate's."""
        samples = self.rollout.samples
        position = self.rollout.position
        # On one common scale, or the agent with the largest rewards would drown the others.
        samples["advantage"] = (self.advantages * (self.scale.min() / self.scale))[position]
        samples["value_target"] = self.normalized(self.returns).astype(np.float32)[position]
        samples.setdefault("value", self.normalized(self.values).astype(np.float32)[position])

    def explained_variance(self) -> float:
        variance = self.returns.var()
        return float(1 - (self.returns - self.values).var() / variance) if variance > 0 else 0.0
