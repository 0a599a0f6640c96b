"""What the fast collector needs from a policy: acting on plain arrays."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from tianshou.algorithm.algorithm_base import Policy

from tianshou_ext.tree import Fields, Tree


@dataclass(slots=True)
class Decision:
    """One step of a policy for a batch of envs."""

    act: np.ndarray
    """In the policy's scale, before exploration."""
    inputs: Fields
    """What the networks were given."""
    outputs: Fields
    state: Fields
    """For the next step. An env's rows are zeroed when its episode ends."""
    record: Fields
    """For the buffer's `policy` column."""


class ArrayPolicy(Policy, ABC):
    mask_size: int
    """The length of an action mask, or 0 if the actions cannot be masked."""
    info_keys: tuple[str, ...] = ()
    """Entries of `info`, besides the mask, that the algorithm reads from the buffer."""
    mode_matters: bool
    """Whether the networks may behave differently after `eval()`."""

    @property
    def device_for_tensors(self) -> torch.device | None:
        """Where it now has `action_noise` and `act_on_tensors`. None if acting needs the host."""
        return None

    def action_noise(self, count: int) -> np.ndarray:
        raise NotImplementedError

    def act_on_tensors(self, obs: Tree, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The actions of a training step, in the policy's scale and in the env's."""
        raise NotImplementedError

    @abstractmethod
    def decide(
        self,
        obs: Tree,
        mask: np.ndarray | None,
        state: Fields | None,
        rival: np.random.Generator | None = None,
        act: np.ndarray | None = None,
    ) -> Decision:
        """`mask` is the one from `info`. A mask inside `obs` is found there.

        As a `rival` in self-play, it samples from that generator and learns nothing from what it sees. `act` is what
        `act_on_tensors` has chosen already.
        """

    @abstractmethod
    def explore(self, decision: Decision) -> np.ndarray:
        """The decision's actions with exploration added."""

    @abstractmethod
    def random_actions(self, decision: Decision) -> np.ndarray:
        """Uniform legal actions, for the warm-up."""
