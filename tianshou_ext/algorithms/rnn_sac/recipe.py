"""What `recipe="auto"` chooses for recurrent SAC. docs/recipes.md gives the reasons."""

import math
from typing import cast

from gymnasium import spaces

from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.algorithms.base.settings import Shared
from tianshou_ext.settings.declared import Values


def auto(task: Task) -> Values:
    given = task.given
    box = isinstance(task.action_space, spaces.Box)
    length = given.get("sequence_length", task.whole_episode or (8 if box else 16))
    whole = length >= (task.time_limit or math.inf)
    values = task.for_any_units() | {
        "gamma": task.discount(0.99),
        "sequence_length": length,
        "burn_in": 0 if whole else min(length, 8),
        "stored_state": (task.measured or not whole) and _memory_width(given) <= 128,  # Or the buffer would be huge.
        "batch_size": max(128, 16 * length if length <= 16 else 8 * length),
        "n_step": 3 if box or task.long_horizon else 1,  # Later choices add their noise to a return.
        "hidden_sizes": (128, 128) if box else (128,),
        **task.for_memory(),
        "shared_critic_memory": True,
        "layer_norm": True,
        "lr": 1e-3,
        # A policy over choices never stops trying the others, and a long horizon needs its sums whole.
        "cut_n_step": box or task.guided or not task.long_horizon,
        "anneal_lr": True,
        "tau": 0.02,
        "initial_alpha": None,
        "centered_entropy": given.get("alpha", "auto") == "auto",
        "collect_steps": 16,
        "updates_per_step": task.by_budget(0.15, -1, 1 / 16, 0.5),
        **task.for_self_play(),
        **task.replaying(2000),
        **task.reporting(task.guided, eval_every=10_000, checkpoint_every=20_000),
    }
    if box:
        size = math.prod(cast(spaces.Box, task.action_space).shape)
        values |= {"action_copies": max(1, 16 // size), "target_entropy": -size / 2}
    # Over a long horizon most choices differ by less than the critics' errors, and the actor would copy those too.
    if isinstance(task.action_space, spaces.Discrete) and not (task.guided or task.long_horizon):
        values |= {"match_critics": True}
        if given.get("match_critics", True) and not task.image_side:  # Without it, this rate can freeze a softmax.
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
