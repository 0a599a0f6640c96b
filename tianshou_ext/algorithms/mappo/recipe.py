"""What `recipe="auto"` chooses for MAPPO. docs/recipes.md gives the reasons."""

import math

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.algorithms.ppo.recipe import falling_entropy
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.settings.declared import Values

_COLLECTION_BYTES = 2e8
_BATCH_BYTES = 2e7


def auto(task: Task) -> Values:
    agents = getattr(task.action_space, "agents", [])
    only_choices = bool(agents) and not any(agent.box_size for agent in agents)
    row = max(1, sum(math.prod(part.shape) * part.dtype.itemsize for part in task.observed))
    values = task.for_any_units() | {
        "gamma": task.discount(0.99),
        "hidden_sizes": (128, 128, 128),
        "activation": "relu",
        # A team's advantages hold every agent's noise, and at the usual rate that undoes a cloned policy.
        "lr": 3e-4 if task.guided else task.by_budget(2e-3, -0.3, 3e-4, 2e-3),
        "anneal_lr": True,
        "collect_steps": max(8, min(task.collection(), 1024, int(_COLLECTION_BYTES / row))),
        "batch_size": max(2, min(768 // max(len(agents), 1), 256, int(_BATCH_BYTES / row))),
        "epochs": 8,
        "recompute_advantage": True,
        "log_std_init": -0.5,
        # The rewards to come hold every teammate's exploring. A low lambda needs a critic that keeps up.
        "gae_lambda": 0.5,
        "bound_coef": 0.1,
        "vf_coef": 0.25,
        # Agents that settle early never try another way to share the work. So large a bonus would widen a Box's noise.
        **(falling_entropy(task, 0.1) if only_choices else {}),
        **task.reporting(eval_every=10_000, checkpoint_every=50_000),
    }
    if task.image_side >= LARGE_IMAGE:
        return values | {
            "hidden_sizes": (256,),
            "lr": 2.5e-4,
            "epochs": 2,
            "recompute_advantage": False,
            "gae_lambda": 0.95,
        }
    return values | task.on_policy_for_many(values, max(len(agents), 1))
