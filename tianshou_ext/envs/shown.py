"""What an env last showed, in its own form, for an expert rule beside a policy that sees it in another."""

import gymnasium as gym

from tianshou_ext.envs.results import checked_reset, checked_step
from tianshou_ext.envs.several.parallel import AGENT_INFOS, ParallelEnvAdapter
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.spaces.masks import INFO_KEYS
from tianshou_ext.tree import Info, Raw


class Shown(gym.Wrapper):
    """Its properties are read through a vector env's `get_env_attr`, so also from another process."""

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        self._last = obs, 0.0, info
        return obs, info

    def step(self, action: Raw) -> Raw:
        obs, reward, *ends, info = checked_step(self.env.step(action))
        self._last = obs, reward, info
        return obs, reward, *ends, info

    @property
    def shown_with_info(self) -> tuple[Raw, Raw, Info]:
        """The observation, and the reward and the info that came with it."""
        obs, reward, info = self._last
        return self.env.plain(obs, reward, info) if isinstance(self.env, ParallelEnvAdapter) else self._last

    @property
    def shown_with_masks(self) -> tuple[Raw, Raw, Info]:
        """Without the rest of `info`, which may not survive pickling."""
        obs, reward, info = self.shown_with_info
        return obs, reward, _masks_only(info)


def _masks_only(info: Info) -> Info:
    kept = {key: info[key] for key in (*INFO_KEYS, *AGENT_INFO_KEYS) if key in info}
    return kept | (
        {AGENT_INFOS: {a: _masks_only(own) for a, own in info[AGENT_INFOS].items()}} if AGENT_INFOS in info else {}
    )
