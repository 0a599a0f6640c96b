from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from tianshou_ext.algorithms.base.policy import SQUASHED_REACH
from tianshou_ext.algorithms.base.recurrent import RecurrentPolicy
from tianshou_ext.algorithms.rnn_sac.settings import RNNSACConfig
from tianshou_ext.collect.acting import Decision
from tianshou_ext.nets.distributions import Output, distribution_for
from tianshou_ext.nets.recurrent import RecurrentNet, check_recurrent
from tianshou_ext.spaces.actions import check_action_space
from tianshou_ext.spaces.structured import combinations, option_counts
from tianshou_ext.tree import Fields


def check_actions(action_space: Space) -> None:
    check_action_space(action_space, "Recurrent SAC", (spaces.Box, spaces.Discrete, spaces.MultiDiscrete))
    if isinstance(action_space, spaces.MultiDiscrete):
        combinations(option_counts(action_space))


class RNNSACPolicy(RecurrentPolicy):
    """`actor`'s head gives logits, or for Box actions the (mean, std) of a Gaussian that tanh squashes."""

    imitation_limit = SQUASHED_REACH

    def __init__(
        self,
        *,
        actor: RecurrentNet,
        action_space: Space,
        observation_space: Space | None = None,
        deterministic_eval: bool = RNNSACConfig.deterministic_eval,
        action_scaling: bool = RNNSACConfig.action_scaling,
        normalize_obs: bool = RNNSACConfig.normalize_obs,
    ) -> None:
        check_actions(action_space)
        check_recurrent(actor, "actor", "REDQ")
        super().__init__(action_space, observation_space, normalize_obs, action_scaling)
        self.actions.open_up()
        self.actor = actor
        self.distribution = distribution_for(action_space)
        self.deterministic_eval = deterministic_eval

    def mean_or_logits(self, output: Output) -> Tensor:
        return output[0].tanh() if self.actions.is_box else output

    def set_exploration_std(self, std: np.ndarray) -> None:
        if self.actions.is_box:
            cast(Any, self.actor.head).set_std(std)

    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        output, memories = self.advance(inputs)
        act = self.distribution.sample(self.distribution.params(output, inputs.get("mask")), inputs.get("noise"))
        return {"act": act.tanh() if self.actions.is_box else act, **memories}

    def _finish(self, decision: Decision, previous_state: Fields | None) -> None:
        super()._finish(decision, previous_state)
        if self.actions.is_box:
            decision.act = self.actions.executed(decision.act)
