"""The recurrent core, and how memory and the previous step reach it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, MEMORY, build, quick_train, vector
from tianshou.data import Collector, VectorReplayBuffer
from torch import nn
from toy_envs import Counter, Strict

import tianshou_ext as tx


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("layers", "batch_first"), [(1, False), (3, True)])
def test_stepping_equals_the_batched_unroll(kind, layers, batch_first):
    net = tx.RecurrentNet(nn.Linear(3, 4), kind(4, 5, layers, batch_first=batch_first), nn.Identity())
    obs, state = torch.randn(2, 6, 3), torch.randn(2, net.state_size)
    features, final = net.unroll(obs, state)
    for t in range(6):
        step, state = net.step(obs[:, t], state)
        torch.testing.assert_close(step, features[:, t])
    torch.testing.assert_close(state, final)


def test_a_core_that_sees_ahead_is_refused():
    with pytest.raises(tx.UsageError, match="forwards only"):
        tx.RecurrentNet(nn.Identity(), nn.GRU(2, 2, bidirectional=True), nn.Identity())


@pytest.mark.parametrize("collector_class", [Collector, tx.FastCollector])
def test_memory_is_reset_for_exactly_the_envs_that_finished(collector_class):
    algorithm = build(tx.RNNSAC, Counter, **MEMORY, stored_state=True)
    collector = collector_class(algorithm, vector(Counter, 3), VectorReplayBuffer(300, 3))
    collector.collect(n_step=60, reset_before_collect=True)
    collector.collect(n_episode=7)
    rows = collector.buffer[:]
    for memory in rows.policy.memory.values():
        assert ((memory == 0).all(1) == (rows.obs[:, 1] == 0)).all()


@pytest.mark.parametrize("algorithm", ["rnn-sac", "recurrent-ppo"])
@pytest.mark.parametrize("space", [BOX, spaces.Discrete(3, start=2)], ids=["box", "discrete"])
def test_a_loaded_agent_sees_what_the_stock_collector_shows(algorithm, space):
    def make():
        return Strict(action_space=space)

    agent = tx.load(quick_train(algorithm, make))
    collector = Collector(agent.policy, vector(lambda: tx.PreviousActionReward(make()), 1), VectorReplayBuffer(20, 1))
    collector.collect(n_step=14, reset_before_collect=True)
    rows, decide, seen = collector.buffer[:], agent.policy.decide, []
    agent.policy.decide = lambda obs, *rest: (seen.append(obs), decide(obs, *rest))[1]
    for t in range(14):
        if t % 7 == 0:
            agent.reset()
        action = agent.act(rows.obs.obs[t], reward=rows.rew[t - 1])
        assert action == pytest.approx(agent.policy.map_action(rows.act[[t]])[0])
        for key in ("prev_action", "prev_reward"):
            assert seen[t][key][0] == pytest.approx(rows.obs[key][t])
    assert rows.obs.prev_reward[:, 0] == pytest.approx(np.roll(rows.rew, 1) * (np.arange(14) % 7 > 0))
    assert rows.obs_next.prev_action == pytest.approx(rows.act if space is BOX else np.eye(3)[rows.act], abs=1e-6)
    with pytest.raises(tx.UsageError, match="previous reward"):
        agent.act(rows.obs.obs[0])


@pytest.mark.parametrize(("name", "visible"), [("CartPole", [0, 2]), ("Pendulum", [0, 1])])
def test_the_registered_envs_hide_only_the_velocities(name, visible):
    hidden, full = gym.make(f"tianshou_ext/{name}NoVel-v1"), gym.make(f"{name}-v1")
    assert hidden.spec.max_episode_steps == full.spec.max_episode_steps
    assert hidden.unwrapped.observation_space.shape == (2,)
    assert (hidden.reset(seed=1)[0] == full.reset(seed=1)[0][visible]).all()
    action = full.action_space.sample()
    ours, theirs = hidden.step(action), full.step(action)
    assert (ours[0] == theirs[0][visible]).all()
    assert ours[1:] == theirs[1:]
