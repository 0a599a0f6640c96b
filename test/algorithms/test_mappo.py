import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from awkward_envs import (
    Pair,
)
from gymnasium import spaces
from helpers import (
    assert_identical,
    build,
    case,
    collect,
    solve,
    spy_on_batches,
    update,
    vector,
)
from onnx_model import OnnxModel
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.trainer import OnPolicyTrainerParams
from torch import nn
from toy_envs import Counter, Crowd

import tianshou_ext as tx
from tianshou_ext.envs.several.teams import TupleTeam


def adapted(*args, **kwargs):
    return lambda: tx.ParallelEnvAdapter(Pair(*args, **kwargs))


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_ippo_with_one_agent_equals_ppo(space):
    class Alone(TupleTeam):
        def __init__(self):
            env = gym.wrappers.TransformObservation(
                Counter(space), lambda obs: (obs,), spaces.Tuple([Counter().observation_space])
            )
            super().__init__(gym.wrappers.TransformAction(env, lambda action: action[0], spaces.Tuple([space])))

    def make():
        return tx.ParallelEnvAdapter(Alone())

    settings = {"ent_coef": 0.01, "lr": 0.01, "kl_coef": 0.1}
    ippo, ppo = (
        build(tx.MAPPO, make, centralized_critic=False, **settings),
        build(tx.PPO, lambda: Counter(space), **settings),
    )
    for ours, theirs in zip(ippo.optim.params, ppo.optim.params, strict=True):
        theirs.data.copy_(ours)
    team, single = collect(ippo, make), VectorReplayBuffer(1000, 2)
    for index in team.sample_indices(0):
        row = team[[index]]
        row.obs, row.obs_next = row.obs.agents.agent_0, row.obs_next.agents.agent_0
        row.act = row.act.argmax(1) if isinstance(space, spaces.Discrete) else row.act
        single.add(row, [index // 500])
    for _ in range(2):
        stats = [
            update(algorithm, buffer, epochs=2).get_loss_stats_dict()
            for algorithm, buffer in ((ippo, team), (ppo, single))
        ]
        assert stats[0] == pytest.approx(stats[1], rel=1e-3, abs=1e-6)
    torch.testing.assert_close(ippo.optim.params, ppo.optim.params, atol=1e-5, rtol=1e-3)


def test_each_agent_has_its_own_stream_and_end():
    """In `Crowd`, the second agent terminates after 2 steps, the third joins after 3, and a time limit comes at 6."""
    algorithm, make = case("mappo", return_scaling=False, gamma=0.5, gae_lambda=1.0, advantage_normalization=False)
    buffer = collect(algorithm, make, steps=6, count=1)
    buffer.info.agent_rewards[:] = [1, 10, 100]
    algorithm._critic_values = lambda obs: 0 * algorithm.critic(obs) + 8
    batches = spy_on_batches(algorithm)
    update(algorithm, buffer, size=6)
    returns, weight = batches[0]["value_target"], batches[0]["weight"]
    own = [sorted(returns[weight[:, agent] > 0, agent].tolist()) for agent in range(3)]
    assert own == [[2.09375, 2.1875, 2.375, 2.75, 3.5, 5], [10, 15], [104, 152, 176]]
    assert set(weight.flatten().tolist()) == {0, np.float32(1 / 11)}


def test_an_agent_that_is_absent_adds_nothing():
    def learnt(garbage):
        algorithm, make = case("mappo", normalize_obs=True)
        buffer = collect(case("mappo")[0], make)
        absent = buffer.obs.status[:, 1] == 0
        buffer.info.agent_rewards[absent, 1] = buffer.obs.agents.agent_1[absent] = buffer.act[absent, 3] = garbage
        return update(algorithm, buffer).get_loss_stats_dict(), algorithm.state_dict()

    for clean, dirty in zip(learnt(0), learnt(7), strict=True):
        assert_identical(clean, dirty)


@pytest.mark.parametrize(("centralized", "expected"), [(True, [0, 1]), (False, [0.5, 0.5])])
def test_only_a_centralised_critic_values_what_another_agent_sees(centralized, expected):
    make = adapted(lambda action, own, other: other)
    algorithm = build(tx.MAPPO, make, centralized_critic=centralized, return_scaling=False, lr=0.02)
    update(algorithm, collect(algorithm, make, steps=400), size=400, epochs=120)
    agents = {"agent_0": torch.zeros(2, 1), "agent_1": torch.tensor([[0.0], [1.0]])}
    values = algorithm.critic({"agents": agents, "status": torch.ones(2, 2)})
    assert values[:, 0].tolist() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("algorithm", ["mappo", "maddpg"])
def test_like_agents_share_weights_and_can_still_differ(algorithm):
    class Roles(Pair):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, {agent: float(action == int(agent[-1])) for agent, action in actions.items()}, *rest

    agent = tx.load(solve(algorithm, Roles))
    assert (len(agent.policy.actor.nets) if algorithm == "mappo" else agent.policy.actors.parts[0].size) == 1
    assert [agent.policy.raw_action(i, torch.zeros(1, 1)).argmax() for i in (0, 1)] == [0, 1]
    assert agent.act({"agent_0": [0], "agent_1": [0]}) == {"agent_0": 0, "agent_1": 1}


def test_unlike_agents_learn_and_export():
    make = functools.partial(Crowd, image=True, masks=True)
    run = solve("mappo", make, use_state=True, gamma=0.0, steps=1536)
    assert (
        tx.evaluate(run, env=make, episodes=10).agent_returns["picker"].mean() > 3.4
    )  # A third of its cues are masked.
    obs, infos = make().reset(seed=0)
    for file, (name, action) in zip(tx.export(run), tx.load(run).act(obs, info=infos).items(), strict=True):
        model = OnnxModel(file, 2).act([obs[name]] * 2, None, [infos[name] or {"action_mask": np.ones(5)}] * 2)
        np.testing.assert_allclose(model[1], action, atol=1e-4)


def test_own_networks_under_the_stock_trainer():
    class Critic(nn.Linear):
        def forward(self, obs):
            return super().forward(torch.cat(list(obs["agents"].values()), 1))

    env = (make := adapted())()
    actors = {agent: nn.Linear(1, 2) for agent in env.agents}
    policy = tx.MAPPOPolicy(actors=actors, observation_space=env.observation_space, action_space=env.action_space)
    algorithm = tx.MAPPO(policy=policy, critic=Critic(2, 2), optim=AdamOptimizerFactory(lr=0.1), seed=0)
    collector = Collector(algorithm, vector(make), VectorReplayBuffer(64, 2))
    sizes = {"epoch_num_steps": 384, "collection_step_num_env_steps": 64, "update_step_num_repetitions": 4}
    algorithm.run_training(
        OnPolicyTrainerParams(training_collector=collector, max_epochs=1, show_progress=False, **sizes)
    )
    assert [net(torch.tensor([[0.0], [1.0]])).argmax(1).tolist() for net in actors.values()] == [[0, 1]] * 2
