"""Saving and loading everything that training needs to go on."""

import os
import reprlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from tianshou.algorithm.algorithm_base import Algorithm
from tianshou.data import Collector, ReplayBuffer

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.collect.collector import FastCollector
from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.nets.own_encoder import loose_tensors, restore_loose_tensors
from tianshou_ext.replay.buffer_state import buffer_state, check_buffer_state, load_buffer_state
from tianshou_ext.store.archive import read_archive, write_archive
from tianshou_ext.store.migrations import saved_networks
from tianshou_ext.store.state_dicts import aligned_moments, upgraded_state
from tianshou_ext.tree import State

_COUNTERS = ("collect_step", "collect_episode")


def check_weights(module: torch.nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and not parameter.isfinite().all():
            raise TrainingError(f"The weights in {name} are not finite, so they were not saved.")


def checkpoint_content(algorithm: Algorithm, data: Collector | ReplayBuffer | None, extra: object) -> State:
    check_weights(algorithm)
    content = {"class": type(algorithm).__name__, "algorithm": algorithm.state_dict(), "extra": extra}
    config = algorithm.config.to_dict() if isinstance(algorithm, Learner) else {}
    config.pop("encoder", None)  # It is code.
    content |= {"config": config, "loose": loose_tensors(algorithm)}
    if isinstance(data, Collector):
        content["counters"] = {name: getattr(data, name) for name in _COUNTERS}
    if isinstance(data, FastCollector):
        content["collector"] = data.state_dict()
    if data is not None:
        content["buffer"] = buffer_state(data.buffer if isinstance(data, Collector) else data)
    return content


def save_checkpoint(
    path: str | os.PathLike,
    algorithm: Algorithm,
    data: Collector | ReplayBuffer | None = None,
    *,
    extra: object = None,
) -> None:
    """Write the algorithm, a buffer or a collector with its buffer, and plain `extra` data, atomically."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_archive(Path(path), "checkpoint", checkpoint_content(algorithm, data, extra))


def load_checkpoint(path: str | os.PathLike, algorithm: Algorithm, data: Collector | ReplayBuffer | None = None) -> Any:
    """Restore objects built as the saved ones were, and return the `extra` data.

    Networks that the auto recipe chose are replaced by the saved ones, if those differ.
    A seeded `FastCollector` continues mid-episode. With any other collector, episodes start anew.
    A file that is damaged or does not fit is refused before anything changes.
    """
    return restore_checkpoint(path, algorithm, data, lambda extra: None)


def restore_checkpoint(
    path: str | os.PathLike,
    algorithm: Algorithm,
    data: Collector | ReplayBuffer | None,
    before_replay: Callable[[Any], None],
) -> Any:
    buffer = data.buffer if isinstance(data, Collector) else data
    with read_archive(Path(path), "checkpoint") as content:
        fitting = algorithm
        if isinstance(algorithm, Learner) and content["class"] == type(algorithm).__name__:
            fitting = algorithm.with_networks(saved_networks(content, algorithm))
        content["algorithm"] = upgraded_state(aligned_moments(content["algorithm"], fitting), fitting)
        _check_fit(path, content, fitting)
        if buffer is not None:
            if "buffer" not in content:
                raise UsageError(f"{path} was saved without a buffer.")
            check_buffer_state(buffer, content["buffer"])
            load_buffer_state(buffer, content["buffer"])
        if isinstance(algorithm, Learner) and fitting is not algorithm:
            algorithm.become(cast(Learner, fitting))
        algorithm.load_state_dict(content["algorithm"])
        restore_loose_tensors(algorithm, content["loose"])
        before_replay(content["extra"])
    if isinstance(data, Collector):
        vars(data).update(content.get("counters", {}))
        if not (isinstance(data, FastCollector) and "collector" in content):
            data.reset_env()
        elif cut := data.load_state_dict(content["collector"]):
            warnings.warn(
                f"The episodes under way in envs {reprlib.repr(cut)} could not be replayed, so they were cut and "
                "new ones began. Learning is unharmed, but the run is not bit-identical.",
                stacklevel=3,
            )
    return content["extra"]


def _check_fit(path: str | os.PathLike, content: State, algorithm: Algorithm) -> None:
    saved = content["algorithm"]
    own = algorithm.state_dict()
    for name in [*own, *saved]:
        shapes = [tuple(getattr(state[name], "shape", ())) if name in state else None for state in (saved, own)]
        if shapes[0] != shapes[1]:
            raise UsageError(
                f"{path} holds a {content['class']} that does not fit this {type(algorithm).__name__}: "
                f"the shape of {name} is {shapes[0]} there and {shapes[1]} here."
            )
