"""Options and unusual inputs that several algorithms share, each against a known answer."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, CASES, build, case, collect, quick_train, snapshot, update
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import VectorReplayBuffer
from torch import nn
from toy_envs import UNIT, Constant, Counter

import tianshou_ext as tx
from tianshou_ext.engine.target import Target

ADAM = AdamOptimizerFactory()


def with_rewards(buffer, size):
    for column in (buffer.rew, buffer.info.get("agent_rewards")):
        if column is not None:
            column[:] = size * (-1.0) ** np.arange(column.size).reshape(column.shape)
    return buffer


@pytest.mark.parametrize("name", CASES)
def test_reward_clip_learns_as_if_the_rewards_were_clipped(name):
    (clipping, make), (plain, _) = case(name, reward_clip=0.5), case(name)
    buffer = collect(case(name)[0], make)
    stats = update(clipping, with_rewards(buffer, 7)).get_loss_stats_dict()
    assert stats == update(plain, with_rewards(buffer, 0.5)).get_loss_stats_dict()


def test_an_empty_mask_in_the_observation_allows_everything():
    def make():
        space = spaces.Dict(obs=UNIT, mask=spaces.MultiBinary(3))
        return gym.wrappers.TransformObservation(
            Constant(spaces.Discrete(3), False), lambda obs: {"obs": obs, "mask": np.zeros(3, np.int8)}, space
        )

    model = nn.Linear(1, 3)
    model.bias.data = torch.tensor([1.0, 2, 10])
    algorithm = tx.DQN(policy=tx.DQNPolicy(model=model, action_space=spaces.Discrete(3)), optim=ADAM, gamma=0.9)
    buffer = collect(algorithm, make, 2)
    buffer.act[0] = 0
    assert algorithm.td_errors(buffer, [0]) == pytest.approx([1 + 0.9 * 10 - 1])
    assert algorithm.policy.compute_action(make().reset()[0]) == 2


@pytest.mark.parametrize("name", ["dqn", "redq"])
def test_a_row_whose_next_observation_is_lost_earns_no_priority(name):
    algorithm, _ = case(name)
    buffer = collect(
        algorithm, lambda: Counter(algorithm.policy.action_space), 60, VectorReplayBuffer(100, 2, ignore_obs_next=True)
    )
    assert not algorithm.td_errors(buffer, np.flatnonzero(buffer.truncated)).any()
    assert algorithm.td_errors(buffer, np.flatnonzero(buffer.terminated)).all()


def test_float_images_are_standardised_and_large_byte_images_are_not():
    space = spaces.Dict(a=spaces.Box(0, 255, (36, 36, 3)), b=spaces.Box(0, 255, (36, 36, 3), np.uint8))
    normalizer = tx.DQN.from_spaces(space, spaces.Discrete(2), device="cpu", normalize_obs=True).policy.normalizer
    rows = {
        key: np.stack([np.full((36, 36, 3), value, part.dtype) for value in (0, 200)]) for key, part in space.items()
    }
    normalizer.update(rows)
    seen = normalizer({key: torch.from_numpy(value) for key, value in rows.items()})
    assert [seen[key].unique().tolist() for key in "ab"] == [[-1, 1], [0, 200]]


@pytest.mark.parametrize("kind", [tx.REDQ, tx.RNNSAC])
def test_a_squashed_policy_reaches_ten_from_zero_where_there_is_no_bound(kind):
    huge = np.finfo(np.float32).max
    space = spaces.Box(np.float32([-np.inf, -huge, 100, -3]), np.float32([np.inf, huge, np.inf, 3]))
    policy = kind.from_spaces(UNIT, space).policy
    ends = policy.map_action(np.float32([[-1] * 4, [1] * 4]))
    np.testing.assert_allclose(ends, [[-10, -10, 100, -3], [10, 10, 110, 3]], rtol=1e-5)
    np.testing.assert_allclose(policy.map_action(np.float32([[0, 0.1, -1, 0.5]])), [[0, 0.1131, 100, 1.5]], atol=1e-4)


@pytest.mark.parametrize(("method", "expected"), [("clip", [1, 2]), ("tanh", 2 * np.tanh([0.5, 3]))])
def test_action_bound_methods(method, expected):
    policy = build(tx.PPO, lambda: Counter(BOX), action_bound_method=method).policy
    assert policy.map_action(np.array([[0.5, 3]]))[0] == pytest.approx(expected)


def test_networks_that_are_trained_apart_must_not_share_weights():
    net = tx.RecurrentNet(nn.Identity(), nn.GRU(2, 3), nn.Linear(5, 3))
    policy = tx.RNNSACPolicy(actor=net, action_space=spaces.Discrete(3))
    with pytest.raises(tx.UsageError, match="share weights"):
        tx.RNNSAC(policy=policy, policy_optim=ADAM, critic=net, critic_optim=ADAM)
    env, net = CASES["maddpg"][1](), nn.Linear(1, 1)
    nets = dict.fromkeys(env.agents, net)
    policy = tx.MADDPGPolicy(actors=nets, observation_space=env.observation_space, action_space=env.action_space)
    with pytest.raises(tx.UsageError, match="share_parameters"):
        tx.MADDPG(policy=policy, policy_optim=ADAM, critics=nets, critic_optim=ADAM)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("rnn-sac", {"policy.actor.": 0.01, "critics.": 0.02, "temperature.log_alpha": 0.03}),
        ("maddpg", {"policy.actors.": 0.01, "critics.": 0.02}),
    ],
)
def test_each_network_moves_at_its_own_learning_rate(name, rates):
    """Adam's first step moves a weight by the learning rate."""
    algorithm, make = case(name, actor_lr=0.01, critic_lr=0.02, **({"alpha_lr": 0.03} if name == "rnn-sac" else {}))
    buffer, before = collect(algorithm, make), snapshot(algorithm)
    update(algorithm, buffer)
    moved = {key: (value - before[key]).abs().max().item() for key, value in algorithm.named_parameters()}
    largest = {prefix: max(step for key, step in moved.items() if key.startswith(prefix)) for prefix in rates}
    assert largest == pytest.approx(rates, rel=1e-3)


def test_orthogonal_weights_start_a_near_uniform_policy():
    actor = build(tx.PPO, Counter).policy.actor
    hidden, last = actor.trunk.mlp.layers[0].weight, actor.head.layers[-1].weight
    torch.testing.assert_close(hidden.T @ hidden, 2 * torch.eye(2))
    torch.testing.assert_close(last @ last.T, 0.01**2 * torch.eye(3))


def test_a_critic_that_predicts_a_constant_explains_no_variance():
    algorithm = build(tx.PPO, Counter)
    for parameter in algorithm.critic.parameters():
        parameter.data.zero_()
    assert update(algorithm, collect(algorithm, Counter)).explained_variance == pytest.approx(0)
    algorithm = build(tx.PPO, Counter, gamma=0, return_scaling=False)
    buffer = collect(algorithm, Counter)
    buffer.rew[:] = 2 * algorithm.critic(torch.from_numpy(buffer.obs)).detach().numpy()[:, 0]
    assert update(algorithm, buffer).explained_variance == pytest.approx(0.75, abs=1e-4)


def test_the_gumbel_temperature_sets_the_gradient_and_not_the_action():
    policy = build(tx.MADDPG, lambda: tx.ParallelEnvAdapter(tx.make_env("mpe/simple_spread-v4", N=1))).policy
    raw = torch.zeros(1, 5, requires_grad=True)
    act = policy.squash(raw, None, None, 0.5)
    assert act.tolist() == [[1, 0, 0, 0, 0]]
    assert torch.autograd.grad(act[0, 0], raw)[0][0, 0] == pytest.approx(0.2 * 0.8 / 0.5)


def test_a_target_network_copies_running_statistics_whole():
    source = nn.BatchNorm1d(1)
    target = Target(source)
    source(torch.tensor([[1.0], [3.0]]))
    target.follow(0.5)
    assert target.net.running_mean.item() == pytest.approx(0.2)


def test_a_loaded_agent_samples_with_noise_that_lasts_through_an_episode():
    def distinct(run, obs, pick):
        agent, actions = tx.load(run), set()
        for seed in range(10):
            agent.reset(seed)
            actions.add(float(pick(agent.act(obs, deterministic=False))))
        return len(actions)

    run = quick_train("dqn", "CartPole-v1", param_noise=True, param_noise_scale=10, eval_every=0)
    assert distinct(run, np.ones(4), int) == 2
    run = quick_train("maddpg", "mpe/simple_spread-v4", exploration="ou", env_kwargs={"continuous_actions": True})
    assert distinct(run, {"agent_0": np.zeros(18)}, lambda actions: actions["agent_0"][0]) == 10


def test_a_policy_file_alone_can_be_loaded():
    run = quick_train("dqn", "CartPole-v1", eval_every=0)
    (run.path / "config.toml").unlink()
    assert tx.load(run.path).act(np.zeros(4)) in (0, 1)
