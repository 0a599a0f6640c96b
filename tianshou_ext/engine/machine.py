"""The cores and the memory that this process may use, within a container's limits."""

import contextlib
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _words(name: str) -> list[str]:
    return (_CGROUP / name).read_text().split()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No limit reads as "max", or as -1.
            quota, period = (int(word) for file in files for word in _words(file))
            cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores


def available_memory() -> int:
    """Free bytes. Cached files that have not been read lately count as free."""
    available = psutil.virtual_memory().available
    for limit, usage, stat, cache in (
        ("memory.max", "memory.current", "memory.stat", "inactive_file"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
    ):
        with contextlib.suppress(OSError, ValueError):
            words = _words(stat)
            in_use = int(_words(usage)[0]) - int(words[words.index(cache) + 1])
            available = min(available, max(0, int(_words(limit)[0]) - in_use))
    return available
