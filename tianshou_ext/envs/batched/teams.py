"""Batched teams in the joint form that MAPPO and MADDPG train on."""

from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from tianshou_ext.spaces.joint import ABSENT, ACTING, TRUNCATED, JointFormat
from tianshou_ext.tree import Info, Raw


class JointVector(VectorWrapper):
    """What `ParallelEnvAdapter` is to one env. `env` has Dict spaces by agent, and no agent leaves before the rest."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        by_agent = (cast(spaces.Dict, own).spaces for own in (env.single_observation_space, env.single_action_space))
        self.format = JointFormat(*by_agent)  # type: ignore[arg-type]
        self.single_observation_space = self.format.observation_space
        self.single_action_space = self.format.action_space
        self._acting = np.full(self.num_envs, ACTING)

    def reset(self, **kwargs: Any) -> tuple[Raw, Info]:
        self.obs, info = self.env.reset(**kwargs)
        """The latest, by agent."""
        return self.format.observe_batch(self.obs, self._acting), info

    def step(self, actions: np.ndarray) -> Any:
        own = {agent.name: agent.to_env_batch(actions) for agent in self.format.action_space.agents}
        self.obs, reward, terminated, truncated, info = self.env.step(own)
        if "final_obs" in info:
            info["final_obs"] = self.format.observe_batch(info["final_obs"], np.where(terminated, ABSENT, TRUNCATED))
        return self.format.observe_batch(self.obs, self._acting), reward, terminated, truncated, info
