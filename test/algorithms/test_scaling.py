"""The parts that make learning independent of an env's units."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import CASES, OFF_POLICY, assert_identical, build, case, collect, update, weights
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch
from toy_envs import Constant, image

import tianshou_ext as tx
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.losses.td import td_loss
from tianshou_ext.nets.layers import MLP
from tianshou_ext.nets.normalizer import ObservationNormalizer, helps_built_in_encoder


def standardised(space, seen, shown):
    normalizer = ObservationNormalizer(space)
    normalizer.select(helps_built_in_encoder)
    for rows in np.array_split(np.array(seen, space.dtype), 2):
        normalizer.update(rows)
    return normalizer(torch.from_numpy(np.array(shown, space.dtype))).numpy()


def test_observation_statistics_hold_in_any_units():
    """The rows are 1, 3, 1, 3 in each field's units, so the mean is 2 and the spread 1."""
    scale, shift = np.array([1e-9, 1e9, 0.25]), np.array([0, -1e12, 1e9])
    rows = np.array([[1], [3], [1], [3], [2.5], [1e6]]) * scale + shift
    result = standardised(spaces.Box(-np.inf, np.inf, (3,), np.float64), rows[:4], rows)
    assert result == pytest.approx(np.repeat([[-1], [1], [-1], [1], [0.5], [10]], 3, 1), abs=1e-6)


def test_rows_that_come_one_by_one_all_count_and_survive_saving():
    rows, space = np.random.default_rng(0).normal(size=(288, 1, 2)), spaces.Box(-np.inf, np.inf, (2,), np.float64)
    first, second = (ObservationNormalizer(space) for _ in range(2))
    for row in rows[:263]:
        first.update(row)
    second.load_state_dict(first.state_dict())
    for row in rows[263:]:
        second.update(row)
    assert second(torch.from_numpy(rows[:, 0])).numpy() == pytest.approx(
        (rows[:, 0] - rows.mean(0)) / rows.std(0), abs=1e-6
    )


def test_a_field_that_has_been_constant_reads_as_zero_and_then_stays_bounded():
    space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    assert standardised(space, [[0.1]] * 7, [[0.1], [5e8]]).tolist() == [[0], [0]]
    assert standardised(space, [[0.1]] * 999 + [[5e8]], [[5e8]]).tolist() == [[10]]


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (3,), np.int8), spaces.Box(0, 1, (6, 6, 3)), image(36, 36, 3)])
def test_flags_and_images_are_left_alone(space):
    rows = [np.zeros(space.shape), np.ones(space.shape)]
    assert_identical(standardised(space, rows, rows), np.array(rows))


@pytest.mark.parametrize("name", OFF_POLICY)
def test_the_normaliser_learns_from_a_buffer_that_was_filled_beforehand(name):
    (algorithm, make), (other, _) = case(name, normalize_obs=True), case(name, normalize_obs=True)
    update(algorithm, collect(other, make))
    assert algorithm.policy.normalizer.count == 60
    torch.testing.assert_close(
        dict(algorithm.policy.normalizer.named_buffers()), dict(other.policy.normalizer.named_buffers())
    )


@pytest.mark.parametrize("name", ["dqn", "redq", "rnn-sac", "maddpg"])
def test_rewards_in_another_unit_give_the_same_weights_and_reports_in_that_unit(name):
    """A fixed temperature, the Huber threshold and the clip are in the env's units, so they change with it."""
    results = []
    for unit in (1.0, 2.0**20):
        settings = {"return_scaling": True, "huber_loss_delta": 0.3 * unit, "reward_clip": 0.8 * unit}
        settings |= {"redq": {"alpha": 0.1 * unit}, "rnn-sac": {"initial_alpha": unit}}.get(name, {})
        algorithm, make = case(name, gradient_steps=4, **settings)
        buffer = collect(case(name)[0], make, count=1)
        rewards = buffer.info.agent_rewards if name == "maddpg" else buffer.rew
        rewards[:] = unit * (rewards + 0.1)  # An agent that earns nothing has no unit.
        stats = update(algorithm, buffer).get_loss_stats_dict()
        reported = [value for key, value in stats.items() if key.endswith(("q_mean", "td_error", "alpha"))]
        if name != "maddpg":
            reported += [*algorithm.last_td_errors, *algorithm.td_errors(buffer, [1, 2])]
        results.append((weights(algorithm.policy), np.array(reported) / unit))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_q_values_are_in_the_envs_units():
    def make():
        return gym.wrappers.TransformReward(Constant(spaces.Discrete(2), False), lambda reward: 3000 * reward)

    algorithm = build(tx.DQN, make, recipe="auto", gamma=0.5, lr=0.02, target_update_freq=10, gradient_steps=300)
    buffer = collect(algorithm, make)
    update(algorithm, buffer)
    assert update(algorithm, buffer).q_mean == pytest.approx(6000, rel=0.02)
    assert algorithm.policy(Batch(obs=np.zeros((1, 1)))).logits == pytest.approx(6000, rel=0.05)


def test_a_huber_threshold_may_be_a_tensor():
    q = torch.tensor([0.5, -3.0], requires_grad=True)
    loss = td_loss(q, torch.zeros(2), torch.tensor([2.0]))
    assert loss.tolist() == [0.125, 4]
    assert torch.autograd.grad(loss.sum(), q)[0].tolist() == [0.5, -2]


@pytest.mark.parametrize("size", [None, 2])
def test_normalised_layers_by_hand(size):
    net = MLP(2, [2], ensemble_size=size, layer_norm=True, unit_weights=True)
    weight = torch.tensor([[3.0, 4], [0, -2]])
    net.layers[0].weight.data[:], net.layers[0].bias.data[:] = weight if size is None else weight.T, 0
    minimize(0 * net(torch.ones(1, 2)).sum(), Optimizer(net, AdamOptimizerFactory()))
    stored = net.layers[0].weight.detach()
    assert (stored if size is None else stored[1].T).flatten().tolist() == pytest.approx([0.6, 0.8, 0, -1])
    # The units get 7 and -5, which LayerNorm makes 1 and -1.
    assert net(torch.full((1, 2), 5.0)).flatten()[:2].tolist() == pytest.approx([1, 0], abs=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_every_algorithm_learns_from_the_rewards_that_a_wrapper_gives(name):
    (wrapped, make), (plain, _) = case(name), case(name)
    buffer = collect(case(name)[0], make)
    batch, index = buffer.sample(0)
    for algorithm in (wrapped, plain):
        if algorithm is wrapped:
            batch.rew = batch.rew + 3 * batch.obs_next.status[:, 0] if algorithm.multi_agent else batch.rew + 3
        else:
            if algorithm.multi_agent:
                buffer.info.agent_rewards[index] += (batch.rew - buffer.rew[index])[:, None]
            buffer.rew[index] = batch.rew
        algorithm._preprocess_batch(batch, buffer, index)
        algorithm._update_with_batch(batch, *((16, 1) if "ppo" in name else ()))
    torch.testing.assert_close(weights(wrapped), weights(plain))
