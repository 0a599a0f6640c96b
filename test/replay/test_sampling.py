"""Transitions and sequences, against a naive walk through a log of what really happened."""

import pickle

import numpy as np
import pytest
import torch
from helpers import build, update, vector
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, ReplayBuffer, SegmentTree, VectorReplayBuffer
from toy_envs import Constant, Counter

import tianshou_ext as tx
from tianshou_ext.replay.priorities import PriorityTree
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.sequences import sequence_inputs, sequences_around, split_into_sequences
from tianshou_ext.replay.transitions import transitions
from tianshou_ext.tree import to_array, tree_map

BUFFERS = {
    "single": (Collector, lambda: ReplayBuffer(47), 1),
    "vector": (Collector, lambda: VectorReplayBuffer(94, 2), 2),
    "unfilled": (Collector, lambda: VectorReplayBuffer(900, 2), 2),
    "prioritized": (Collector, lambda: PrioritizedVectorReplayBuffer(94, 2, alpha=0.6, beta=0.4), 2),
    "fast": (tx.FastCollector, lambda: tx.FastReplayBuffer(94, 2), 2),
}


def messy(kind, seed):
    """A buffer with wrap-around, random rows, and episodes joined by resets."""
    collector_class, make_buffer, count = BUFFERS[kind]
    collector = collector_class(build(tx.DQN, Counter), vector(lambda: Counter(longest=20), count, seed), make_buffer())
    rng = np.random.default_rng(seed)
    for _ in range(7):
        collector.collect(n_step=count * int(rng.integers(5, 20)), random=rng.random() < 0.4, reset_before_collect=True)
    return collector.buffer


def episode_around(buffer, row):
    """The stored rows of this row's episode, found by the episode number that the env shows."""
    edges = buffer.subbuffer_edges
    ring = [
        i
        for i in buffer.sample_indices(0)
        if np.searchsorted(edges, i, "right") == np.searchsorted(edges, row, "right")
    ]
    return [i for i in ring if buffer.obs[i, 0] == buffer.obs[row, 0]]


def own_rewards(table):
    return lambda index: table.read(index, "rew")


def transitions_at(buffer, index, n_step):
    table = Rows(buffer).table
    batch = transitions(table, torch.tensor(index), n_step=n_step, gamma=0.9, rewards=own_rewards(table), mask_size=0)
    return tree_map(to_array, batch)


def naive_return(buffer, rows, gamma):
    total = sum(gamma**k * buffer.rew[row] for k, row in enumerate(rows))
    return total, 0 if buffer.terminated[rows[-1]] else gamma ** len(rows)


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize(("seed", "n_step"), [(0, 1), (1, 3), (2, 6)])
def test_transitions_equal_a_naive_walk(kind, seed, n_step):
    buffer = pickle.loads(pickle.dumps(messy(kind, seed))) if seed == 2 else messy(kind, seed)
    index = buffer.sample_indices(0)
    batch = transitions_at(buffer, index, n_step)
    for i, row in enumerate(index):
        episode = episode_around(buffer, row)
        rows = episode[episode.index(row) :][:n_step]
        assert (batch["reward"][i], batch["discount"][i]) == pytest.approx(naive_return(buffer, rows, 0.9), rel=1e-5)
        assert (batch["obs_next"][i] == buffer.obs_next[rows[-1]]).all()


@pytest.mark.parametrize("kind", BUFFERS)
@pytest.mark.parametrize(("length", "burn_in", "n_step"), [(4, 0, 1), (6, 2, 3), (3, 7, 2), (1, 1, 1), (30, 4, 2)])
def test_sequences_equal_a_naive_walk(kind, length, burn_in, n_step):
    buffer = messy(kind, length)
    table, anchors = Rows(buffer).table, buffer.sample_indices(0)
    replay = sequences_around(table, torch.tensor(anchors), length, burn_in, n_step)
    obs = sequence_inputs(table, replay.sequences.index, 0)[0].numpy()
    returns = tree_map(to_array, replay.returns(table, 0.9, own_rewards(table)))
    for i, anchor in enumerate(anchors):
        episode, count = episode_around(buffer, anchor), replay.valid[i].sum()
        start = episode.index(replay.sequences.index[i, 0])
        trained = episode[start : start + count]
        assert replay.valid[i, :count].all(), "padding is on the right"
        assert replay.sequences.index[i, :count].tolist() == trained
        assert anchor in trained, "so every row trains"
        assert count >= min(length, len(episode) - start)
        if replay.burns[i]:
            assert replay.burn_in[i].tolist() == episode[start - burn_in : start]
        else:
            assert start == 0 or burn_in == 0
        for t, row in enumerate(trained):
            window = episode[start + t :][:n_step]
            assert (obs[i, t] == buffer.obs[row]).all()
            assert (obs[i, returns["bootstrap"][i, t]] == buffer.obs_next[window[-1]]).all()
            assert (returns["reward"][i, t], returns["discount"][i, t]) == pytest.approx(
                naive_return(buffer, window, 0.9), rel=1e-5
            )


def test_on_policy_sequences_hold_each_row_once():
    pieces = split_into_sequences(torch.tensor([1, 1, 1, 1, 0, 0, 1, 0]).bool(), 3)
    assert pieces.index.tolist() == [[0, 1, 2], [3, 4, 4], [5, 5, 5], [6, 7, 7]]
    assert pieces.lengths.tolist() == [3, 2, 1, 2]


def test_a_reset_to_the_same_observation_is_still_a_boundary():
    class Endless(Constant):
        def step(self, action):
            return *super().step(action)[:2], False, False, {}

    def make():
        return Endless(Counter().action_space, False)

    collector = Collector(build(tx.DQN, make), vector(make, 1), ReplayBuffer(9))
    collector.collect(n_step=3, random=True, reset_before_collect=True)
    collector.collect(n_step=3, reset_before_collect=True)
    assert Rows(collector.buffer).ordered()[1].tolist() == [True, True, False, True, True, False]


def test_sampling_is_uniform_over_unequal_rings():
    collector = Collector(build(tx.DQN, Counter), vector(Counter, 3), VectorReplayBuffer(300, 3))
    collector.collect(n_episode=5, reset_before_collect=True)
    rows = Rows(collector.buffer)
    assert len(set(rows.lengths)) > 1
    values, counts = np.unique(rows.sample(np.random.default_rng(0).random(50_000)), return_counts=True)
    assert values.tolist() == sorted(collector.buffer.sample_indices(0))
    assert counts == pytest.approx(50_000 / rows.count, rel=0.1)


def test_without_obs_next_rows_whose_successor_is_lost_do_not_train():
    collector = Collector(
        build(tx.DQN, Counter), vector(Counter, 1), ReplayBuffer(99, ignore_obs_next=True, stack_num=2)
    )
    collector.collect(n_step=60, reset_before_collect=True)
    buffer, index = collector.buffer, np.arange(60)
    batch = transitions_at(buffer, index, 1)
    assert (batch["valid"] == buffer.terminated[:60] | ~(buffer.truncated[:60] | (index == 59))).all()
    going_on = batch["valid"] & ~buffer.terminated[:60]
    assert (batch["obs"] == buffer[index].obs).all()
    assert (batch["obs_next"][going_on] == buffer[index].obs_next[going_on]).all()


@pytest.mark.parametrize("size", [1, 31, 32, 33, 2000])
def test_the_priority_tree_equals_tianshous(size):
    ours, theirs, rng = PriorityTree(size, alpha=1), SegmentTree(size), np.random.default_rng(size)
    for count in (size, 3):
        index = rng.permutation(size)[:count]
        ours[index] = theirs[index] = rng.random(len(index)) * (rng.random(len(index)) < 0.7) + (index == index[0])
        mass = rng.random(500) * theirs.reduce()
        assert ours.get_prefix_sum_idx(mass).tolist() == theirs.get_prefix_sum_idx(mass).tolist()
        assert (ours.reduce(), ours.min_positive()) == pytest.approx((theirs.reduce(), theirs.min_positive()))
    assert ours[ours.get_prefix_sum_idx(ours.reduce())] > 0, "rounding never leads to an empty row"


@pytest.mark.parametrize("weight_norm", [True, False])
def test_a_step_that_samples_by_itself_learns_what_it_would_from_a_stock_prioritized_buffer(weight_norm):
    results = []
    for kind in (PrioritizedVectorReplayBuffer, tx.FastPrioritizedReplayBuffer):
        algorithm, buffer = build(tx.DQN, Counter, n_step=2), kind(50, 2, alpha=0.6, beta=0.4, weight_norm=weight_norm)
        collector = tx.FastCollector(algorithm, vector(Counter), buffer, seed=0)
        losses = []
        for _ in range(6):
            collector.collect(n_step=12)
            losses.append(update(algorithm, buffer).loss)
        results.append([*losses, *buffer.weight[np.arange(50)], *buffer[np.arange(50)].weight])
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def test_new_rows_are_found_after_a_whole_lap():
    collector = tx.FastCollector(build(tx.DQN, Counter), vector(Counter), tx.FastReplayBuffer(20, 2))
    for steps, new in ((8, 8), (20, 20), (6, 6), (46, 20)):
        clock = collector.buffer.clock
        collector.collect(n_step=steps)
        index, sub_buffer = Rows(collector.buffer).new_rows(clock)
        assert index.tolist() == collector.buffer.sample_indices(0).reshape(2, -1)[:, -new // 2 :].ravel().tolist()
        assert sub_buffer.tolist() == [0] * (new // 2) + [1] * (new // 2)


def test_a_fast_buffer_that_was_copied_or_filled_by_both_collectors_stays_whole():
    buffer = tx.FastReplayBuffer(94, 2)
    for turn, kind in enumerate((tx.FastCollector, Collector, tx.FastCollector, Collector)):
        collector = kind(build(tx.DQN, Counter), vector(lambda: Counter(longest=20), seed=10 * turn))
        collector.buffer, collector._stores = buffer, True
        collector.collect(n_step=34, random=turn == 1, reset_before_collect=True)
        index, same_episode = Rows(buffer).ordered()
        assert index.tolist() == buffer.sample_indices(0).tolist()
        goes_on = (buffer.obs_next[index[:-1]] == buffer.obs[index[1:]]).all(1) & ~buffer.done[index[:-1]]
        assert same_episode[:-1].tolist() == goes_on.tolist()
        buffer = pickle.loads(pickle.dumps(buffer)) if turn == 1 else buffer
