"""The user's own code in a run's settings: by name where it can be imported, and else by a fingerprint."""

import contextlib
import dis
import functools
import hashlib
import importlib
import inspect
import operator
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tianshou_ext.errors import UsageError, unknown

_FIXED = (tuple, type, FunctionType, CodeType, functools.partial)


class SelfNamed:
    """One of the package's own objects, which knows what to be called in a run's settings."""

    @property
    def reference(self) -> str:
        raise NotImplementedError


def import_user_module(name: str) -> ModuleType:
    """Also from the working directory, which an installed command does not have on its path."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UsageError(f"{name!r} is not a module's name. For make_env in my_env.py, write my_env:make_env.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r}. Install it, or run from the folder it is in.") from error


def find(reference: object, setting: str) -> Any:
    """What `module:name` names. Anything but text stands for itself."""
    if not isinstance(reference, str):
        return reference
    if is_unnamed(reference):
        raise UsageError(
            f"This run's {setting} {reference} cannot be imported. Give it again, as {setting}= in Python."
        )
    module, _, name = reference.rpartition(":")
    if not module:
        raise UsageError(f"{setting} takes a name such as my_module:{name}, not {reference!r}.")
    members = import_user_module(module)
    try:
        return operator.attrgetter(name)(members)
    except AttributeError:
        raise unknown(f"name in {module}", name, dir(members)) from None


def import_name(value: object) -> str:
    """The text that finds this again in another process, or "" if there is none."""
    module = getattr(value, "__module__", "__main__")
    name = getattr(value, "__qualname__", "")
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if module != "__main__" and operator.attrgetter(name)(sys.modules[module]) is value:
            return f"{module}:{name}"
    return ""


def is_unnamed(reference: object) -> bool:
    return isinstance(reference, str) and reference.startswith("<")


def reference_to(value: object, data: bool = True) -> str:
    """`module:name`, or a label such as `<lambda 1a2b3c4d>`, which differs where the code or its data does.

    Without `data`, lists, dicts and other objects that the code may change are left out.
    """
    if isinstance(value, str):
        return value
    if name := value.reference if isinstance(value, SelfNamed) else import_name(value):
        return name
    label = getattr(getattr(value, "func", value), "__name__", type(value).__name__).strip("<>")
    digest = hashlib.sha256()
    seen = dict[int, object]()
    pending = [value]
    while pending:
        item = pending.pop()
        if item is None or isinstance(item, str | bytes | int | float):
            digest.update(repr(item).encode("utf-8", "replace"))
        elif isinstance(item, tuple) or id(item) not in seen:
            seen[id(item)] = item
            pending += _makings(item) if data or isinstance(item, _FIXED) else [type(item)]
    return f"<{label} {digest.hexdigest()[:8]}>"


def _makings(item: Any) -> list[object]:
    """All that decides how `item` behaves, without where it is written or when it was made."""
    if isinstance(item, ModuleType) or (isinstance(item, type | FunctionType) and import_name(item)):
        return [import_name(item) or item.__name__]
    if isinstance(item, FunctionType):
        cells = closed_over(item)
        steps = list(instructions(item.__code__))
        used = [item.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
        read = [step.argval for step in steps if step.opname == "LOAD_ATTR"]
        used += [vars(module).get(name) for module in filter(is_users_module, [*used, *cells]) for name in read]
        return [item.__code__, item.__defaults__, item.__kwdefaults__, *cells, *used]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_consts, item.co_names]
    if isinstance(item, type):
        members = [
            (name, part)
            for name, part in sorted(vars(item).items())
            if not name.startswith(("__", "_abc", "_is_protocol")) or isinstance(part, FunctionType)
        ]
        return [item.__name__, item.__bases__, *members]
    if isinstance(item, property | staticmethod | classmethod):
        return [getattr(item, "fget", None), getattr(item, "__func__", None)]
    if isinstance(item, dict):
        return [pair for pair in item.items() if pair[0] != "_np_random"]
    if isinstance(item, list | tuple | set | frozenset):
        return [len(item), *(item if isinstance(item, list | tuple) else sorted(item, key=repr))]
    if hasattr(item, "__array__") and not hasattr(item, "columns"):
        with contextlib.suppress(Exception):
            array = np.asarray(item)
            return [array.shape, array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()]
    with contextlib.suppress(Exception):
        return [type(item), *item.__reduce_ex__(4)[1:3]]
    return [type(item)]


def closed_over(function: FunctionType) -> list[object]:
    return [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from instructions(inner) if isinstance(inner, CodeType) else ()


def is_users_module(module: object) -> bool:
    """One that is neither installed nor this package's."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    installed = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)) + os.sep)
    return isinstance(file, str) and not file.startswith(installed) and "-packages" not in file


def call_problem(function: Callable[..., object], /, *args: object, **kwargs: object) -> str:
    """Why it cannot be called with these, or nothing."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # It is built in, and shows no signature.
        pass
    return ""
