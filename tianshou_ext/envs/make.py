"""From an id or a factory to an env."""

import functools
import inspect
import sys
import typing
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import pettingzoo
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.env_registry.exceptions import FailedToImport

from tianshou_ext.envs.batched.env import BatchedEnv, simulator_of
from tianshou_ext.envs.results import OLD_API
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.errors import UsageError, install_hint, require, unknown
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.literals import check_restored
from tianshou_ext.settings.references import call_problem, import_name, import_user_module

EnvSource = str | Callable[..., object]
AnyEnv: typing.TypeAlias = gym.Env | VectorEnv | ParallelEnv | AECEnv

_FAMILIES = {
    "ALE/": ("ale_py", "atari"),
    "MinAtar/": ("minatar.gym", "minatar"),
    "mpe/": ("mpe2", "mpe2"),
    "popgym-": ("popgym", "popgym"),
    "MiniGrid-": ("minigrid", "minigrid"),
    "Foraging-": ("lbforaging", "lbforaging"),
    "rware-": ("rware", "rware"),
    "BabyAI-": ("minigrid", "minigrid"),
}
"""The module that registers the ids with each prefix, and the extra that installs it."""
POOL = "envpool/"


def registries() -> list[dict[str, Any]]:
    return [gym.registry, pettingzoo.parallel_registry, pettingzoo.aec_registry]


SENT_SPECS: list[tuple[int, str, object]] = []
"""In a worker, what the main process's registries hold: (which registry, the id, its spec)."""


def register_sent_specs() -> None:
    for number, name, spec in SENT_SPECS:
        registries()[number][name] = spec


def make_env(env: EnvSource, **env_kwargs: object) -> AnyEnv:
    """The Gymnasium or PettingZoo env that `train` builds from an id or a factory.

    Atari ids get Gymnasium's standard preprocessing: 84x84 grey, 4 frames skipped and 4 stacked. A batched
    simulator comes as a Gymnasium vector env.
    """
    return build_env(env, env_kwargs)


def build_env(env: EnvSource, env_kwargs: Values) -> AnyEnv:
    if isinstance(env, gym.Env | VectorEnv | ParallelEnv | AECEnv) or (hasattr(env, "num_envs") and not callable(env)):
        raise UsageError("env must be an id or a function that makes the env, since several copies are needed.")
    check_restored(env_kwargs)
    source = _resolve(env) if isinstance(env, str) else env
    made = _make_registered(source, env_kwargs) if isinstance(source, str) else _call_factory(source, env_kwargs)
    if simulator := simulator_of(made):
        return BatchedEnv(simulator)
    if not isinstance(made, gym.Env | VectorEnv | ParallelEnv | AECEnv):
        raise UsageError(
            f"The env factory returned {type(made).__name__}, not a Gymnasium or PettingZoo env. "
            f"{_why_not(made)}".strip()
        )
    # A wrapper of the user's may have mended an old env. Gymnasium's own only pass the seed on.
    outermost = next(own for own in (*layers(made), made.unwrapped) if not _passes_reset_on(own))
    if call_problem(outermost.reset, seed=0):
        raise UsageError(
            f"The env's reset() must take a seed. Define it as reset(self, seed=None, options=None). {OLD_API}"
        )
    return made


def _passes_reset_on(layer: Any) -> bool:
    owner = getattr(getattr(layer, "reset", None), "__module__", None) or "gymnasium"
    return layer is not getattr(layer, "unwrapped", layer) and owner.startswith(("gymnasium", "pettingzoo"))


def _why_not(made: object) -> str:
    if hasattr(made, "num_envs"):
        return "A batched env must give tensors or JAX arrays, or else subclass gymnasium.vector.VectorEnv."
    return OLD_API if hasattr(made, "step") else ""


def _call_factory(source: Callable[..., object], env_kwargs: Values) -> object:
    if not callable(source):
        raise UsageError(f"env must be an id or a function that makes the env, not {source!r}.")
    if problem := call_problem(source, **env_kwargs):
        raise UsageError(f"The env factory cannot be called with {env_kwargs}: {problem}.")
    return source(**env_kwargs)


def takes_keywords(env: EnvSource, env_kwargs: Values) -> bool:
    """Whether `make_env` could pass these on. Any registered env is taken to accept them."""
    source = _resolve(env) if isinstance(env, str) else env
    return not (callable(source) and call_problem(source, **env_kwargs))


def still_open(env: EnvSource, env_kwargs: Values) -> Values:
    """Those of a run's `env_kwargs` that another env takes, and has not been given a value for already."""
    source = _resolve(env) if isinstance(env, str) else env
    if not callable(source):
        bound = gym.registry[source].kwargs if source in gym.registry else {}
        return {name: value for name, value in env_kwargs.items() if name not in bound}
    bound = source.keywords if isinstance(source, functools.partial) else {}

    def takes(name: str) -> bool:
        try:
            inspect.signature(source).bind_partial(**{name: None})
        except TypeError:
            return False
        return True

    return {name: value for name, value in env_kwargs.items() if name not in bound and takes(name)}


def source_name(env: EnvSource) -> str:
    """The text that finds this env again in another process, or "" if there is none."""
    return env if isinstance(env, str) else import_name(env)


def _resolve(text: str) -> EnvSource:
    """A callable in the named module, or else a registered id."""
    if text.startswith(POOL):
        known = [POOL + name for name in require("envpool", "envpool").list_all_envs()]
        if text not in known:
            raise unknown("env", text, known)
        return text
    module_name, _, name = text.rpartition(":")
    for prefix, (module, extra) in _FAMILIES.items():
        if name.startswith(prefix):
            loaded = require(module, extra)
            if prefix == "MinAtar/" and "MinAtar/Breakout-v1" not in gym.registry:
                loaded.register_envs()
    known = []
    if module_name:
        members = import_user_module(module_name)
        if callable(found := getattr(members, name, None)):
            return found
        known = [key for key, value in vars(members).items() if callable(value)]
    register_sent_specs()  # The imports may have registered an id again that the script had replaced.
    known += [*gym.registry, *pettingzoo.parallel_registry, *pettingzoo.aec_registry]
    if name not in known:
        raise unknown("env", name, known, "Give a Gymnasium id, a PettingZoo id, or my_module:make_env.")
    return name


def _make_registered(name: str, kwargs: Values) -> AnyEnv:
    try:
        if name.startswith(POOL):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*precision lowered")
                return sys.modules["envpool"].make_gymnasium(name.removeprefix(POOL), **kwargs)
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
        extras = ("mujoco", "box2d", "sisl", "classic", "butterfly")
        extra = next((extra for extra in extras if extra in str(error).lower()), None)
        raise UsageError(f"{name} cannot be loaded. {install_hint(extra) if extra else error}") from error
    except TypeError as error:
        if "gymnasium.Env" in str(error):
            raise UsageError(f"{name} is not a Gymnasium env. {OLD_API}") from error
        if "unexpected keyword argument" not in str(error):
            raise
        raise UsageError(f"{name} does not accept env_kwargs {kwargs}: {error}") from error
