import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import batch_of, build, changed, collect, reached, update, weights
from tianshou.algorithm.modelfree import dqn as stock
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, PrioritizedVectorReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step
from toy_envs import Constant, Counter

import tianshou_ext as tx


@pytest.mark.parametrize(
    ("double", "n_step", "delta", "prioritized"), [(False, 1, 1.0, False), (True, 3, None, False), (True, 2, 0.3, True)]
)
def test_equals_tianshou(double, n_step, delta, prioritized):
    net, space = Net(state_shape=2, action_shape=3, hidden_sizes=[8]), spaces.Discrete(3)
    shared = {
        "gamma": 0.9,
        "is_double": double,
        "huber_loss_delta": delta,
        "target_update_freq": 99,
        "optim": AdamOptimizerFactory(lr=0.01),
    }
    theirs = stock.DQN(
        policy=stock.DiscreteQLearningPolicy(model=copy.deepcopy(net), action_space=space),
        n_step_return_horizon=n_step,
        **shared,
    )
    ours = tx.DQN(policy=tx.DQNPolicy(model=net, action_space=space), n_step=n_step, **shared)
    buffer = collect(
        ours, Counter, buffer=PrioritizedVectorReplayBuffer(99, 2, alpha=1, beta=0.5) if prioritized else None
    )
    index = buffer.sample_indices(0)
    if prioritized:
        buffer.update_weight(index, np.random.default_rng(0).random(len(index)))
    for _ in range(3):  # From the second step on, the target network lags.
        batch = theirs._preprocess_batch(buffer[index], buffer, index)
        errors, expected = ours.td_errors(buffer, index), theirs._update_with_batch(batch).loss
        assert ours._update_with_batch(ours._preprocess_batch(buffer[index], buffer, index)).loss == pytest.approx(
            expected, rel=1e-4
        )
        assert errors == pytest.approx(batch.weight.detach().abs().numpy(), abs=1e-5)
        assert ours.last_td_errors == pytest.approx(errors)
    torch.testing.assert_close(weights(net), weights(theirs.policy.model))


def test_the_loss_reaches_only_the_learning_network():
    algorithm = build(tx.DQN, Counter, dueling=True, head_sizes=(7,))
    loss, _ = algorithm._critic_loss(batch_of(algorithm, collect(algorithm, Counter), range(20)))
    assert reached(loss, algorithm) == {f"policy.{name}" for name in weights(algorithm.policy)}


def test_the_target_is_copied_every_k_updates_or_on_request():
    algorithm = build(tx.DQN, Counter, target_update_freq=3)
    buffer, in_sync = collect(algorithm, Counter), []
    for _ in range(4):
        update(algorithm, buffer)
        in_sync.append(not changed(weights(algorithm.target.net), algorithm.policy.model))
    assert in_sync == [False, False, True, False]
    algorithm.update_target()
    assert not changed(weights(algorithm.target.net), algorithm.policy.model)


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
def test_only_termination_stops_bootstrapping(terminates, value):
    def make():
        return Constant(spaces.Discrete(2), terminates)

    algorithm = build(tx.DQN, make, gamma=0.5, lr=0.02, target_update_freq=20, gradient_steps=300, n_step=3)
    update(algorithm, collect(algorithm, make))
    assert algorithm.policy(Batch(obs=np.zeros((1, 1)))).logits == pytest.approx(value, abs=0.05)


class Fixed(torch.nn.Module):
    def __init__(self, q):
        super().__init__()
        self.q = torch.nn.Parameter(torch.tensor(q))

    def forward(self, obs):
        return self.q.expand(len(obs), -1)


def explore(policy, batch):
    with policy_within_training_step(policy):
        return policy.add_exploration_noise(policy(batch).act, batch)


def test_epsilon_greedy_is_per_env_and_uniform_over_legal_actions():
    model = Fixed([0, 5, -np.inf, torch.finfo().min, 9, 1])
    policy = tx.DQNPolicy(model=model, action_space=spaces.Discrete(6))
    batch = Batch(obs=np.zeros((9000, 1)), info=Batch(action_mask=np.tile([1, 1, 1, 1, 0, 1], (9000, 1))))
    policy.set_eps_training(0.6)
    assert np.bincount(explore(policy, batch), minlength=6) / 9000 == pytest.approx([0.2, 0.6, 0, 0, 0, 0.2], abs=0.02)
    assert (policy.add_exploration_noise(policy(batch).act, batch) == 1).all(), "greedy in evaluation"


def test_epsilon_follows_its_schedule_over_training_steps_only():
    policy = tx.DQNPolicy(model=Fixed([0.0, 1]), action_space=spaces.Discrete(2), eps_end=0.2, eps_steps=100)
    batch, seen = Batch(obs=np.zeros((50, 1))), []
    for _ in range(3):
        policy(batch)
        explore(policy, batch)
        seen.append(policy.eps)
    assert seen == pytest.approx([0.6, 0.2, 0.2])


def test_the_target_honours_the_mask_of_the_next_observation():
    policy = tx.DQNPolicy(model=Fixed([1.0, 2, 3]), action_space=spaces.Discrete(3))
    algorithm = tx.DQN(policy=policy, optim=AdamOptimizerFactory(), gamma=1)
    buffer = collect(algorithm, lambda: Counter(masks=True))
    rows = buffer[index := buffer.sample_indices(0)]
    best = np.where(rows.info.action_mask[:, 2], 3, 2) * ~rows.terminated
    assert algorithm.td_errors(buffer, index) == pytest.approx(abs(rows.rew + best - (rows.act + 1)), abs=1e-5)


def test_parameter_noise_is_per_episode_and_leaves_the_weights_alone():
    class Still(Counter):
        def _see(self):
            return np.ones(2, np.float32), {}

    algorithm = build(tx.DQN, Still, param_noise=True, param_noise_scale=3)
    before = weights(algorithm)
    buffer = collect(algorithm, Still, steps=200, count=1)
    episodes = np.split(buffer.act[:200], np.flatnonzero(buffer.done[:199]) + 1)
    assert all(len(set(actions)) == 1 for actions in episodes)
    assert len({actions[0] for actions in episodes}) == 3
    assert not changed(before, algorithm)


@pytest.mark.parametrize(("scale", "grows"), [(1e-4, True), (5.0, False)])
def test_parameter_noise_adapts_towards_its_divergence(scale, grows):
    algorithm = build(
        tx.DQN, Counter, param_noise=True, param_noise_scale=scale, param_noise_divergence=0.01, gradient_steps=30
    )
    update(algorithm, collect(algorithm, Counter))
    assert algorithm.policy.param_noise.scale.item() == pytest.approx(scale * 1.01 ** (3 if grows else -3))


def test_dueling_advantages_average_to_the_value():
    model = build(tx.DQN, Counter, dueling=True).policy.model
    obs = torch.randn(5, 2)
    torch.testing.assert_close(model(obs).mean(-1, keepdim=True), model.head.value(model.trunk(obs)))


def test_learns_frozen_lake_from_integer_observations():
    run = tx.train(
        "dqn",
        "FrozenLake-v1",
        env_kwargs={"is_slippery": False},
        steps=8000,
        recipe="classic",
        gamma=0.9,
        target_update_freq=50,
        progress=False,
    )
    assert tx.evaluate(run, episodes=3).mean == 1
