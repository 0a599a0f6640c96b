"""All that keeps the files of earlier releases meaning what they meant."""

from collections.abc import Mapping

from torch import Tensor, nn

from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.table import entry_for
from tianshou_ext.rewards import late_pay
from tianshou_ext.settings.declared import Declaration, Settings, Values
from tianshou_ext.tree import State

FORMAT_VERSION = 4
_LATE_PAY = "late_pay._extra_state"


def check_version(version: object, path: object) -> int:
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} has the format version {version!r}, which no release writes.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade tianshou_ext."
        )
    return version


def is_whole_first_format(algorithm: str, values: Values) -> bool:
    """A run's config.toml of format 1 has no version, and is known by holding exactly the settings of that time."""
    first = {name for name, about in entry_for(algorithm).declarations().items() if about.added is None}
    return values.keys() | {"out"} == first


def upgraded_settings(algorithm: str, values: Values, version: int) -> Values:
    """`values` with each setting that came after `version`, so that no default or preset of today decides it."""
    return _added_after(version, entry_for(algorithm).declarations()) | values


def _added_after(version: int, declarations: Mapping[str, Declaration]) -> Values:
    """The settings that came after `version`, each with the value that gives its behaviour."""
    added = {name: about.added for name, about in declarations.items() if about.added}
    return {name: before for name, (since, before) in added.items() if since > version}


def earlier_choices(checkpoint: State, settings: type[Settings]) -> Values:
    """What the auto recipe gave the algorithm in this checkpoint, for the settings where it chooses otherwise today."""
    values = _added_after(max(checkpoint["version"], 2), settings.declarations())
    return values | changed_choices(checkpoint["version"]) | checkpoint.get("earlier", {})


def changed_choices(version: int) -> Values:
    """What the auto recipe of that format gave the settings that it had, where today's differs."""
    return {"gae_lambda": 0.95, "log_std_init": -0.5, "eps_start": 1.0, "compile": False} if version < 3 else {}


def upgraded_checkpoint(content: State) -> State:
    """Before format 4, late pay used a fit that was never tested. It fits again, from the buffer and new episodes."""
    if content["version"] >= 4 or (old := content["algorithm"].get(_LATE_PAY)) is None:
        return content
    state = late_pay.first_state() | {"newest": old["newest"][:0]}
    state |= {"mode": late_pay.OFF} if old["mode"] == late_pay.OFF else {}
    return content | {"algorithm": content["algorithm"] | {_LATE_PAY: state}}


def aligned_moments(saved: State, algorithm: nn.Module) -> State:
    """`saved` with each optimizer's moments at the positions that their parameters have today.

    Moments are numbered in the order that the parameters had when they were saved, which is also the
    order of the parameters' own keys in the file.
    """
    place, names = {name: i for i, name in enumerate(saved)}, dict[int, list[str]]()
    for name, parameter in algorithm.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    aligned = dict(saved)
    for prefix, optimizer in algorithm.named_modules():
        if not isinstance(optimizer, Optimizer):
            continue
        places = [min(place.get(name, -1) for name in names[id(p)]) for p in optimizer.held]
        if -1 in places:  # The file does not fit, which its loader reports.
            continue
        then = [sorted(places).index(position) for position in places]
        for now, old in enumerate(then):
            for kind in ("mean", "square"):
                if f"{prefix}.{kind}_{old}" in saved:
                    aligned[f"{prefix}.{kind}_{now}"] = saved[f"{prefix}.{kind}_{old}"]
        if (extra := saved.get(f"{prefix}._extra_state")) and len(extra["inner"]["param_groups"]) == 1:
            moved = {then.index(old): state for old, state in extra["inner"]["state"].items() if old < len(then)}
            aligned[f"{prefix}._extra_state"] = extra | {"inner": extra["inner"] | {"state": moved}}
    return aligned


def upgraded_generators(state: State) -> State:
    """Format 2 kept the generator of the first GPU alone."""
    return state | {"cuda": [state["cuda"]]} if isinstance(state.get("cuda"), Tensor) else state
