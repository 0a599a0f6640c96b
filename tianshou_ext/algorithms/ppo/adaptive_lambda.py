"""Adaptive lambda: choosing GAE's lambda from how noisy the TD errors are.

A high lambda corrects a poor critic with the observed rewards, and takes in their variance too. TD noise shows as
errors that are large at most steps and uncorrelated with the next one. A poor critic's errors are autocorrelated, and
a sparse reward's are large at few steps.

Where a step's TD error is all in its own reward, an action has no later effect. The later rewards are then only the
noise of later guesses, however small each is.
"""

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.losses.reduce import mean_weights, spread_of, weighted_mean

_MIN_LAMBDA = 0.3
_WITHOUT_NOISE = (0.95, 0.98)
_SIZES = (0.1, 0.3)
"""The typical error, in standard deviations of the values, at which it begins to count as noise, and counts fully."""
_CORRELATIONS = (0.1, 0.3)
_IMMEDIATE_SHARES = (0.35, 0.6)
"""The share of the errors' variance that is the step's own reward."""
_UNUSUAL_REWARDS = (0.02, 0.1)
"""The share of steps whose reward is not the usual one. Where few are, the critic may just not foresee them yet."""
_AVERAGING_RATE = 0.2
_NORMAL_MEDIAN = 0.6745


def td_statistics(errors: Tensor, valid: Tensor, same_episode: Tensor, rewards: Tensor | None) -> dict[str, Tensor]:
    """What `td_noise_after` needs of a rollout. All are [row, ...], normalised, and in time order.

    `rewards` are given where the policy's own guesses add noise to them.
    """
    weight = mean_weights(valid)
    centred = errors - weighted_mean(errors, weight)
    variance = spread_of(errors, weight).square()
    pairs = mean_weights(same_episode)
    stats = {
        "td_pairs": same_episode.sum().float() * (variance > 0),
        "td_size": _median((errors - _median(errors, valid)).abs(), valid) / _NORMAL_MEDIAN,
        "td_correlation": weighted_mean(centred * centred.roll(-1, 0), pairs) / variance,
    }
    if rewards is not None:
        stats["unusual_rewards"] = weighted_mean(rewards != _median(rewards, same_episode), pairs)
        rewards = rewards - weighted_mean(rewards, pairs)
        stats["immediate_share"] = weighted_mean(errors * rewards, pairs) / spread_of(errors, pairs).square()
    return {name: value.nan_to_num(0.0, 0.0, 0.0) for name, value in stats.items()}


def _median(values: Tensor, valid: Tensor) -> Tensor:
    return values.where(valid, torch.nan).flatten().nanmedian(0).values


def td_noise_after(stats: dict[str, float], before: float) -> float:
    """The TD noise from 0 to 1, as a moving average."""
    if stats["td_pairs"] < 2:
        return before
    noise = np.interp(stats["td_size"], _SIZES, (0, 1))
    if "immediate_share" in stats:
        immediate = np.interp(stats["immediate_share"], _IMMEDIATE_SHARES, (0, 1))
        noise = max(noise, immediate * np.interp(stats["unusual_rewards"], _UNUSUAL_REWARDS, (0, 1)))
    noise *= np.interp(abs(stats["td_correlation"]), _CORRELATIONS, (1, 0))
    return before + _AVERAGING_RATE * (float(noise) - before)


def lambda_for(td_noise: float, gamma: float) -> float:
    """The horizon 1 / (1 - lambda) is a fifth of gamma's, within limits. TD noise shrinks it geometrically."""
    high = _WITHOUT_NOISE[0] if gamma <= 0.99 else min(1 - 5 * (1 - gamma), _WITHOUT_NOISE[1])
    return 1 - (1 - high) * ((1 - _MIN_LAMBDA) / (1 - high)) ** td_noise
