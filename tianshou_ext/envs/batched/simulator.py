"""Each simulator's way of stepping and resetting, read into one form."""

import collections
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode

from tianshou_ext.engine.global_rng import restore_global_rng, seeded_state
from tianshou_ext.envs.batched.arrays import as_tensors, copied_to_host, first_tensor, like, replaced_rows, rows_of
from tianshou_ext.envs.batched.spaces import converted, observation_space_of, of_one_copy
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.references import call_problem
from tianshou_ext.spaces.masks import INFO_KEYS, MASK_KEYS
from tianshou_ext.tree import Info, Raw

LAST_OBS = ("final_obs", "final_observation")
DECLARE = "Set its metadata['autoreset_mode'] to the gymnasium.vector.AutoresetMode that it follows."
_GOES_ON = (
    "The batched env goes on past its time limit, and starts no new episodes. Wrap it in something that does, such as "
    f"ManiSkillVectorEnv. Or: {DECLARE}"
)
_STEP_FORM = (
    "A batched env's step() must return (obs, reward, terminated, truncated, info), or (obs, reward, done, extras)."
)


class Step(NamedTuple):
    """Of all the copies, in NumPy arrays. Only `info` keeps its tensors, since little of it is ever read."""

    obs: Raw
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Info


def attribute(env: object, *names: str) -> Any:
    """The first of these that the env, or the one inside its wrappers, has. Or None."""
    found = (getattr(layer, name, None) for name in names for layer in (env, getattr(env, "unwrapped", env)))
    return next((value for value in found if value is not None), None)


def first_observations(env: Any, seed: int | None = None) -> tuple[Raw, Info]:
    """Whatever form its `reset` has. rsl_rl's interface has none, and takes no seed."""
    if not hasattr(env, "reset"):
        result = env.get_observations()
    elif not call_problem(env.reset, seed=seed):
        result = env.reset(seed=seed)
    else:
        if seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        result = env.reset()
    if result is None:
        result = env.get_observations()
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None):
        return result[0], dict(result[1] or {})
    return result, {}


class Simulator:
    """Under SAME_STEP, the `info` of a step that ends episodes always has `final_obs`, with a row for every copy."""

    agents: tuple[str, ...] = ()
    """Of a team. Its spaces are then Dicts by agent."""

    def __init__(self, env: Any, first: tuple[Raw, Info]) -> None:
        """`first` is what `first_observations` gave."""
        self.env = env
        self.count = int(attribute(env, "num_envs"))
        self._example = first_tensor(first[0])
        self._show(*first)
        self.ahead = collections.deque[Raw]()
        """The results of steps that were played already, which `step` gives in turn."""
        self.observation_space, self.action_space = self._spaces()
        stated = (attribute(env, "metadata") or {}).get("autoreset_mode")
        self.mode = AutoresetMode.SAME_STEP if stated is None else AutoresetMode(stated)
        self._mode_is_stated = self.mode_is_known = stated is not None
        self._timed_out = np.zeros(self.count, bool)
        self._ended = np.zeros(self.count, bool)
        keys = {*first[1], *(self.obs if isinstance(self.obs, dict) else ())}
        self.has_masks = bool(attribute(env, "action_masks") is not None or keys & {*INFO_KEYS, *MASK_KEYS})
        self.changes: dict[str, tuple[Raw, Raw]] = {}
        """By attribute that a callback has set: the value that the env came with, and the one for training."""
        self.user: object = None
        """Whoever reset it last, and so owns the episodes that are under way."""

    def _spaces(self) -> tuple[Space, Space]:
        env = self.env
        stated = (attribute(env, name) for name in ("single_observation_space", "observation_space"))
        seen = observation_space_of(self.obs, self.count, *(converted(own) for own in stated if not callable(own)))
        if (single := converted(attribute(env, "single_action_space"))) is not None:
            return seen, single
        if (batched := converted(attribute(env, "action_space"))) is not None:
            return seen, of_one_copy(batched, self.count)
        if (size := attribute(env, "num_actions")) is None:
            raise UsageError("A batched env must say what its actions are, by single_action_space or num_actions.")
        return seen, spaces.Box(-np.inf, np.inf, (int(size),))

    @property
    def time_limit(self) -> int | None:
        limit = attribute(self.env, "max_episode_length", "max_episode_steps", "max_steps")
        limit = getattr(attribute(self.env, "spec"), "max_episode_steps", None) if limit is None else limit
        return None if limit is None else int(np.max(copied_to_host(limit)))

    @property
    def states_finite_horizon(self) -> bool:
        return getattr(attribute(self.env, "cfg"), "is_finite_horizon", False) is True

    def _show(self, obs: Raw, info: Info) -> None:
        self.raw = obs, info
        """The latest, as the env gave them."""
        self.obs = copied_to_host(obs)

    @property
    def core(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def change(self, key: str, value: Raw) -> None:
        """For training only."""
        first = self.changes[key][0] if key in self.changes else copy.deepcopy(getattr(self.core, key))
        self.changes[key] = first, value
        setattr(self.core, key, value)

    def _with_masks(self, info: Info) -> Info:
        masks = attribute(self.env, "action_masks")
        return as_tensors(info if masks is None else info | {"action_mask": masks() if callable(masks) else masks})

    def as_its_own(self, value: Raw) -> Raw:
        """NumPy's arrays as the env's, on its device."""
        return like(self._example, value)

    def from_rule(self, actions: Raw) -> Raw:
        """From the form that the env takes to that of `action_space`."""
        return copied_to_host(actions)

    @torch.no_grad()
    def reset(self, seed: int | None, options: Info | None = None) -> tuple[Raw, Info]:
        """Most simulators draw from torch's global generator, so the seed goes there too. A run has its own."""
        if options:
            obs, info = self.env.reset(options=self.as_its_own(options))
        else:
            if seed is not None:
                restore_global_rng(seeded_state(seed))
            if not hasattr(self.env, "reset"):
                self._time_out()
            obs, info = first_observations(self.env, seed)
        self._show(obs, info)
        self.ahead.clear()
        self._ended = self._timed_out = np.zeros(self.count, bool)
        return self.obs, self._with_masks(info)

    def stagger(self, rng: np.random.Generator) -> np.ndarray:
        """Set the clocks of new episodes forward at random, as rsl_rl does, and say which were. Not all have clocks.

        Episodes that all begin together would show each collection only one phase of the task.
        """
        clocks = attribute(self.env, "episode_length_buf")
        if not (isinstance(clocks, torch.Tensor) and self.time_limit):
            return np.zeros(self.count, bool)
        ahead = rng.integers(self.time_limit, size=self.count)
        clocks.copy_(torch.as_tensor(ahead))
        return ahead > 0

    def _time_out(self) -> None:
        """Without `reset`, all episodes end at once if their clocks are set to the limit, as rsl_rl may set them."""
        clocks = getattr(self.env, "episode_length_buf", None)
        if clocks is not None and self.time_limit:
            self.env.episode_length_buf = torch.full_like(clocks, self.time_limit)
            step = self.step(np.zeros((self.count, *self.action_space.shape), self.action_space.dtype))  # type: ignore[misc]
            if (step.terminated | step.truncated).all():
                return
        raise UsageError(
            "A batched env needs reset(), or else episodes that end once episode_length_buf reaches "
            "max_episode_length. Evaluations start new episodes in it."
        )

    @torch.no_grad()
    def raw_step(self, actions: Raw) -> tuple[Raw, ...]:
        """With the env's own arrays, in and out."""
        result = self.env.step(actions)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise UsageError(_STEP_FORM)
        *parts, info = result
        if not isinstance(info, Mapping | None):
            raise UsageError(f"{_STEP_FORM} The last must be a dict, not {type(info).__name__}.")
        self.raw = parts[0], dict(info or {})
        return *parts, self.raw[1]

    def step(self, actions: Raw) -> Step:
        obs, reward, *flags, info = self.ahead.popleft() if self.ahead else self.raw_step(self.as_its_own(actions))
        before = self.obs
        self.obs = copied_to_host(obs)
        reward = self.per_copy(reward, "reward")
        if len(flags) == 2:
            terminated, truncated = (self.per_copy(own, "terminated and truncated") != 0 for own in flags)
        else:
            done = self.per_copy(flags[0], "done") != 0
            truncated = done & (self.per_copy(info.get("time_outs", np.zeros(self.count)), "time_outs") != 0)
            terminated = done & ~truncated
        last = next((info[key] for key in LAST_OBS if info.get(key) is not None), None)
        info = self._with_masks({key: value for key, value in info.items() if key not in LAST_OBS})
        done = terminated | truncated
        if self.mode == AutoresetMode.SAME_STEP:
            form_says_so = last is not None or len(flags) == 1
            if (truncated & self._timed_out).any() and not (self._mode_is_stated or form_says_so):
                raise UsageError(_GOES_ON)
            self._timed_out = truncated
            self._check_same_step(reward, done, form_says_so)
            if done.any():
                info["final_obs"] = self._last_observations(before, last, np.flatnonzero(done))
        return Step(self.obs, reward, terminated, truncated, info)

    def per_copy(self, values: Raw, name: str) -> np.ndarray:
        array = np.asarray(copied_to_host(values))
        if array.size != self.count:
            raise UsageError(f"The env's {name} must be one number for each of {self.count} copies, not {array.shape}.")
        return array.reshape(-1)

    def _last_observations(self, before: Raw, last: Raw, ended: np.ndarray) -> Raw:
        """Where it gives none, the state before the last step stands in, as in rsl_rl. Other rows may be stale."""
        final = copied_to_host(before)
        if last is not None:
            replaced_rows(final, ended, rows_of(copied_to_host(last), ended, self.count))
        return final

    def _check_same_step(self, reward: np.ndarray, done: np.ndarray, form_says_so: bool) -> None:
        """Where no mode is stated, the first ends must show that it starts the next episodes in the same step."""
        ended, self._ended = self._ended, done
        if self.mode_is_known:
            return
        clocks = attribute(self.env, "episode_length_buf")
        if done.any() and (form_says_so or (clocks is not None and not copied_to_host(clocks)[done].any())):
            self.mode_is_known = True
        elif ended.any():
            if done[ended].all() or not reward[ended].any():  # It may never start again, or spend a step on that.
                raise UsageError(f"The batched env does not say when it starts a new episode. {DECLARE}")
            self.mode_is_known = True

    def render(self) -> Raw:
        return copied_to_host(self.env.render()) if hasattr(self.env, "render") else None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()
