"""Starting a run from another's networks."""

import warnings
from pathlib import Path

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.engine.target import Target
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.own_encoder import restore_loose_tensors
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.description import Description
from tianshou_ext.settings.declared import Shapes, Values, as_text
from tianshou_ext.spaces.masks import split_mask
from tianshou_ext.store.archive import read_archive
from tianshou_ext.store.folder import CHECKPOINT, FINAL
from tianshou_ext.store.policy_file import policy_file, read_policy
from tianshou_ext.store.state_dicts import upgraded_state
from tianshou_ext.tree import Tree

_LEARNT_ELSEWHERE = ("_extra_state", "policy._extra_state", "policy.param_noise.scale")
"""Counters, generators and exploration start afresh."""


def inherited_settings(plan: Plan, env: Description) -> Values:
    """The settings that shape the networks of `start_from`, once its algorithm and spaces are seen to fit."""
    if plan.run.earlier_run is None:
        return {}
    source = read_policy(plan.run.earlier_run)
    if source["algorithm"] != plan.algorithm:
        raise UsageError(f"start_from is a run of {source['algorithm']}, not of {plan.algorithm}.")
    try:
        source["interface"].check_same(env.interface)
    except UsageError as error:
        raise UsageError(f"start_from does not fit this env. {error}") from None
    if (source["config"]["encoder"] is None) != (plan.values()["encoder"] is None):
        raise UsageError(f"start_from has encoder={as_text(source['config']['encoder'])}. Give this run the same.")
    shapes = {name: value for name, value in source["config"].items() if name in plan.entry.shaping(Shapes.NETWORKS)}
    for name in shapes.keys() & plan.given.keys():
        if plan.given[name] != shapes[name] and any(name in layer for layer in plan.layers):
            raise UsageError(
                f"start_from has {name}={as_text(shapes[name])}, so this run cannot have {as_text(plan.given[name])}."
            )
    return shapes


def warm_start(algorithm: Learner, source: str, seen: Tree | None) -> None:
    """Networks, targets, the temperature and all normalisers. A run with no checkpoint has only its policy's.

    The policy is the one that the run delivers. The critics are those of its end.
    """
    state = algorithm.state_dict()
    delivered = read_policy(source)
    policy = upgraded_state(delivered["policy"], algorithm.policy)
    restore_loose_tensors(algorithm.policy, delivered["loose"])
    saved = {f"policy.{name}": value for name, value in policy.items()}
    if (Path(source) / CHECKPOINT).is_file():
        with read_archive(Path(source) / CHECKPOINT, "checkpoint") as content:
            saved = upgraded_state(content["algorithm"], algorithm)
            restore_loose_tensors(algorithm, content["loose"])
    else:
        warnings.warn(f"{source} has no checkpoint, so only its policy is taken over, and no critic.", stacklevel=2)
    optimizers = tuple(f"{name}." for name, module in algorithm.named_modules() if isinstance(module, Optimizer))
    for name in state.keys() - {*_LEARNT_ELSEWHERE, "_optimizers"}:
        value = saved.get(name, saved.get(name.replace("target.net.", "policy.model.")))
        if name.startswith(optimizers) or (value is None and not name.startswith("policy.")):
            continue
        if getattr(value, "shape", None) != getattr(state[name], "shape", None):
            raise UsageError(f"The weights of start_from do not fit this run at {name}. Is the encoder the same?")
        state[name] = value
    algorithm.load_state_dict(state)
    if policy_file(source).name != FINAL:
        own = algorithm.policy.state_dict()
        taken = {name: value for name, value in policy.items() if f"policy.{name}" not in _LEARNT_ELSEWHERE}
        algorithm.policy.load_state_dict(own | {name: taken[name] for name in taken.keys() & own.keys()})
        for target in algorithm.modules():
            if isinstance(target, Target):
                target.follow()
    algorithm.policy.restore_warp(saved["policy._extra_state"])
    algorithm.forget_buffer()
    normalizer = algorithm.policy.normalizer
    if normalizer is not None and seen is not None:
        normalizer.adapt(split_mask(seen, algorithm.policy.mask_size)[0])
