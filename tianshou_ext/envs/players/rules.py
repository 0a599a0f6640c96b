"""A user's rule may keep state, in any form. Episodes that run side by side must not share it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
from gymnasium import Space
from pettingzoo import AECEnv, ParallelEnv

from tianshou_ext.engine.global_rng import global_rng_state, restore_global_rng
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.references import call_problem, closed_over, instructions, is_users_module
from tianshou_ext.tree import Info, Raw

Rule = Callable[..., Raw]
_NO_STATE = (ModuleType, type, gym.Env, gym.vector.VectorEnv, AECEnv, ParallelEnv)
"""A rule may refer to these, but they are no part of it."""
_TRIAL_CALLS = 12


class SharedState(UsageError):
    """The rule has state, and cannot be copied."""


def takes_info(rule: Rule) -> bool:
    """A second parameter with a default, as in `rule(obs, level=4500)`, is left alone unless it is called info."""
    try:
        parameters = inspect.signature(rule).parameters.values()
    except ValueError:  # It is built in.
        return False
    second = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:2]
    return any(p.default is p.empty or p.name in ("info", "infos") for p in second)


def resets_of(rule: object, seen: set[int] | None = None) -> list[Callable[[], object]]:
    """The rule's `reset`, or else those of the objects that it is a method of, is bound to or refers to."""
    seen = set() if seen is None else seen
    if id(rule) in seen or isinstance(rule, _NO_STATE):
        return []
    seen.add(id(rule))
    reset = getattr(rule, "reset", None)
    if callable(reset) and not call_problem(reset):
        return [reset]
    return [found for part in _parts(rule) for found in resets_of(part, seen)]


def own_copy(rule: Rule, observation_space: Space | None, name: str) -> Rule:
    """For one of several episodes that run side by side. A rule without state is shared as it is."""
    if not (resets_of(rule) or _remembers(rule, observation_space)):
        return rule
    try:
        return _cloned(rule, {})
    except Exception as error:
        raise SharedState(
            f"{name} keeps state and cannot be copied ({error}), but here it must play several episodes at once. "
            "Give its class, so that each gets a new one."
        ) from error


def _cloned(part: Any, memo: dict[int, Any]) -> Any:
    """As `copy.deepcopy`, but the user's functions also get their own closures and global variables."""
    if id(part) in memo or isinstance(part, _NO_STATE):
        return memo.get(id(part), part)
    if isinstance(part, functools.partial):
        keywords = {name: _cloned(value, memo) for name, value in part.keywords.items()}
        return functools.partial(_cloned(part.func, memo), *(_cloned(value, memo) for value in part.args), **keywords)
    if not _is_users_function(part):
        return copy.deepcopy(part, memo)
    scope = memo.setdefault(id(part.__globals__), dict(part.__globals__))
    cells = tuple(memo.setdefault(id(cell), CellType()) for cell in part.__closure__ or ())
    memo[id(part)] = clone = FunctionType(part.__code__, scope, part.__name__, copy.deepcopy(part.__defaults__), cells)
    clone.__kwdefaults__ = copy.deepcopy(part.__kwdefaults__)
    scope |= {name: _cloned(value, memo) for name, value in _globals_used(part).items()}
    for cell, original in zip(cells, part.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            cell.cell_contents = _cloned(original.cell_contents, memo)
    vars(clone).update({name: _cloned(value, memo) for name, value in vars(part).items()})
    return clone


def _is_users_function(part: object) -> bool:
    if not isinstance(part, FunctionType):
        return False
    module = inspect.getmodule(part)
    return module is None or module.__name__ == "__main__" or is_users_module(module)


def _globals_used(function: FunctionType) -> dict[str, object]:
    names = {step.argval for step in instructions(function.__code__) if step.opname == "LOAD_GLOBAL"}
    return {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}


def _parts(rule: Any) -> list[object]:
    if isinstance(rule, MethodType):
        return [rule.__self__]
    if isinstance(rule, functools.partial):
        return [rule.func, *rule.args, *rule.keywords.values()]
    if not _is_users_function(rule):
        return []
    return [*closed_over(rule), *(rule.__defaults__ or ()), *_globals_used(rule).values()]


def _remembers(rule: Rule, space: Space | None) -> bool:
    """Whether two clones that see the same observations in opposite orders answer differently."""
    if space is None or (isinstance(rule, FunctionType) and all(isinstance(x, _NO_STATE) for x in _parts(rule))):
        return False
    space = copy.deepcopy(space)
    before = global_rng_state()
    space.seed(0)
    observations = [space.sample() for _ in range(_TRIAL_CALLS)]
    extra: list[Info] = [{}] if takes_info(rule) else []

    def answers(order: list[Raw]) -> list[str]:
        clone = _cloned(rule, {})
        return [repr(clone(copy.deepcopy(obs), *extra)) for obs in order]

    try:
        return answers(observations) != answers(observations[::-1])[::-1]
    except Exception:  # It cannot be cloned, or it takes only observations that the env would really give.
        return False
    finally:
        restore_global_rng(before)
