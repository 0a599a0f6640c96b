"""What `recipe="auto"` chooses for DQN. docs/recipes.md gives the reasons."""

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.settings.declared import Values


def auto(task: Task) -> Values:
    large_images = task.image_side >= LARGE_IMAGE
    values = task.for_any_units() | {
        "gamma": task.discount(0.995),
        "n_step": 3 if task.image_side else 5,
        "huber_loss_delta": None,
        "hidden_sizes": (512,) if large_images else (128,) if task.image_side else (128, 128),
        "dueling": True,
        "layer_norm": True,
        "lr": 2.5e-4 if large_images else 1e-3,
        "cut_n_step": True,
        "anneal_lr": True,
        "batch_size": 64 if task.image_side else 128,
        "collect_steps": 16,
        "updates_per_step": task.by_budget(0.25, -0.6, 1 / 16, 0.5),
        "target_update_freq": 100 if task.image_side else 50,  # Convolutions take longer to fit a target.
        "eps_steps": task.steps // 10,
        "eps_end": 0.02,
        **({"eps_start": 0.3} if task.guided else {}),
        **task.for_goals(),
        **task.for_places(),
        **task.for_self_play(),
        **task.replaying(1000),
        **task.reporting(task.guided, eval_every=10_000, checkpoint_every=50_000),
    }
    return values | task.off_policy_for_many(values, 4)
