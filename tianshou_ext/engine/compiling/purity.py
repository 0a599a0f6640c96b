"""Detecting a step's Python side effects. Compiling records tensor operations once, and would freeze all else."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from tianshou_ext.engine.compiling.compiler import undone

_COPIED = (list, dict, set, np.ndarray, np.random.Generator, np.random.RandomState, random.Random)
_TORCHS_OWN = frozenset(vars(nn.Module()))


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN} | dict(module._buffers)


def _fingerprint(value: Any) -> object:
    """Equal as long as the value has neither been replaced nor changed. A tensor may change in place."""
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return repr(value.__reduce__())
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, list | tuple | dict | set):
        return [_fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str) else id(value)


def side_effect(run: Callable[[], object], owner: nn.Module, state: list[Tensor]) -> str:
    """What the user's modules do in Python while `run` runs, or nothing. All of it is taken back."""
    theirs = [m for m in owner.modules() if not type(m).__module__.startswith(("torch.", "tianshou.", "tianshou_ext."))]
    if not theirs:
        return ""
    attributes = [_attributes(module) for module in theirs]
    before = [{k: _fingerprint(v) for k, v in own.items()} for own in attributes]
    backups = [
        {
            k: copy.copy(v) if isinstance(v, list | dict | set) else copy.deepcopy(v)
            for k, v in own.items()
            if isinstance(v, _COPIED)
        }
        for own in attributes
    ]
    with undone(state):
        python = random.getstate()
        numpy = np.random.get_state()
        run()
        drew = repr((python, numpy)) != repr((random.getstate(), np.random.get_state()))
        found = "draws from a generator outside torch" if drew else ""
        random.setstate(python)
        np.random.set_state(numpy)
    for module, own, fingerprints, copies in zip(theirs, attributes, before, backups, strict=True):
        for name, value in _attributes(module).items():
            if name in own and _fingerprint(value) != fingerprints[name]:
                found = f"changes {type(module).__name__}.{name}"
                setattr(module, name, copies.get(name, own[name]))
    return found


def outline(owner: nn.Module) -> list[object]:
    """What a recording takes for granted: the modules, their hooks and plain attributes, and where the weights lie."""
    return [
        (
            id(module),
            [*module._forward_hooks, *module._forward_pre_hooks, *module._backward_hooks],
            [
                (p.data_ptr(), p.requires_grad, list(p._backward_hooks or ()))
                for p in module._parameters.values()
                if p is not None
            ],
            {
                k: v
                for k, v in vars(module).items()
                if isinstance(v, int | float | str | None) or k in ("settings", "forward")
            },
        )
        for module in owner.modules()
    ]
