"""Checks on the form of what an env's `reset` and `step` return."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence

import gymnasium as gym
import numpy as np

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.infos import Infos
from tianshou_ext.spaces.observations import Stacker
from tianshou_ext.tree import Info, Raw, Tree, to_array

Steps = tuple[Tree, np.ndarray, np.ndarray, np.ndarray, Infos]
"""Observations, rewards, terminated, truncated and infos of several envs."""


OLD_API = "An env for the old Gym needs porting, or Shimmy's GymV21CompatibilityV0 around it."
_RESET_FORM = f"The env's reset() must return (observation, info), where info is a dict. {OLD_API}"
_STEP_FORM = f"The env's step() must return (observation, reward, terminated, truncated, info). {OLD_API}"


@contextlib.contextmanager
def old_api_explained() -> Iterator[None]:
    """Gymnasium's own wrappers, such as the time limit of an id, fail on an old env before it can be checked."""
    try:
        yield
    except ValueError as error:
        if "values to unpack" not in str(error):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        if not place.filename.startswith(os.path.dirname(gym.__file__)) or place.name not in ("step", "reset"):
            raise
        raise UsageError(_STEP_FORM if place.name == "step" else _RESET_FORM) from error


def checked_reset(result: object) -> tuple[Raw, Info]:
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | None):
        raise UsageError(_RESET_FORM)
    return result[0], dict(result[1] or {})


def checked_step(result: object) -> Sequence[Raw]:
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        raise UsageError(_STEP_FORM)
    if type(result[4]) is dict or isinstance(result[4], Mapping):
        return result
    if result[4] is not None:
        raise UsageError(f"The info that the env's step() returns must be a dict, not {type(result[4]).__name__}.")
    return *result[:4], {}


def scalars(values: Sequence[Raw], dtype: type, name: str) -> np.ndarray:
    """One number per entry. An array of one element counts as a number."""
    try:
        array: np.ndarray = np.array(values, dtype)
        return array if array.ndim == 1 else array.reshape(len(values))
    except (TypeError, ValueError, RuntimeError):
        pass  # Slower, for arrays mixed with plain numbers, and to name the entry that is wrong.
    result: np.ndarray = np.empty(len(values), dtype)
    for i, value in enumerate(values):
        try:
            result[i] = to_array(value).item()
        except (TypeError, ValueError):
            per_agent = name == "reward" and isinstance(value, list)
            team = " For a reward per agent, use mappo or maddpg." if per_agent else ""
            raise UsageError(f"The env's {name} must be one number, not {value!r}.{team}") from None
    return result


def unpack_steps(stack: Stacker, results: Sequence[object]) -> Steps:
    """Arrays from several envs' `step` results."""
    obs, rewards, terminated, truncated, infos = zip(*map(checked_step, results), strict=True)
    flags = scalars(terminated, bool, "terminated"), scalars(truncated, bool, "truncated")
    return stack(obs), scalars(rewards, np.float64, "reward"), *flags, list(infos)
