"""Random actions that last (Dabney et al. 2021). Noise that is drawn anew at each step mostly cancels itself."""

from collections.abc import Callable

import numpy as np

from tianshou_ext.collect.acting import Decision
from tianshou_ext.tree import Fields

HOLD_CHANCE = 0.05
"""At each free step, while the bonus for novelty is at its full strength."""
_STEPS = np.arange(1, 101)
_SHARES = _STEPS**-1.5 / (_STEPS**-1.5).sum()


def hold(
    decision: Decision,
    state: Fields | None,
    chance: float,
    rng: np.random.Generator,
    random_actions: Callable[[Decision], np.ndarray],
) -> None:
    """Replace some envs' actions. A hold is kept in the state, so it ends with its episode."""
    count = len(decision.act)
    state = state or {}
    left = np.array(state.get("held_for", np.zeros(count, int)))
    held = state.get("held", decision.act)
    if (starts := (left == 0) & (rng.random(count) < chance)).any():
        held = held.copy()
        held[starts] = random_actions(decision)[starts]
        left[starts] = rng.choice(_STEPS, starts.sum(), p=_SHARES)
    decision.act = decision.act.copy()
    decision.act[left > 0] = held[left > 0]
    decision.state |= {"held": decision.act.copy(), "held_for": np.maximum(left - 1, 0)}
