"""The migration chain. A file is upgraded as it is read, format by format, so no other code meets an earlier one.

`state_dicts.py` does the same for the weights and statistics in a file.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.encoders import LARGE_IMAGE
from tianshou_ext.plan.table import entry_for
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.own import is_rule
from tianshou_ext.store.state_dicts import FORMAT_VERSION
from tianshou_ext.tree import State


def _unchanged(content: State) -> State:
    return content


@dataclass(frozen=True)
class Format:
    """How a format differs from the one before it. Each function takes the older form."""

    added: Values
    """Its new settings, each with the value under which an older run goes on as it was."""
    retired: tuple[str, ...] = ()
    settings: Callable[[Values], Values] = _unchanged
    """Carries over what the retired ones said."""
    policy: Callable[[State], State] = _unchanged
    checkpoint: Callable[[State], State] = _unchanged
    run_extra: Callable[[State], State] = _unchanged
    """For the `extra` of a run's checkpoint. That of any other is the user's."""


def _policy_2(content: State) -> State:
    return {"needs_mask": False, "settings": {}} | content


def _checkpoint_2(content: State) -> State:
    return content | ({"collector": {"stepper": {}} | content["collector"]} if "collector" in content else {})


def _policy_3(content: State) -> State:
    return {"ranges": {}, "excess": 0.0, "loose": {}} | content


def _checkpoint_3(content: State) -> State:
    return {"loose": {}} | content


def _run_extra_3(extra: State) -> State:
    """Only the first GPU's generator was kept."""
    rng = extra["rng"]
    rng = rng | {"cuda": [rng["cuda"]]} if isinstance(rng.get("cuda"), Tensor) else rng
    return {"env_changes": {}} | extra | {"rng": rng, "marks": {"ranges": None} | extra["marks"]}


def _settings_4(values: Values) -> Values:
    changes: Values = {"return_scaling": True} if values.get("reward_scaling") is True else {}
    if "imitation" in values and values["imitation"] in (None, "none"):
        has_rule = values.get("start_from") != "none" and is_rule(values.get("start_from"))
        has_logs = values.get("demonstrations") not in (None, "none")
        changes["imitation"] = 0.0 if has_logs and not has_rule else 1.0
    if record := {name: values[name] for name in ("compile_after", "replanned") if name in values}:
        changes["record"] = record
    return values | changes


def _checkpoint_4(content: State) -> State:
    content = {name: value for name, value in content.items() if name != "earlier"} | {"config": {}}
    if "buffer" not in content:
        return content
    buffer = _renamed(content["buffer"], {"rings": "sub_buffers", "kept": "demonstration_rows"})
    if "policy" in buffer["columns"]:
        names = {"advice": "expert_action", "advised": "has_expert_action"}
        buffer["columns"] = buffer["columns"] | {"policy": _renamed(buffer["columns"]["policy"], names)}
    written = np.array([own["insertion_idx"] or own["size"] for own in buffer["sub_buffers"]])
    return content | {"buffer": {"demonstration_rows": 0, "written": written} | buffer}


_RUN_STATE_4 = {
    "log": "logged_at",
    "eval": "evaluated_at",
    "checkpoint": "saved_at",
    "best": "best_score",
    "episodes": "episodes_since_row",
    "stale": "stale_evaluations",
    "allowance_from": "clock_start",
    "stopped": "stop_reason",
    "opponents": "opponent_checksums",
    "unreplayable": "replay_failed",
    "held": "imitation_floor",
}


def _run_extra_4(extra: State) -> State:
    state = _renamed(extra["marks"], _RUN_STATE_4)
    successes = {"succeeds": "is_success", "succeeds too": "success"}
    state["success_keys"] = [key for mark, key in successes.items() if state.pop(mark, False)]
    if pricing := state.pop("pricing", None):
        names = {"unit": "scale", "loud": "dominant_value", "owed": "pending"}
        state["lagrangian"] = _renamed(pricing, {"ended": "costs", "adapted": "adapted_at", "heard": "measured_at"})
        state["lagrangian"]["multipliers"] = [_renamed(price, names) for price in state["lagrangian"].pop("prices")]
    return {name: value for name, value in extra.items() if name != "marks"} | {"run_state": state, "settings": {}}


def _renamed(content: State, names: dict[str, str]) -> State:
    return {names.get(name, name): value for name, value in content.items()}


FORMATS = {
    2: Format(
        added={
            "action_copies": 1,
            "actor_layer_norm": False,
            "callbacks": (),
            "centered_entropy": False,
            "encoder": None,
            "eval_envs": 5,
            "log_info": (),
            "logger": None,
            "max_seconds": None,
            "memory_norm": False,
            "opponent_pool": 10,
            "opponents": None,
            "patience": None,
            "precision": "float32",
            "recipe": "classic",
            "return_scaling": False,
            "score": "mean",
            "seed_episodes": True,
            "shared_critic_memory": False,
            "skip_memory": False,
            "start_from": None,
            "stop_at": None,
            "unit_weights": False,
            "wrappers": (),
        },
        policy=_policy_2,
        checkpoint=_checkpoint_2,
    ),
    3: Format(
        added={
            "all_seats": False,
            "baseline": None,
            "board_channels": 0,
            "bound_coef": 0.0,
            "cell_bits": False,
            "cooperative": False,
            "copy_steps": None,
            "cut_n_step": False,
            "demonstrations": None,
            "duel_episodes": 0,
            "episode_length": None,
            "field_decay": 0.0,
            "hindsight": 0.0,
            "imitation": 0.0,
            "layer_norm": False,
            "limits": {},
            "match_critics": False,
            "novelty": 0.0,
            "optimism": False,
            "share_late_pay": False,
            "verdict_episodes": 0,
            "waves": 0,
        },
        policy=_policy_3,
        checkpoint=_checkpoint_3,
        run_extra=_run_extra_3,
    ),
    4: Format(
        added={
            "eval_env": None,
            "eval_env_kwargs": {},
            "finite_horizon": False,
            "critic_only": (),
            "remove_outside_noise": False,
            "candidates": 1,
        },
        retired=(
            "agent_index",
            "centered_values",
            "compile_after",
            "plain_prev_action",
            "prime_normalizer",
            "replanned",
            "reward_scaling",
            "separate_grad_clip",
            "unit_free_obs",
        ),
        settings=_settings_4,
        checkpoint=_checkpoint_4,
        run_extra=_run_extra_4,
    ),
}


def check_version(version: object, path: object) -> int:
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} has the format version {version!r}, which no release writes.")
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade tianshou_ext."
        )
    return version


def _after(version: int) -> Iterator[Format]:
    return (FORMATS[later] for later in range(version + 1, FORMAT_VERSION + 1))


def added_after(version: int) -> Values:
    return {name: value for later in _after(version) for name, value in later.added.items()}


def _without_retired(values: Values, version: int) -> Values:
    for later in _after(version):
        values = {name: value for name, value in later.settings(values).items() if name not in later.retired}
    return values


def upgraded_config(values: Values, version: int) -> Values:
    """Of a run's config.toml. It gets each later setting, so that no default or preset of today decides one."""
    if version == FORMAT_VERSION:
        return values
    known = entry_for(values.get("algorithm", "")).hints()
    added = {name: value for name, value in added_after(version).items() if name in known}
    return _without_retired(added | values, version)


def upgraded_policy(content: State, version: int) -> State:
    for later in _after(version):
        content = later.policy(content)
    added = entry_for(content["algorithm"]).algorithm.Config.pick(added_after(version))
    config = _without_retired(added | content["config"], version)
    return content | {"config": config, "settings": _without_retired(content["settings"], version)}


def upgraded_checkpoint(content: State, version: int) -> State:
    extra = content["extra"]
    is_of_a_run = isinstance(extra, dict) and extra.keys() >= {"marks", "log", "rng"}
    for later in _after(version):
        content = later.checkpoint(content)
        extra = later.run_extra(extra) if is_of_a_run else extra
    return content | {"extra": extra, "version": version}


def saved_networks(checkpoint: State, algorithm: Learner) -> Values:
    """The settings that built a checkpoint's networks. Of format 2, those where today's recipe chooses otherwise."""
    if checkpoint["version"] != 2:
        return checkpoint["config"]
    networks: Values = {"cell_bits": False} | ({"layer_norm": False} if checkpoint["class"] == "RecurrentPPO" else {})
    large_images = Task(algorithm.policy.observation_space).image_side >= LARGE_IMAGE
    if checkpoint["class"] == "MADDPG":
        networks["hidden_sizes"] = (64, 64)
    elif checkpoint["class"] == "MAPPO" and not large_images:
        networks["hidden_sizes"] = (128, 128)
    elif checkpoint["class"] == "RecurrentPPO" and not large_images:
        networks |= {"hidden_sizes": (64,), "activation": "tanh", "share_layers": False}
    return networks
