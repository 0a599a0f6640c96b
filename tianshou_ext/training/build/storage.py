"""Choosing a run's buffer, and refusing sizes that cannot fit before any memory is taken."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tianshou.data import ReplayBuffer
from torch import Tensor, nn

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.engine.device import CPU, free_memory, prepare, resolve_device
from tianshou_ext.engine.machine import available_memory
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import RunSettings, whole_rounds
from tianshou_ext.prepare.description import Description
from tianshou_ext.replay.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer, RowWriter
from tianshou_ext.replay.frames import SPARE_FRAMES, PrioritizedFrameStackBuffer, UniformFrameStackBuffer
from tianshou_ext.settings.declared import Shapes, Values
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import leaves

_ROW_OVERHEAD = 32
_SHARE_OF_THE_DEVICE = 0.6
"""Of its free memory, that a buffer may take. The rest is left to the updates."""
_FRAME_PLACES = 80
_COPY_BYTES = 10e3
"""Of the smallest env, with its wrappers and its share of the collector."""
_WORKER_BYTES = 20e6
_FEW_FIELDS = 2000


def _observation_bytes(env: Description, on_device: bool = False) -> int:
    """A device holds some types in a wider one."""
    samples = (np.zeros(1, part.dtype) for part in _parts(env))
    sizes = [(prepare(sample, wide=True) if on_device else sample).itemsize for sample in samples]
    return sum(math.prod(part.shape) * size for part, size in zip(_parts(env), sizes, strict=True))


def _parts(env: Description) -> list[Any]:
    return leaves(space_tree(env.interface.policy_spaces()[0]))


def row_bytes(env: Description, policy: BasePolicy, on_device: bool = False) -> int:
    obs = _observation_bytes(env, on_device)
    obs = int((1 + SPARE_FRAMES) * obs / _parts(env)[0].shape[0]) + _FRAME_PLACES if env.stacks_frames else 2 * obs
    return obs + 8 * policy.actions.size + 4 * policy.recorded_floats() + _ROW_OVERHEAD


class _OneFeature(nn.Module):
    """Stands in for the user's encoder, which is called only for the real networks."""

    def __init__(self, space: object) -> None:
        super().__init__()

    def forward(self, obs: object) -> Tensor:
        return torch.zeros(2, 1)


def _surely_small(plan: Plan, env: Description) -> bool:
    """Worth knowing, since the first use of torch's meta device takes seconds."""
    sized = any(
        not isinstance(plan.given[name], bool) for name in plan.given.keys() & plan.entry.shaping(Shapes.NETWORKS)
    )
    return not sized and sum(map(spaces.flatdim, [*_parts(env), env.interface.policy_spaces()[1]])) <= _FEW_FIELDS


def check_sizes(plan: Plan, env: Description) -> None:
    """Each figure is a lower bound. Networks that may be large are built with shapes and no storage."""
    run = plan.run
    kind = plan.entry.algorithm
    config: Values = plan.config.to_dict() | ({"encoder": _OneFeature} if plan.values()["encoder"] else {})
    device = "cpu" if _surely_small(plan, env) else "meta"
    try:
        with torch.device(device), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config |= {"orthogonal_init": False} if "orthogonal_init" in config else {}
            algorithm = kind.from_spaces(*env.interface.policy_spaces(), seed=0, device=device, **config)
    except (RuntimeError, TypeError, OverflowError) as error:
        if "overflow" not in str(error).lower():
            raise
        raise UsageError("The networks are too large for torch to count their weights. Lower their sizes.") from error
    rows = plan.config.rows_per_update(run.largest_batch)
    per_row = row_bytes(env, algorithm.policy)
    weights = sum(tensor.nbytes for tensor in (*algorithm.parameters(), *algorithm.buffers()))
    trained = [(name, p) for name, p in algorithm.named_parameters() if p.requires_grad]
    units = sum(p.numel() for name, p in trained if "bias" in name)
    sizes = " or ".join(name for name, value in config.items() if name.endswith(("_size", "_sizes")) and value)
    on_host = resolve_device(run.device).type == "cpu"
    stored = run.rows_for(_seats(run, env))
    workers = run.num_envs if run.vector_env == "subprocess" else 0
    needs = {
        f"{run.num_envs:,} copies of the env": (0 if env.native_count else run.num_envs * _COPY_BYTES, "num_envs"),
        f"A buffer of {stored:,} transitions ({per_row:,} bytes each)": (stored * per_row, run.sized_by),
        "The networks, with their optimizers,": (weights, sizes),
        f"An update on {rows:,} rows": (
            rows * (_observation_bytes(env) + (4 * units if on_host else 0)),
            f"batch_size or {sizes}",
        ),
        f"{run.num_envs:,} subprocesses": (workers * _WORKER_BYTES, "num_envs"),
    }
    what, (most, setting) = max(needs.items(), key=lambda item: item[1][0])
    if (total := sum(size for size, _ in needs.values())) > (available := available_memory()):
        raise UsageError(
            f"{what} would take {most / 1e9:,.1f} GB, and the run {total / 1e9:,.1f} GB in all, but "
            f"{available / 1e9:.1f} GB of memory is free. Lower {setting}. {kind.too_large}".strip()
        )


def _seats(run: RunSettings, env: Description) -> int:
    return env.own_seats if run.all_seats else 1


def buffer_device(plan: Plan, env: Description, algorithm: Learner) -> tuple[torch.device, str]:
    """Where the buffer keeps a copy of its rows, and why that is not the algorithm's device, if it is not."""
    device = algorithm.runner.device
    if device == CPU:
        return device, ""
    if algorithm.reward_pipeline.hindsight is not None:
        return CPU, "Its buffer stays on the host, where hindsight calls the env's compute_reward."
    size = plan.run.rows_for(_seats(plan.run, env)) * row_bytes(env, algorithm.policy, on_device=True)
    if size > _SHARE_OF_THE_DEVICE * (free := free_memory(device)):
        return CPU, (
            f"Its buffer of {size / 1e9:.1f} GB stays on the host, since the GPU has {free / 1e9:.1f} GB free. "
            f"With a lower {plan.run.sized_by}, updates would be faster."
        )
    return device, ""


def make_buffer(run: RunSettings, env: Description, device: torch.device) -> ReplayBuffer:
    rows = run.rows_for(seats := _seats(run, env))
    sub_buffers = seats * run.num_envs
    buffer: RowWriter
    if run.priorities:
        prioritized = PrioritizedFrameStackBuffer if env.stacks_frames else FastPrioritizedReplayBuffer
        buffer = prioritized(rows, sub_buffers, device=device, **run.priorities)
    else:
        buffer = (UniformFrameStackBuffer if env.stacks_frames else FastReplayBuffer)(rows, sub_buffers, device=device)
    buffer.env_sub_buffers = run.num_envs
    return buffer


def make_cloning_buffer(plan: Plan, env: Description) -> ReplayBuffer:
    """For the steps in which an on-policy run copies a rule. A vector env may spend steps on its resets."""
    rows = 2 * whole_rounds(plan.run.steps_to_copy + 1, plan.run.num_envs)
    return (UniformFrameStackBuffer if env.stacks_frames else FastReplayBuffer)(rows, plan.run.num_envs)
