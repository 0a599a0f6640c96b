"""Tianshou vector envs in this process, in subprocesses or on Ray."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from tianshou.env import BaseVectorEnv
from tianshou.env.worker import EnvWorker

from tianshou_ext.envs.vector.local_ray import start_ray
from tianshou_ext.envs.vector.portable import portable
from tianshou_ext.envs.vector.workers import Hosted, InlineWorker, Make, ProcessWorker, RayWorker
from tianshou_ext.errors import UsageError, last_line
from tianshou_ext.tree import Raw

VectorKind = Literal["inline", "subprocess", "ray"]


class RunEnvs(BaseVectorEnv):
    """Tells `on_change` what `set_env_attr` sets, so that a resumed run can set it again."""

    def __init__(self, workers: list[EnvWorker]) -> None:
        ready = iter(workers)
        super().__init__([worker._env_fn for worker in workers], lambda _: next(ready))
        self.on_change: Callable[[int, str, Raw, Raw], None] = lambda env, key, old, new: None

    def set_env_attr(self, key: str, value: Raw, id: int | list[int] | np.ndarray | None = None) -> None:
        for env in map(int, self._wrap_id(id)):
            self.on_change(env, key, self.workers[env].get_env_attr(key), value)
            self.workers[env].set_env_attr(key, value)


def make_vector_env(make: Make, count: int, kind: VectorKind, info_keys: Sequence[str], least: int) -> RunEnvs:
    """Opens `count` copies, or as many as the env allows if that is at least `least`."""
    start: Callable[[Make], EnvWorker] = InlineWorker
    if kind == "ray":
        start_ray()
        start = functools.partial(RayWorker, payload=portable(functools.partial(_host, make, info_keys)))
    elif kind == "subprocess":
        start = functools.partial(ProcessWorker, payload=_payload(functools.partial(_host, make, info_keys)))
    workers: list[EnvWorker] = []
    with contextlib.ExitStack() as stack:
        while len(workers) < count:
            try:
                workers.append(start(make))
            except Exception as error:
                if not workers:
                    raise
                if len(workers) >= least:
                    break
                raise UsageError(
                    f"Copy {len(workers) + 1} of the env did not open: {last_line(error)}. "
                    f"If no more can be open at once, set num_envs={len(workers)}."
                ) from error
            stack.callback(workers[-1].close)
        stack.pop_all()
    return RunEnvs(workers)


def _host(make: Make, info_keys: Sequence[str]) -> Hosted:
    return Hosted(make(), info_keys)


def _payload(host: Callable[[], Hosted]) -> bytes | Callable[[], Hosted]:
    try:
        return portable(host)
    except UsageError as error:
        if sys.platform != "linux":
            raise
        warnings.warn(f"{error} The workers are forked instead, which is unsafe with threads or CUDA.", stacklevel=2)
        return host
