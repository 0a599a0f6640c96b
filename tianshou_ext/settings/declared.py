"""Frozen, validated settings. Keywords, flags and TOML values all pass through `Settings`."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import numbers
import operator
import os
import re
import reprlib
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, cast

import numpy as np

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.settings.literals import plain, read_pairs
from tianshou_ext.settings.retired import refuse_retired

Schedule = tuple[tuple[int, float], ...]
"""(env step, value) points: linear between them, constant outside them."""

Values = dict[str, Any]
"""Settings by name."""
Hint = Any
"""A type annotation, as a value."""
Number = TypeVar("Number", int, float)

_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "greater than"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "less than"),
}


class Shapes(enum.Enum):
    """What a setting decides, and so when it may change."""

    NETWORKS = enum.auto()
    """Fixed once a run has begun. A run that starts from another takes it over."""
    START = enum.auto()
    """Fixed once a run has begun."""
    LEARNING = enum.auto()
    """An edit takes effect when the run resumes."""
    SCORES = enum.auto()
    """The same, and scores from before an edit cannot be compared with those after it."""
    NOTHING = enum.auto()
    """Runs that differ only in this learn the same, up to rounding."""


@dataclasses.dataclass(frozen=True)
class Declaration:
    """All that is known of a setting besides its name, type and default."""

    help: str
    shapes: Shapes = Shapes.LEARNING
    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    form: str = ""
    """How it is typed, if it is more than plain data. Then `read` converts that, and `store` gives it for a file."""
    read: Callable[[Any], object] | None = None
    store: Callable[[Any], object] | None = None

    def field(self, default: object) -> Any:
        if isinstance(default, dict):
            return dataclasses.field(default_factory=default.copy, metadata={Declaration: self})
        return dataclasses.field(default=default, metadata={Declaration: self})


def setting(default: object, help: str, shapes: Shapes = Shapes.LEARNING, **bounds: float) -> Any:
    """A dataclass field. Its range is given as `ge`, `gt`, `le` and `lt`."""
    return Declaration(help, shapes, bounds).field(default)


def like(owner: "type[Settings]", name: str, default: object = dataclasses.MISSING) -> Any:
    """The setting of that name in `owner`, perhaps with another default."""
    default = owner.__dataclass_fields__[name].default if default is dataclasses.MISSING else default
    return owner.declarations()[name].field(default)


def value_at(schedule: Schedule, step: int) -> float:
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(step, steps, values))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Converts each field to its declared type and checks its range."""

    def __post_init__(self) -> None:
        vars(self).update(self.converted(vars(self)))
        self.check()

    @classmethod
    def converted(cls, values: Mapping[str, object]) -> Values:
        """The entries that are settings of this class, each in its declared type and within its range."""
        hints = cls.hints()
        result = {}
        for name, given in cls.pick(values).items():
            about = cls.declarations()[name]
            try:
                result[name] = about.read(given) if about.read else _convert(given, hints[name])
            except UsageError:
                raise
            except (TypeError, ValueError, OverflowError):
                form = about.form or describe(hints[name])
                raise UsageError(
                    f"{name} must be {form}, not {reprlib.repr(given) if about.read else repr(given)}."
                ) from None
            if about.bounds:
                _check_range(name, result[name], about.bounds)
        return result

    def check(self) -> None:
        """Refuse combinations of values that cannot work."""

    @classmethod
    def hints(cls) -> dict[str, Hint]:
        return _hints(cast(type, cls))

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        return _declarations(cast(type, cls))

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        for name in values:
            if name not in cls.hints():
                refuse_retired(name)
                raise unknown("setting", name, cls.hints())
        return cls(**values)

    @classmethod
    def pick(cls, values: Mapping[str, object]) -> Values:
        """The entries of `values` that are settings of this class."""
        return {name: value for name, value in values.items() if name in cls.hints()}

    def to_dict(self) -> Values:
        return {name: getattr(self, name) for name in self.hints()}

    def stored(self, known: Values | None = None) -> Values:
        """As plain data, with the user's own code by reference. Those that are `known` are not worked out again."""
        values = self.to_dict()
        for name, value in values.items():
            if value is not None and (store := self.declarations()[name].store):
                values[name] = known[name] if known and name in known else store(value)
        return values


@functools.cache
def _hints(owner: type) -> dict[str, Hint]:
    hints = typing.get_type_hints(owner)
    return {name: hints[name] for name in _declarations(owner)}


@functools.cache
def _declarations(owner: type) -> dict[str, Declaration]:
    return {field.name: field.metadata[Declaration] for field in dataclasses.fields(owner) if field.metadata}


def options(hint: Hint) -> tuple[Hint, ...]:
    """The members of a union, or nothing."""
    return typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else ()


def describe(hint: Hint) -> str:
    """A setting's type in plain words."""
    if options(hint):
        return " or ".join(map(describe, options(hint)))
    if hint == Schedule:
        return "STEP:VALUE points with rising steps"
    origin: Hint = typing.get_origin(hint)
    if origin is Literal:
        return " or ".join(map(repr, typing.get_args(hint)))
    return {
        bool: "true or false",
        int: "a whole number",
        float: "a finite number",
        str: "text",
        tuple: "a list of whole numbers",
        dict: "NAME=VALUE pairs of plain data (bind other objects in a function that makes the env)",
        type(None): "none",
    }[origin or hint]


def _convert(value: object, hint: Hint) -> object:
    word = value.strip().lower() if isinstance(value, str) else None
    if choices := options(hint):
        if type(None) in choices and (value is None or word in ("none", "null")):
            return None
        for option in choices:
            with contextlib.suppress(TypeError, ValueError):
                return _convert(value, option)
        raise ValueError
    origin = typing.get_origin(hint)
    if hint == Schedule:
        return _schedule(value)
    if origin is tuple:
        return tuple(_number(item, int) for item in _items(value))
    if hint is dict:
        return keyword_arguments(value)
    if hint in (int, float):
        return _number(value, hint)
    if origin is Literal and word in typing.get_args(hint):
        return word
    if hint is bool and (isinstance(value, bool | np.bool_) or word in ("true", "false")):
        return word == "true" if word else bool(value)
    if hint is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    raise ValueError


def _number(value: object, kind: type[Number]) -> Number:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        raise TypeError
    if kind is int and (isinstance(value, numbers.Integral) or str(value).isdigit()):
        return kind(value)  # type: ignore[arg-type]
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()]+", value)
    return [value] if isinstance(value, numbers.Real) else list(value)


def _schedule(value: Any) -> Schedule:
    if isinstance(value, str):
        flat = _items(value.replace(":", " "))
        value = zip(flat[::2], flat[1::2], strict=True)
    points = tuple((_number(step, int), _number(level, float)) for step, level in value)
    if not points or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise ValueError
    return points


def keyword_arguments(value: object) -> Values:
    """Only what a run folder can record."""
    value = read_pairs(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError
    plain(dict(value), [])
    return dict(value)


def _check_range(name: str, value: object, bounds: Mapping[str, float]) -> None:
    if isinstance(value, tuple):
        for item in value:
            _check_range(name, item[1] if isinstance(item, tuple) else item, bounds)
    elif isinstance(value, int | float) and not all(_BOUNDS[k][0](value, v) for k, v in bounds.items()):
        allowed = " and ".join(f"{_BOUNDS[kind][1]} {limit}" for kind, limit in bounds.items())
        raise UsageError(f"{name} must be {allowed}, not {value}.")


def as_text(value: object) -> str:
    """A setting's value as it is typed after its flag."""
    if isinstance(value, dict):
        return " ".join(f"{name}={item}" for name, item in value.items()) or "{}"
    if isinstance(value, tuple | list):
        return " ".join(":".join(map(str, v)) if isinstance(v, tuple | list) else str(v) for v in value) or "[]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
