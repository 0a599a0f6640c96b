"""Action distributions as functions of their parameters, with the noise passed in."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.nn import functional as F

from tianshou_ext.spaces.structured import MixedSpace

Output = Any
"""What a head gives: a tensor, or the (mean, std) of a Gaussian."""
Params = dict[str, Tensor]
ILLEGAL_LOGIT = -1e9
"""Gives probability 0 like -inf, but keeps `0 * log p` and every KL finite."""
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(ABC):
    size: int
    """How many outputs the network gives per row."""

    @abstractmethod
    def params(self, output: Output, mask: Tensor | None = None) -> Params: ...

    def columns(self, output: Output) -> Tensor:
        """The output laid out as `Columns`: the Box means, and then a logit for each option."""
        return output[0] if isinstance(output, tuple) else output

    @abstractmethod
    def noise(self, rng: np.random.Generator, *lead: int) -> np.ndarray: ...

    @abstractmethod
    def sample(self, params: Params, noise: Tensor | None) -> Tensor:
        """A sample, or the most likely action if there is no noise."""

    @abstractmethod
    def log_prob(self, params: Params, act: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self, params: Params) -> Tensor: ...

    @abstractmethod
    def kl(self, old: Params, new: Params) -> Tensor:
        """KL(old || new), exactly."""


class Categorical(Distribution):
    def __init__(self, size: int) -> None:
        self.size = size

    def params(self, output: Tensor, mask: Tensor | None = None) -> Params:
        logits = output if mask is None else output.where(mask, ILLEGAL_LOGIT)
        return {"log_probs": self._normalize(logits)}

    def _normalize(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def noise(self, rng: np.random.Generator, *lead: int) -> np.ndarray:
        return rng.gumbel(size=(*lead, self.size)).astype(np.float32)

    def sample(self, params: Params, noise: Tensor | None) -> Tensor:
        return self._choose(params["log_probs"] if noise is None else params["log_probs"] + noise)

    def _choose(self, scores: Tensor) -> Tensor:
        return scores.argmax(-1)

    def joint_log_probs(self, params: Params) -> Tensor:
        return params["log_probs"]

    def log_prob(self, params: Params, act: Tensor) -> Tensor:
        return params["log_probs"].gather(-1, act.unsqueeze(-1)).squeeze(-1)

    def entropy(self, params: Params) -> Tensor:
        return -(params["log_probs"].exp() * params["log_probs"]).sum(-1)

    def kl(self, old: Params, new: Params) -> Tensor:
        return (old["log_probs"].exp() * (old["log_probs"] - new["log_probs"])).sum(-1)


class MultiCategorical(Categorical):
    """Independent choices whose logits lie side by side."""

    def __init__(self, counts: list[int]) -> None:
        super().__init__(sum(counts))
        self.counts = counts

    def _normalize(self, logits: Tensor) -> Tensor:
        return torch.cat([part.log_softmax(-1) for part in logits.split(self.counts, -1)], -1)

    def _choose(self, scores: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in scores.split(self.counts, -1)], -1)

    def joint_log_probs(self, params: Params) -> Tensor:
        """The log-probability of every combination, the last part varying fastest."""
        parts = params["log_probs"].split(self.counts, -1)
        return functools.reduce(lambda a, b: (a.unsqueeze(-1) + b.unsqueeze(-2)).flatten(-2), parts)

    def log_prob(self, params: Params, act: Tensor) -> Tensor:
        parts = zip(params["log_probs"].split(self.counts, -1), act.split(1, -1), strict=True)
        return torch.cat([log_probs.gather(-1, index) for log_probs, index in parts], -1).sum(-1)


class Bernoulli(Distribution):
    def __init__(self, size: int) -> None:
        self.size = size

    def params(self, output: Tensor, mask: Tensor | None = None) -> Params:
        if mask is not None:
            output = output.where(mask[..., 1::2], ILLEGAL_LOGIT).where(mask[..., ::2], -ILLEGAL_LOGIT)
        return {"on": F.logsigmoid(output), "off": F.logsigmoid(-output)}

    def columns(self, output: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(output), output], -1).flatten(-2)

    def noise(self, rng: np.random.Generator, *lead: int) -> np.ndarray:
        return rng.logistic(size=(*lead, self.size)).astype(np.float32)

    def sample(self, params: Params, noise: Tensor | None) -> Tensor:
        return ((params["on"] if noise is None else params["on"] + noise) > params["off"]).long()

    def log_prob(self, params: Params, act: Tensor) -> Tensor:
        return params["on"].where(act != 0, params["off"]).sum(-1)

    def entropy(self, params: Params) -> Tensor:
        return -sum(params[side].exp() * params[side] for side in ("on", "off")).sum(-1)  # type: ignore

    def kl(self, old: Params, new: Params) -> Tensor:
        return sum(old[side].exp() * (old[side] - new[side]) for side in ("on", "off")).sum(-1)  # type: ignore


class Gaussian(Distribution):
    """Diagonal. Networks give (mean, standard deviation), as Tianshou's actors do."""

    def __init__(self, size: int) -> None:
        self.size = size

    def params(self, output: tuple[Tensor, Tensor], mask: Tensor | None = None) -> Params:
        mean, std = output
        return {"mean": mean, "std": std}

    def noise(self, rng: np.random.Generator, *lead: int) -> np.ndarray:
        return rng.standard_normal((*lead, self.size), dtype=np.float32)

    def sample(self, params: Params, noise: Tensor | None) -> Tensor:
        return params["mean"] if noise is None else torch.addcmul(params["mean"], params["std"], noise)

    def log_prob(self, params: Params, act: Tensor) -> Tensor:
        return self._log_density((act - params["mean"]) / params["std"], params["std"]).sum(-1)

    @staticmethod
    def _log_density(z: Tensor, std: Tensor) -> Tensor:
        return -0.5 * z.square() - std.log() - _HALF_LOG_2PI

    def entropy(self, params: Params) -> Tensor:
        return (params["std"].log() + (0.5 + _HALF_LOG_2PI)).sum(-1)

    def kl(self, old: Params, new: Params) -> Tensor:
        ratio = old["std"] / new["std"]
        shift = (old["mean"] - new["mean"]) / new["std"]
        return (0.5 * (ratio.square() + shift.square() - 1) - ratio.log()).sum(-1)

    def squashed(self, params: Params, noise: Tensor) -> tuple[Tensor, Tensor]:
        """tanh of a sample, and its log-probability, which stays finite where tanh saturates."""
        raw = self.sample(params, noise)
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))
        return raw.tanh(), (self._log_density(noise, params["std"]) - log_slope).sum(-1)


class Mixed(Distribution):
    """A Gaussian beside independent choices. The network's `mean` holds the Box means, and then the logits."""

    def __init__(self, box_size: int, counts: list[int]) -> None:
        self.box = Gaussian(box_size)
        self.choices = MultiCategorical(counts)
        self.size = box_size + self.choices.size

    def params(self, output: tuple[Tensor, Tensor], mask: Tensor | None = None) -> Params:
        mean, std = output
        split = self.box.size
        return self.box.params((mean[..., :split], std[..., :split])) | self.choices.params(mean[..., split:], mask)

    def noise(self, rng: np.random.Generator, *lead: int) -> np.ndarray:
        return np.concatenate([self.box.noise(rng, *lead), self.choices.noise(rng, *lead)], -1)

    def sample(self, params: Params, noise: Tensor | None) -> Tensor:
        normal, gumbel = (None, None) if noise is None else noise.split([self.box.size, self.choices.size], -1)
        return torch.cat([self.box.sample(params, normal), self.choices.sample(params, gumbel).float()], -1)

    def log_prob(self, params: Params, act: Tensor) -> Tensor:
        values = act[..., : self.box.size]
        chosen = act[..., self.box.size :].long()
        return self.box.log_prob(params, values) + self.choices.log_prob(params, chosen)

    def entropy(self, params: Params) -> Tensor:
        return self.box.entropy(params) + self.choices.entropy(params)

    def kl(self, old: Params, new: Params) -> Tensor:
        return self.box.kl(old, new) + self.choices.kl(old, new)


def distribution_for(space: Space) -> Distribution:
    if isinstance(space, MixedSpace):
        return Mixed(space.box_size, space.counts)
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategorical(space.nvec.reshape(-1).tolist())
    assert space.shape is not None
    size = math.prod(space.shape)
    return Bernoulli(size) if isinstance(space, spaces.MultiBinary) else Gaussian(size)
