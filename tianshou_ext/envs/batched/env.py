"""A simulator as a Gymnasium vector env. Several such envs may take turns on one simulator."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from tianshou_ext.envs.batched.arrays import first_tensor, rows_of
from tianshou_ext.envs.batched.simulator import Simulator, attribute, first_observations
from tianshou_ext.envs.batched.vmas import VMASTeams, is_vmas
from tianshou_ext.tree import Info, Raw


def simulator_of(made: object) -> Simulator | None:
    """None unless it holds several copies and gives tensors, which takes a reset to find out."""
    if is_vmas(made):
        return VMASTeams(made)
    gives_numpy = isinstance(made, SyncVectorEnv | AsyncVectorEnv) or hasattr(made, "async_reset")
    can_start = hasattr(made, "reset") or hasattr(made, "get_observations")
    if gives_numpy or not can_start or not isinstance(attribute(made, "num_envs"), int | np.integer):
        return None
    first = first_observations(made)
    if (example := first_tensor(first[0])) is None:
        return None
    is_single = isinstance(made, gym.Env) and example.shape[:1] != (attribute(made, "num_envs"),)
    return None if is_single else Simulator(made, first)


class BatchedEnv(VectorEnv):
    """With `most`, it shows only so many copies, for an evaluation. The others act as one of those does.

    They are spread evenly, since a simulator may hand out terrains or tasks by a copy's index.
    """

    def __init__(self, simulator: Simulator, most: int | None = None, owns: bool = True) -> None:
        """Unless it `owns` the simulator, closing it leaves that open."""
        self.simulator = simulator
        self.evaluates = most is not None
        self.owns = owns
        total = simulator.count
        self.num_envs = total if most is None or simulator.has_masks else min(most, total)
        self.rows = np.arange(self.num_envs) * total // self.num_envs
        self._nearest = self.rows.searchsorted(np.arange(total), side="right") - 1
        self.single_observation_space = simulator.observation_space
        self.single_action_space = simulator.action_space
        self.max_episode_steps = simulator.time_limit
        self.metadata = {"autoreset_mode": simulator.mode}

    @property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        """Only made when it is asked for, since a batch of image spaces takes gigabytes."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def action_space(self) -> gym.Space:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def was_borrowed(self) -> bool:
        """Whether another has used the simulator since this one's episodes began."""
        return self.simulator.user is not self

    def shown(self, value: Raw) -> Raw:
        """Its rows of what the simulator gave."""
        return value if self.num_envs == self.simulator.count else rows_of(value, self.rows, self.simulator.count)

    def _for_all(self, value: Raw) -> Raw:
        return value if self.num_envs == self.simulator.count else rows_of(value, self._nearest, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        self.simulator.user = self
        for key, (first, for_training) in self.simulator.changes.items():
            setattr(self.simulator.core, key, copy.deepcopy(first) if self.evaluates else for_training)
        return self.shown(self.simulator.reset(seed, options and self._for_all(options)))

    def step(self, actions: Raw) -> Any:
        return self.shown(tuple(self.simulator.step(self._for_all(actions))))

    def render(self) -> Any:
        frame = self.simulator.render()
        return None if frame is None else frame if np.ndim(frame) == 4 else [frame]

    def close_extras(self, **kwargs: Any) -> None:
        if self.owns:
            self.simulator.close()


def batched_in(env: object) -> BatchedEnv | None:
    """The one inside any vector wrappers."""
    return core if isinstance(core := getattr(env, "unwrapped", None), BatchedEnv) else None
