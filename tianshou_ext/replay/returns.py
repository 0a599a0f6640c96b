"""n-step returns and generalised advantage estimates."""

import numpy as np


def n_step_return(
    rewards: np.ndarray, steps: np.ndarray, terminated: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """The discounted sum of the first `steps` rewards on the last axis, and the discount of what follows.

    `terminated` says whether the last of those steps ended the episode for good. Both results are float64, so
    that a centre can be taken off without loss.
    """
    ahead = np.arange(rewards.shape[-1])
    total = (rewards * (ahead < steps[..., None])) @ gamma**ahead
    return total, gamma**steps * ~terminated


def returns_by_cut(
    rewards: np.ndarray, steps: np.ndarray, terminated: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """`n_step_return`, on a last axis, for a sum that is cut after 1, 2, ... steps. It never passes `steps`."""
    cuts = np.minimum(np.arange(1, rewards.shape[-1] + 1), steps[..., None])
    return n_step_return(rewards[..., None, :], cuts, terminated[..., None] & (cuts == steps[..., None]), gamma)


def intermediate_discounts(steps: np.ndarray, n_step: int, gamma: float) -> np.ndarray:
    """On a new last axis, the discount of each state between the first and the one that bootstraps."""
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
    """Advantages of rows in time order (Schulman et al. 2016).

    `next_values` is zero after termination, and the sum stops at a row that is not `same_episode`.
    """
    advantages = (rewards + gamma * next_values - values).tolist()
    decays = (same_episode * (gamma * gae_lambda)).tolist()
    running = 0.0
    for i in reversed(range(len(advantages))):
        advantages[i] = running = advantages[i] + decays[i] * running
    return np.array(advantages)
