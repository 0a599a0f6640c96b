"""Wrappers that bring an env into the form that the policies take."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.envs.results import checked_reset, checked_step, unpack_steps
from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.actions import ActionMap
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.spaces.masks import info_mask, mask_size
from tianshou_ext.spaces.observations import ExtendedSpace, space_tree, stacker, tree_space
from tianshou_ext.spaces.structured import ActionFormat, option_counts
from tianshou_ext.tree import Fields, Info, Raw, Tree, take

Step = tuple[Raw, SupportsFloat, bool, bool, Info]


def layers(env: object) -> Iterator[Any]:
    """The env and all that it wraps, outermost first."""
    while env is not None:
        yield env
        inner = (getattr(env, "__dict__", {}).get(name) for name in ("env", "aec_env"))
        env = next((layer for layer in inner if hasattr(layer, "reset") and layer is not env), None)


def _gym_layers(env: gym.Env) -> list[gym.Env]:
    return [env, *_gym_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def mask_method(env: gym.Env) -> Callable[[], Raw] | None:
    """The `action_masks()` of an env written for sb3-contrib. A property will do too."""
    if any(isinstance(layer, MaskInInfo) for layer in layers(env)) or not any(
        "action_masks" in (*vars(layer), *dir(type(layer))) for layer in _gym_layers(env)
    ):
        return None
    return lambda: masks() if callable(masks := env.get_wrapper_attr("action_masks")) else masks


class MaskInInfo(gym.Wrapper):
    def __init__(self, env: gym.Env, method: Callable[[], Raw]) -> None:
        super().__init__(env)
        self._method = method

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        return obs, info | {"action_mask": copy.deepcopy(self._method())}

    def step(self, action: Raw) -> Step:
        obs, reward, terminated, truncated, info = checked_step(self.env.step(action))
        # After the end there may be no state left to ask about.
        mask = {} if np.any(terminated) else {"action_mask": copy.deepcopy(self._method())}
        return obs, reward, terminated, truncated, {**info, **mask}


def with_masks_in_info(env: gym.Env) -> gym.Env:
    return MaskInInfo(env, method) if (method := mask_method(env)) else env


class FlatActions(gym.Wrapper):
    def __init__(self, env: gym.Env, format: ActionFormat) -> None:
        super().__init__(env)
        self.format = format
        self.action_space = format.space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        return obs, self.format.flat_info(info)

    def step(self, action: Raw) -> Step:
        obs, reward, terminated, truncated, info = checked_step(self.env.step(self.format.restore(action)))
        return obs, reward, terminated, truncated, self.format.flat_info(info)


class CollectableEnv(gym.Wrapper):
    """Makes any supported env safe under Tianshou's stock collector. `FastCollector` needs no wrapper.

    Observations are copied in their space's dtype, tuples become dicts, keys that `Batch` cannot
    hold are renamed, and `info` keeps only the entries that the algorithms read.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(with_masks_in_info(env))
        self.observation_space = tree_space(space_tree(env.observation_space))
        self._mask_size = mask_size(env.action_space)
        self._stack = stacker(env.observation_space)

    def _kept(self, info: Info) -> Info:
        kept = {key: info[key] for key in AGENT_INFO_KEYS if key in info}
        if (mask := info_mask(info, self._mask_size)) is not None:
            kept["action_mask"] = mask
        return kept

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        return take(self._stack([obs]), 0), self._kept(info)

    def step(self, action: Raw) -> Step:
        obs, reward, terminated, truncated, infos = unpack_steps(self._stack, [self.env.step(action)])
        return take(obs, 0), reward.item(), terminated.item(), truncated.item(), self._kept(infos[0])


class PreviousFormat:
    """Adds `prev_action` and `prev_reward` to observations. Both are zeros when an episode starts.

    A Box action is given in the policy's scale, and a categorical one as one-hot.
    """

    def __init__(self, observation_space: Space, action_space: Space, action: bool, reward: bool) -> None:
        self.action_space = action_space
        self.action = action
        self.reward = reward
        self.action_map = ActionMap(action_space)
        self.action_size = spaces.flatdim(action_space)
        is_choice = isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete)
        self._option_starts = np.cumsum([0, *option_counts(action_space)])[:-1] if is_choice else None
        self.nests = not isinstance(observation_space, spaces.Dict)
        parts = {"obs": observation_space} if self.nests else dict(observation_space.spaces)  # type: ignore
        for key, wanted, size in (("prev_action", action, self.action_size), ("prev_reward", reward, 1)):
            if wanted and key in parts:
                raise UsageError(f"The observation has a {key!r} entry already. Set {key} to false.")
            if wanted:
                parts[key] = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.space = ExtendedSpace(parts, observation_space)

    def extend(self, obs: Raw, action: Raw = None, reward: SupportsFloat = 0.0) -> dict[str, Raw]:
        if not (self.nests or isinstance(obs, Mapping)):
            raise UsageError(f"obs must be a dict, as its space is a Dict, not {type(obs).__name__}.")
        extended = {"obs": obs} if self.nests else dict(obs)
        if self.action:
            extended["prev_action"] = (
                np.zeros(self.action_size, np.float32) if action is None else self._encode(np.asarray(action)[None])[0]
            )
        if self.reward:
            extended["prev_reward"] = np.array(reward, np.float32).reshape(1)
        return extended

    def extend_batch(
        self, obs: Tree, actions: np.ndarray | None, rewards: np.ndarray | None, known: np.ndarray
    ) -> Tree:
        """`extend` for a tree of observations. Only the rows that are `known` have a step before them."""
        extended: Fields = {"obs": obs} if self.nests else dict(cast(dict, obs))
        if self.action:
            extended["prev_action"] = np.zeros((len(known), self.action_size), np.float32)
            if actions is not None:
                extended["prev_action"][known] = self._encode(actions)[known]
        if self.reward:
            extended["prev_reward"] = np.where(known, 0.0 if rewards is None else rewards, 0.0).astype(np.float32)[
                :, None
            ]
        return extended

    def _encode(self, actions: np.ndarray) -> np.ndarray:
        flat = self.action_map.from_env(actions).reshape(len(actions), -1)
        if self._option_starts is None:
            return flat.astype(np.float32, copy=False)
        one_hot = np.zeros((len(flat), self.action_size), np.float32)
        one_hot[np.arange(len(flat))[:, None], self._option_starts + flat] = 1
        return one_hot


class PreviousActionReward(gym.Wrapper):
    """Shows the agent its previous action and reward, as `train` does for recurrent algorithms."""

    def __init__(self, env: gym.Env, *, action: bool = True, reward: bool = True) -> None:
        super().__init__(env)
        self.format = PreviousFormat(env.observation_space, env.action_space, action, reward)
        self.observation_space = self.format.space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        obs, info = checked_reset(self.env.reset(seed=seed, options=options))
        return self.format.extend(obs), info

    def step(self, action: Raw) -> Step:
        # The env gets a copy, since it may change the action in place.
        obs, reward, terminated, truncated, info = checked_step(self.env.step(copy.copy(action)))
        return self.format.extend(obs, action, reward), reward, terminated, truncated, info
