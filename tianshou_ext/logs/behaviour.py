"""A model of what was done in the logs, given what was seen. Where it has no density, the logs show nothing."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_ext.logs.networks import Ensemble, Inputs, fit, folds, width_for
from tianshou_ext.logs.record import Logs
from tianshou_ext.spaces.by_column import Labelled

_COMPONENTS = 3
_NARROWEST = 0.004
_NOTICEABLE = 0.01
"""Both in shares of an action's logged range."""
_EVIDENCE_ROWS = 300
_THRESHOLDS = (0.01, 0.2)
"""An action is supported where the logs have it as densely as so many rows of uniform random actions would."""
_STEPS = 1500


class Behaviour(nn.Module):
    """Each action column has a member, which also sees the columns before it. So it knows which actions go together.

    A number is a mixture of Gaussians, which fits clipped noise and rare random actions as well as plain noise.
    """

    def __init__(self, logs: Logs) -> None:
        super().__init__()
        self.seen = Inputs(logs.observation_space, logs.observations)
        self.taken = Inputs(logs.action_space, logs.actions)
        parts = list(logs.action_space.values())
        self.counts = torch.tensor([int(part.n) if isinstance(part, Labelled) else 0 for part in parts])
        self.low = torch.tensor(logs.actions.min(0))
        self.range = torch.tensor(np.ptp(logs.actions, axis=0))
        earlier = self.taken.column < torch.arange(len(parts))[:, None]
        self.visible = torch.cat([torch.ones(len(parts), len(self.seen.column)), earlier], 1)[:, None]
        outputs = max(3 * _COMPONENTS, int(self.counts.max()))
        self.net = Ensemble(len(parts), self.visible.shape[-1], outputs, width_for(logs.observations.shape[1]))
        self.log_threshold = math.log(np.clip(_EVIDENCE_ROWS / len(logs), *_THRESHOLDS))

    def fit(self, logs: Logs, rng: np.random.Generator) -> None:
        obs, act = torch.tensor(logs.observations), torch.tensor(logs.actions)

        def loss(rows: Tensor) -> Tensor:
            return -self.log_density(obs[rows[0]], act[rows[0]]).mean(1)

        fit(self.net, loss, folds(logs.episode, 7)[:1], _STEPS, rng)

    def _outputs(self, obs: Tensor, act: Tensor) -> Tensor:
        return self.net(torch.cat([self.seen(obs), self.taken(act)], 1) * self.visible)

    def _mixture(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log weights, means and standard deviations, in shares of the range."""
        logits, mean, log_std = outputs[..., : 3 * _COMPONENTS].chunk(3, -1)
        return (
            logits.log_softmax(-1),
            torch.linspace(0.25, 0.75, _COMPONENTS) + mean / 4,
            _NARROWEST + log_std.sub(1.5).sigmoid(),
        )

    def _choices(self, outputs: Tensor) -> Tensor:
        exists = torch.arange(outputs.shape[-1]) < self.counts.clamp(min=1)[:, None, None]
        return outputs.masked_fill(~exists, -1e9).log_softmax(-1)

    def _shares(self, act: Tensor) -> Tensor:
        return ((act - self.low) / self.range.clamp(min=1e-30)).float().T

    def log_density(self, obs: Tensor, act: Tensor) -> Tensor:
        """[column, row], over that of uniform random actions."""
        outputs = self._outputs(obs, act)
        log_weights, mean, std = self._mixture(outputs)
        z = (self._shares(act)[..., None].clamp(-1, 2) - mean) / std
        of_numbers = (log_weights - z.square() / 2 - (std * math.sqrt(2 * math.pi)).log()).logsumexp(-1)
        index = (act * (self.counts > 0)).long().T
        of_choices = (
            self._choices(outputs).gather(-1, index[..., None])[..., 0] + self.counts.clamp(min=1).log()[:, None]
        )
        return of_choices.where(self.counts[:, None] > 0, of_numbers)

    def departure(self, obs: Tensor, act: Tensor) -> Tensor:
        """[row]. It is 0 where the logs support the action, and grows slowly from there."""
        return (self.log_threshold - self.log_density(obs, act)).relu().log1p().sum(0)

    def sample(self, obs: Tensor, generator: torch.Generator | None) -> Tensor:
        """With no generator, the likeliest action."""

        def chosen(log_weights: Tensor) -> Tensor:
            if generator is None:
                return log_weights.argmax(-1, keepdim=True)
            return torch.multinomial(log_weights.exp(), 1, generator=generator)

        act = self.low.repeat(len(obs), 1)
        for column, count in enumerate(self.counts):
            outputs = self._outputs(obs, act)
            if count:
                act[:, column] = chosen(self._choices(outputs)[column])[:, 0]
                continue
            log_weights, mean, std = self._mixture(outputs[column])
            noise = 0 if generator is None else torch.randn(mean.shape, generator=generator)
            share = (mean + std * noise).gather(1, chosen(log_weights))[:, 0]
            act[:, column] += self.range[column] * share.clamp(0, 1)
        return act

    def variation(self, logs: Logs) -> np.ndarray:
        """By column, the share of these rows whose action is not the likeliest one."""
        obs, act = torch.tensor(logs.observations), torch.tensor(logs.actions)
        return ((self._shares(act) - self._shares(self.sample(obs, None))).abs() > _NOTICEABLE).float().mean(1).numpy()
