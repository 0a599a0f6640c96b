"""Envs that come as one vector: Gymnasium's `VectorEnv`, and EnvPool."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from tianshou_ext.envs.batched.env import batched_in
from tianshou_ext.envs.batched.simulator import DECLARE, LAST_OBS
from tianshou_ext.envs.batched.teams import JointVector
from tianshou_ext.envs.logged import VectorTotals
from tianshou_ext.envs.results import Steps, checked_reset, checked_step, scalars
from tianshou_ext.envs.wrappers import PreviousFormat, layers
from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.infos import InfoColumns, boxed, holds_any, put_infos, take_infos
from tianshou_ext.spaces.masks import INFO_KEYS
from tianshou_ext.spaces.observations import batch_stacker, unbatched
from tianshou_ext.spaces.structured import ActionFormat
from tianshou_ext.tree import Info, Raw, Tree, take, tree_map, without_tensors


def _keep_info_types(envs: Any) -> None:
    """Gymnasium casts a key's values to the type that the first copy gave, so beside an int 0, a cost of 0.5 is 0."""
    add = envs._add_info

    def widening(gathered: Info, own: Info, env: int) -> Info:
        for key, value in own.items():
            column = gathered.get(key)
            numbers = isinstance(column, np.ndarray) and column.dtype.kind in "biuf"
            if numbers and isinstance(value, int | float | np.number | np.ndarray):
                gathered[key] = gathered[key].astype(np.result_type(column, np.asarray(value)), copy=False)
        return add(gathered, own, env)

    envs._add_info = widening


class NativeEnvs:
    """Gives each autoreset mode one form: `step` returns an episode's true last observation, and `starts` the next."""

    def __init__(self, envs: VectorEnv, info_keys: Sequence[str] = ()) -> None:
        self.envs = envs
        self.count = envs.num_envs
        self.batched = batched_in(envs)
        self._totals = VectorTotals(info_keys, envs.num_envs)
        self._info_keys = (*INFO_KEYS, *info_keys, *self._totals.names)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # EnvPool builds its spaces as they are read.
            self.own_spaces = envs.single_observation_space, envs.single_action_space
        self.observation_space, self.action_space = self.own_spaces
        self._pool = getattr(envs.unwrapped, "config", None) if hasattr(envs.unwrapped, "async_reset") else None
        # Gymnasium's own vectors write their mode into a metadata dict that all envs of a class share.
        stated = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
        self._declared = stated is not None or bool(self._pool)
        usual = AutoresetMode.NEXT_STEP if self._pool else AutoresetMode.SAME_STEP
        self.mode = usual if stated is None else AutoresetMode(stated)
        """One that is not declared can only be told if it gives the last observation."""
        self._is_gymnasiums = isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if self._is_gymnasiums:
            _keep_info_types(envs.unwrapped)
        if self._pool and (self._pool["batch_size"] != self.count or self._pool["max_num_players"] > 1):
            raise UsageError("An EnvPool must step all its envs together, with one player each. Leave out batch_size.")
        self._call = getattr(envs.unwrapped, "call", None)
        self._asks_masks = self._call is not None and all(self._call("has_wrapper_attr", "action_masks"))
        self.whole_infos = False
        """Whether each env's info gets every key, for a rule to read."""
        self.plain = True
        """Whether each env's observation stays as the env has it, and does not become part of a tree."""
        self.actions: ActionFormat | None = None
        self.previous: PreviousFormat | None = None
        self.on_change: Callable[[int, str, Raw, Raw], None] = lambda env, key, old, new: None

    def __len__(self) -> int:
        return self.count

    @property
    def masks_from_method(self) -> bool:
        return self._asks_masks or hasattr(self.envs, "action_masks")

    @property
    def time_limit(self) -> int | None:
        stated = getattr(self.envs.spec, "max_episode_steps", None) or getattr(
            self.batched or self.envs, "max_episode_steps", None
        )
        limit = self._pool["max_episode_steps"] if self._pool else stated
        return limit if isinstance(limit, int) and limit < 2**31 - 1 else None

    def layers_of_copies(self) -> list[object]:
        """The envs that it holds, with their wrappers. For those in other processes, a closed one stands in."""
        inner = self.envs.unwrapped
        if isinstance(inner, AsyncVectorEnv):
            with contextlib.closing(inner.env_fns[0]()) as env:
                return list(layers(env))
        held = getattr(inner, "envs", ())
        return [layer for env in held for layer in layers(env)] if isinstance(held, list | tuple) else []

    @functools.cached_property
    def _stack(self) -> Callable[[Raw], Tree]:
        return batch_stacker(self.own_spaces[0])

    def _rows(self, obs: Raw) -> list[Raw]:
        return unbatched(copy.deepcopy(without_tensors(obs)), self.own_spaces[0], "obs")

    def _read(self, obs: Raw) -> Tree:
        """A copy of a batch of observations."""
        return boxed(self._rows(obs)) if self.plain else self._stack(obs)

    def _infos(self, info: Info, ask: bool = True, over: np.ndarray | None = None) -> InfoColumns:
        keys = [key for key in info if not key.startswith(("_", "final_"))] if self.whole_infos else self._info_keys
        infos = InfoColumns.of(info, keys, self.count)
        if ask and self.masks_from_method:
            masks = self._masks(np.zeros(self.count, bool) if over is None else over)
            given = np.ones(self.count) if isinstance(masks, np.ndarray) else [mask is not None for mask in masks]
            infos |= InfoColumns.of({"action_mask": copy.deepcopy(masks), "_action_mask": given}, INFO_KEYS, self.count)
        if self.actions and holds_any(infos, INFO_KEYS):
            return InfoColumns.of_dicts(list(map(self.actions.flat_info, infos)))
        return infos

    def _masks(self, over: np.ndarray) -> Sequence[Raw]:
        """An env whose episode is `over` may have no state left to ask about."""
        envs: Any = self.envs.unwrapped
        if not (self._call and self._asks_masks):
            return self.envs.action_masks()  # type: ignore[attr-defined]
        if over.any() and isinstance(envs, SyncVectorEnv):
            found = (
                None if ended else env.get_wrapper_attr("action_masks")
                for env, ended in zip(envs.envs, over, strict=True)
            )
            return [method() if callable(method) else method for method in found]
        if over.any() and isinstance(envs, AsyncVectorEnv):  # Its `call` can only ask them all.
            pipes = dict(zip(np.flatnonzero(~over), itertools.compress(envs.parent_pipes, ~over), strict=True))
            for pipe in pipes.values():
                pipe.send(("_call", ("action_masks", (), {})))
            masks, successes = zip(
                *(pipes[i].recv() if i in pipes else (None, True) for i in range(self.count)), strict=True
            )
            envs._raise_if_errors(successes)
            return masks
        return self._call("action_masks")

    def _extended(self, obs: Tree, known: np.ndarray, actions: Raw = None, reward: Raw = None) -> Tree:
        if self.previous is None:
            return obs
        if not self.plain:
            return self.previous.extend_batch(obs, actions, reward, known)
        before = [(actions[env], reward[env]) if own else () for env, own in enumerate(known)]
        return boxed([self.previous.extend(obs[env], *own) for env, own in enumerate(before)])

    def reset(self, seed: int | None) -> tuple[Tree, InfoColumns]:
        """An EnvPool is seeded when it is made."""
        obs, info = checked_reset(self.envs.reset() if self._pool else self.envs.reset(seed=seed))
        self._totals.reset()
        self._next = obs, self._infos(info)
        self._last_step = np.zeros(self.count), np.zeros(self.count, bool)
        return self.starts(np.arange(self.count))

    def _as_sent(self, actions: np.ndarray) -> Raw:
        if actions.dtype == object:
            space = self.own_spaces[1]
            each = list(actions if self.actions is None else map(self.actions.restore, actions))
            return concatenate(space, each, cast(Any, create_empty_array(space, self.count)))
        return actions.copy() if self.actions is None else self.actions.restore_batch(actions)

    def step(self, actions: np.ndarray, idle: np.ndarray) -> Steps:
        """`idle` marks the envs that spend this step on starting an episode."""
        obs, reward, terminated, truncated, info = checked_step(self.envs.step(self._as_sent(actions)))
        reward = scalars(without_tensors(reward), np.float64, "reward")
        terminated = scalars(without_tensors(terminated), bool, "terminated")
        truncated = scalars(without_tensors(truncated), bool, "truncated")
        done = terminated | truncated
        seen = self._read(obs)
        infos = self._infos(info, over=terminated & (self.mode != AutoresetMode.SAME_STEP))
        self._next = obs, dataclasses.replace(infos)
        self._last_step = reward, done
        if len(ended := done.nonzero()[0]):
            last_obs = next((info[key] for key in LAST_OBS if key in info), None)
            self._check_mode(last_obs is not None, bool(idle[ended].any()))
            if self.mode == AutoresetMode.SAME_STEP:
                tree_map(lambda part, last: part.__setitem__(ended, last), seen, self._last_rows(last_obs, ended))
                put_infos(infos, ended, take_infos(self._last_infos(info), ended))
            elif self.mode == AutoresetMode.DISABLED:
                obs, info = self.envs.reset(options={"reset_mask": done})
                self._next = obs, self._infos(info)
        if self._totals.names:
            infos = self._totals.added_to(infos, ~idle)
            self._totals.reset(ended)
        return self._extended(seen, ~idle, actions, reward), reward, terminated, truncated, infos

    def _check_mode(self, gives_last_obs: bool, ends_twice: bool) -> None:
        if self.mode != AutoresetMode.SAME_STEP and (gives_last_obs or ends_twice):
            raise UsageError(f"The vector env states the autoreset mode {self.mode.name}, but breaks it. {DECLARE}")
        if self.mode == AutoresetMode.SAME_STEP and not gives_last_obs:
            raise UsageError(
                "A vector env that resets in the same step must give info['final_obs']."
                if self._declared
                else f"The vector env does not say when it starts a new episode. {DECLARE}"
            )

    def _last_rows(self, last_obs: Raw, ended: np.ndarray) -> Tree:
        """They come as a batch, or one by one with None for the envs that go on."""
        listed = isinstance(last_obs, list) or (
            isinstance(last_obs, tuple) and not isinstance(self.own_spaces[0], spaces.Tuple)
        )
        if listed or getattr(last_obs, "dtype", None) == np.dtype(object):
            return self._read([last_obs[env] for env in ended])
        return take(self._read(last_obs), ended)

    def _last_infos(self, info: Info) -> InfoColumns:
        """Of a step that has also begun new episodes. Gymnasium's `info` is then the reset's, and a mask always is."""
        final = info.get("final_info", {})
        if isinstance(final, Mapping):
            last = self._infos(dict(final), ask=False)
        else:
            last = InfoColumns.of_dicts([dict(own or {}) for own in final])
        if self._is_gymnasiums:
            return last
        return self._infos({key: value for key, value in info.items() if key not in INFO_KEYS}, ask=False) | last

    def starts(self, ids: Sequence[int] | np.ndarray) -> tuple[Tree, InfoColumns]:
        """What these envs show now that their episodes have ended. Under NEXT_STEP that is still the end."""
        obs, infos = self._next
        return self._extended(take(self._read(obs), ids), np.zeros(len(ids), bool)), cast(
            InfoColumns, take_infos(infos, ids)
        )

    def shown(self) -> list[tuple[Raw, Raw, Info] | None]:
        """Each env's own observation, reward and info. None for one that will spend the next step on a reset."""
        if isinstance(self.envs, JointVector):
            rows = unbatched(self.envs.obs, self.envs.env.single_observation_space, "obs")
        else:
            rows = self._rows(self._next[0])
        return [
            None if done and self.mode == AutoresetMode.NEXT_STEP else (obs, 0.0 if done else reward, info)
            for obs, info, reward, done in zip(rows, self._next[1], *self._last_step, strict=True)
        ]

    def get_env_attr(self, key: str) -> list[Raw]:
        if self.batched:
            changes = self.batched.simulator.changes
            return [changes[key][1] if key in changes else getattr(self.batched.simulator.core, key)] * self.count
        envs: Any = self.envs.unwrapped
        return list(envs.get_attr(key)) if self._call else [getattr(envs, key)] * self.count

    def set_env_attr(self, key: str, value: Raw, id: Raw = None) -> None:
        """For all the envs."""
        envs: Any = self.envs.unwrapped
        self.on_change(0, key, self.get_env_attr(key)[0], value)
        if self.batched:
            self.batched.simulator.change(key, value)
        else:
            envs.set_attr(key, [value] * self.count) if self._call else setattr(envs, key, value)

    def render(self) -> list[Raw]:
        frames = self.envs.render()
        return [None] if frames is None else list(frames)

    def close(self) -> None:
        self.envs.close()
