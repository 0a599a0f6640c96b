"""Vector envs in this process, in subprocesses or on Ray, whose failures say what happened."""

import contextlib
import functools
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

import gymnasium as gym
from tianshou.env import BaseVectorEnv, DummyVectorEnv, RayVectorEnv
from tianshou.env.worker import SubprocEnvWorker

from tianshou_ext.errors import TrainingError, require
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.tree import Raw

VectorKind = Literal["inline", "subprocess", "ray"]
_CLOSE_SECONDS = 3


def make_vector_env(make: Callable[[], gym.Env], count: int, kind: VectorKind) -> BaseVectorEnv:
    if kind == "ray":
        start_ray()
        return RayVectorEnv([make] * count)
    if kind == "subprocess":
        return BaseVectorEnv([functools.partial(_Reporting, make)] * count, _Worker)
    return DummyVectorEnv([make] * count)


def start_ray(address: str | None = None) -> ModuleType:
    """Use the Ray that this process has, or the one at `address` or RAY_ADDRESS, or a local one."""
    ray = require("ray", "ray")
    if not ray.is_initialized():
        ray.init(address=address, include_dashboard=False, logging_level="ERROR")
    return ray


@dataclass
class _Failure:
    traceback: str


class _Reporting(gym.Wrapper):
    """Runs in a worker. Sends exceptions back, and leaves signals to the parent, which saves first."""

    def __init__(self, make: Callable[[], gym.Env]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        super().__init__(make())

    def reset(self, **kwargs: Raw) -> Raw:
        return self._guarded(self.env.reset, **kwargs)

    def step(self, action: Raw) -> Raw:
        return self._guarded(self.env.step, action)

    @staticmethod
    def _guarded(method: Callable[..., Raw], *args: Raw, **kwargs: Raw) -> Raw:
        try:
            *values, info = method(*args, **kwargs)
            # The rest of `info` is never read, and may not survive pickling.
            return *values, {key: info[key] for key in ("action_mask", *AGENT_INFO_KEYS) if key in info}
        except Exception:
            return _Failure(traceback.format_exc()), {}


class _Worker(SubprocEnvWorker):
    def send(self, action: Raw, **kwargs: Raw) -> None:
        with contextlib.suppress(ConnectionError):  # `recv` reports it.
            super().send(action, **kwargs)

    def recv(self) -> Raw:
        try:
            result = super().recv()
        except (EOFError, ConnectionError):
            self.process.join(_CLOSE_SECONDS)
            raise TrainingError(f"An env's process died with exit code {self.process.exitcode}.") from None
        if isinstance(result[0], _Failure):
            raise TrainingError(f"The env raised an exception in its subprocess:\n{result[0].traceback}")
        return result

    def close_env(self) -> None:
        with contextlib.suppress(ConnectionError):
            self.parent_remote.send(["close", None])
        self.process.join(_CLOSE_SECONDS)
        self.process.kill()
        self.process.join()
