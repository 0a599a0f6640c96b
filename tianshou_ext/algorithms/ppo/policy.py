import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_ext.algorithms.base.policy import SQUASHED_REACH, BasePolicy
from tianshou_ext.algorithms.ppo.settings import PPOConfig
from tianshou_ext.nets.distributions import Gaussian, Output, distribution_for
from tianshou_ext.nets.heads import GaussianHead, Network, logits_of, output_of
from tianshou_ext.spaces.actions import ACTION_SPACES, BoundMethod, check_action_space
from tianshou_ext.tree import Fields, Tree


class PPOPolicy(BasePolicy):
    """`actor` maps observations to logits, or for Box actions to (mean, standard deviation)."""

    priming = False
    """Whether the normaliser has yet to see a whole collection, and so learns from each observation at once."""

    def __init__(
        self,
        *,
        actor: nn.Module,
        action_space: Space,
        observation_space: Space | None = None,
        deterministic_eval: bool = PPOConfig.deterministic_eval,
        action_scaling: bool = PPOConfig.action_scaling,
        action_bound_method: BoundMethod = PPOConfig.action_bound_method,
        normalize_obs: bool = PPOConfig.normalize_obs,
    ) -> None:
        check_action_space(action_space, "PPO", ACTION_SPACES)
        super().__init__(action_space, observation_space, normalize_obs, action_scaling, action_bound_method)
        self.actor: Any = actor
        self.distribution = distribution_for(action_space)
        self.deterministic_eval = deterministic_eval
        if action_bound_method == "tanh":
            self.imitation_limit = math.atanh(SQUASHED_REACH)

    def output(self, inputs: Fields) -> Output:
        return self.actor_output(inputs["obs"])

    def set_exploration_std(self, std: np.ndarray) -> None:
        if isinstance(self.actor.head, GaussianHead):
            self.actor.head.set_std(std)

    def actor_output(self, normalized_obs: Tree) -> Output:
        if isinstance(self.actor, Network) or isinstance(self.distribution, Gaussian):
            return output_of(self.actor, normalized_obs)
        return logits_of(self.actor, normalized_obs)

    def _act(self, output: Output, inputs: Fields) -> Tensor:
        return self.distribution.sample(self.distribution.params(output, inputs.get("mask")), inputs.get("noise"))

    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        return {"act": self._act(self.actor_output(self.normalized(inputs["obs"])), inputs)}

    @property
    def device_for_tensors(self) -> torch.device | None:
        needs_host = (self.priming and self.normalizer is not None) or self.memory_sizes()
        return self.runner.device if self.is_within_training_step and not needs_host else None

    def action_noise(self, count: int) -> np.ndarray:
        return self.distribution.noise(self.rng, count)

    def act_on_tensors(self, obs: Tree, noise: Tensor) -> tuple[Tensor, Tensor]:
        with self.runner.predicting():
            act = self.compute(self.runner.narrowed({"obs": obs, "noise": noise}))["act"]
        return act, self.actions.tensor_to_env(act)

    def _observe(self, obs: Tree) -> None:
        """Only while `priming`. Later the normaliser moves after an update, so the update sees what acting saw."""
        if self.priming:
            super()._observe(obs)
