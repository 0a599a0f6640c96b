"""Stepping a Tianshou vector env, with observations as trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tianshou.env import BaseVectorEnv, VectorEnvWrapper
from tianshou.env.worker import DummyEnvWorker

from tianshou_ext.envs.results import Steps, checked_reset, unpack_steps
from tianshou_ext.errors import UsageError
from tianshou_ext.settings import Values
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.tree import Info, Raw, Tree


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

    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> tuple[Tree, list[Info]]:
        results: list[Raw] = []
        for i, arguments in zip(ids, kwargs, strict=True):
            if self.workers is None:
                results.append([part[0] for part in self.envs.reset([i], **arguments)])
            else:
                self.workers[i].send(None, **arguments)
        if self.workers is not None:
            results = [self.workers[i].recv() for i in ids]
        obs, infos = zip(*map(checked_reset, results), strict=True)
        return self.stack(obs), list(infos)

    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps:
        if self.workers is None:
            return unpack_steps(self.stack, list(zip(*self.envs.step(actions, list(ids)), strict=True)))
        for i, action in zip(ids, actions, strict=True):
            self.workers[i].send(action)
        return unpack_steps(self.stack, [self.workers[i].recv() for i in ids])
