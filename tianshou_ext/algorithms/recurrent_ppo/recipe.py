"""What `recipe="auto"` chooses for recurrent PPO. docs/recipes.md gives the reasons."""

from gymnasium import spaces

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.algorithms.ppo import recipe
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.settings.declared import Values

_USUAL_ENVS = 8


def auto(task: Task) -> Values:
    length = task.given.get("sequence_length", task.whole_episode or 16)
    usual = task.collection(0.5)
    one_each = length * task.given.get("num_envs", _USUAL_ENVS)  # A sequence ends where its collection does.
    feed_forward = recipe.auto(task)
    values = feed_forward | {
        "gamma": task.discount(0.99),
        "sequence_length": length,
        "collect_steps": one_each * max(1, round(usual / one_each)),
        "batch_size": max(256, 8 * length, feed_forward["batch_size"]),
        "epochs": min(8192 // usual, 8),
        "recompute_advantage": False,
        **task.for_memory(),
        "lr": task.by_budget(1e-3, -0.6, 3e-4, 2e-3),  # Any faster, and a good policy is lost again and again.
    }
    # Choices are blind guesses until the memory works. A shared one lets the critic teach it, but shakes a Box's mean.
    if isinstance(task.action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        values |= {
            "share_layers": not task.critic_only,
            "hidden_sizes": (128,),
            "activation": "relu",
            "layer_norm": True,
        }
        values |= {"lr": task.by_budget(4e-3, -0.3, 3e-4, 2e-3), **recipe.falling_entropy(task, 0.1)}
    if task.image_side >= LARGE_IMAGE:
        values |= {"encoder_sizes": (512,), "hidden_sizes": (), "rnn_size": 256, "lr": 2.5e-4}
    return values
