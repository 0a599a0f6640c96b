"""What this package relies on in Tianshou and torch beyond their documented interfaces.

A failure here means that a new release changed it. The other tests then say what broke.
"""

import numpy as np
import pytest
import torch
from helpers import (
    build,
    case,
    collect,
    vector,
)
from tianshou.algorithm import algorithm_base
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.data.buffer import manager
from tianshou.highlevel.config import OffPolicyTrainingConfig, OnPolicyTrainingConfig
from tianshou.highlevel.env import EnvFactoryRegistered, VectorEnvType
from tianshou.highlevel.experiment import ExperimentConfig
from tianshou.trainer import OffPolicyTrainerParams
from toy_envs import Counter

import tianshou_ext as tx
from tianshou_ext.plan.table import entry_for
from tianshou_ext.training.trainers import make_trainer


@pytest.mark.parametrize(("name", "updates"), [("dqn", 1), ("ppo", 2)])
def test_a_runs_trainer_reports_each_collection_and_its_one_update_in_order(name, updates):
    algorithm, make = case(name)
    collector, events = tx.FastCollector(algorithm, vector(make), tx.FastReplayBuffer(99, 2)), []

    def before():
        if collector.collect_step == 16:
            raise StopIteration
        events.append("before")
        return 8

    run = entry_for(name).run.parse({"batch_size": 8} | ({"epochs": 2} if name == "ppo" else {}))
    hooks = (lambda stats: events.append(stats.n_collected_steps), lambda stats: events.append(type(stats)))
    trainer = make_trainer(algorithm, collector, run, before, *hooks)
    with pytest.raises(StopIteration):
        trainer.run()
    assert events == ["before", 8, algorithm.Stats] * 2
    assert algorithm.progress["updates"] == 2 * updates


def test_building_our_policies_and_buffers_calls_none_of_tianshous_jitted_functions(monkeypatch):
    calls = []
    for module, name in ((algorithm_base, "_gae"), (algorithm_base, "_nstep_return"), (manager, "_prev_index")):
        monkeypatch.setattr(module, name, lambda *_, name=name: calls.append(name))
    build(tx.DQN, Counter), tx.FastReplayBuffer(4, 2)
    assert calls == []
    DiscreteQLearningPolicy(model=torch.nn.Linear(2, 3), action_space=Counter().action_space), VectorReplayBuffer(4, 2)
    assert set(calls) == {"_gae", "_nstep_return", "_prev_index"}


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


@pytest.mark.parametrize(("algorithm", "config"), [("ppo", OnPolicyTrainingConfig), ("dqn", OffPolicyTrainingConfig)])
def test_tianshous_experiment_runs_our_algorithms(algorithm, config):
    envs = EnvFactoryRegistered(task="CartPole-v1", venv_type=VectorEnvType.DUMMY)
    sizes = {"num_training_envs": 2, "num_test_envs": 1, "collection_step_num_env_steps": 16, "batch_size": 8}
    training = config(max_epochs=1, epoch_num_steps=32, buffer_size=64, **sizes)
    builder = tx.ExperimentBuilder(algorithm, envs, ExperimentConfig(watch=False), training, gamma=0.5, recipe="auto")
    learner = builder.build().run().world.algorithm
    assert learner.settings.gamma == 0.5
    assert learner.progress["updates"] > 0
