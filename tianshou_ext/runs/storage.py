"""Choosing and sizing a run's buffer."""

import contextlib
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import psutil
from gymnasium.wrappers import FrameStackObservation
from tianshou.data import ReplayBuffer

from tianshou_ext.data.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer
from tianshou_ext.data.frames import PrioritizedFrameStackBuffer, UniformFrameStackBuffer
from tianshou_ext.errors import UsageError
from tianshou_ext.observations import space_tree
from tianshou_ext.runs.settings import OffPolicyRun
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


def row_bytes(env: Any, policy: Any, stacks_frames: bool) -> int:
    obs = sum(math.prod(s.shape) * s.dtype.itemsize for s in leaves(space_tree(env.observation_space)))
    obs = obs // env.observation_space.shape[0] + _FRAME_OVERHEAD if stacks_frames else 2 * obs
    return obs + 8 * policy.actions.size + 4 * policy.recorded_floats() + _ROW_OVERHEAD


def make_buffer(run: Any, env: gym.Env, policy: Any, collect_steps: int) -> ReplayBuffer:
    off_policy = isinstance(run, OffPolicyRun)
    # An on-policy run's last collection may be up to half as long again as the others.
    size, name = (run.buffer_size, "buffer_size") if off_policy else (2 * collect_steps, "collect_steps")
    stacks_frames = isinstance(env, FrameStackObservation) and isinstance(env.observation_space, gym.spaces.Box)
    per_row, available = row_bytes(env, policy, stacks_frames), available_memory()
    if size * per_row > available:
        raise UsageError(
            f"A buffer of {size:,} transitions needs {size * per_row / 1e9:,.1f} GB ({per_row:,} bytes each), "
            f"and {available / 1e9:.1f} GB of memory is free. Lower {name}."
        )
    if off_policy and run.prioritized:
        prioritized = PrioritizedFrameStackBuffer if stacks_frames else FastPrioritizedReplayBuffer
        return prioritized(size, run.num_envs, alpha=run.priority_alpha, beta=run.priority_beta)
    return (UniformFrameStackBuffer if stacks_frames else FastReplayBuffer)(size, run.num_envs)
