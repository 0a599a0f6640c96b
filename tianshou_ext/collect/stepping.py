"""One way to step every kind of vector env, with observations as trees."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from tianshou.env import BaseVectorEnv, VectorEnvWrapper
from tianshou.env.worker import DummyEnvWorker

from tianshou_ext.envs.generators import Generators, States
from tianshou_ext.envs.results import Steps, checked_reset, unpack_steps
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.vector.workers import RemoteWorker
from tianshou_ext.envs.wrappers import with_masks_in_info
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.infos import Infos, boxed, put_infos
from tianshou_ext.spaces.observations import stacker
from tianshou_ext.tree import Fields, Raw, State, Tree, leaves, tree_map

Starts = tuple[Tree, Infos]


class Stepper(ABC):
    count: int
    lockstep = False
    """Whether all the envs must take every step. Their episodes then cannot be replayed one by one."""
    idle: np.ndarray | None = None
    """Which envs spent the last step on starting an episode, and so made no transition."""

    @property
    def was_borrowed(self) -> bool:
        """Whether another has used the envs since their episodes began, so that those cannot go on."""
        return False

    @abstractmethod
    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> Starts: ...

    @abstractmethod
    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps: ...

    def generators(self, env: int) -> States:
        return {}

    def replaying(
        self, env: int, seeding: Values, generators: States | None
    ) -> contextlib.AbstractContextManager[Starts]:
        """Begin an episode again: from its seed, or else from the states that the env's generators had."""
        raise NotImplementedError

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:  # noqa: B027
        pass


class WorkerStepper(Stepper):
    """Talks to a Tianshou vector env's workers directly, which is faster and allows Tuple observations.

    One that overrides `step`, such as a wrapper, is called through its public methods.
    """

    def __init__(self, envs: BaseVectorEnv) -> None:
        if envs.is_async:
            raise UsageError("FastCollector steps all envs together. Build them without wait_num or timeout.")
        self.envs = envs
        self.count = len(envs)
        direct = type(envs).step is BaseVectorEnv.step
        while isinstance(envs, VectorEnvWrapper):
            envs = envs.venv
        self._workers: list[Any] = envs.workers
        self._direct = direct
        self._local = list[gym.Env]()
        if isinstance(envs.workers[0], DummyEnvWorker):
            for held in map(vars, self._workers):
                held["env"] = with_masks_in_info(held["env"])
                self._local.append(held["env"])
        self._generators = [Generators(env) for env in self._local]
        # DummyVectorEnv reports the spaces of the unwrapped env.
        self.stack = stacker(self._local[0].observation_space if self._local else envs.observation_space[0])

    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> Starts:
        results: list[Raw] = []
        for i, arguments in zip(ids, kwargs, strict=True):
            if self._direct:
                self._workers[i].send(None, **arguments)
            else:
                results.append([part[0] for part in self.envs.reset([i], **arguments)])
        if self._direct:
            results = [self._workers[i].recv() for i in ids]
        obs, infos = zip(*map(checked_reset, results), strict=True)
        return self.stack(obs), list(infos)

    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps:
        if not self._direct:
            return unpack_steps(self.stack, list(zip(*self.envs.step(actions, list(ids)), strict=True)))
        if local := self._local:
            return unpack_steps(self.stack, [local[i].step(actions[row]) for row, i in enumerate(ids)])
        for i, action in zip(ids, actions, strict=True):
            self._workers[i].send(action)
        return unpack_steps(self.stack, [self._workers[i].recv() for i in ids])

    def generators(self, env: int) -> States:
        worker = self._workers[env]
        if self._local or isinstance(worker, RemoteWorker):
            return self._generators[env].read() if self._local else worker.call("read_generators")
        return Generators({"np_random": worker.get_env_attr("np_random")}).read()

    @contextlib.contextmanager
    def replaying(self, env: int, seeding: Values, generators: States | None) -> Iterator[Starts]:
        starts = self.reset([env], [seeding])
        if generators is not None:
            self._restore_generators(env, generators)
            starts = self.reset([env], [{}])
        yield starts

    def _restore_generators(self, env: int, states: States) -> None:
        if self._local:
            self._generators[env].write(states)
        elif isinstance(worker := self._workers[env], RemoteWorker):
            worker.call("write_generators", states)
        else:
            Generators({"np_random": (rng := worker.get_env_attr("np_random"))}).write(states)
            worker.set_env_attr("np_random", rng)


class PlainStepper(Stepper):
    """Observations and actions stay as the env has them, for players that are no policy of this run."""

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self.envs = envs
        self.count = len(envs)

    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> Starts:
        results = [checked_reset(self.envs[i].reset(**given)) for i, given in zip(ids, kwargs, strict=True)]
        return boxed([obs for obs, _ in results]), [info for _, info in results]

    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps:
        return unpack_steps(boxed, [self.envs[i].step(action) for i, action in zip(ids, actions, strict=True)])


class NativeStepper(Stepper):
    lockstep = True

    def __init__(self, envs: NativeEnvs, plain: bool = False) -> None:
        """With `plain`, observations stay as the env has them."""
        self.envs = envs
        self.count = len(envs)
        envs.plain = plain
        self._ended = self._nobody = np.zeros(self.count, bool)

    @property
    def was_borrowed(self) -> bool:
        return self.envs.batched is not None and self.envs.batched.was_borrowed

    def reset(self, ids: Sequence[int], kwargs: Sequence[Values]) -> Starts:
        """Only the first `kwargs` count."""
        if not kwargs[0] and self._ended[ids].all() and not self.was_borrowed:
            return self.envs.starts(ids)
        self._ended = self._nobody
        return self.envs.reset(kwargs[0].get("seed"))

    def step(self, ids: Sequence[int], actions: np.ndarray) -> Steps:
        idle = self._ended if self.envs.mode == AutoresetMode.NEXT_STEP else self._nobody
        steps = self.envs.step(actions, idle)
        self.idle = idle if np.count_nonzero(idle) else None
        self._ended = steps[2] | steps[3]
        return steps


def stepper_for(envs: BaseVectorEnv | NativeEnvs) -> Stepper:
    return NativeStepper(envs) if isinstance(envs, NativeEnvs) else WorkerStepper(envs)


def restart_rows(obs: Tree, infos: Infos, state: Fields | None, rows: list[int], starts: Starts) -> None:
    """Put new episodes' first observations in these rows, and clear their memories."""
    index = np.array(rows)
    tree_map(lambda current, new: current.__setitem__(index, new), obs, starts[0])
    put_infos(infos, rows, starts[1])
    forget(state, index)


def forget(state: Fields | None, rows: list[int] | np.ndarray) -> None:
    for array in leaves(state or {}):
        array[rows] = 0
