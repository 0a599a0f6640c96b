"""What `recipe="auto"` chooses for DQN. docs/recipes.md gives the reasons."""

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.settings.declared import Values


def auto(task: Task) -> Values:
    values = task.for_one_agent() | {
        "gamma": task.discount(0.995),
        "n_step": 5,
        "huber_loss_delta": None,
        "hidden_sizes": (128, 128),
        "dueling": True,
        "layer_norm": True,
        "lr": 1e-3,
        "cut_n_step": True,
        "anneal_lr": True,
        "batch_size": 128,
        "collect_steps": 16,
        "updates_per_step": task.by_budget(0.25, -0.6, 1 / 16, 0.5),
        "target_update_freq": 50,
        "eps_steps": task.steps // 10,
        "eps_end": 0.02,
        **task.for_goals(),
        **task.for_places(),
        **task.for_self_play(),
        **task.replaying(1000),
        **task.reporting(eval_every=10_000, checkpoint_every=50_000),
    }
    if task.guided:
        values |= {"eps_start": 0.3}
    if task.image_side:  # Convolutions cost more, and take longer to fit a target.
        values |= {"n_step": 3, "hidden_sizes": (128,), "batch_size": 64, "target_update_freq": 100}
    if task.image_side >= LARGE_IMAGE:
        values |= {"hidden_sizes": (512,), "lr": 2.5e-4}
    return values | task.off_policy_for_many(values, 4)
