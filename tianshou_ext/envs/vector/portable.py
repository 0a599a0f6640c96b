"""Sending a run's code to a new process."""

import contextlib
import importlib
import pickle
import re
import sys
import warnings
from dataclasses import dataclass

import cloudpickle

from tianshou_ext.envs.make import SENT_SPECS, register_sent_specs, registries
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.references import is_users_module
from tianshou_ext.tree import Raw, is_data


def portable(value: object) -> bytes:
    """A pickle of `value`, with what the user's script has set up: env ids, and plain values in its own modules."""
    specs = []
    for number, registry in enumerate(registries()):
        for name, spec in list(registry.items()):
            with contextlib.suppress(Exception):
                specs.append(cloudpickle.dumps((number, name, spec)))
    try:
        return cloudpickle.dumps(_Registered(specs, _module_values(), cloudpickle.dumps(value)))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"The env or another part of the run cannot be sent to a new process: {error}.") from error


@dataclass
class _Registered:
    specs: list[bytes]
    modules: dict[str, list[tuple[str, str, Raw]]]
    value: bytes

    def __reduce__(self) -> tuple[object, ...]:
        return _load, (self.specs, self.modules, self.value)


def _module_values() -> dict[str, list[tuple[str, str, Raw]]]:
    """By module: (its class or nothing, the name, the value)."""
    modules = {}
    for name, module in list(sys.modules.items()):
        if name != "__main__" and is_users_module(module):
            members = vars(module)
            owners = {key: vars(x) for key, x in members.items() if isinstance(x, type) and x.__module__ == name}
            modules[name] = [
                (owner, key, value)
                for owner, values in (owners | {"": members}).items()
                for key, value in values.items()
                if not key.startswith("__") and is_data(value)
            ]
    return modules


def _load(specs: list[bytes], modules: dict[str, list[tuple[str, str, Raw]]], value: bytes) -> object:
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name in modules:
        if re.search(rb"%b\b" % re.escape(name.encode()), b" ".join([value, *specs])):  # It may name the env.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    loaded = pickle.loads(value)
    for name in modules.keys() & sys.modules.keys():
        for owner, key, item in modules[name]:
            with contextlib.suppress(AttributeError, TypeError):
                setattr(getattr(sys.modules[name], owner) if owner else sys.modules[name], key, item)
    SENT_SPECS.clear()
    for data in specs:
        with contextlib.suppress(Exception):  # Another machine may lack an env that this run does not use.
            SENT_SPECS.append(pickle.loads(data))
    register_sent_specs()
    return loaded
