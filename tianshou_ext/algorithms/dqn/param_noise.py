"""Parameter-space noise (Plappert et al. 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tianshou_ext.losses.td import legal_actions
from tianshou_ext.nets.distributions import Categorical
from tianshou_ext.nets.heads import without_state
from tianshou_ext.tree import Tree

_ADAPTATION = 1.01


class ParameterNoise(nn.Module):
    """A seed stands for one direction in weight space, so an episode's noise is one saved number."""

    scale: Tensor

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))
        self._directions: dict[int, dict[str, Tensor]] = {}

    def keep_only(self, seeds: Sequence[int]) -> None:
        for seed in self._directions.keys() - set(seeds):
            del self._directions[seed]

    def perturbed_output(self, model: nn.Module, obs: Tree, seed: int) -> Tensor:
        """The output of a perturbed copy of `model`. Its own weights are only read."""
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if seed not in self._directions:
            generator = torch.Generator().manual_seed(seed)
            self._directions[seed] = {
                name: torch.randn(weight.shape, generator=generator).to(weight) for name, weight in weights.items()
            }
        noise = self._directions[seed]
        perturbed = {name: torch.addcmul(weight, self.scale, noise[name]) for name, weight in weights.items()}
        return without_state(torch.func.functional_call(model, perturbed, (obs,)))

    def adapt(self, model: nn.Module, obs: Tree, mask: Tensor | None, seed: int, target: float) -> None:
        """Shrink the scale if softmax(Q) moves by more than `target` in KL, and grow it otherwise."""
        q = without_state(model(obs))
        perturbed = self.perturbed_output(model, obs, seed)
        del self._directions[seed]
        legal = legal_actions(q, mask)
        softmax = Categorical(q.shape[-1])
        divergence = softmax.kl(softmax.params(q, legal), softmax.params(perturbed, legal)).mean()
        self.scale.mul_(torch.where(divergence > target, 1 / _ADAPTATION, _ADAPTATION))
