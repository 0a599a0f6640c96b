"""Choosing and sizing a run's buffer."""

import contextlib
import math
from pathlib import Path

import psutil
from tianshou.data import ReplayBuffer

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.algorithms.base.run import RunSettings
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.environment import Description
from tianshou_ext.replay.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer
from tianshou_ext.replay.frames import PrioritizedFrameStackBuffer, UniformFrameStackBuffer
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import leaves

_ROW_OVERHEAD = 32
_FRAME_OVERHEAD = 200


def available_memory() -> int:
    """Free memory, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


def row_bytes(env: Description, policy: BasePolicy) -> int:
    parts = leaves(space_tree(env.interface.policy_spaces()[0]))
    obs = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    obs = obs // parts[0].shape[0] + _FRAME_OVERHEAD if env.stacks_frames else 2 * obs
    return obs + 8 * policy.actions.size + 4 * policy.recorded_floats() + _ROW_OVERHEAD


def make_buffer(run: RunSettings, env: Description, policy: BasePolicy) -> ReplayBuffer:
    size, per_row, available = run.buffer_rows, row_bytes(env, policy), available_memory()
    if size * per_row > available:
        raise UsageError(
            f"A buffer of {size:,} transitions needs {size * per_row / 1e9:,.1f} GB ({per_row:,} bytes each), "
            f"and {available / 1e9:.1f} GB of memory is free. Lower {run.sized_by}."
        )
    if run.priorities:
        prioritized = PrioritizedFrameStackBuffer if env.stacks_frames else FastPrioritizedReplayBuffer
        return prioritized(size, run.num_envs, **run.priorities)
    return (UniformFrameStackBuffer if env.stacks_frames else FastReplayBuffer)(size, run.num_envs)
