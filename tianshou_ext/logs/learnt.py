"""All that a run learns from its logs before it trains. It stands in for the function that makes an env."""

import copy
import re
import weakref

import numpy as np
import torch
from torch import nn

from tianshou_ext.engine.process import flushed_denormals, torch_threads
from tianshou_ext.engine.seeding import seeded_init
from tianshou_ext.errors import UsageError
from tianshou_ext.logs.behaviour import Behaviour
from tianshou_ext.logs.dynamics import Dynamics
from tianshou_ext.logs.record import Logs
from tianshou_ext.logs.simulator import LearntSimulator
from tianshou_ext.settings.references import SelfNamed
from tianshou_ext.tree import State

NAME = "logs"
FEWEST_EPISODES = 20
_HELD_OUT_SHARE = 0.3
_USUAL_COPIES = 256
_MOST_COPIED_ROWS = 50_000
LEAST_VARIATION = 0.12
"""The share of rows whose action is not the likeliest. A fixed rule reaches less, by the errors of its model."""


class LearntEnv(SelfNamed):
    """Training has most of the episodes, and `dynamics`. The rest, and `second_dynamics`, serve only the estimate.

    The split and the fit follow from the logs alone. So runs on the same logs share them, and no seed is luckier.
    """

    __name__ = NAME

    def __init__(self, logs: Logs, weights: State | None = None) -> None:
        episodes = np.unique(logs.episode[logs.goes_on])
        if len(episodes) < FEWEST_EPISODES:
            raise UsageError(
                f"Learning from logs alone takes {FEWEST_EPISODES} episodes, and these have {len(episodes)}. Log more, "
                "or cut them into shorter ones with the episode_length of read_logs."
            )
        rng = np.random.default_rng(0)
        held_out, kept = np.split(rng.permutation(episodes), [round(_HELD_OUT_SHARE * len(episodes))])
        self.logs = logs
        self.training = logs.of_episodes(kept)
        self.held_out = logs.of_episodes(held_out)
        self.copies = _USUAL_COPIES
        with seeded_init(0):
            self.behaviour = Behaviour(self.training)
            self.dynamics = Dynamics(self.training)
            self.second_dynamics = Dynamics(self.held_out)
        self.models = nn.ModuleList([self.behaviour, self.dynamics, self.second_dynamics])
        with torch.no_grad(), torch_threads(1), flushed_denormals():
            if weights is None:
                self.behaviour.fit(self.training, rng)
                self.dynamics.fit(self.training, rng)
                self.second_dynamics.fit(self.held_out, rng)
            else:
                self.models.load_state_dict(weights)
            self.variation = self.behaviour.variation(at_most(self.held_out, _MOST_COPIED_ROWS))

    @property
    def reference(self) -> str:
        return f"{NAME} {self.logs.fingerprint}"

    @property
    def varies(self) -> bool:
        """Whether the logs show what another action would have done."""
        return bool(self.variation.max() >= LEAST_VARIATION)

    @property
    def demonstrations(self) -> Logs:
        return at_most(self.training if self.varies else self.logs, _MOST_COPIED_ROWS)

    def with_copies(self, copies: int) -> "LearntEnv":
        other = copy.copy(self)
        other.copies = copies
        return other

    def __call__(self) -> LearntSimulator:
        return LearntSimulator(self.training, self.dynamics, self.behaviour, self.copies)


def at_most(logs: Logs, rows: int) -> Logs:
    """About so many, in whole episodes from all over the logs."""
    return logs.of_episodes(np.unique(logs.episode)[:: -(-len(logs) // rows)])


_learnt = weakref.WeakKeyDictionary[Logs, State]()


def learnt_from(logs: Logs) -> LearntEnv:
    env = LearntEnv(logs, _learnt.get(logs))
    _learnt[logs] = env.models.state_dict()
    return env


def names_logs(env: object) -> bool:
    """Whether this is the `reference` of a `LearntEnv`."""
    return isinstance(env, str) and re.fullmatch(rf"{NAME} [0-9a-f]{{8}}", env) is not None
