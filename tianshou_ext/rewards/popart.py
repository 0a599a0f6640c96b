"""PopArt (van Hasselt et al. 2016): critics learn (value - shift) / scale, with running statistics of their targets.

A constant reward of 100 a step adds 10,000 to every value and changes nothing that matters. Rewards must not be
shifted, since that changes the best policy where episodes can end. The critic's output can be.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tianshou_ext.replay.returns import gae
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.rewards.stage import RewardStage
from tianshou_ext.spaces.joint import ABSENT, ACTING
from tianshou_ext.tree import Fields

RETURN_RANGE = 5.0
"""The first scale keeps every return seen so far within so many scales of the shift."""
_SLACK = 0.25
"""How far the normalised targets may drift before the shift and the scale follow."""
_FLOOR = 0.05
"""The smallest scale, as a share of the largest so far."""
_MISMATCH_FACTOR = 10.0
"""Rewards that differ by this factor from those that a loaded critic knew are taken to be in other units."""


class Rescaling(NamedTuple):
    """A critic that gave x must now give (x - shift) / factor, to mean the same."""

    shift: float
    factor: float


class PopArt(RewardStage):
    """The first shift and scale come from the rewards. Then they follow the critic's targets, and forget the past.

    A team has one of each per agent. Agents that share a critic share its last layer, so all move together.
    """

    def __init__(self, gamma: float, agents: tuple[int, ...] = (), enabled: bool = True, frozen: bool = False) -> None:
        """Unless it is `enabled`, values stay in the env's units. `frozen` keeps the first estimate."""
        super().__init__(scale=np.ones(agents), shift=np.zeros(agents), known=np.zeros(agents, bool))
        self.state |= {"loaded": False, "mean": 0.0, "square": 1.0, "of_largest": 1.0}
        self.gamma = gamma
        self.enabled = enabled
        self.frozen = frozen

    @property
    def scale(self) -> np.ndarray:
        return self.state["scale"]

    @property
    def shift(self) -> np.ndarray:
        return self.state["shift"]

    def catch_up(self, rows: Rows, read: Read) -> None:
        """Make the first estimate for each agent that has just had its first reward. Until then any scale will do."""
        state = self.state
        if not self.enabled or np.count_nonzero(state["known"]) == state["known"].size:
            return
        rewarded = (read(rows, self.new_rows(rows)[0]) != 0).any(0)
        first = np.asarray(rewarded & ~state["known"])
        if not first.any():
            return
        shift, scale = self._from_rewards(rows, read)
        if state["loaded"]:
            same_scale = np.maximum(scale / self.scale, self.scale / scale) < _MISMATCH_FACTOR
            same_shift = abs(shift - self.shift) < _MISMATCH_FACTOR * np.maximum(scale, self.scale)
            first = first & ~(same_scale & same_shift)
        state |= {"shift": np.where(first, shift, self.shift), "scale": np.where(first, scale, self.scale)}
        state |= {"known": np.asarray(state["known"] | rewarded), "mean": 0.0, "square": 1.0, "of_largest": 1.0}

    def _from_rewards(self, rows: Rows, read: Read) -> np.ndarray:
        """The shift and the scale: [2], or for a team [2, agent]."""
        index, same_episode = rows.ordered()
        rewards = read(rows, index)
        if not self.scale.ndim:
            return np.array(first_estimate(rewards, same_episode, rows.columns["terminated"][index], self.gamma))
        before = rows.columns["obs"]["status"][index]
        after = rows.columns["obs_next"]["status"][index]
        estimates = []
        for agent in range(rewards.shape[1]):
            acts = before[:, agent] == ACTING
            goes_on = same_episode & (after[:, agent] == ACTING)
            terminated = after[:, agent] == ABSENT
            estimates.append(first_estimate(rewards[acts, agent], goes_on[acts], terminated[acts], self.gamma))
        return np.array(estimates).T

    def follow(self, mean: float, square: float, rate: float) -> Rescaling | None:
        """Take in the mean and the mean square of the latest normalised targets, with the step size `rate`.

        Gives what the critics' last layers must undo, if the shift and the scale have moved.
        """
        state = self.state
        if self.frozen or not state["known"].any():
            return None
        state["mean"] += rate * (mean - state["mean"])
        state["square"] += rate * (square - state["square"])
        shift = state["mean"]
        variance = max(state["square"] - shift**2, 0.0)
        factor = max(variance**0.5, _FLOOR / state["of_largest"])
        if abs(shift) <= _SLACK and max(factor, 1 / factor) <= 1 + _SLACK:
            return None
        state |= {"shift": np.asarray(self.shift + shift * self.scale), "scale": np.asarray(self.scale * factor)}
        state |= {"mean": 0.0, "square": variance / factor**2, "of_largest": min(state["of_largest"] * factor, 1.0)}
        return Rescaling(shift, factor)

    def forget_buffer(self) -> None:
        """The statistics were loaded, and the next update will get another buffer than they came from."""
        loaded = bool(self.state["known"].any())
        self.start_again()
        self.state["loaded"] = loaded

    def start_again(self) -> None:
        """Estimate the shift and the scale anew, since the rewards have changed their meaning."""
        self.state |= {"known": np.zeros(self.scale.shape, bool), "loaded": False}
        self.forget_rows()


def normalized_reward(reward: Tensor, discount: Tensor, fitted: Fields) -> Tensor:
    """r' = (r - (1 - discount) shift) / scale, so that r' + discount V' is the normalised TD target.

    `fitted` has PopArt's `shift` and `scale`, unless it is off. In a team, the agent is on the second axis.
    """
    if "scale" not in fitted:
        return reward
    shift, scale = fitted["shift"], fitted["scale"]
    if scale.ndim and reward.ndim > 2:
        shift, scale = shift.unsqueeze(1), scale.unsqueeze(1)
    return (reward - (1 - discount) * shift) / scale


def first_estimate(
    rewards: np.ndarray, same_episode: np.ndarray, terminated: np.ndarray, gamma: float
) -> tuple[float, float]:
    """(shift, scale): the constant value with no mean TD error, and the returns' root mean square around it.

    Rewards that never vary keep the shift at 0. A cost per step then makes untried actions look good.
    """
    leak = np.where(terminated, 1.0, 1 - gamma)
    shift = rewards.sum() / leak.sum() if leak.any() else 0.0
    errors = torch.from_numpy(rewards - leak * shift)
    returns = gae(errors, torch.from_numpy(same_episode), gamma, len(rewards)).numpy()
    largest = np.abs(returns).max(initial=0)
    if largest <= 1e-9 * abs(shift):
        return 0.0, abs(shift) / RETURN_RANGE or 1.0
    return shift, largest * max(np.sqrt(np.mean((returns / largest) ** 2)), 1 / RETURN_RANGE)
