"""Settings that hold the user's own code or data: the forms that they take, and what a run folder keeps of them."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Declaration, Shapes, Values
from tianshou_ext.settings.literals import plain, read_pairs
from tianshou_ext.settings.references import find, is_unnamed, reference_to
from tianshou_ext.tree import tree_map

Code = str | Callable[..., object]
"""A function or a class, or `module:name`."""
Wrapper = tuple[Code, Values]
SELF = "self"
RANDOM = "random"


def _words(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [] if value.strip() in ("[]", "none") else value.replace(",", " ").split()
    return [value] if callable(value) else [] if value is None else list(value)


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))


def _code(value: object) -> Code:
    if isinstance(value, torch.nn.Module):
        raise UsageError("Give a function or a class that makes the module, since each network needs its own.")
    if not (callable(value) or isinstance(value, str)):
        raise TypeError
    return value


def _wrapper(value: Any) -> Wrapper:
    if isinstance(value, functools.partial) and not value.args:
        value = value.func, value.keywords
    code, kwargs = value if isinstance(value, tuple | list) else (value, {})
    if is_unnamed(kwargs):
        return kwargs, {}
    return _code(code), read_pairs(kwargs) if isinstance(kwargs, str) else dict(kwargs)


def _wrappers(value: Any) -> tuple[Wrapper, ...]:
    if isinstance(value, str) and _words(value):  # Each wrapper's name, then its NAME=VALUE pairs.
        value = [[*text.split(maxsplit=1), ""][:2] for text in re.split(r"\s+(?=[\w.]+:[\w.]+(?:\s|$))", value.strip())]
    return tuple(map(_wrapper, _words(value)))


def _stored_wrapper(wrapper: Wrapper) -> object:
    code, kwargs = wrapper
    changed: list[str] = []
    with contextlib.suppress(TypeError):
        values = plain(kwargs, changed)
        if not changed:
            return [reference_to(code), repr(values)] if kwargs else reference_to(code)
    return reference_to(functools.partial(find(code, "wrappers"), **kwargs))


def _label(value: object) -> str:
    return reference_to(value, data=False)


def code_setting(help: str, shapes: Shapes, form: str = "MODULE:NAME") -> Any:
    def read(value: object) -> Code | None:
        return None if _is_none(value) else _code(value)

    return Declaration(help, shapes, form=form, read=read, store=reference_to).field(None)


def wrappers_setting(help: str, shapes: Shapes) -> Any:
    def store(wrappers: tuple[Wrapper, ...]) -> list[object]:
        return list(map(_stored_wrapper, wrappers))

    form = "MODULE:NAME [NAME=VALUE ...] ..."
    return Declaration(help, shapes, form=form, read=_wrappers, store=store).field(())


def functions_setting(help: str, shapes: Shapes) -> Any:
    return Declaration(
        help,
        shapes,
        form="MODULE:NAME ...",
        read=lambda value: tuple(map(_code, _words(value))),
        store=lambda value: list(map(_label, value)),
    ).field(())


def names_setting(help: str, shapes: Shapes) -> Any:
    def read(value: object) -> tuple[str, ...]:
        return tuple(map(os.fspath, _words(value)))

    return Declaration(help, shapes, form="NAME ...", read=read).field(())


def object_setting(help: str, shapes: Shapes, form: str = "MODULE:NAME", by_content: bool = False) -> Any:
    def read(value: object) -> object:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        return None if _is_none(value) else value

    return Declaration(help, shapes, form=form, read=read, store=reference_to if by_content else _label).field(None)


def _player(value: object, setting: str) -> object:
    """A run folder is kept by its full path, so that it is found from anywhere."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    words = (SELF, RANDOM) if setting == "opponents" else (RANDOM,)
    if isinstance(value, str) and value not in words and os.path.exists(value):
        return os.path.abspath(value)
    if isinstance(value, str) and value not in words and ":" not in value and not is_unnamed(value):
        if setting == "baseline" and os.path.isabs(value):  # It has moved since, which must not lock the run.
            return value
        raise UsageError(f"{setting} takes {', '.join(words)}, a run folder or MODULE:NAME, but there is no {value!r}.")
    if hasattr(value, "act_for") or callable(value) or isinstance(value, str):
        return value
    raise UsageError(f"{setting} takes {', '.join(words)}, a run folder or a function, not {value!r}.")


def read_players(value: Any, setting: str) -> object:
    """One player, or a dict of them by agent."""
    if isinstance(value, str) and "=" in value and not os.path.exists(value) and not os.path.isabs(value):
        value = dict(pair.split("=", 1) for pair in re.split(r"\s+(?=[^\s/=]+=)", value.strip()))
    if isinstance(value, Mapping):
        return {str(seat): _player(who, setting) for seat, who in value.items()}
    return None if _is_none(value) else _player(value, setting)


def player_setting(help: str, shapes: Shapes) -> Any:
    read = functools.partial(read_players, setting="baseline")
    store = functools.partial(tree_map, _label)
    return Declaration(help, shapes, form="WHO|AGENT=WHO ...", read=read, store=store).field(None)


def opponents_setting(help: str, shapes: Shapes) -> Any:
    store = functools.partial(tree_map, reference_to)
    return Declaration(
        help,
        shapes,
        form="WHO|AGENT=WHO ...",
        read=functools.partial(read_players, setting="opponents"),
        store=store,
    ).field(None)


_NAME = r"[\w.]+:[\w.]+"


def is_rule(start: object) -> bool:
    """Whether `start_from` holds a rule, or a dict of them, and not a path. A folder may have moved since."""
    if isinstance(start, str):
        return is_unnamed(start) or (bool(re.fullmatch(_NAME, start)) and not os.path.exists(start))
    return start is not None


def _start(value: object) -> object:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    by_agent = isinstance(value, str) and re.fullmatch(rf"(\s*[^\s/=]+=({_NAME}|{RANDOM}))+\s*", value)
    if isinstance(value, str) and not (by_agent and not os.path.exists(value)):
        return None if _is_none(value) else value
    return read_players(value, "start_from")


def start_setting(help: str, shapes: Shapes) -> Any:
    store = functools.partial(tree_map, reference_to)
    return Declaration(help, shapes, form="RUN|RULE|AGENT=RULE ...", read=_start, store=store).field(None)
