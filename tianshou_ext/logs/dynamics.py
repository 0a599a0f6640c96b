"""An ensemble that predicts what follows an observation and an action, as in PETS (Chua et al. 2018)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tianshou_ext.logs.networks import Ensemble, Inputs, fit, folds, width_for
from tianshou_ext.logs.record import Logs
from tianshou_ext.spaces.by_column import Labelled

MEMBERS = 5
_STEPS = 2500
_MOST_LEVELS = 1000
_ROWS_PER_LEVEL = 5
_MOST_RESIDUALS = 20_000
_SIDE_LOSS = 0.05
"""The weight of the noise's scale and of the ends, beside the means."""
_HARD_BOUND = 0.005
"""The share of rows at a column's least or greatest value from which that counts as a physical bound."""
_USUAL_DISAGREEMENT = 0.99
"""A quantile, among the logged rows."""


class Prediction(NamedTuple):
    obs: Tensor
    """[row, column]"""
    earned: Tensor
    """[row, 1 + cost]: the expected reward, and the expected costs."""
    end_chance: Tensor
    reward_spread: Tensor
    """The standard deviation of the reward between the members."""
    departure: Tensor
    """It is 0 where the members agree as they do in the logs, and the next observation is within the logged range."""


class _Levels(NamedTuple):
    """Of a column that takes few values."""

    column: int
    values: Tensor
    following: Tensor | None
    """Each value's successor, if that is always the same, as for a clock."""


def _levels(logs: Logs) -> list[_Levels]:
    found = []
    rows = np.flatnonzero(logs.goes_on)
    for column, own in enumerate(logs.observations.T):
        values, index = np.unique(own, return_inverse=True)
        if len(values) <= min(_MOST_LEVELS, len(own) / _ROWS_PER_LEVEL):
            following = values.copy()
            following[index[rows]] = own[rows + 1]
            is_clock = (following[index[rows]] == own[rows + 1]).all()
            found.append(_Levels(column, torch.tensor(values), torch.tensor(following) if is_clock else None))
    return found


class Dynamics(nn.Module):
    """Each member is fitted without a fifth of the episodes, whose errors become the simulator's noise.

    Those errors are drawn as whole rows, so the noise keeps its skew and the ties between columns. Means are fitted by
    squared error, since a Gaussian likelihood would explain a rare large cost away as noise.
    """

    residuals: Tensor
    usual_disagreement: Tensor

    def __init__(self, logs: Logs) -> None:
        super().__init__()
        obs = logs.observations
        self.seen = Inputs(logs.observation_space, obs)
        self.taken = Inputs(logs.action_space, logs.actions)
        self.levels = _levels(logs)
        clocks = [own.column for own in self.levels if own.following is not None]
        parts = list(logs.observation_space.values())
        self.categories = {
            i: int(own.n) for i, own in enumerate(parts) if isinstance(own, Labelled) and i not in clocks
        }
        self.moving = [i for i in range(len(parts)) if i not in clocks and i not in self.categories]
        targets, known = self._targets(logs)
        self.mean = (targets * known).sum(0) / known.sum(0)
        self.std = (((targets - self.mean) * known).square().sum(0) / known.sum(0)).sqrt()
        self.low, self.high = torch.tensor(obs.min(0)), torch.tensor(obs.max(0))
        self.is_open = torch.tensor(np.array([(obs == end).mean(0) < _HARD_BOUND for end in (obs.min(0), obs.max(0))]))
        self.earned_range = targets[:, len(self.moving) :].aminmax(dim=0)
        self.may_end = bool(logs.terminated.any())
        self.sizes = [len(self.mean), len(self.moving), 1, *self.categories.values()]
        inputs = len(self.seen.column) + len(self.taken.column)
        self.net = Ensemble(MEMBERS, inputs, sum(self.sizes), width_for(len(parts) + logs.actions.shape[1]))
        self.register_buffer("residuals", torch.zeros(min(int(logs.goes_on.sum()), _MOST_RESIDUALS), len(self.moving)))
        self.register_buffer("usual_disagreement", torch.ones(()))

    def _targets(self, logs: Logs) -> tuple[Tensor, Tensor]:
        """Each row's changes, reward and costs, and which of them are known."""
        obs = logs.observations[:, self.moving]
        targets = torch.tensor(np.column_stack([np.roll(obs, -1, 0) - obs, logs.rewards, logs.costs]))
        return targets, torch.tensor(logs.goes_on)[:, None] | (torch.arange(targets.shape[1]) >= len(self.moving))

    def _inputs(self, obs: Tensor, act: Tensor) -> Tensor:
        return torch.cat([self.seen(obs), self.taken(act)], 1)

    def _outputs(self, inputs: Tensor) -> list[Tensor]:
        """By member: the standardised means, the changes' standard deviations, the end's logit, each category's."""
        mean, scale, *rest = self.net(inputs).split(self.sizes, -1)
        return [mean, F.softplus(scale) + 1e-3, *rest]

    def fit(self, logs: Logs, rng: np.random.Generator) -> None:
        inputs = self._inputs(torch.tensor(logs.observations), torch.tensor(logs.actions))
        targets, known = self._targets(logs)
        targets = ((targets - self.mean) / self.std.clamp(min=1e-30) * known).float()
        following = torch.tensor(np.roll(logs.observations, -1, 0)[:, list(self.categories)]).long()
        goes_on, ended = torch.tensor(logs.goes_on), torch.tensor(logs.terminated).float()
        moving = len(self.moving)

        def loss(rows: Tensor) -> Tensor:
            mean, scale, end, *categories = self._outputs(inputs[rows])
            errors = ((targets[rows] - mean) * known[rows]).square()
            of_noise = (scale.log() + errors[..., :moving].detach() / (2 * scale.square())).sum(-1) * goes_on[rows]
            total = (errors.mean(1) + 1e-6).sqrt().sum(1) + _SIDE_LOSS * of_noise.mean(1)
            if self.may_end:
                total += 10 * F.binary_cross_entropy_with_logits(end[..., 0], ended[rows], reduction="none").mean(1)
            for logits, index in zip(categories, following[rows].unbind(-1), strict=True):
                total += (F.cross_entropy(logits.mT, index, reduction="none") * goes_on[rows]).mean(1)
            return total

        held_out = folds(logs.episode, MEMBERS)
        fit(self.net, loss, held_out, _STEPS, rng)
        rows = rng.permutation(np.flatnonzero(logs.goes_on))[:_MOST_RESIDUALS]
        mean, scale, *_ = self._outputs(inputs[rows])
        own = held_out[:, rows].argmax(0), np.arange(len(rows))
        residuals = (targets[rows] - mean[own])[:, :moving] / scale[own]
        self.residuals = residuals - residuals.mean(0)
        self.usual_disagreement = _disagreement(mean).quantile(_USUAL_DISAGREEMENT).clamp(min=1e-6)

    def forward(self, obs: Tensor, act: Tensor, member: Tensor, generator: torch.Generator | None) -> Prediction:
        """Each row follows its own member. With no generator, there is no noise."""
        everyone = self._outputs(self._inputs(obs, act))
        mean, scale, end, *categories = (own[member, torch.arange(len(obs))] for own in everyone)
        moving = len(self.moving)
        expected = self.mean + self.std * mean
        after = obs.clone()
        after[:, self.moving] += expected[:, :moving]
        beyond = (torch.stack([self.low - after, after - self.high]).relu() * self.is_open[:, None]).sum(
            0
        ) / self.seen.std
        if generator is not None:
            drawn = torch.randint(len(self.residuals), (len(obs),), generator=generator)
            after[:, self.moving] += self.std[:moving] * scale * self.residuals[drawn]
        for column, logits in zip(self.categories, categories, strict=True):
            if generator is not None:
                logits = logits - torch.empty_like(logits).exponential_(generator=generator).log()
            after[:, column] = logits.argmax(1)
        for column, values, following in self.levels:
            nearest = torch.bucketize(after[:, column].contiguous(), (values[1:] + values[:-1]) / 2)
            after[:, column] = (values if following is None else following)[nearest]
        return Prediction(
            after.clamp(self.low, self.high),
            expected[:, moving:].clamp(*self.earned_range),
            end[:, 0].sigmoid() * self.may_end,
            self.std[moving] * _spread(everyone[0][..., moving]),
            (_disagreement(everyone[0]) / self.usual_disagreement).log().relu() + beyond.sum(1).log1p(),
        )


def _spread(values: Tensor) -> Tensor:
    """Between the members. Torch's own `std` is slow over a short first axis."""
    return (values - values.mean(0)).square().mean(0).sqrt()


def _disagreement(mean: Tensor) -> Tensor:
    return _spread(mean).mean(-1)
