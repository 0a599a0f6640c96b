"""All that keeps the files of earlier releases meaning what they meant."""

import functools
import json
from importlib import resources

from torch import nn

from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.table import entry_for
from tianshou_ext.settings import Values
from tianshou_ext.tree import State

FORMAT_VERSION = 2

ADDED_SETTINGS: dict[int, Values] = {
    2: {
        "recipe": "classic",
        "unit_free_obs": False,
        "return_scaling": False,
        "layer_norm": False,
        "actor_layer_norm": False,
        "unit_weights": False,
        "seed_episodes": True,
        "eval_envs": 5,
        "opponents": None,
        "opponent_pool": 10,
        "episode_length": None,
        "action_copies": 1,
        **dict.fromkeys(
            ("memory_norm", "skip_memory", "shared_critic_memory", "centered_entropy", "agent_index"), False
        ),
        "score": "mean",
        "precision": "float32",
        **dict.fromkeys(("wrappers", "log_info", "callbacks"), ()),
        **dict.fromkeys(("stop_at", "patience", "max_seconds", "logger", "start_from", "demonstrations", "encoder")),
    },
}
"""By the format that brought them: the values that give the behaviour from before. These never change."""


def check_version(version: object, path: object) -> int:
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} has the format version {version!r}, which no release writes.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade tianshou_ext."
        )
    return version


@functools.cache
def first_format_settings() -> dict[str, list[str]]:
    """By algorithm, what a run of format 1 recorded."""
    return json.loads((resources.files(__package__) / "first_format.json").read_text("utf-8"))


def is_whole_first_format(algorithm: str, values: Values) -> bool:
    """A run's config.toml of format 1 has no version, and is known by holding exactly these settings."""
    return values.keys() - {"out"} == set(first_format_settings().get(algorithm, ["no such run"]))


def upgraded_settings(algorithm: str, values: Values, version: int) -> Values:
    """`values` with each setting that came after `version`, so that no default or preset of today decides it."""
    known = entry_for(algorithm).hints().keys() - set(first_format_settings().get(algorithm, ()))
    added = (table for since, table in ADDED_SETTINGS.items() if since > version)
    return {name: value for table in added for name, value in table.items() if name in known} | values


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
