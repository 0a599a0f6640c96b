"""What the machine's memory and cores allow."""

import psutil
import pytest
from awkward_envs import (
    Echo,
    Pair,
)
from helpers import (
    quick_train,
)

import tianshou_ext as tx
from tianshou_ext.engine import machine


@pytest.mark.parametrize(
    ("algorithm", "settings", "words"),
    [
        ("ppo", {"hidden_sizes": [10**6] * 2}, "networks.*hidden_sizes"),
        ("dqn", {"hidden_sizes": [10**12] * 2}, "too large"),
        ("rnn-sac", {"rnn_size": 10**6}, "rnn_size"),
        ("dqn", {"batch_size": 10**9}, "batch_size"),
        ("dqn", {"buffer_size": 10**12}, "Lower buffer_size"),
        ("recurrent-ppo", {"sequence_length": 10**6}, "sequence_length must be"),
        ("ppo", {"num_envs": 10**9}, "Lower (num_envs|collect_steps)"),
        ("maddpg", {"buffer_size": 10**12}, "mappo"),
    ],
)
def test_sizes_that_cannot_fit_are_refused_before_memory_is_taken(algorithm, settings, words):
    before = psutil.Process().memory_info().rss
    with pytest.raises(tx.UsageError, match=words):
        quick_train(algorithm, Pair if algorithm == "maddpg" else Echo, **settings)
    assert psutil.Process().memory_info().rss - before < 3e8


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 100"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "1000"}
        | {"memory/memory.usage_in_bytes": "700", "memory/memory.stat": "cache 9\ntotal_inactive_file 100"},
    ],
)
def test_a_containers_limits(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert (machine.usable_cores(), machine.available_memory()) == (1, 400)
