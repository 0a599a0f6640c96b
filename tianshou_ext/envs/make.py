"""From an id or a factory to an env."""

import importlib
import inspect
import os
import sys
import typing
import warnings
from collections.abc import Callable
from types import ModuleType

import gymnasium as gym
import pettingzoo
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.env_registry.exceptions import FailedToImport

from tianshou_ext.errors import UsageError, install_hint, require, unknown
from tianshou_ext.settings import Values

EnvSource = str | Callable[..., object]
AnyEnv: typing.TypeAlias = gym.Env | ParallelEnv | AECEnv

_FAMILIES = {
    "ALE/": ("ale_py", "atari"),
    "MinAtar/": ("minatar.gym", "minatar"),
    "mpe/": ("mpe2", "mpe2"),
    "popgym-": ("popgym", "popgym"),
}
"""The module that registers the ids with each prefix, and the extra that installs it."""


def make_env(env: EnvSource, **env_kwargs: object) -> AnyEnv:
    """The Gymnasium or PettingZoo env that `train` builds from an id or a factory.

    Atari ids get Gymnasium's standard preprocessing: 84x84 grey, 4 frames skipped and 4 stacked.
    """
    if isinstance(env, gym.Env | ParallelEnv | AECEnv):
        raise UsageError("env must be an id or a function that makes the env, since several copies are needed.")
    source = _resolve(env) if isinstance(env, str) else env
    if isinstance(source, str):
        return _make_registered(source, env_kwargs)
    if not callable(source):
        raise UsageError(f"env must be an id or a function that makes the env, not {env!r}.")
    if problem := _call_problem(source, **env_kwargs):
        raise UsageError(f"The env factory cannot be called with {env_kwargs}: {problem}.")
    made = source(**env_kwargs)
    if not isinstance(made, gym.Env | ParallelEnv | AECEnv):
        raise UsageError(f"The env factory returned {type(made).__name__}, not a Gymnasium or PettingZoo env.")
    if _call_problem(made.unwrapped.reset, seed=0):
        raise UsageError("The env's reset() must take a seed. Define it as reset(self, seed=None, options=None).")
    return made


def takes_keywords(env: EnvSource, **env_kwargs: object) -> bool:
    """Whether `make_env` could pass these on. Any registered env is taken to accept them."""
    source = _resolve(env) if isinstance(env, str) else env
    return not (callable(source) and _call_problem(source, **env_kwargs))


def _call_problem(function: Callable[..., object], /, **kwargs: object) -> str:
    try:
        inspect.signature(function).bind(**kwargs)
    except TypeError as error:
        return str(error)
    return ""


def source_name(env: EnvSource) -> str:
    """The text that finds this env again in another process, or "" if there is none."""
    if isinstance(env, str):
        return env
    module, name = getattr(env, "__module__", "__main__"), getattr(env, "__qualname__", "")
    findable = module != "__main__" and getattr(sys.modules.get(module), name, None) is env
    return f"{module}:{name}" if findable else ""


def _resolve(text: str) -> EnvSource:
    """A callable in the named module, or else a registered id."""
    module_name, _, name = text.rpartition(":")
    for prefix, (module, extra) in _FAMILIES.items():
        if name.startswith(prefix):
            loaded = require(module, extra)
            if prefix == "MinAtar/" and "MinAtar/Breakout-v1" not in gym.registry:
                loaded.register_envs()
    known = []
    if module_name:
        members = vars(_import(module_name))
        if callable(members.get(name)):
            return members[name]
        known = [key for key, value in members.items() if callable(value)]
    known += [*gym.registry, *pettingzoo.parallel_registry, *pettingzoo.aec_registry]
    if name not in known:
        raise unknown("env", name, known, "Give a Gymnasium id, a PettingZoo id, or my_module:make_env.")
    return name


def _import(name: str) -> ModuleType:
    """Also from the working directory, which an installed command does not have on its path."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UsageError(f"{name!r} is not a module's name. For make_env in my_env.py, write my_env:make_env.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r}. Install it, or run from the folder it is in.") from error


def _make_registered(name: str, kwargs: Values) -> AnyEnv:
    try:
        if name.startswith("ALE/"):
            require("cv2", "atari")
            ale = sys.modules["ale_py"]
            ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
            return FrameStackObservation(AtariPreprocessing(gym.make(name, **{"frameskip": 1, **kwargs})), 4)
        if name in gym.registry:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*is out of date")  # MinAtar's v0 and v1 are variants.
                return gym.make(name, **{"disable_env_checker": True, **kwargs})
        return pettingzoo.make("parallel" if name in pettingzoo.parallel_registry else "aec", name, **kwargs)
    except (gym.error.DependencyNotInstalled, FailedToImport) as error:
        extra = next((extra for extra in ("mujoco", "sisl") if extra in str(error).lower()), None)
        raise UsageError(f"{name} cannot be loaded. {install_hint(extra) if extra else error}") from error
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise UsageError(f"{name} does not accept env_kwargs {kwargs}: {error}") from error
