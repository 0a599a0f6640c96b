"""PPO's clipped objectives and its adaptive KL penalty."""

import torch
from torch import Tensor
from torch.nn import functional as F

KL_COEF_RANGE = (1e-4, 1e2)
_MAX_LOG_RATIO = 20.0


def probability_ratio(log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
    """Elementwise: pi(a|s) / pi_old(a|s). It is capped far beyond any clip range, so that it cannot overflow."""
    return (log_prob - old_log_prob).clamp(max=_MAX_LOG_RATIO).exp()


def surrogate_loss(ratio: Tensor, advantage: Tensor, eps_clip: float) -> Tensor:
    """Elementwise: -min(ratio A, clip(ratio, 1 - eps, 1 + eps) A), in a form with a shorter backward pass."""
    fixed = ratio.detach()
    clipped = fixed.clamp(1 - eps_clip, 1 + eps_clip)
    return ratio.where(fixed * advantage <= clipped * advantage, clipped) * -advantage


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, vf_clip: float | None) -> Tensor:
    """Elementwise: (V - y)^2. With `vf_clip` c: max((V - y)^2, (V_old + clip(V - V_old, -c, c) - y)^2)."""
    error = F.mse_loss(value, target, reduction="none")
    if vf_clip is None:
        return error
    clipped = old_value + (value - old_value).clamp(-vf_clip, vf_clip)
    return torch.maximum(error, F.mse_loss(clipped, target, reduction="none"))


def bound_loss(mean: Tensor) -> Tensor:
    """[..., action] -> [...]: sum(max(|mean| - 1, 0)^2), a penalty on a Gaussian's mean outside [-1, 1].

    Beyond a bound every sample is clipped to the same action, so no advantage could bring the mean back.
    """
    return (mean.abs() - 1).clamp(min=0).square().sum(-1)


def adapt_kl_coef(coef: float, kl: float, target: float) -> float:
    """The next KL coefficient: 1.5 coef if kl > 2 target, coef / 2 if kl < target / 2, within limits. 0 stays 0."""
    low, high = KL_COEF_RANGE
    if kl > 2 * target:
        return max(coef, min(coef * 1.5, high))
    if kl < 0.5 * target:
        return min(coef, max(coef * 0.5, low))
    return coef
