"""What is kept of an episode under way, and bringing an env back to that point by replaying it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from tianshou.env import BaseVectorEnv

from tianshou_ext.collect.stepping import Starts, Stepper
from tianshou_ext.envs.copies import count_extra_steps
from tianshou_ext.envs.generators import States
from tianshou_ext.settings.declared import Values
from tianshou_ext.tree import Raw

MOST_ACTIONS = 100_000
"""Kept per episode. A longer episode cannot be replayed."""


@dataclass
class Journal:
    number: int = -1
    """Of the episode, in its env."""
    total: float = 0.0
    length: int = 0
    actions: list[np.ndarray] = field(default_factory=list)
    generators: States | None = None
    """The env's, from just before the episode began. None if it began with a seed."""
    changes: list[tuple[int, str, Raw, Raw]] = field(default_factory=list)
    """Attributes of the env that were set on the way: (after how many steps, name, old value, new value)."""


def replay_episode(
    journal: Journal,
    stepper: Stepper,
    envs: BaseVectorEnv,
    env: int,
    seeding: Values,
    to_env: Callable[[np.ndarray], np.ndarray],
    before_step: Callable[[int], None],
) -> Starts | None:
    """The observation and the info that the env arrives at. None if it ended, failed or paid otherwise on the way."""
    if stepper.lockstep or journal.length != len(journal.actions):
        return None
    pending = list(journal.changes)
    total = 0.0

    def change_until(step: int) -> None:
        while pending and pending[0][0] <= step:
            _, key, _, new = pending.pop(0)
            envs.workers[env].set_env_attr(key, copy.deepcopy(new))

    try:
        for _, key, old, _ in reversed(pending):
            envs.workers[env].set_env_attr(key, copy.deepcopy(old))
        with stepper.replaying(env, seeding, journal.generators) as (obs, infos):
            for step, act in enumerate(journal.actions):
                change_until(step)
                before_step(step)
                count_extra_steps(1)
                obs, reward, terminated, truncated, infos = stepper.step([env], to_env(act[None]))
                total += reward.item()
                if terminated[0] or truncated[0]:
                    return None
    except Exception:  # In another episode, the same action may be illegal.
        return None
    finally:
        change_until(journal.length)
    return (obs, infos) if total == journal.total else None
