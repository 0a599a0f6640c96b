import logging
import warnings

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import build
from mpe2 import simple_adversary_v3
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import SubprocVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from toy_envs import Crowd

import tianshou_ext as tx


def make():
    return tx.ParallelEnvAdapter(Crowd(turnover=True, image=True), state=True)


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_it_is_a_real_gymnasium_env():
    check_env(make(), skip_render_check=True)


def test_agents_leave_and_join():
    env, statuses, total = make(), [], 0
    env.reset(seed=0)
    for step in range(6):
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        assert env.observation_space.contains(obs)
        assert (terminated, truncated, obs["state"][0]) == (False, step == 5, step + 1)
        assert reward == pytest.approx(info["agent_rewards"].mean())
        statuses.append(obs["status"].tolist())
        total += info["agent_rewards"]
    assert statuses == [[1, 1, 0], [1, 0, 0], [1, 0, 1], [1, 0, 1], [1, 0, 1], [2, 0, 2]]
    assert info["agent_returns"] == pytest.approx(total)


def test_names_that_print_alike_stay_apart():
    env = tx.ParallelEnvAdapter(Crowd(names=(1, "1", frozenset())))
    assert [agent.name for agent in env.action_space.agents] == ["1", "'1'", "frozenset()"]


def test_it_trains_under_the_stock_parts_without_a_warning(caplog):
    algorithm, envs = build(tx.MADDPG, make), SubprocVectorEnv([make] * 2)
    collector = Collector(algorithm, envs, VectorReplayBuffer(200, 2), exploration_noise=True)
    with warnings.catch_warnings(), caplog.at_level(logging.WARNING):
        warnings.simplefilter("error")
        collector.collect(n_step=20, random=True, reset_before_collect=True)
        params = {"max_epochs": 1, "epoch_num_steps": 40, "collection_step_num_env_steps": 10, "batch_size": 8}
        algorithm.run_training(OffPolicyTrainerParams(training_collector=collector, show_progress=False, **params))
    envs.close()
    assert not caplog.records
    assert algorithm.progress["updates"] == 40
    assert (np.sort(collector.buffer[:].act[:, :3]) == [0, 0, 1]).all(), "executed actions are one-hot"


def test_a_turn_based_env_is_converted_or_refused():
    assert tx.ParallelEnvAdapter(simple_adversary_v3.env()).reset(seed=0)[0]["status"].tolist() == [1, 1, 1]
    with pytest.raises(tx.UsageError, match="turn-based"):
        tx.train("maddpg", "classic/tictactoe-v3")
