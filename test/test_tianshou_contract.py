"""What this package relies on in Tianshou and torch beyond their documented interfaces.

A failure here means that a new release changed it. The other tests then say what broke.
"""

import inspect

import numpy as np
import pytest
import torch
from helpers import build, collect, vector
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, ReplayBufferManager, VectorReplayBuffer
from tianshou.trainer import OffPolicyTrainer, OffPolicyTrainerParams, OnPolicyTrainer
from toy_envs import Counter

import tianshou_ext as tx


@pytest.mark.parametrize("trainer", [OffPolicyTrainer, OnPolicyTrainer])
def test_the_trainers_call_the_hooks_that_runs_replace(trainer):
    source = "".join(inspect.getsource(cls) for cls in trainer.__mro__ if cls.__module__ == trainer.__module__)
    assert "self._update_moving_avg_stats_and_log_update_data(" in source
    assert "self._update_step(collect_stats)" in source
    assert "self._create_epoch_pbar_data_dict(training_step_result)" in source


def test_the_compile_hooks_that_are_skipped_exist():
    assert callable(Policy._compile)
    assert callable(ReplayBufferManager._compile)
    assert callable(torch._fused_adam_)


def test_a_vector_buffers_bookkeeping():
    buffer = collect(
        build(tx.DQN, Counter), Counter, steps=14, buffer=PrioritizedVectorReplayBuffer(10, 2, alpha=1, beta=1)
    )
    assert (buffer._offset.tolist(), buffer._lengths.tolist(), buffer.last_index.tolist()) == ([0, 5], [5, 5], [1, 6])
    ring = vars(buffer.buffers[1])
    assert (ring["_insertion_idx"], ring["_size"], ring["last_index"].tolist()) == (2, 5, [1])
    assert {"_ep_return", "_ep_len", "_ep_start_idx"} <= ring.keys()
    assert (buffer._max_prio, buffer._beta, buffer._weight_norm, buffer._sample_avail) == (1, 1, True, False)


def test_stored_info_belongs_to_the_next_observation():
    rows = collect(build(tx.DQN, Counter), lambda: Counter(masks=True))[:]
    assert (rows.info.action_mask.argmin(1) == np.rint(10 * rows.obs_next[:, 1]) % 3).all()
    assert (rows.policy.mask.argmin(1) == np.rint(10 * rows.obs[:, 1]) % 3).all()


def test_random_rows_overwrite_the_policy_column_with_zeros():
    collector = Collector(build(tx.DQN, Counter), vector(Counter, 1), VectorReplayBuffer(20, 1))
    collector.collect(n_step=20, reset_before_collect=True)
    collector.collect(n_step=5, random=True)
    assert (collector.buffer.policy.start == 0).tolist() == [True] * 5 + [False] * 15


def test_the_trainer_joins_episodes_and_the_policy_marks_the_joint():
    def make():
        return tx.make_env("Pendulum-v1")

    algorithm = build(tx.REDQ, make)
    collector = Collector(algorithm, vector(make, 1), VectorReplayBuffer(20, 1))
    collector.collect(n_step=3, reset_before_collect=True)
    params = {"max_epochs": 1, "epoch_num_steps": 2, "collection_step_num_env_steps": 2, "show_progress": False}
    algorithm.run_training(OffPolicyTrainerParams(training_collector=collector, **params))
    assert not collector.buffer.done.any()
    assert collector.buffer.policy.start[:5].tolist() == [1, -1, -1, 1, -1]
