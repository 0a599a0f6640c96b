"""What `recipe="auto"` chooses for REDQ. docs/recipes.md gives the reasons."""

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.settings.declared import Values

_FEW_FIELDS = 8
"""Among so few, a critic does not lose sight of the action, and copies of it only add noise."""


def auto(task: Task) -> Values:
    given = task.given
    actions = task.action_values
    # With more action values, there is more to learn from each step.
    updates = given.get("updates_per_step", task.by_budget(min(max(actions / 3, 1), 2), -0.3, 1, 3))
    values = task.for_one_agent() | {
        "gamma": task.discount(0.99),
        "n_step": task.n_step,
        "ensemble_size": max(2, given.get("subset_size", 2)),
        "hidden_sizes": (128, 128),
        "critic_hidden_sizes": given.get("hidden_sizes", (128, 128, 128)),
        "layer_norm": True,
        "actor_layer_norm": True,
        "unit_weights": True,
        "lr": 1e-3,
        "cut_n_step": True,
        "anneal_lr": True,
        "tau": 0.01,
        "initial_alpha": None,
        # The usual entropy would force a cloned policy off a bound at which the expert saturates.
        "target_entropy": -actions / 2 - (2 if task.guided else 0),
        "centered_entropy": given.get("alpha", "auto") == "auto",
        "action_copies": min(max(task.fields // max(actions, 1), 1), 16) if task.fields > _FEW_FIELDS else 1,
        "batch_size": 128,
        "collect_steps": 2,
        "updates_per_step": updates,
        "actor_delay": max(2, round(updates)),
        **task.for_goals(),
        **task.for_self_play(),
        **task.replaying(2000),
        **task.reporting(eval_every=1000, checkpoint_every=2000),
    }
    return values | task.off_policy_for_many(values, 8)
