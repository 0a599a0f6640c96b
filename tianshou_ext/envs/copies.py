"""The copies of a run's env. Making one may be slow, or may connect to a real plant, so each serves every stage.

Inside `shared_copies`, an env that the probe or the evaluations close stays open for whoever asks next. The steps that
are taken outside training are counted there too. A batched simulator is made once, and all stages take turns on it.
"""

import contextlib
import contextvars
import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from tianshou_ext.envs.batched.env import BatchedEnv
from tianshou_ext.envs.batched.simulator import Simulator
from tianshou_ext.envs.make import POOL, AnyEnv, EnvSource, build_env
from tianshou_ext.settings.declared import Values


@dataclass
class _Copies:
    idle: list[tuple[EnvSource, str, AnyEnv]] = field(default_factory=list)
    """Each with what made it, and its arguments as text."""
    simulators: list[tuple[EnvSource, str, Simulator]] = field(default_factory=list)
    only_simulators: bool = False
    extra_steps: int = 0
    process: int = field(default_factory=os.getpid)

    def close_simulators(self) -> None:
        for *_, simulator in self.simulators:
            simulator.close()


_shared = contextvars.ContextVar[_Copies | None]("copies", default=None)


def _current() -> _Copies | None:
    """A forked worker inherits the variable, but must make its own copy."""
    copies = _shared.get()
    return copies if copies and copies.process == os.getpid() else None


@contextlib.contextmanager
def shared_copies(only_simulators: bool = False) -> Iterator[None]:
    """Around one run, from choosing its algorithm to its verdict. Or around a call that opens an env more than once."""
    if only_simulators and _current():
        yield
        return
    copies = _Copies(only_simulators=only_simulators)
    with contextlib.ExitStack() as stack:
        stack.callback(_shared.reset, _shared.set(copies))
        stack.callback(copies.close_simulators)
        stack.callback(close_idle)
        yield


def open_copy(source: EnvSource, kwargs: Values, leave: int = 0) -> AnyEnv:
    """An idle copy if there are more than `leave`, or if no new one opens. Else a new one.

    An EnvPool is always new, since it is seeded as it is made.
    """
    copies = _current()
    if copies is None or (isinstance(source, str) and source.startswith(POOL)):
        return build_env(source, copy.deepcopy(kwargs))  # An env may change its arguments.
    key = (source, repr(kwargs))
    if found := [own[2] for own in copies.simulators if own[:2] == key]:
        return BatchedEnv(found[0], owns=False)
    places = [place for place, idle in enumerate(copies.idle) if idle[:2] == key]
    if len(places) > leave:
        return copies.idle.pop(places[0])[2]
    try:
        env = build_env(source, copy.deepcopy(kwargs))
    except Exception:  # A simulator may allow one copy at a time.
        if places:
            return copies.idle.pop(places[0])[2]
        if not copies.idle:
            raise
        close_idle()
        env = build_env(source, copy.deepcopy(kwargs))

    if isinstance(env, BatchedEnv):
        copies.simulators.append((*key, env.simulator))
        env.owns = False
    if isinstance(env, BatchedEnv) or copies.only_simulators:
        return env

    def release(**_: object) -> None:
        if all(idle[2] is not env for idle in copies.idle):
            copies.idle.append((*key, env))

    vars(env)["close"] = release  # On the env itself, so that the wrappers around it still get their own close().
    return env


def retire(env: AnyEnv) -> None:
    """Let its next close() really close it."""
    if getattr(vars(env).get("close"), "__module__", None) == __name__:
        del vars(env)["close"]


def close_idle() -> None:
    copies = _current()
    with contextlib.ExitStack() as stack:
        while copies and copies.idle:
            env = copies.idle.pop()[2]
            retire(env)
            stack.callback(env.close)


def count_extra_steps(steps: int) -> None:
    if copies := _current():
        copies.extra_steps += steps


def extra_steps() -> int:
    """Those that this run has taken outside training so far."""
    copies = _current()
    return copies.extra_steps if copies else 0
