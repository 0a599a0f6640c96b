"""What changes during a run of PPO: the weights of its loss terms, and the pace of a cloned actor."""

from tianshou_ext.algorithms.ppo.settings import PPOLearning
from tianshou_ext.settings.declared import value_at

_ENTROPY_UNDER_A_LIMIT = 0.05
"""A policy that has grown sure of a costly choice tries no other, however high the Lagrange multiplier."""

FIRST_PACE = 0.1
_KL_OF_A_CLONE = 0.02


def next_pace(pace: float, kl: float) -> float:
    """The actor's share of the learning rate, after an update that moved the policy by `kl`.

    A clone is sure of its actions, so the same change of its weights moves it much further than it would a new policy.
    The KL grows with the square of the rate.
    """
    return min(pace * min(max((_KL_OF_A_CLONE / max(kl, 1e-9)) ** 0.5, 0.3), 1.3), 1.0)


def entropy_coefficient(
    settings: PPOLearning, step: int, totals: tuple[int, int], priced_choices: bool
) -> float | None:
    """The entropy bonus's weight, or None for no term. `totals` are the run's steps as first planned and now.

    `priced_choices` says whether the actions are discrete and a Lagrange multiplier is above 0.
    """
    if schedule := settings.ent_coef_schedule:
        first, now = totals
        ends_with_the_run = schedule[-1][0] == first  # It then follows that end when it moves.
        return value_at(schedule, step * first // now if ends_with_the_run else step)
    if settings.ent_coef:
        return settings.ent_coef
    return _ENTROPY_UNDER_A_LIMIT if priced_choices else None
