"""What changes during a run of PPO: the weights of its loss terms, and the pace of a cloned actor."""

from tianshou_ext.algorithms.ppo.settings import PPOLearning
from tianshou_ext.settings.declared import value_at

_ENTROPY_UNDER_A_LIMIT = 0.05
"""A policy that has grown sure of a costly choice tries no other, however high the Lagrange multiplier."""

_FIRST_PACE = 0.1
_KL_OF_A_CLONE = 0.02
_FEW_COLLECTIONS = 60


def first_pace(collections: float) -> tuple[float, float]:
    """A cloned actor's share of the learning rate, and the KL that each of so many updates may have.

    A clone is sure of its actions, so the same change of its weights moves it much further than it would a new policy.
    With few updates, each must go further, or the run could not leave a poor expert.
    """
    haste = max(_FEW_COLLECTIONS / max(collections, 1), 1.0)
    return min(_FIRST_PACE * haste, 1.0), _KL_OF_A_CLONE * haste**2


def next_pace(pace: float, target: float, kl: float) -> float:
    """After an update that moved the policy by `kl`, which grows with the square of the rate."""
    return min(pace * min(max((target / max(kl, 1e-9)) ** 0.5, 0.3), 1.3), 1.0)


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
