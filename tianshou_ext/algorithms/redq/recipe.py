"""What `recipe="auto"` chooses for REDQ. docs/recipes.md gives the reasons."""

import math

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.settings.declared import Values

_FEW_FIELDS = 8
"""Among so few, a critic does not lose sight of the action, and copies of it only add noise."""
_FEW_ACTIONS = 3
"""With more action values, there is more to learn from each step."""
_AFFORDS_OPTIMISM = 50_000
"""A high temperature takes about 10,000 steps to fall."""


def auto(task: Task) -> Values:
    given = task.given
    actions = task.action_values
    observed = sum(math.prod(part.shape) for part in task.observed)
    updates = given.get("updates_per_step", task.by_budget(1 if actions <= _FEW_ACTIONS else 2, -0.3, 1, 3))
    explores_long = task.long_horizon and task.steps >= _AFFORDS_OPTIMISM
    from_nothing = given.get("start_from") is None and not task.guided
    values = task.for_any_units() | {
        "gamma": task.discount(0.99),
        "n_step": 3 if task.long_horizon else 1,  # A long horizon takes many single steps to cross.
        "ensemble_size": max(2, given.get("subset_size", 2)),
        "hidden_sizes": (128, 128),
        "critic_hidden_sizes": None if "hidden_sizes" in given else (128, 128, 128),
        "layer_norm": True,
        "actor_layer_norm": True,
        "unit_weights": True,
        "lr": 1e-3,
        "cut_n_step": True,
        "anneal_lr": True,
        "tau": 0.01,
        "initial_alpha": None,
        "optimism": explores_long and from_nothing and "target_mode" not in given,
        # The usual entropy would force a cloned policy off a bound at which the expert saturates.
        "target_entropy": -actions / 2 - (2 if task.guided else 0),
        "centered_entropy": given.get("alpha", "auto") == "auto",
        "action_copies": min(max(observed // max(actions, 1), 1), 16) if observed > _FEW_FIELDS else 1,
        "batch_size": 128,
        "collect_steps": 2,
        "updates_per_step": updates,
        "actor_delay": max(2, round(updates)),
        **task.for_goals(),
        **task.for_self_play(),
        **task.replaying(2000),
        **task.reporting(task.guided, eval_every=1000, checkpoint_every=2000),
    }
    return values | task.off_policy_for_many(values, 8)
