"""The models of the logs as a batched env."""

from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from tianshou_ext.logs.behaviour import Behaviour
from tianshou_ext.logs.dynamics import MEMBERS, Dynamics
from tianshou_ext.logs.record import Logs
from tianshou_ext.spaces.by_column import Labelled
from tianshou_ext.tree import Info

Row = dict[str, Tensor]


def by_column(space: spaces.Dict, values: Tensor) -> Row:
    pairs = zip(space.items(), values.T.clone(memory_format=torch.contiguous_format), strict=True)
    return {name: own.long() if isinstance(part, Labelled) else own for (name, part), own in pairs}


def side_by_side(space: spaces.Dict, row: Row) -> Tensor:
    return torch.stack([row[name].double() for name in space], 1)


class LearntSimulator:
    """An episode begins as a logged one did, and follows one member of the ensemble.

    The reward is lowered wherever the logs do not show what happens, as in MOPO (Yu et al. 2020). After a step,
    `earned` has the reward without that and the costs, and `action_departure` how unlike the logs the actions were.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, logs: Logs, dynamics: Dynamics, behaviour: Behaviour, num_envs: int) -> None:
        self.num_envs = num_envs
        self.single_observation_space = logs.observation_space
        self.single_action_space = logs.action_space
        self.max_episode_length = logs.episode_length
        self.member = torch.arange(num_envs) % MEMBERS
        self._dynamics = dynamics
        self._behaviour = behaviour
        self._cost_names = logs.cost_names
        self._starts = torch.tensor(logs.observations[logs.step == logs.step.min()])
        self.penalty = float(np.std(logs.rewards))
        self._generator = torch.Generator()
        self.reset(seed=0)

    def _drawn(self) -> Tensor:
        return self._starts[torch.randint(len(self._starts), (self.num_envs,), generator=self._generator)]

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Row, Info]:
        if seed is not None:
            self._generator.manual_seed(seed)
        self._obs = self._drawn()
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        return by_column(self.single_observation_space, self._obs), {}

    @torch.no_grad()
    def step(self, action: Row) -> tuple[Row, Tensor, Tensor, Tensor, Info]:
        act = side_by_side(self.single_action_space, action)
        prediction = self._dynamics(self._obs, act, self.member, self._generator)
        self.earned = prediction.earned
        self.action_departure = self._behaviour.departure(self._obs, act)
        departure = prediction.departure + self.action_departure
        reward = prediction.earned[:, 0] - prediction.reward_spread - self.penalty * departure
        self.episode_length_buf += 1
        terminated = torch.rand(self.num_envs, generator=self._generator) < prediction.end_chance
        truncated = self.episode_length_buf >= self.max_episode_length
        info: Info = dict(zip(self._cost_names, prediction.earned[:, 1:].T, strict=True))
        info["final_obs"] = by_column(self.single_observation_space, prediction.obs)
        done = terminated | truncated
        self._obs = self._drawn().where(done[:, None], prediction.obs)
        self.episode_length_buf *= ~done
        return by_column(self.single_observation_space, self._obs), reward, terminated, truncated, info
