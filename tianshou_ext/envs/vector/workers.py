"""An env in this process, in a subprocess or on Ray, behind Tianshou's worker interface. Failures say what happened."""

import contextlib
import copy
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import gymnasium as gym
from tianshou.env.worker import DummyEnvWorker, EnvWorker

from tianshou_ext.engine.global_rng import restore_global_rng, seeded_state
from tianshou_ext.envs.generators import Generators, States
from tianshou_ext.envs.results import checked_reset, checked_step
from tianshou_ext.envs.vector.local_ray import running_ray
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.settings.declared import Values
from tianshou_ext.tree import Raw

Make = Callable[[], gym.Env]
_CLOSE_SECONDS = 3
_STARTING = threading.Lock()


class Hosted:
    """What a worker does with its env. Attributes are those of the outermost layer that has them."""

    def __init__(self, env: gym.Env, info_keys: Sequence[str] = ()) -> None:
        self.env = env
        self.generators = Generators(env)
        self._info_keys = info_keys

    def _filtered(self, result: Sequence[Raw]) -> Raw:
        """The rest of `info` is never read, and may not survive pickling."""
        return *result[:-1], {key: result[-1][key] for key in self._info_keys if key in result[-1]}

    def reset(self, kwargs: Values) -> Raw:
        if (seed := kwargs.get("seed")) is not None:  # For an env that draws from this process's global generators.
            restore_global_rng(seeded_state(seed))
        return self._filtered(checked_reset(self.env.reset(**kwargs)))

    def step(self, action: Raw) -> Raw:
        return self._filtered(checked_step(self.env.step(copy.copy(action))))  # Ray's arrays are read-only.

    def _owner(self, key: str) -> object:
        found = list(layers(self.env))
        # The policy's spaces are those of our wrappers. All else is looked for in the user's own layers first.
        for layer in (
            found if key.endswith("_space") else sorted(found, key=lambda x: type(x).__module__.startswith(__package__))
        ):
            if key in vars(layer) or hasattr(type(layer), key):
                return layer
        raise UsageError(f"The env has no attribute {key!r}.")

    def get(self, key: str) -> Raw:
        return getattr(self._owner(key), key)

    def set(self, key: str, value: Raw) -> None:
        setattr(self._owner(key), key, value)

    def read_generators(self) -> States:
        return self.generators.read()

    def write_generators(self, states: States) -> None:
        self.generators.write(states)

    def render(self) -> Raw:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class InlineWorker(DummyEnvWorker):
    def get_env_attr(self, key: str) -> Raw:
        return Hosted(self.env).get(key)

    def set_env_attr(self, key: str, value: Raw) -> None:
        Hosted(self.env).set(key, value)


class _Server:
    """Makes the env at the first request. It answers with a result, or with the error to raise."""

    def __init__(self, payload: bytes | Callable[[], Hosted]) -> None:
        self._payload = payload
        self._hosted: Hosted | None = None

    def answer(self, name: str, args: Sequence[Raw]) -> Raw:
        try:
            if self._hosted is None:
                self._hosted = (self._payload if callable(self._payload) else pickle.loads(self._payload))()
            return getattr(self._hosted, name)(*args)
        except UsageError as error:
            return UsageError(str(error))
        except Exception:
            return TrainingError(f"The env raised an exception in its subprocess:\n{traceback.format_exc()}")


class RemoteWorker(EnvWorker, ABC):
    @abstractmethod
    def _post(self, name: str, *args: Raw) -> None: ...

    @abstractmethod
    def _fetch(self) -> Raw: ...

    def call(self, name: str, *args: Raw) -> Raw:
        """A method of `Hosted`."""
        self._post(name, *args)
        return self.recv()

    def recv(self) -> Raw:
        if isinstance(result := self._fetch(), UsageError | TrainingError):
            raise result
        return result

    def send(self, action: Raw, **kwargs: Raw) -> None:
        self._post(*(("reset", kwargs) if action is None else ("step", action)))

    def get_env_attr(self, key: str) -> Raw:
        return self.call("get", key)

    def set_env_attr(self, key: str, value: Raw) -> None:
        self.call("set", key, value)

    def reset(self, **kwargs: Raw) -> Raw:
        return self.call("reset", kwargs)

    def render(self, **kwargs: Raw) -> Raw:
        return self.call("render")


class ProcessWorker(RemoteWorker):
    """Starts from a clean interpreter, since forking is unsafe once this process has threads or CUDA."""

    def __init__(self, make: Make, payload: bytes | Callable[[], Hosted]) -> None:
        clean = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        try:
            self._start("fork" if callable(payload) else clean, payload)
        except ChildProcessError:  # This process was forked from the one that the fork server belongs to.
            self._start("spawn", payload)
        try:
            super().__init__(make)
        except BaseException:
            self.close_env()
            raise

    def _start(self, method: str, payload: bytes | Callable[[], Hosted]) -> None:
        context: Any = multiprocessing.get_context(method)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, payload, dict(os.environ)), daemon=True)
        with _STARTING, theirs, contextlib.nullcontext() if method == "fork" else _script_hidden():
            if method == "forkserver":
                context.set_forkserver_preload([__name__])
            self.process.start()

    def _post(self, name: str, *args: Raw) -> None:
        with contextlib.suppress(ConnectionError):  # `_fetch` reports it.
            self.connection.send((name, args))

    def _fetch(self) -> Raw:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(_CLOSE_SECONDS)
            return TrainingError(f"An env's process died with exit code {self.process.exitcode}.")

    def close_env(self) -> None:
        self._post("close")
        self.process.join(_CLOSE_SECONDS)
        self.process.kill()
        self.process.join()
        self.connection.close()


@contextlib.contextmanager
def _script_hidden() -> Iterator[None]:
    """Or multiprocessing would run the user's script again in the worker. Its code travels in the payload."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _serve(connection: Connection, payload: bytes | Callable[[], Hosted], environment: dict[str, str]) -> None:
    """Leaves signals to the parent, which saves first, and ends with the parent even if the env hangs."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited by a simulator that the env starts.
    os.environ.update(environment)
    parent = multiprocessing.parent_process()
    server = _Server(payload)
    name = ""
    assert parent is not None
    threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()  # type: ignore[func-returns-value]
    with contextlib.suppress(EOFError, ConnectionError):
        while name != "close":
            name, args = connection.recv()
            connection.send(server.answer(name, args))


class RayWorker(RemoteWorker):
    def __init__(self, make: Make, payload: bytes) -> None:
        self._actor = running_ray().remote(num_cpus=0)(_Server).remote(payload)
        super().__init__(make)

    def _post(self, name: str, *args: Raw) -> None:
        running_ray()
        self._pending = self._actor.answer.remote(name, args)

    def _fetch(self) -> Raw:
        ray = running_ray()
        try:
            return ray.get(self._pending)
        except ray.exceptions.RayError as error:
            return TrainingError(f"An env's Ray worker died: {error}")

    def close_env(self) -> None:
        with contextlib.suppress(TrainingError):  # The worker ended with Ray.
            self._post("close")
            running_ray().wait([self._pending], timeout=_CLOSE_SECONDS)
            running_ray().kill(self._actor)
