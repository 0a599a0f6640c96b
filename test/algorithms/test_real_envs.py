"""The parts that cope with fines, luck, plateaus and useless fields."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import build, collect, quick_train, solve
from tianshou.algorithm.optim import AdamOptimizerFactory, TorchOptimizerFactory
from torch import nn
from toy_envs import Aim

import tianshou_ext as tx
from tianshou_ext.algorithms.ppo.adaptive_lambda import lambda_for, td_noise_after, td_statistics
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.losses.surrogate import bound_loss
from tianshou_ext.losses.td import at_cut, near_best, near_gaussian, steps_followed
from tianshou_ext.nets.layers import MLP
from tianshou_ext.replay.returns import n_step_return


def test_a_sum_ends_before_the_first_action_that_is_not_the_policys():
    rewards, steps = torch.tensor([[1.0, 2, 4]] * 3), torch.tensor([3, 3, 2])
    sums, discounts = n_step_return(rewards, steps, torch.tensor([False, False, True]), 0.5, cuts=True)
    cut = steps_followed(torch.tensor([[False, True], [True, True], [True, True]]))
    assert at_cut(sums, cut).tolist() == [1, 3, 2]
    assert at_cut(discounts, cut).tolist() == [0.5, 0.125, 0]


def test_which_actions_count_as_the_policys():
    q, acts = torch.tensor([[1.0, 0.99, 0.5]] * 3), torch.arange(3)
    assert near_best(q, acts, None).tolist() == [True, True, False]
    assert near_best(q, acts, torch.tensor([[False, False, True]] * 3))[2]
    taken = torch.tensor([[0.19], [-0.19], [0.21]])  # Two deviations reach to tanh(0.2) = 0.197.
    assert near_gaussian(torch.zeros(3, 1), torch.full((3, 1), 0.1), taken).tolist() == [True, True, False]


class Bridge(gym.Env):
    """Stay home for 0.2, or take three steps ahead for 1. Either other step falls off, for -1."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.plank = 0
        return 0, {}

    def step(self, action):
        if action != 2:
            return self.plank, -1.0 if self.plank else 0.2, True, False, {}
        self.plank += 1
        return self.plank, float(self.plank == 3), self.plank == 3, False, {}


def logs_of_random_play(count):
    env, rng = Bridge(), np.random.default_rng(0)
    for _ in range(count):
        start, steps = env.reset()[0], []
        while not (steps and steps[-1][3]):
            steps.append((action := rng.integers(3), *env.step(action)[:4]))
        actions, seen, *rest = zip(*steps, strict=True)
        columns = dict(zip(("rewards", "terminations", "truncations"), rest, strict=True))
        yield {"observations": [start, *seen], "actions": actions, **columns}


@pytest.mark.parametrize("cut", [True, False])
def test_dqn_learns_the_best_policy_from_random_logs_only_with_cut_returns(cut):
    logs = list(logs_of_random_play(1500))
    settings = {"steps": 100, "updates_per_step": 6, "gamma": 0.95, "n_step": 3, "target_update_freq": 20}
    run = solve("dqn", Bridge, demonstrations=logs, cut_n_step=cut, batch_size=128, **settings)
    assert (tx.load(run).act(0) == 2) == cut


def td_noise_in(errors, same_episode, before, rewards=None):
    errors, same_episode = torch.tensor(errors), torch.tensor(same_episode)
    stats = td_statistics(
        errors, torch.ones_like(same_episode), same_episode, None if rewards is None else torch.tensor(rewards)
    )
    return td_noise_after({name: value.item() for name, value in stats.items()}, before)


def test_only_large_errors_that_say_nothing_about_the_next_count_as_luck():
    noise, linked = np.random.default_rng(0).standard_normal(4000), np.ones(4000, bool)
    rare, smooth = 50.0 * (np.arange(4000) % 100 == 0), np.sin(np.arange(4000) / 20)
    assert td_noise_in(noise, linked, 0.5) == pytest.approx(0.6)
    assert [td_noise_in(errors, linked, 0.5) for errors in (noise / 100, rare, smooth)] == pytest.approx([0.4] * 3)
    assert [lambda_for(luck, 0.99) for luck in (0, 0.5, 1)] == pytest.approx([0.95, 1 - (0.05 * 0.7) ** 0.5, 0.3])


def test_lambda_follows_a_long_horizon_unless_all_is_luck():
    assert [lambda_for(0, gamma) for gamma in (0.5, 0.995, 1)] == pytest.approx([0.95, 0.975, 0.98])
    assert lambda_for(1, 0.995) == pytest.approx(0.3)


def test_only_a_mean_beyond_the_bounds_costs():
    assert bound_loss(torch.tensor([[0.5, -1.0], [1.5, -3.0]])).tolist() == [0, 0.25 + 4]


def test_a_large_gradient_of_the_critic_leaves_the_actors_alone():
    weights = nn.ParameterList([torch.zeros(()), torch.zeros(())])
    optimizer = Optimizer(weights, TorchOptimizerFactory(torch.optim.SGD, lr=1.0), max_grad_norm=0.5)
    optimizer.clipped_apart = 1
    minimize(0.3 * weights[0] + 1000 * weights[1], optimizer)
    assert [weight.item() for weight in weights] == pytest.approx([-0.3, -0.5])


def test_a_fields_weights_shrink_together_and_stop_at_zero():
    net = MLP(3, (2,), 1).reading(2)
    weight, optimizer = net.layers[0].weight, Optimizer(net, AdamOptimizerFactory(lr=0.1))
    by_field = weight.data if weight.shape[0] == 3 else weight.data.T
    by_field.copy_(torch.tensor([[1.0, -7.0], [0.1, 0.1], [0.1, 0.1]]))  # The first has a root mean square of 5.
    optimizer.field_decay = 10.0
    minimize(0 * weight.sum(), optimizer)
    assert by_field.flatten().tolist() == pytest.approx([0.8, -5.6, 0, 0, 0.1, 0.1])


def test_the_normaliser_learns_during_the_first_collection():
    ppo = build(tx.PPO, Aim, recipe="auto")
    seen = ppo.policy.normalized(torch.tensor(collect(ppo, Aim, 200).sample(0)[0].obs))
    assert seen[:, 0].std().item() == pytest.approx(1, abs=0.1)


def test_ppo_measures_an_episode_that_the_env_does_not_declare():
    assert "episode_length = 4\n" in (quick_train("ppo", Aim, steps=320).path / "config.toml").read_text()


def test_a_budget_that_is_too_small_for_the_envs_is_named_at_the_start():
    with pytest.warns(UserWarning, match="on 512 envs leave each only 2, which allows too few updates"):
        quick_train("ppo", lambda: gym.make_vec("CartPole-v1", 512), steps=1024, num_envs=512, batch_size=512)


@pytest.mark.parametrize(
    ("chance", "later", "expected"),
    [(0.3, 0, 0.2), (0.3, 4, 0.0), (0.005, 0, 0.0)],
    ids=["a guess is paid at once", "a reward also tells of later ones", "a rare reward"],
)
def test_small_surprises_count_as_luck_where_they_are_all_in_their_own_reward(chance, later, expected):
    rewards, linked = 0.01 * (np.random.default_rng(0).random(4000) < chance), np.ones(4000, bool)
    errors = (1 + later) * (rewards - 0.01 * chance)
    assert td_noise_in(errors, linked, 0.0) == 0
    assert td_noise_in(errors, linked, 0.0, rewards) == pytest.approx(expected)
