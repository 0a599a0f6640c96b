"""A real env in the form of the logs that an agent learnt from."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.by_column import Layout, is_by_column, with_indices, with_labels
from tianshou_ext.tree import Info, Raw


class _AsColumns(gym.Wrapper):
    def __init__(self, env: gym.Env, observation_space: Any, action_space: Any) -> None:
        super().__init__(env)
        self._seen = Layout(observation_space, env.observation_space, "observation")
        self._taken = Layout(action_space, env.action_space, "action")
        self.observation_space = observation_space
        self.action_space = action_space

    def _row(self, obs: Raw, *rest: Raw) -> Any:
        return with_indices(self.observation_space, self._seen.to_columns(obs)), *rest

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Any:
        return self._row(*self.env.reset(seed=seed, options=options))

    def step(self, action: Raw) -> Any:
        return self._row(*self.env.step(self._taken.from_columns(with_labels(self.action_space, action))))


def as_columns(env: Any, observation_space: Any, action_space: Any) -> Any:
    if not isinstance(env, VectorEnv):
        return _AsColumns(env, observation_space, action_space)
    if not is_by_column(env.single_observation_space):
        raise UsageError("An agent that learnt from logs plays single envs. Give a function that makes one copy.")
    return env
