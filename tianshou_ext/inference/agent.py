"""A trained policy that takes raw observations and gives env actions."""

import os
from collections.abc import Hashable, Mapping

import numpy as np
from gymnasium import spaces
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.engine import seeding
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.spaces.joint import ACTING
from tianshou_ext.spaces.masks import info_masks
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.store.policy_file import SavedPolicy
from tianshou_ext.tree import Raw, Tree, named_leaves


class Agent:
    """Plays one episode at a time. Made by `load`."""

    def __init__(self, saved: SavedPolicy) -> None:
        self.policy = saved.policy
        self._interface, self._needs_info = saved.interface, saved.needs_info
        self._previous = saved.interface.previous()
        self._joint = saved.interface.joint() if saved.interface.agents else None
        self._stack = stacker(saved.interface.policy_spaces()[0])
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Forget the episode so far. `seed` makes sampled actions repeatable."""
        self._state: dict[str, Tree] | None = None
        self._action: Raw = None
        if seed is not None:
            self.policy.seed(seeding.resolve_seed(seed))

    def act(
        self,
        obs: Raw,
        reward: Raw = None,
        info: Mapping[Raw, Raw] | None = None,
        *,
        deterministic: bool = True,
    ) -> Raw:
        """The action for `obs`. `reward` and `info` are what the env returned with it.

        For MADDPG, `obs`, `info` and the result are dicts keyed by any subset of the agents.
        """
        if self._joint is not None:
            return self._act_jointly(obs, info or {}, deterministic)
        if self._needs_info and info is None:
            raise UsageError("This policy was trained with action masks from info. Pass info= to act().")
        if self._previous is not None:
            first = self._state is None
            if self._previous.reward and reward is None and not first:
                raise UsageError(
                    "This policy sees the previous reward. Pass reward= to act(), or call reset() if a "
                    "new episode has begun."
                )
            obs = self._previous.extend(obs, self._action, 0.0 if first else reward)
        mask = info_masks([dict(info or {})], self.policy.mask_size)
        self._action = action = self.policy.map_action(self._decide(obs, mask, deterministic))[0]
        return int(action) if isinstance(self._interface.action_space, spaces.Discrete) else action.copy()

    def _decide(self, obs: Raw, mask: np.ndarray | None, deterministic: bool) -> np.ndarray:
        batch = self._stack([obs])
        for name, array in named_leaves(batch, "obs"):
            if not np.isfinite(array).all():
                raise UsageError(f"{name} is not finite: {array[0]}.")
        self.policy.deterministic_eval = deterministic
        decision = self.policy.decide(batch, mask, self._state)
        self._state = decision.state
        if deterministic:
            return decision.act
        with policy_within_training_step(self.policy):
            return self.policy.explore(decision)

    def _act_jointly(self, obs: Raw, infos: Mapping[Raw, Raw], deterministic: bool) -> dict[Hashable, Raw]:
        joint, names = self._joint, self._interface.agents
        assert joint is not None
        if not isinstance(obs, Mapping):
            raise UsageError(f"act() takes a dict of observations keyed by agent: {', '.join(names)}.")
        position = {}
        for agent in obs:
            name = repr(agent) if repr(agent) in names else str(agent)
            if name not in names:
                raise unknown("agent", name, names)
            position[agent] = names.index(name)
            if self._needs_info and agent not in infos:
                raise UsageError(f"This policy was trained with action masks from info. Pass info for {name}.")
        status = np.zeros(len(names), np.int8)
        status[list(position.values())] = ACTING
        seen = joint.observe(
            {i: obs[agent] for agent, i in position.items()},
            {i: infos.get(agent) for agent, i in position.items()},
            status,
        )
        action = self._decide(seen, None, deterministic)[0]
        return {agent: joint.action_space.agents[i].to_env(action) for agent, i in position.items()}


def load(path: str | os.PathLike, *, best: bool = False, device: str = "cpu") -> Agent:
    """The final policy of a run, or its best evaluated one. Needs neither the env nor the checkpoint."""
    return Agent(SavedPolicy.read(path, best, device))
