"""ez-greedy (Dabney et al. 2021): random actions that repeat, since independent noise mostly cancels itself."""

from collections.abc import Callable

import numpy as np

from tianshou_ext.collect.acting import Decision
from tianshou_ext.tree import Fields

HOLD_CHANCE = 0.05
"""The chance of starting a repeat at a step outside one, while the novelty bonus is at its full strength."""
_DURATIONS = np.arange(1, 101)
_PROBABILITIES = _DURATIONS**-1.5 / (_DURATIONS**-1.5).sum()


def hold(
    decision: Decision,
    state: Fields | None,
    chance: float,
    rng: np.random.Generator,
    random_actions: Callable[[Decision], np.ndarray],
) -> None:
    """Replace some envs' actions by a repeated random one. The repeat is in the state, so it ends with its episode."""
    count = len(decision.act)
    state = state or {}
    left = np.array(state.get("held_for", np.zeros(count, int)))
    held = state.get("held", decision.act)
    starts = (left == 0) & (rng.random(count) < chance)
    if starts.any():
        held = held.copy()
        held[starts] = random_actions(decision)[starts]
        left[starts] = rng.choice(_DURATIONS, starts.sum(), p=_PROBABILITIES)
    decision.act = decision.act.copy()
    decision.act[left > 0] = held[left > 0]
    decision.state |= {"held": decision.act.copy(), "held_for": np.maximum(left - 1, 0)}
