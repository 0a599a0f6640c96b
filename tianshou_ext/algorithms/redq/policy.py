from typing import Any, Literal, cast

import numpy as np
from gymnasium import Space, spaces
from tianshou.exploration import BaseNoise
from torch import Tensor, nn

from tianshou_ext.algorithms.base.policy import SQUASHED_REACH, BasePolicy
from tianshou_ext.algorithms.redq.settings import REDQConfig
from tianshou_ext.collect.acting import Decision
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.distributions import Gaussian, Output, Params
from tianshou_ext.nets.heads import output_of
from tianshou_ext.spaces.actions import check_action_space
from tianshou_ext.tree import Fields, Tree


class REDQPolicy(BasePolicy):
    """A tanh-squashed Gaussian. `actor` maps observations to (mean, standard deviation).

    `exploration_noise` is a standard deviation or one of Tianshou's noise objects. Those draw
    from NumPy's global generator, which the algorithm's seed does not control.
    """

    imitation_limit = SQUASHED_REACH
    learns_from_repeats = True

    def __init__(
        self,
        *,
        actor: nn.Module,
        action_space: Space,
        observation_space: Space | None = None,
        exploration_noise: float | BaseNoise | None = REDQConfig.exploration_noise,
        deterministic_eval: bool = REDQConfig.deterministic_eval,
        action_scaling: bool = REDQConfig.action_scaling,
        action_bound_method: Literal["clip"] | None = "clip",
        normalize_obs: bool = REDQConfig.normalize_obs,
    ) -> None:
        check_action_space(action_space, "REDQ", (spaces.Box,))
        if action_bound_method not in ("clip", None):
            raise UsageError("REDQ's actions are squashed already: action_bound_method must be 'clip' or None.")
        super().__init__(action_space, observation_space, normalize_obs, action_scaling, action_bound_method)
        self.actions.open_up()
        self.actor = actor
        self.distribution = Gaussian(self.actions.size)
        self.exploration_noise = exploration_noise
        self.deterministic_eval = deterministic_eval

    def params(self, normalized_obs: Tree) -> Params:
        return self.distribution.params(output_of(self.actor, normalized_obs))

    def output(self, inputs: Fields) -> Output:
        return output_of(self.actor, inputs["obs"])

    def mean_or_logits(self, output: Output) -> Tensor:
        return output[0].tanh()

    def set_exploration_std(self, std: np.ndarray) -> None:
        cast(Any, self.actor).head.set_std(std)

    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        params = self.params(self.normalized(inputs["obs"]))
        return {"act": self.distribution.sample(params, inputs.get("noise")).tanh()}

    def _finish(self, decision: Decision, previous_state: Fields | None) -> None:
        decision.act = self.actions.executed(decision.act)

    def explore(self, decision: Decision) -> np.ndarray:
        noise = self.exploration_noise
        act = decision.act
        if not (noise and self.is_within_training_step):
            return act
        if isinstance(noise, BaseNoise):
            return self.actions.executed(act + noise(act.shape))
        return self.actions.executed(act + noise * self.distribution.noise(self.rng, len(act)))
