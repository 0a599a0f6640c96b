"""Temporal-difference targets and errors, plain and with an entropy bonus."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tianshou_ext.tree import Array


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """Elementwise: y = R + discount V(s'). `discount` is gamma^n after n steps, and 0 after termination."""
    return torch.addcmul(reward, discount, next_value)


def td_loss(q: Tensor, target: Tensor, huber_delta: Tensor | float | None) -> Tensor:
    """Shaped like `q`, with e = |q - target|: e^2, or the Huber loss: e^2 / 2 up to d, and d (e - d / 2) beyond."""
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
    """[..., action] -> [...]: q[argmax_a chooser[a]] over the legal actions, or 0 if none is legal."""
    legal = legal_actions(torch.minimum(q, chooser), mask)
    best = chooser.where(legal, -torch.inf).argmax(-1, keepdim=True)
    return q.where(legal, 0.0).gather(-1, best).squeeze(-1)


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Elementwise: V = Q(s, a) - alpha log pi(a|s), for a sampled a. Its negative is the actor's loss."""
    return q - alpha * log_prob


def expected_soft_value(q: Tensor, log_probs: Tensor, alpha: Tensor) -> Tensor:
    """[..., action] -> [...]: V = sum_a pi(a|s) (Q(s, a) - alpha log pi(a|s)), exact for discrete actions."""
    return (log_probs.exp() * soft_value(q, log_probs, alpha)).sum(-1)


def matching_loss(q: Tensor, log_probs: Tensor, alpha: Tensor, legal: Tensor | None) -> Tensor:
    """[..., action] -> [...]: -sum_a p(a) log pi(a|s). p = softmax(Q / alpha) maximises `expected_soft_value`."""
    q = q if legal is None else q.where(legal, torch.finfo(q.dtype).min)
    best = ((q - q.amax(-1, keepdim=True)) / alpha.clamp(min=1e-20)).softmax(-1)
    return -(best * log_probs).sum(-1)


def entropy_bonus(entropy: Tensor, discount: Tensor, alpha: Tensor) -> Tensor:
    """[..., N - 1] -> [...]: alpha sum_k discount_k H_k, over the intermediate states of a soft n-step return."""
    return alpha * (discount * entropy).sum(-1)


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: Tensor | float) -> Tensor:
    """Elementwise: log(alpha) (H - H_target). Its gradient lowers alpha while the entropy is above its target."""
    return log_alpha * (entropy.detach() - target_entropy)


UNLIKELY = 2.0
"""An action counts as off-policy if its log-probability is this far below the likeliest's, per action dimension."""


def steps_followed(followed: Tensor) -> Tensor:
    """[..., N - 1] -> [...]: how many actions come before the first that the policy would not take (Watkins 1989)."""
    return followed.long().cumprod(-1).sum(-1)


def at_cut(values: Tensor, cut: Tensor) -> Tensor:
    """[B, N, ...] -> [B, ...]: values[b, cut[b]], the entry at the step where each n-step return is cut."""
    return values.gather(1, cut.view(-1, *[1] * (values.ndim - 1)).expand(-1, 1, *values.shape[2:])).squeeze(1)


def near_gaussian(mean: Tensor, std: Tensor, squashed: Tensor) -> Tensor:
    """[..., action] -> [...]: whether a squashed Gaussian might have given a: mean(((a - tanh(mu)) / w)^2) <= 1.

    w is half the width of tanh(mu +- sqrt(2 UNLIKELY) std), plus 0.001. The test is on squashed actions, since near a
    bound all raw values look alike.
    """
    reach = (2 * UNLIKELY) ** 0.5 * std
    half_width = ((mean + reach).tanh() - (mean - reach).tanh()) / 2 + 1e-3
    return ((squashed - mean.tanh()) / half_width).square().mean(-1) <= 1


NEAR_BEST = 0.02
"""In normalised values, whose standard deviation is about 1."""


def near_best(q: Tensor, act: Tensor, mask: Tensor | None) -> Tensor:
    """[..., action] -> [...]: Q(s, act) >= max_a Q(s, a) - NEAR_BEST, that is, greedy within the network's error."""
    return q.gather(-1, act.unsqueeze(-1)).squeeze(-1) >= greedy_value(q, q, mask) - NEAR_BEST
