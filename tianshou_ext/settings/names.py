"""Checks of the names that users type, which need no algorithm to be imported."""

from collections.abc import Iterable, Sequence

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.settings.keywords import SETTINGS
from tianshou_ext.settings.retired import refuse_retired

AUTO = "auto"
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
    if name not in (known := [AUTO, *SETTINGS]):
        raise unknown("algorithm", str(name), known, f"Choose from {', '.join(known)}.")


def algorithms_with(names: Iterable[str], also_known: Sequence[str] = ()) -> list[str]:
    """Those that have all these settings."""
    found = list(SETTINGS)
    for name in (name for name in names if name not in also_known):
        if not (left := [algorithm for algorithm in found if name in SETTINGS[algorithm]]):
            if any(name in own for own in SETTINGS.values()):
                raise UsageError(f"No algorithm has both {name!r} and the other settings that were given.")
            check_setting_name(found[0], name, also_known)
        found = left
    return found


def check_setting_name(algorithm: str, name: str, also_known: Sequence[str] = ()) -> None:
    refuse_retired(name)
    known = [*SETTINGS[algorithm], *also_known]
    if name not in known:
        others = [other for other, names in SETTINGS.items() if name in names]
        if others:
            raise UsageError(f"{algorithm} has no setting {name!r}. It belongs to {', '.join(others)}.")
        if name in _OTHER_NAMES:
            raise UsageError(f"Unknown setting {name!r}. Did you mean {_OTHER_NAMES[name]!r}?")
        raise unknown("setting", name, known, f"`tianshou-ext train {algorithm} --help` lists them all.")
