"""The two plain-Tianshou functions and the file format."""

import itertools
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import (
    CASES,
    assert_identical,
    build,
    case,
    collect,
    rewrite_header,
    snapshot,
    update,
    vector,
)
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, ReplayBuffer, VectorReplayBuffer
from tianshou.utils.torch_utils import policy_within_training_step
from toy_envs import Counter, Strict

import tianshou_ext as tx
from tianshou_ext.store.archive import DamagedFile, read_archive, write_archive
from tianshou_ext.tree import from_batch

BUFFERS = [
    lambda: ReplayBuffer(25),
    lambda: VectorReplayBuffer(50, 2),
    lambda: PrioritizedVectorReplayBuffer(50, 2, alpha=0.6, beta=0.4),
    lambda: tx.FastPrioritizedReplayBuffer(500, 2, alpha=0.6, beta=0.4),
]


@pytest.mark.parametrize(("name", "make_buffer"), [(name, BUFFERS[i % 4]) for i, name in enumerate(CASES)])
def test_a_restored_algorithm_and_stock_buffer_go_on_identically(name, make_buffer, monkeypatch):
    (algorithm, make), (restored, _) = case(name), case(name, seed=3)
    buffer, restored_buffer = make_buffer(), make_buffer()
    count = getattr(buffer, "buffer_num", 1)
    update(algorithm, collect(algorithm, make, buffer=buffer, count=count))
    tx.save_checkpoint("deep/c.npz", algorithm, buffer, extra={"epoch": 3, 7: (1.5, None)})
    with monkeypatch.context() as patch:
        for attribute in ("load", "loads", "Unpickler"):
            patch.delattr(pickle, attribute)
        assert tx.load_checkpoint("deep/c.npz", restored, restored_buffer) == {"epoch": 3, 7: (1.5, None)}
    assert_identical(from_batch(buffer[:]), from_batch(restored_buffer[:]))
    for pair in ((algorithm, buffer), (restored, restored_buffer)):
        collector = tx.FastCollector(pair[0], vector(make, count), pair[1], seed=0)
        with policy_within_training_step(pair[0].policy):
            collector.collect(n_step=10)
        update(*pair)
    assert_identical(snapshot(algorithm), snapshot(restored))
    assert_identical(buffer.unfinished_index(), restored_buffer.unfinished_index())


def test_a_stock_collector_keeps_its_counters_and_can_collect():
    algorithm = build(tx.DQN, Counter)
    old, new = (Collector(algorithm, vector(Counter), VectorReplayBuffer(99, 2)) for _ in range(2))
    old.collect(n_step=20, reset_before_collect=True)
    tx.save_checkpoint("c.npz", algorithm, old)
    tx.load_checkpoint("c.npz", algorithm, new)
    new.collect(n_step=2)
    assert new.collect_step == len(new.buffer) == 22


def test_saving_makes_no_copy_of_the_buffer():
    def make():
        return Strict(spaces.Box(0, 1, (10_000,)))

    algorithm, buffer = build(tx.DQN, make), tx.FastReplayBuffer(2000, 1)
    tx.FastCollector(algorithm, vector(make, 1), buffer).collect(n_step=2000)
    tracemalloc.start()
    tx.save_checkpoint("c.npz", algorithm, buffer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * (buffer.obs.nbytes + buffer.obs_next.nbytes)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.rindex(b"NUMPY") + 128] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_bit, "checksum"),
        (lambda path: np.savez(path, a=np.zeros(3)), "not a tianshou_ext checkpoint"),
        (lambda path: rewrite_header(path, version=99), "version 99.*Upgrade"),
        (lambda path: tx.save_checkpoint(path, build(tx.DQN, Counter, hidden_sizes=(9,))), "does not fit"),
        (lambda path: tx.save_checkpoint(path, build(tx.DQN, Counter), ReplayBuffer(3)), "The saved buffer is"),
        (lambda path: path.unlink(), "no checkpoint"),
    ],
)
def test_a_bad_file_is_refused_before_anything_changes(spoil, words, tmp_path):
    algorithm, path = build(tx.DQN, Counter), tmp_path / "c.npz"
    tx.save_checkpoint(path, algorithm, buffer := collect(algorithm, Counter))
    spoil(path)
    update(algorithm, buffer)
    before = snapshot(algorithm)
    with pytest.raises(tx.UsageError, match=words):
        tx.load_checkpoint(path, algorithm, buffer)
    assert_identical(before, snapshot(algorithm))
    assert len(buffer) == 60


def test_a_failed_save_leaves_the_old_file(tmp_path):
    algorithm = build(tx.DQN, Counter)
    tx.save_checkpoint("c.npz", algorithm, extra="old")
    with pytest.raises(tx.UsageError, match="object cannot be saved"):
        tx.save_checkpoint("c.npz", algorithm, extra=object())
    next(algorithm.parameters()).data.fill_(np.nan)
    with pytest.raises(tx.TrainingError, match="not finite"):
        tx.save_checkpoint("c.npz", algorithm)
    assert tx.load_checkpoint("c.npz", algorithm) == "old"
    assert [path.name for path in tmp_path.iterdir()] == ["c.npz"]


def test_any_flipped_bit_in_a_checkpoints_directory_is_harmless_or_found():
    path, content = Path("c.npz"), {"rows": iter([np.arange(3), np.ones(2)]), "extra": None}
    write_archive(path, "checkpoint", content)
    data, found = path.read_bytes(), 0
    for place, bit in itertools.product(range(data.index(b"PK\x01\x02"), len(data)), (1, 8, 64)):
        path.write_bytes(data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :])
        try:
            with read_archive(path, "checkpoint") as content:
                assert [rows.tolist() for rows in content["rows"]] == [[0, 1, 2], [1, 1]]
        except DamagedFile:
            found += 1
    assert found > 100
