"""Keyword arguments as text, with their Python types kept and no code run."""

import ast
import contextlib
import hashlib
import json
import math
import re
import tomllib
from collections.abc import Mapping
from typing import Any

import numpy as np
import tomli_w

from tianshou_ext.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "nan": math.nan}
_PLAIN = (type(None), bool, int, float, str)


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


def _parse(text: str) -> Any:
    try:
        return ast.literal_eval(_Words().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


def read_pairs(text: str) -> dict[str, object]:
    """From `a=1 max-cycles=50`, from JSON, or from a dict as Python prints it."""
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except ValueError:
            return dict(_parse(text))
    pairs = {}
    words = re.split(r"[\s,]+(?=[^\W\d][\w.-]*=)", text.strip())
    while words and words != [""]:
        name, value = words.pop(0).split("=", 1)
        while words and value[:1] in tuple("'\"") and not _is_literal(value):  # A quoted text with a = in it.
            value += f" {words.pop(0)}"
        if (name := name.replace("-", "_")) in pairs:
            raise UsageError(f"{name} is given twice in {text!r}.")
        if not _is_literal(value) and (value[:1] in tuple("([{'\"") or _is_literal([*value.split(), ""][0])):
            raise UsageError(
                f"It is unclear what {name}={value} means. Write each argument as NAME=VALUE, and text that "
                "starts like a number or a list in quotes."
            )
        pairs[name] = _parse(value) if _is_literal(value) else value
    return pairs


def _is_literal(text: str) -> bool:
    try:
        _parse(text)
    except ValueError:
        return False
    return True


def plain(value: object, changed: list[str]) -> Any:
    """`value` in types that text can hold. `changed` gets the name of each type that had to give way to its base."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
        return value.item()
    kind: Any
    for kind in (dict, list, tuple, set, str, int, float):
        if isinstance(value, kind):
            changed += [] if type(value) is kind else [type(value).__name__]
            if isinstance(value, dict):
                return {plain(key, changed): plain(item, changed) for key, item in value.items()}
            if isinstance(value, list | tuple | set):
                return kind([plain(item, changed) for item in value])
            return str.__str__(value) if kind is str else kind(value)
    raise TypeError(f"{type(value).__name__} is not plain data")


def storable(pairs: Mapping[str, object]) -> dict[str, object]:
    """With a label, such as `<Point 1a2b3c4d>`, for each value that text would bring back as another type."""
    values = {}
    for name, value in pairs.items():
        changed: list[str] = []
        values[name] = plain(value, changed)
        if changed:
            values[name] = f"<{changed[0]} {hashlib.sha256(repr(values[name]).encode()).hexdigest()[:8]}>"
    return values


def check_restored(pairs: Mapping[str, object]) -> None:
    for name, value in pairs.items():
        if isinstance(value, str) and (label := re.fullmatch(r"<(\w+) [0-9a-f]{8}>", value)):
            raise UsageError(
                f"The env's argument {name} held a {label[1]}, which config.toml cannot store. Give it again, as "
                "env_kwargs= or eval_env_kwargs= in Python."
            )


def stored_pairs(pairs: Mapping[str, object]) -> dict[str, object] | str:
    """A table where TOML gives the very same values back, and else text for `read_pairs`."""
    values = storable(pairs)
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        if repr(tomllib.loads(tomli_w.dumps(values))) == repr(values):
            return values
    return repr(values)
