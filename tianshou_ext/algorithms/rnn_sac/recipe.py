"""What `recipe="auto"` chooses for recurrent SAC. docs/recipes.md gives the reasons."""

import math

from gymnasium import spaces

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.algorithms.base.settings import Shared
from tianshou_ext.settings.declared import Values


def auto(task: Task) -> Values:
    given = task.given
    own: Values
    if isinstance(task.action_space, spaces.Box):
        size = task.action_values
        usual_length = 8
        own = {"hidden_sizes": (128, 128), "n_step": 3, "cut_n_step": True}
        own |= {"action_copies": max(1, 16 // size), "target_entropy": -size / 2}
    else:  # A policy over choices never stops trying the others, which would cut nearly every sum.
        usual_length = 16
        own = {"hidden_sizes": (128,), "n_step": task.n_step, "cut_n_step": task.guided}
    length = given.get("sequence_length", task.whole_episode or usual_length)
    whole = length >= (task.time_limit or math.inf)
    values = task.for_one_agent() | {
        "gamma": task.discount(0.99),
        "sequence_length": length,
        "burn_in": 0 if whole else min(length, 8),
        "stored_state": (task.measured or not whole) and _memory_width(given) <= 128,  # Or the buffer would be huge.
        "batch_size": max(128, min(16 * length, 256), 8 * length),
        **own,
        **task.for_memory(),
        "shared_critic_memory": True,
        "layer_norm": True,
        "lr": 1e-3,
        "anneal_lr": True,
        "tau": 0.02,
        "initial_alpha": None,
        "centered_entropy": given.get("alpha", "auto") == "auto",
        "collect_steps": 16,
        "updates_per_step": task.by_budget(0.15, -1, 1 / 16, 0.5),
        **task.for_self_play(),
        **task.replaying(2000),
        **task.reporting(eval_every=10_000, checkpoint_every=20_000),
    }
    # Over a long horizon most choices differ by less than the critics' errors, and the actor would copy those too.
    matches = isinstance(task.action_space, spaces.Discrete) and not (task.guided or task.long_horizon)
    values |= {"match_critics": matches}
    if matches and given.get("match_critics", True) and not task.image_side:  # Otherwise this rate freezes a softmax.
        values |= {"lr": task.by_budget(3.7e-3, -0.3, 1e-3, 3e-3)}
    values |= task.off_policy_for_many(values, 2)
    room = given.get("buffer_size", math.inf) / given.get("num_envs", 1)
    needed = given.get("burn_in", values["burn_in"]) + length + given.get("n_step", values["n_step"])
    if needed > room:  # A small buffer must still hold a sequence.
        values = {name: value for name, value in values.items() if name not in ("sequence_length", "burn_in", "n_step")}
    return values


def _memory_width(given: Values) -> int:
    size = given.get("rnn_size", Shared.rnn_size)
    layers = given.get("rnn_layers", Shared.rnn_layers)
    return max(size * layers, (given.get("critic_rnn_size") or size) * (given.get("critic_rnn_layers") or layers))
