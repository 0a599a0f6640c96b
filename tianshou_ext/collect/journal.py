"""What is kept of an episode under way, and bringing an env back to that point by replaying it."""

import collections
import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tianshou.env import BaseVectorEnv

from tianshou_ext.collect.stepping import Starts, Stepper
from tianshou_ext.envs.copies import count_extra_steps
from tianshou_ext.envs.generators import States
from tianshou_ext.settings.declared import Values
from tianshou_ext.tree import Raw, State

MOST_ACTIONS = 100_000
"""Kept per episode. A longer episode cannot be replayed."""


@dataclass
class Journal:
    """Of one episode."""

    number: int = -1
    """Of the episode, in its env."""
    total: float = 0.0
    length: int = 0
    actions: list[np.ndarray] = field(default_factory=list)
    generators: States | None = None
    """The env's, from just before the episode began. None if it began with a seed."""
    changes: list[tuple[int, str, Raw, Raw]] = field(default_factory=list)
    """Attributes of the env that were set on the way: (after how many steps, name, old value, new value)."""


class Journals:
    """Of the episodes under way in all envs, as arrays."""

    def __init__(self, count: int) -> None:
        self.numbers = np.full(count, -1)
        self.totals = np.zeros(count)
        self.steps = 0
        self.began = np.zeros(count, int)
        """An episode's length is `steps` less this."""
        self.generators: dict[int, States | None] = {}
        self.changes: dict[int, list[tuple[int, str, Raw, Raw]]] = {}
        self.actions = collections.deque[np.ndarray](maxlen=MOST_ACTIONS)
        """Those of all envs, at each of the latest steps that all of them took."""

    def begin(self, envs: Sequence[int]) -> None:
        index = np.array(envs)
        self.numbers[index] += 1
        self.totals[index] = 0
        self.began[index] = self.steps
        for kept in (self.generators, self.changes):
            for env in kept.keys() & envs:
                del kept[env]
        for _ in range(len(self.actions) - (self.steps - self.began.min())):
            self.actions.popleft()

    def length(self, env: int) -> int:
        return self.steps - int(self.began[env])

    def __getitem__(self, env: int) -> Journal:
        length = self.length(env)
        actions = [act[env] for act in itertools.islice(self.actions, max(len(self.actions) - length, 0), None)]
        own = self.generators.get(env), self.changes.get(env, [])
        return Journal(int(self.numbers[env]), float(self.totals[env]), length, actions, *own)

    def saved(self) -> list[State]:
        journals = map(self.__getitem__, range(len(self.numbers)))
        return [
            vars(journal) | {"actions": np.array(journal.actions) if journal.actions else []} for journal in journals
        ]

    @classmethod
    def loaded(cls, saved: Sequence[State]) -> "Journals":
        own = cls(len(saved))
        own.numbers = np.array([journal["number"] for journal in saved])
        own.totals = np.array([journal["total"] for journal in saved], float)
        own.began = -np.array([journal["length"] for journal in saved])
        own.generators = {env: journal.get("generators") for env, journal in enumerate(saved)}
        own.changes = {env: journal.get("changes", []) for env, journal in enumerate(saved)}
        longest = np.asarray(max((journal["actions"] for journal in saved), key=len))
        actions = np.zeros((len(longest), len(saved), *longest.shape[1:]), longest.dtype)
        for env, journal in enumerate(saved):
            if count := len(journal["actions"]):
                actions[-count:, env] = journal["actions"]
        own.actions.extend(actions)
        return own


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
