"""Settings as they may appear in a file that is handed on: a policy, a report or a plot."""

import ntpath

from tianshou_ext.settings.declared import Values
from tianshou_ext.tree import map_nested

_ARGUMENTS = ("env_kwargs", "eval_env_kwargs", "wrappers")
"""They may hold a password, a key or a customer's name."""
_PATHS = ("out", "baseline", "opponents", "start_from", "demonstrations")


def public_settings(settings: Values) -> Values:
    """Without those that may hold the user's arguments or paths."""
    return {name: value for name, value in settings.items() if name not in (*_ARGUMENTS, *_PATHS)}


def shown_settings(settings: Values) -> Values:
    """For people. A path is cut to its last part, and a wrapper to its name. The env's arguments are left out."""
    shown = {name: value for name, value in settings.items() if name not in _ARGUMENTS}
    shown |= {name: map_nested(_last_part, shown[name]) for name in _PATHS if name in shown}
    wrappers = [wrapper if isinstance(wrapper, str) else wrapper[0] for wrapper in settings.get("wrappers", ())]
    return shown | ({"wrappers": wrappers} if "wrappers" in settings else {})


def _last_part(value: object) -> object:
    return ntpath.basename(value.rstrip("/\\")) if isinstance(value, str) else value  # It knows both separators.
