"""Stepping a Tianshou vector env, with observations as trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tianshou.env import BaseVectorEnv, VectorEnvWrapper
from tianshou.env.worker import DummyEnvWorker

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
        if any(not isinstance(r, tuple | list) or len(r) != 2 or not isinstance(r[1], dict) for r in results):
            raise UsageError("The env's reset() must return (observation, info), where info is a dict.")
        return self.stack([obs for obs, _ in results]), [info for _, info in results]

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
    if len(columns) != 5:
        raise UsageError("The env's step() must return (observation, reward, terminated, truncated, info).")
    obs, rewards, terminated, truncated, infos = columns
    try:
        rew = np.array(rewards, np.float64).reshape(len(infos))
    except (TypeError, ValueError):
        raise UsageError(f"The env's reward must be one number, not {rewards[0]!r}.") from None
    flags = np.array((terminated, truncated), bool).reshape(2, len(infos))
    return stack(obs), rew, flags[0], flags[1], list(infos)
