"""Checks of the names that users type, which need no algorithm to be imported."""

from collections.abc import Sequence

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.settings.keywords import SETTINGS

_OTHER_NAMES = {
    "learning_rate": "lr",
    "total_timesteps": "steps",
    "timesteps": "steps",
    "net_arch": "hidden_sizes",
    "n_envs": "num_envs",
    "callback": "callbacks",
}
"""Other libraries' names for settings, where the nearest spelling would mislead."""


def check_algorithm(name: str) -> None:
    if name not in SETTINGS:
        raise unknown("algorithm", str(name), SETTINGS, f"Choose from {', '.join(SETTINGS)}.")


def check_setting_name(algorithm: str, name: str, also_known: Sequence[str] = ()) -> None:
    known = [*SETTINGS[algorithm], *also_known]
    if name not in known:
        others = [other for other, names in SETTINGS.items() if name in names]
        if others:
            raise UsageError(f"{algorithm} has no setting {name!r}. It belongs to {', '.join(others)}.")
        if name in _OTHER_NAMES:
            raise UsageError(f"Unknown setting {name!r}. Did you mean {_OTHER_NAMES[name]!r}?")
        raise unknown("setting", name, known, f"`tianshou-ext train {algorithm} --help` lists them all.")
