"""Several copies of an Atari game in ale-py's own vector env, which steps them in threads of its own."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.errors import require
from tianshou_ext.settings.declared import Values

_SHARED_KEYWORDS = {"repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
"""Those of the single env that the vector takes too."""


def has_atari_vector(env: object, env_kwargs: Values) -> bool:
    return isinstance(env, str) and env.startswith("ALE/") and env_kwargs.keys() <= _SHARED_KEYWORDS


def atari_vector(name: str, env_kwargs: Values, count: int) -> VectorEnv:
    """Set to the protocol of `make_env`. Its own defaults clip rewards, press fire, and have no sticky actions."""
    stated = gym.spec(name).kwargs | env_kwargs
    envs = require("ale_py.vector_env", "atari").AtariVectorEnv(
        stated["game"],
        count,
        num_threads=min(count, usable_cores()),
        autoreset_mode=AutoresetMode.NEXT_STEP,
        **{key: stated[key] for key in _SHARED_KEYWORDS},
        frameskip=4,
        stack_num=4,
        noop_max=30,
        episodic_life=False,
        reward_clipping=False,
        use_fire_reset=False,
    )
    return _FirstFrameRepeated(envs)


class _FirstFrameRepeated(VectorWrapper):
    """Fills an episode's first stacks with its first frame, as Gymnasium does. The vector leaves them black."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._frames = np.ones(self.num_envs, int)
        """How many each episode has had."""
        return self._filled(obs), info

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        self._frames += 1
        obs = self._filled(obs)
        self._frames[terminated | truncated] = 0
        return obs, reward, terminated, truncated, info

    def _filled(self, obs: np.ndarray) -> np.ndarray:
        stack = obs.shape[1]
        young = np.flatnonzero(self._frames < stack)[:, None]
        obs[young[:, 0]] = obs[young, np.maximum(np.arange(stack), stack - self._frames[young])]
        return obs
