"""Classic control with the velocities hidden, so that only an agent with memory can do well."""

from typing import cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv

from tianshou_ext.envs.wrappers import Step
from tianshou_ext.tree import Info, Raw


class _PositionsOnly(gym.Env):
    """Hides inside the env, not in a wrapper, since DummyVectorEnv reports the unwrapped spaces."""

    visible: slice

    def __init__(self, render_mode: str | None = None, **kwargs: object) -> None:
        super().__init__(render_mode=render_mode, **kwargs)  # type: ignore[call-arg]
        full = cast(spaces.Box, self.observation_space)
        self.observation_space = spaces.Box(full.low[self.visible], full.high[self.visible])

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        obs, info = super().reset(seed=seed, options=options)
        return obs[self.visible].copy(), info

    def step(self, action: Raw) -> Step:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs[self.visible].copy(), reward, terminated, truncated, info


class CartPoleNoVel(_PositionsOnly, CartPoleEnv):
    visible = slice(0, 4, 2)


class PendulumNoVel(_PositionsOnly, PendulumEnv):
    visible = slice(0, 2)
