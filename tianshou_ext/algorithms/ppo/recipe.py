"""What `recipe="auto"` chooses for PPO. docs/recipes.md gives the reasons."""

from gymnasium import spaces

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.settings.declared import Values


def auto(task: Task) -> Values:
    few_actions = task.action_space is not None and spaces.flatdim(task.action_space) <= 2
    # With an alive bonus, a long horizon makes standing still the first thing to learn, and the policy stays there.
    longest = 0.99 if task.living_pays or task.image_side >= LARGE_IMAGE else 0.995
    values = task.for_any_units() | {
        "gamma": task.affordable_discount(longest),
        "lr": task.by_budget(2e-3, -0.7, 3e-4, 1.2e-3),
        "anneal_lr": True,
        "collect_steps": 512 if task.steps < 100_000 else 1024 if task.steps < 400_000 else 2048,
        "batch_size": 128,
        "recompute_advantage": True,
        "log_std_init": 0.0 if few_actions else -0.5,
        "gae_lambda": "auto" if task.given.get("return_scaling", True) and not task.self_play else 0.95,
        "bound_coef": 0.1,
        "vf_coef": 0.25,
        **task.for_places(),
        **task.for_self_play(),
        **task.reporting(eval_every=10_000, checkpoint_every=50_000),
    }
    if task.image_side and task.guided:  # Behind a convolution, cloning a nearly constant action saturates tanh.
        values |= {"activation": "relu"}
    if task.image_side >= LARGE_IMAGE:  # Schulman et al. 2017
        values |= {"hidden_sizes": (512,), "activation": "relu", "share_layers": True, "lr": 2.5e-4, "epochs": 4}
        values |= {"batch_size": 256, "ent_coef": 0.01, "recompute_advantage": False, "collect_steps": 1024}
    if task.self_play:  # A policy that stops varying its play forgets every other line (Rudolph et al. 2025).
        values |= {"hidden_sizes": (128, 128), "activation": "relu", "lr": 1e-3, "epochs": 4}
        values |= {"batch_size": 256, "recompute_advantage": False}
        shared = {"hidden_sizes": (128,), "share_layers": True, "gae_lambda": 0.8, **falling_entropy(task, 0.1)}
        values |= shared if task.image_side else {"ent_coef": 0.2}  # A small game's policy would soon stop varying.
    if task.is_board:  # Later moves mostly add the opponents' noise, so a quick win is the clearest signal.
        values |= {"gamma": round(1 - 1 / min(max(task.game_moves, 10), 100), 3), "gae_lambda": 0.5}
        values |= {"lr": task.by_budget(3e-3, -0.15, 1e-3, 3e-3), **falling_entropy(task, 0.3)}
    values |= {} if task.image_side else task.on_policy_for_many(values)
    return values | ({"share_layers": False} if task.critic_only else {})


def falling_entropy(task: Task, first: float) -> Values:
    """An entropy bonus that decays to 0, unless it would override the user's `ent_coef` or undo a cloned policy."""
    return {} if "ent_coef" in task.given or task.guided else {"ent_coef_schedule": ((0, first), (task.steps, 0.0))}
