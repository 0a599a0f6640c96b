"""n-step returns and generalised advantage estimates."""

import numpy as np


def n_step_return(
    rewards: np.ndarray, steps: np.ndarray, terminated: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """[..., N] -> [...] twice: R = sum_{k < steps} gamma^k r_k, and discount = gamma^steps (1 - terminated).

    `terminated` is that of the last of those steps. Both results are float64, so that PopArt's shift can be
    subtracted without loss.
    """
    ahead = np.arange(rewards.shape[-1])
    total = (rewards * (ahead < steps[..., None])) @ gamma**ahead
    return total, gamma**steps * ~terminated


def returns_by_cut(
    rewards: np.ndarray, steps: np.ndarray, terminated: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """[..., N] -> [..., N] twice: entry k is the `n_step_return` of the first min(k + 1, steps) rewards."""
    cuts = np.minimum(np.arange(1, rewards.shape[-1] + 1), steps[..., None])
    return n_step_return(rewards[..., None, :], cuts, terminated[..., None] & (cuts == steps[..., None]), gamma)


def intermediate_discounts(steps: np.ndarray, n_step: int, gamma: float) -> np.ndarray:
    """[...] -> [..., N - 1]: gamma^k for the intermediate states 0 < k < steps, and 0 for the later ones."""
    ahead = np.arange(1, n_step)
    return (gamma**ahead * (ahead < steps[..., None])).astype(np.float32)


def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    same_episode: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """[row], in time order: A_t = delta_t + gamma lambda same_episode_t A_{t+1} (Schulman et al. 2016).

    delta_t = r_t + gamma V(s'_t) - V(s_t). `next_values` must be 0 after termination.
    """
    advantages = (rewards + gamma * next_values - values).tolist()
    decays = (same_episode * (gamma * gae_lambda)).tolist()
    running = 0.0
    for i in reversed(range(len(advantages))):
        advantages[i] = running = advantages[i] + decays[i] * running
    return np.array(advantages)
