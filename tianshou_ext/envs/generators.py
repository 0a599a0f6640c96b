"""An env's own random generators, whose states let an episode be played again without seeding the env."""

import contextlib
import functools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

_KINDS = (np.random.Generator, np.random.RandomState, random.Random)
_WRAPPED = ("env", "aec_env")
_DEPTH = 3
Path = tuple[str, ...]
States = dict[Path, Any]


class Generators:
    """Those among the attributes of the env and its wrappers, and of what these hold."""

    def __init__(self, env: object) -> None:
        self.env = env
        self._paths: list[Path] | None = None

    def objects(self) -> list[object]:
        return [self._at(path) for path in _search(self.env, (), _DEPTH, set())]

    def read(self) -> States:
        if self._paths is None:
            self._paths = list(_search(self.env, (), _DEPTH, set()))
        states: States = {}
        for path in self._paths:
            match self._at(path):
                case np.random.Generator() as rng:
                    states[path] = rng.bit_generator.state
                case np.random.RandomState() as rng:
                    states[path] = rng.get_state(legacy=False)
                case random.Random() as rng if not isinstance(rng, random.SystemRandom):
                    states[path] = rng.getstate()
        return states

    def write(self, states: States) -> None:
        """An env that has changed may lack some, which replaying its episode then shows."""
        now = _by_place(_search(self.env, (), _DEPTH, set()))
        moved = {path: now.get(place, path) for place, path in _by_place(states).items()}
        as_saved = all(isinstance(self._at(path), _KINDS) for path in states)
        for path, state in states.items():
            with contextlib.suppress(TypeError, ValueError):
                match self._at(path if as_saved else moved[path]):
                    case np.random.Generator() as rng:
                        rng.bit_generator.state = state
                    case np.random.RandomState() as rng:
                        rng.set_state(state)
                    case random.Random() as rng:
                        rng.setstate(state)

    def _at(self, path: Sequence[str]) -> object:
        return functools.reduce(lambda owner, name: _attributes(owner).get(name), path, self.env)


def _by_place(paths: Iterable[Path]) -> dict[tuple[Path, int], Path]:
    """Keys that stay the same when a wrapper comes or goes: a path without the wrappers, and its rank from inside."""
    places: dict[tuple[Path, int], Path] = {}
    for path in sorted(paths, key=len, reverse=True):
        own = tuple(name for name in path if name not in _WRAPPED)
        places[own, sum(own == other for other, _ in places)] = path
    return places


def _attributes(owner: object) -> Mapping[str, object]:
    return owner if type(owner) is dict else getattr(owner, "__dict__", {})


def _search(owner: object, path: Path, depth: int, seen: set[int]) -> Iterator[Path]:
    attributes = _attributes(owner)
    for name in sorted(filter(lambda name: isinstance(name, str), attributes), key=lambda name: name not in _WRAPPED):
        if id(value := attributes[name]) in seen or isinstance(value, ModuleType | type):
            continue
        if isinstance(value, _KINDS):
            yield (*path, name)
        elif _attributes(value) and (left := depth if name in _WRAPPED else depth - 1):
            seen.add(id(value))
            yield from _search(value, (*path, name), left, seen)
