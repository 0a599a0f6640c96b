"""n-step returns and generalised advantage estimates."""

import torch
from torch import Tensor


def n_step_return(
    rewards: Tensor, steps: Tensor, terminated: Tensor, gamma: float, cuts: bool = False
) -> tuple[Tensor, Tensor]:
    """[..., N] -> [...] twice: R = sum_{k < steps} gamma^k r_k, and discount = gamma^steps (1 - terminated).

    `terminated` is that of the last of those steps. With `cuts` both are [..., N], and entry k is that of the first
    min(k + 1, steps) rewards. They are float64, so that PopArt's shift can be subtracted without loss.
    """
    if rewards.shape[-1] == 1:
        return rewards[..., 0], (~terminated).double() * gamma
    ahead = torch.arange(rewards.shape[-1], dtype=torch.float64, device=rewards.device)
    terms = rewards * gamma**ahead * (ahead < steps.unsqueeze(-1))
    last = gamma ** steps.double() * ~terminated
    if not cuts:
        return terms.sum(-1), last
    return terms.cumsum(-1), torch.where(ahead + 1 < steps.unsqueeze(-1), gamma ** (ahead + 1), last.unsqueeze(-1))


def intermediate_discounts(steps: Tensor, n_step: int, gamma: float) -> Tensor:
    """[...] -> [..., N - 1]: gamma^k for the intermediate states 0 < k < steps, and 0 for the later ones."""
    ahead = torch.arange(1, n_step, dtype=torch.float32, device=steps.device)
    return gamma**ahead * (ahead < steps.unsqueeze(-1))


def gae(td_errors: Tensor, same_episode: Tensor, decay: float, longest: int) -> Tensor:
    """[row, ...], in time order: A_t = delta_t + decay same_episode_t A_{t+1} (Schulman et al. 2016).

    delta_t = r_t + gamma V(s'_t) - V(s_t), and `decay` is gamma lambda. No episode has more rows than `longest`. Each
    round doubles the steps that the sums reach, so the rounds are few and each works on all the rows.
    """
    sums = td_errors.clone()
    carried = same_episode.to(sums.dtype) * decay
    reach = 1
    while reach < longest:
        rows = len(sums) - reach
        carried = carried[:rows]
        sums[:rows] += carried * sums[reach:]
        if 2 * reach < longest:
            carried = carried[:-reach] * carried[reach:]
        reach *= 2
    return sums
