"""The entropy temperature of the soft actor-critic algorithms."""

import math
from abc import ABC
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from tianshou.algorithm.algorithm_base import TrainingStats
from tianshou.algorithm.optim import AdamOptimizerFactory
from torch import Tensor, nn

from tianshou_ext.algorithms.base.batches import Batch
from tianshou_ext.algorithms.base.off_policy import OffPolicyLearner
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.losses.reduce import weighted_mean
from tianshou_ext.losses.td import temperature_loss
from tianshou_ext.rewards.popart import Rescaling

_RELATIVE_START = 0.01
_HIGH_START = 0.3


@dataclass(kw_only=True)
class SoftStats(TrainingStats):
    """The actor's figures are 0 until its first step."""

    critic_loss: float = 0.0
    actor_loss: float = 0.0
    alpha_loss: float = 0.0
    alpha: float = 0.0
    entropy: float = 0.0
    q_mean: float = 0.0
    td_error: float = 0.0


class Temperature(nn.Module):
    """SAC's alpha. A tuned one is kept in normalised values, and a fixed one in the env's units."""

    def __init__(
        self, alpha: float | Literal["auto"], initial: float | None, lr: float | None, actor_optim: Optimizer
    ) -> None:
        super().__init__()
        tuned = alpha == "auto"
        self._initial_in_env_units = tuned and initial is not None
        alpha = (initial or _RELATIVE_START) if tuned else float(alpha)
        log_alpha = torch.tensor([math.log(alpha) if alpha else -math.inf], device=actor_optim.lr.device)
        self.log_alpha = nn.Parameter(log_alpha, requires_grad=tuned)
        factory = AdamOptimizerFactory(lr=lr or actor_optim.get_lr())
        self.optim = Optimizer(self, factory) if tuned else None
        self._fixed = None if tuned else math.log(alpha) if alpha else -math.inf

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A fixed temperature is a setting, so a saved one does not replace it."""
        super()._load_from_state_dict(*args, **kwargs)
        if self._fixed is not None:
            self.log_alpha.data.fill_(self._fixed)

    @property
    def alpha(self) -> Tensor:
        return self.log_alpha.detach().exp().squeeze(0)

    def for_step(self, batch: Batch) -> Tensor:
        return self.alpha * batch["inverse_scale"][0] if self.optim is None and "inverse_scale" in batch else self.alpha

    def start(self, scale: float) -> None:
        """Convert `initial_alpha` to normalised values. Call before the first step, once PopArt's scale is known."""
        if self._initial_in_env_units:
            self.log_alpha.data.sub_(math.log(scale))

    def start_high(self) -> None:
        """Raise the default start, to explore longer. Call before the first step. A given or loaded alpha stays."""
        untouched = self.log_alpha.eq(math.log(_RELATIVE_START)).item()
        if self.optim is not None and untouched and not self._initial_in_env_units:
            self.log_alpha.data.fill_(math.log(_HIGH_START))

    def end_high(self) -> None:
        if self.optim is not None and not self._initial_in_env_units:
            self.log_alpha.data.clamp_(max=math.log(_RELATIVE_START))

    def tune(self, entropy: Tensor, target: Tensor | float, weight: Tensor) -> dict[str, Tensor]:
        """One step on L = mean(log(alpha) (H - H_target)), unless alpha is fixed. `entropy` is [B] or [B, T]."""
        stats = {"entropy": weighted_mean(entropy.detach(), weight)}
        if self.optim is not None:
            loss = weighted_mean(temperature_loss(self.log_alpha, entropy, target), weight)
            minimize(loss, self.optim)
            stats["alpha_loss"] = loss.detach()
        return stats


class SoftLearner(OffPolicyLearner, ABC):
    temperature: Temperature

    def _scale_changed(self, before: np.ndarray) -> None:
        if not self.progress["updates"]:
            self.temperature.start((self.reward_pipeline.popart.scale / before).item())

    def _follow_targets(self, mean: float, square: float, rate: float) -> Rescaling | None:
        rescaling = super()._follow_targets(mean, square, rate)
        if rescaling and self.temperature.optim is not None:
            self.temperature.log_alpha.data.sub_(math.log(rescaling.factor))
        return rescaling
