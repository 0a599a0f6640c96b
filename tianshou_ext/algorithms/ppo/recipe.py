"""What `recipe="auto"` chooses for PPO. docs/recipes.md gives the reasons."""

import math

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.settings.declared import Values


def auto(task: Task) -> Values:
    values = task.for_one_agent() | {
        # A limit is on the whole episode. Under a shorter horizon, an agent spends it on a sprint and falls.
        "gamma": task.affordable_discount(0.993 if task.given.get("limits") else 0.99),
        "hidden_sizes": (64, 64),
        "lr": task.by_budget(2e-3, -0.7, 3e-4, 1.2e-3),
        "anneal_lr": True,
        "collect_steps": task.collection(),
        "batch_size": 128,
        "recompute_advantage": True,
        # The noise of all the action's values adds up.
        "log_std_init": round(math.log(1 / max(task.action_values, 1)) / 4, 2),
        "gae_lambda": "auto" if task.given.get("return_scaling", True) else 0.95,
        "bound_coef": 0.1,
        "vf_coef": 0.25,
        **task.for_places(),
        **task.for_self_play(),
        **task.reporting(eval_every=10_000, checkpoint_every=50_000),
    }
    if task.self_play:
        # A policy that stops varying its play forgets every other line (Rudolph et al. 2025). Later moves mostly add
        # the opponents' noise, so a quick win is the clearest signal.
        values |= {"hidden_sizes": (128, 128), "activation": "relu", "lr": task.by_budget(3e-3, -0.15, 1e-3, 3e-3)}
        values |= {"epochs": 4, "batch_size": 256, "recompute_advantage": False, **falling_entropy(task, 0.3)}
        values |= {"gamma": round(1 - 1 / min(max(task.game_moves, 10), 100), 3), "gae_lambda": 0.5}
    if not task.image_side:
        return values | task.on_policy_for_many(values)
    # Behind a convolution, a nearly constant action saturates tanh. A board's filters are too costly to have twice.
    values |= {"activation": "relu", "share_layers": task.self_play and not task.critic_only}
    if task.image_side >= LARGE_IMAGE:  # Schulman et al. 2017
        values |= {"hidden_sizes": (512,), "share_layers": not task.critic_only, "lr": 2.5e-4, "epochs": 4}
        values |= {"batch_size": 256, "ent_coef": 0.01, "recompute_advantage": False, "collect_steps": 1024}
    elif task.self_play:
        values |= {"hidden_sizes": (128,)}
    return values


def falling_entropy(task: Task, first: float) -> Values:
    """An entropy bonus that decays to 0, unless it would override the user's `ent_coef` or undo a cloned policy."""
    return {} if "ent_coef" in task.given or task.guided else {"ent_coef_schedule": ((0, first), (task.steps, 0.0))}
