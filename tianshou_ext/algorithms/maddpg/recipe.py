"""What `recipe="auto"` chooses for MADDPG. docs/recipes.md gives the reasons."""

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.settings.declared import Values


def auto(task: Task) -> Values:
    values = task.for_any_units() | {
        "gamma": task.discount(0.99, lowest=0.9),
        "n_step": 3,
        "share_parameters": True,
        "hidden_sizes": (128, 128),
        "lr": 3e-3,
        "cut_n_step": task.guided,  # Any one agent's exploring would cut the whole team's return.
        "anneal_lr": True,
        "tau": 0.02,
        "batch_size": 256,
        "collect_steps": 25,
        "updates_per_step": task.by_budget(0.08, -0.5, 0.02, 0.25),
        **task.replaying(2000),
        **task.reporting(eval_every=10_000, checkpoint_every=50_000),
    }
    return values | task.off_policy_for_many(values, 4)
