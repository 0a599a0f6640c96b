"""Stepping a Tianshou vector env, with observations as trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tianshou.env import BaseVectorEnv, VectorEnvWrapper
from tianshou.env.worker import DummyEnvWorker

from tianshou_ext.env_results import checked_reset, checked_step, scalars
from tianshou_ext.errors import UsageError
from tianshou_ext.observations import stacker
from tianshou_ext.tree import Tree

Infos = list[dict[str, Any]]


class EnvStepper:
    """Talks to the workers directly, which is faster and allows Tuple observations.

    A vector env that overrides `step`, such as a wrapper, is called through its public methods.
    """

    def __init__(self, envs: BaseVectorEnv) -> None:
        if envs.is_async:
            raise UsageError("FastCollector steps all envs together. Build them without wait_num or timeout.")
        self.envs = envs
        self.workers: Any = envs.workers if type(envs).step is BaseVectorEnv.step else None
        while isinstance(envs, VectorEnvWrapper):
            envs = envs.venv
        worker = envs.workers[0]
        # DummyVectorEnv reports the spaces of the unwrapped env.
        in_process = isinstance(worker, DummyEnvWorker)
        space = vars(worker)["env"].observation_space if in_process else envs.observation_space[0]
        self.stack = stacker(space)

    def reset(self, ids: Sequence[int], kwargs: Sequence[dict[str, Any]]) -> tuple[Tree, Infos]:
        results: list[Any] = []
        for i, arguments in zip(ids, kwargs, strict=True):
            if self.workers is None:
                results.append([part[0] for part in self.envs.reset([i], **arguments)])
            else:
                self.workers[i].send(None, **arguments)
        if self.workers is not None:
            results = [self.workers[i].recv() for i in ids]
        obs, infos = zip(*map(checked_reset, results), strict=True)
        return self.stack(obs), list(infos)

    def step(self, ids: Sequence[int], actions: np.ndarray) -> tuple[Tree, np.ndarray, np.ndarray, np.ndarray, Infos]:
        columns: Sequence[Any]
        if self.workers is None:
            columns = self.envs.step(actions, list(ids))
        else:
            for i, action in zip(ids, actions, strict=True):
                self.workers[i].send(action)
            columns = list(zip(*[self.workers[i].recv() for i in ids], strict=True))
        return unpack_steps(self.stack, columns)


def unpack_steps(stack: Any, columns: Sequence[Any]) -> tuple[Tree, np.ndarray, np.ndarray, np.ndarray, Infos]:
    """Arrays from the five columns of several envs' `step` results."""
    obs, rewards, terminated, truncated, infos = checked_step(columns)
    flags = scalars(terminated, bool, "terminated"), scalars(truncated, bool, "truncated")
    return stack(obs), scalars(rewards, np.float64, "reward"), *flags, list(infos)
