import contextlib
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from tianshou.data import Batch
from torch import Tensor, nn

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.algorithms.base.settings import Networks
from tianshou_ext.algorithms.dqn.param_noise import ParameterNoise
from tianshou_ext.algorithms.dqn.settings import DQNExploration
from tianshou_ext.collect.acting import Decision
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.td import legal_actions
from tianshou_ext.nets.heads import output_of
from tianshou_ext.replay.table import STARTS
from tianshou_ext.spaces.actions import check_action_space, random_legal
from tianshou_ext.tree import Fields, State, Tree, row_count, take

IMITATION_MARGIN = 0.1
"""In normalised values, the lead that makes an action e times as likely under the imitation loss."""


class DQNPolicy(BasePolicy):
    """Greedy on `model`'s Q-values, which `forward` returns as `logits`.

    It explores within a training step, under a collector with `exploration_noise=True`.
    `exploration` takes the `eps_*` and `param_noise*` settings.
    """

    label_smoothing = 0.01
    learns_from_repeats = True

    def __init__(
        self,
        *,
        model: nn.Module,
        action_space: Space,
        observation_space: Space | None = None,
        normalize_obs: bool = Networks.normalize_obs,
        **exploration: object,
    ) -> None:
        check_action_space(action_space, "DQN", (spaces.Discrete,))
        super().__init__(action_space, observation_space, normalize_obs)
        self.model = model
        self.exploration = settings = DQNExploration.parse(exploration)
        self.param_noise = ParameterNoise(settings.param_noise_scale) if settings.param_noise else None
        self._epsilon: State = {"steps": 0, "fixed": None}
        self.value_scale = 1.0
        self.value_shift = 0.0
        """PopArt's scale and shift of the model's outputs, which the algorithm keeps up to date."""

    @property
    def eps(self) -> float:
        """The current chance of a random action in training."""
        settings = self.exploration
        fixed = self._epsilon["fixed"]
        if fixed is not None:
            return fixed
        if self._epsilon["steps"] >= settings.eps_steps:
            return settings.eps_end
        return (
            settings.eps_start + (settings.eps_end - settings.eps_start) / settings.eps_steps * self._epsilon["steps"]
        )

    def set_eps_training(self, eps: float | None) -> None:
        """Fix epsilon, or return it to its schedule with None."""
        if eps is not None and not 0 <= eps <= 1:
            raise UsageError(f"eps must be at least 0 and at most 1, not {eps}.")
        self._epsilon["fixed"] = None if eps is None else float(eps)

    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        q = output_of(self.model, self.normalized(inputs["obs"]))
        return {"act": _greedy(q, inputs.get("mask")), "logits": q}

    def output(self, inputs: Fields) -> Tensor:
        return output_of(self.model, inputs["obs"])

    def mean_or_logits(self, output: Tensor) -> Tensor:
        return output

    @contextlib.contextmanager
    def imitating(self) -> Iterator[None]:
        """The outputs are fitted as logits, and then shrunk to leave room for values."""
        head = cast(Any, self.model).head
        head.rescale(0.0, IMITATION_MARGIN)
        yield
        head.rescale(0.0, 1 / IMITATION_MARGIN)

    def forward(self, batch: Batch, state: Batch | None = None, **kwargs: object) -> Batch:
        result = super().forward(batch, state, **kwargs)
        if self.value_scale != 1 or self.value_shift:
            q = result.logits
            legal = legal_actions(q, None)
            result.logits = np.where(legal, np.where(legal, q, 0) * self.value_scale + self.value_shift, q)
        return result

    def _observe(self, obs: Tree) -> None:
        super()._observe(obs)
        self._epsilon["steps"] += row_count(obs)

    def _finish(self, decision: Decision, previous_state: Fields | None) -> None:
        if self.param_noise is not None:
            seeds = np.zeros(len(decision.act), np.int64)
            if previous_state is not None:
                seeds[:] = previous_state["noise_seed"]
            if self.is_sampling:
                fresh = (decision.record["start"] == STARTS) | (seeds == 0)
                seeds[fresh] = self.rng.integers(1, 2**62, fresh.sum())
            decision.state["noise_seed"] = seeds

    def explore(self, decision: Decision) -> np.ndarray:
        if not self.is_within_training_step:
            return decision.act
        if self.param_noise is not None:
            return self._perturbed_actions(self.param_noise, decision)
        explores = self.rng.random(len(decision.act)) < self.eps
        if not np.count_nonzero(explores):
            return decision.act
        return np.where(explores, self.random_actions(decision), decision.act)

    def random_actions(self, decision: Decision) -> np.ndarray:
        return random_legal(self.rng, legal_actions(decision.outputs["logits"], decision.inputs.get("mask")))

    @torch.no_grad()
    def _perturbed_actions(self, noise: ParameterNoise, decision: Decision) -> np.ndarray:
        actions = []
        seeds = decision.state["noise_seed"].tolist()
        noise.keep_only(seeds)
        for row, seed in enumerate(seeds):
            inputs = self.runner.tensors(take(decision.inputs, [row]))
            q = noise.perturbed_output(self.model, self.normalized(inputs["obs"]), seed)
            actions.append(_greedy(q, inputs.get("mask")))
        return torch.cat(actions).cpu().numpy()

    @torch.no_grad()
    def adapt_param_noise(self, obs: Tree, mask: Tensor | None, seed: int) -> None:
        """Move the noise's scale towards the target divergence, measured on these observations."""
        assert self.param_noise is not None
        eps = self.eps
        target = self.exploration.param_noise_divergence or -math.log(1 - eps + eps / self.mask_size)
        self.param_noise.adapt(self.model, self.normalized(obs), mask, seed, target)

    def get_extra_state(self) -> State:
        own = {"epsilon": dict(self._epsilon), "value_scale": self.value_scale, "value_shift": self.value_shift}
        return super().get_extra_state() | own

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        self._epsilon = dict(state["epsilon"])
        self.value_scale = state["value_scale"]
        self.value_shift = state["value_shift"]


def _greedy(q: Tensor, mask: Tensor | None) -> Tensor:
    return (q if mask is None else q.where(mask, -torch.inf)).argmax(-1)
