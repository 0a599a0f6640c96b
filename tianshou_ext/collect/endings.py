"""Rows that are stored as an episode's last, with no value after them, though the env did not terminate."""

import numpy as np

from tianshou_ext.spaces.joint import ABSENT
from tianshou_ext.tree import Fields


def ended_for_good(rows: Fields, ends: np.ndarray, team: bool) -> Fields:
    """The columns that change where no value may follow these rows. A team's agents each have their own end."""
    changed = {"terminated": rows["terminated"] | ends, "done": rows["done"] | ends}
    if team:
        status = np.where(ends[:, None], np.int8(ABSENT), rows["obs_next"]["status"])
        changed["obs_next"] = rows["obs_next"] | {"status": status}
    return changed


def spends_a_budget(before: np.ndarray, now: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """[env, limit] -> [env]: whether an episode's sum has just passed its budget, or a further multiple of it.

    The env's episode goes on with a fresh budget, so no env is reset early. A budget below 0 is never spent.
    """
    spent_before, spent = (np.ceil(own / np.where(budgets > 0, budgets, 1) - 1e-9).clip(1) for own in (before, now))
    return np.where(budgets > 0, spent > spent_before, (now > before) & (budgets == 0)).any(1)
