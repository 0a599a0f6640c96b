"""Temporal-difference targets and errors, plain and with an entropy bonus."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tianshou_ext.tree import Array


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """`discount` is gamma to the number of steps taken, and zero after termination."""
    return torch.addcmul(reward, discount, next_value)


def td_loss(q: Tensor, target: Tensor, huber_delta: Tensor | float | None) -> Tensor:
    """The Huber loss, or the squared error if there is no threshold."""
    target = target.expand_as(q)
    if huber_delta is None:
        return F.mse_loss(q, target, reduction="none")
    if isinstance(huber_delta, Tensor):
        error = (q - target).abs()
        within = torch.minimum(error.detach(), huber_delta)
        return within * (error - within / 2)
    return F.huber_loss(q, target, reduction="none", delta=huber_delta)


def legal_actions(q: Array, mask: Array | None) -> Array:
    """Actions that the mask allows and that the network does not score -inf or the lowest float."""
    scored = q > (torch.finfo(q.dtype) if isinstance(q, Tensor) else np.finfo(q.dtype)).min
    return scored if mask is None else scored & mask


def greedy_value(q: Tensor, chooser: Tensor, mask: Tensor | None) -> Tensor:
    """The value in `q` of the legal action that `chooser` scores highest, or 0 if none is legal."""
    legal = legal_actions(torch.minimum(q, chooser), mask)
    best = chooser.where(legal, -torch.inf).argmax(-1, keepdim=True)
    return q.where(legal, 0.0).gather(-1, best).squeeze(-1)


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """The critics' target value for one sampled action. Its negative is the actor's loss."""
    return q - alpha * log_prob


def expected_soft_value(q: Tensor, log_probs: Tensor, alpha: Tensor) -> Tensor:
    """`soft_value`, averaged exactly over discrete actions."""
    return (log_probs.exp() * soft_value(q, log_probs, alpha)).sum(-1)


def matching_loss(q: Tensor, log_probs: Tensor, alpha: Tensor, legal: Tensor | None) -> Tensor:
    """The cross-entropy to softmax(q / alpha), the policy with the highest `expected_soft_value`."""
    q = q if legal is None else q.where(legal, torch.finfo(q.dtype).min)
    best = ((q - q.amax(-1, keepdim=True)) / alpha.clamp(min=1e-20)).softmax(-1)
    return -(best * log_probs).sum(-1)


def entropy_bonus(entropy: Tensor, discount: Tensor, alpha: Tensor) -> Tensor:
    """What a soft n-step return earns in the states that it passes, which lie on the last axis."""
    return alpha * (discount * entropy).sum(-1)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: Tensor | float) -> Tensor:
    """Its gradient lowers the temperature while the entropy is above its target."""
    return log_alpha * (entropy.detach() - target_entropy)


UNLIKELY = 2.0
"""An action is not the policy's own if its log-probability is this far below the likeliest, per action value."""


def steps_followed(followed: Tensor) -> Tensor:
    """How many of the actions on the last axis come before the first that the policy would not take (Watkins 1989)."""
    return followed.long().cumprod(-1).sum(-1)


def at_cut(values: Tensor, cut: Tensor) -> Tensor:
    """Of [batch, steps, ...], each row's entry at its `cut`."""
    return values.gather(1, cut.view(-1, *[1] * (values.ndim - 1)).expand(-1, 1, *values.shape[2:])).squeeze(1)


def near_gaussian(mean: Tensor, std: Tensor, squashed: Tensor) -> Tensor:
    """Whether a tanh-squashed Gaussian might have given this action. Near a bound, all raw values look alike."""
    reach = (2 * UNLIKELY) ** 0.5 * std
    usual = ((mean + reach).tanh() - (mean - reach).tanh()) / 2 + 1e-3
    return ((squashed - mean.tanh()) / usual).square().mean(-1) <= 1


NEAR_BEST = 0.02
"""In the critic's units, where the values' spread is about 1."""


def near_best(q: Tensor, act: Tensor, mask: Tensor | None) -> Tensor:
    """Whether `act` is greedy, or as good as that for all that the network can tell."""
    return q.gather(-1, act.unsqueeze(-1)).squeeze(-1) >= greedy_value(q, q, mask) - NEAR_BEST
