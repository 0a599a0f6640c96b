import copy
import functools

import numpy as np
import pytest
import torch
from helpers import batch_of, build, changed, collect, quick_train, reached, update, weights
from tianshou.algorithm.modelfree import ddpg
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, ReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousCritic
from torch import nn
from toy_envs import UNIT, Crowd

import tianshou_ext as tx
from tianshou_ext.spaces.joint import JointFormat

ADAM = AdamOptimizerFactory(lr=0.01)
PLAIN = {"logit_penalty": 0, "max_grad_norm": None}


def crowd(**options):
    return lambda: tx.ParallelEnvAdapter(Crowd(**options), state=True)


class Joined(nn.Module):
    """A critic that is a plain function of observations and actions side by side."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, obs, act):
        return self.net(torch.cat([obs, act], -1))


def linear(*weight):
    layer = nn.Linear(len(weight), 1)
    layer.weight.data, layer.bias.data = torch.tensor([weight], dtype=torch.float32), torch.zeros(1)
    return layer


def own_networks(observation_space, action_space, actors, critics, **settings):
    policy = tx.MADDPGPolicy(actors=actors, observation_space=observation_space, action_space=action_space)
    return tx.MADDPG(policy=policy, critics=critics, policy_optim=ADAM, critic_optim=ADAM, seed=0, **settings)


def two_by_hand(status_next=(1, 1), **settings):
    """Agent a acts 0.5 on observation 1, and b acts -0.5. Rewards are 1 and -1."""
    joint, gain = JointFormat(*[{"a": UNIT, "b": UNIT}] * 2), np.arctanh(0.5)
    critics = {"a": Joined(linear(1, 0, 2, 1)), "b": Joined(linear(0, 1, -1, 4))}
    algorithm = own_networks(
        joint.observation_space,
        joint.action_space,
        {"a": linear(gain), "b": linear(-gain)},
        critics,
        gamma=0.5,
        **PLAIN | settings,
    )
    obs = joint.observe({0: [1], 1: [-1]}, {}, np.array([1, 1], np.int8))
    obs_next = joint.observe({0: [1], 1: [1]}, {}, np.array(status_next, np.int8))
    info = {"agent_rewards": np.array([1.0, -1]), "agent_returns": np.zeros(2)}
    buffer = ReplayBuffer(2)
    buffer.add(
        Batch(obs=obs, act=np.array([0.25, -1]), rew=0, terminated=False, truncated=False, obs_next=obs_next, info=info)
    )
    return algorithm, batch_of(algorithm, buffer, [0])


def test_critic_losses_by_hand():
    # Q_a = 1 + 0.5 - 1 = 0.5, with target 1 + 0.5 * (1 + 1 - 0.5) = 1.75.
    # Q_b = -1 - 0.25 - 4 = -5.25, with target -1 + 0.5 * (1 - 0.5 - 2) = -1.75.
    algorithm, batch = two_by_hand()
    stats = algorithm._critic_loss(batch)[1]
    assert stats["critic_loss"].tolist() == pytest.approx([1.25**2, 3.5**2])
    assert stats["q_mean"].tolist() == stats["q_min"].tolist() == stats["q_max"].tolist() == [0.5, -5.25]
    assert stats["td"].item() == pytest.approx((1.25 + 3.5) / 2)
    algorithm, batch = two_by_hand(huber_loss_delta=1, critic_l2=0.1)
    assert algorithm._critic_loss(batch)[0].item() == pytest.approx(0.75 + 3 + 0.05 * (6 + 18))


def test_termination_is_per_agent():
    # b is gone: its target is its reward, and a's is 1 + 0.5 * (1 + 1 + 0) = 2.
    algorithm, batch = two_by_hand(status_next=(1, 0))
    assert algorithm._critic_loss(batch)[1]["critic_loss"].tolist() == pytest.approx([1.5**2, 4.25**2])
    algorithm, batch = two_by_hand(status_next=(2, 2))  # A time limit bootstraps.
    assert algorithm._critic_loss(batch)[1]["critic_loss"].tolist() == pytest.approx([1.25**2, 3.5**2])


def test_actor_losses_by_hand():
    # Q_a(own 0.5, stored -1) = 1 + 1 - 1. Q_b(stored 0.25, own 0.5) = -1 - 0.25 + 2.
    algorithm, batch = two_by_hand(logit_penalty=0.1)
    stored, penalty = batch["act"].clone(), 0.1 * np.arctanh(0.5) ** 2
    assert algorithm._actor_loss(batch)[1]["actor_loss"].tolist() == pytest.approx([penalty - 1, penalty - 0.75])
    assert torch.equal(batch["act"], stored)


def test_target_noise_is_clipped_and_then_clamped():
    algorithm, batch = two_by_hand(policy_noise=1e6, noise_clip=0.75)
    assert abs(batch["target_noise"]).tolist() == [[0.75, 0.75]]
    # The target actions become (1, 0.25), so a's target is 1 + 0.5 * (1 + 2 + 0.25).
    stats = algorithm._critic_loss(batch | {"target_noise": torch.full((1, 2), 0.75)})[1]
    assert stats["td_error"][0].item() == pytest.approx(2.125)


def test_with_one_agent_the_update_is_ddpg():
    class Alone(Crowd):
        def __init__(self):
            self.possible_agents, self.observation_spaces, self.action_spaces = ["a"], {"a": UNIT}, {"a": UNIT}
            self.masks = False

        def reset(self, seed=None, options=None):
            self.rng, self.t, self.agents = np.random.default_rng(seed), 0, ["a"]
            return self._see(["a"])

        def step(self, actions):
            self.t += 1
            self.agents = ["a"] * (self.t < 5)
            obs, infos = self._see(["a"])
            return obs, {"a": self.rng.random()}, {"a": self.t == 5}, {"a": False}, infos

    env = tx.ParallelEnvAdapter(Alone())
    actor = ContinuousActorDeterministic(preprocess_net=Net(state_shape=1, hidden_sizes=[8]), action_shape=1)
    critic = ContinuousCritic(preprocess_net=Net(state_shape=1, action_shape=1, hidden_sizes=[8], concat=True))
    raw = copy.deepcopy(nn.Sequential(actor.preprocess.model, actor.last))
    ours = own_networks(
        env.observation_space,
        env.action_space,
        {"a": raw},
        {"a": copy.deepcopy(critic)},
        gamma=0.9,
        tau=0.1,
        n_step=2,
        **PLAIN,
    )
    policy = ddpg.ContinuousDeterministicPolicy(actor=actor, action_space=UNIT, action_scaling=False)
    theirs = ddpg.DDPG(
        policy=policy, policy_optim=ADAM, critic=critic, critic_optim=ADAM, gamma=0.9, tau=0.1, n_step_return_horizon=2
    )
    joint, flat = collect(ours, lambda: env, steps=30, count=1), ReplayBuffer(30)
    for row in joint[:]:
        flat.add(Batch(row, obs=row.obs.agents.agent_0, obs_next=row.obs_next.agents.agent_0))
    for _ in range(4):
        stats, expected = update(ours, joint, None).agents["a"], update(theirs, flat, 0)
        assert (stats["critic_loss"], stats["actor_loss"]) == pytest.approx(
            (expected.critic_loss, expected.actor_loss), rel=1e-4
        )


def unbatched(layers, member):
    modules = []
    for weight, bias in layers:
        modules += [nn.Linear(*weight.shape[1:]), nn.ReLU()]
        modules[-2].weight.data, modules[-2].bias.data = (
            weight[member].T.detach().clone(),
            bias[member, 0].detach().clone(),
        )
    return nn.Sequential(*modules[:-1])


@pytest.mark.parametrize(
    "make", [crowd(turnover=True), lambda: tx.ParallelEnvAdapter(tx.make_env("mpe/simple_spread-v4"))]
)
def test_batched_equals_a_loop_over_agents(make):
    settings = {"max_grad_norm": 0.05, "actor_l2": 0.01, "critic_l2": 0.01, "n_step": 2}
    batched = build(tx.MADDPG, make, lr=0.01, hidden_sizes=(8, 8), **settings)
    team, critic, actors, critics = batched.policy.team, batched.critics[0].parts[0], {}, {}
    first = (torch.cat([critic.obs_layer.weight, critic.action_weight], 1), critic.obs_layer.bias)
    for group, part in zip(team.groups, batched.policy.actors.parts, strict=True):
        for member, i in enumerate(group.agents):
            body = unbatched([(layer.weight, layer.bias) for layer in part.mlp.layers], member)
            actors[team.names[i]] = nn.Sequential(part.encoder, body)
            critics[team.names[i]] = Joined(unbatched([first, *((x.weight, x.bias) for x in critic.mlp.layers)], i))
    looped = own_networks(make().observation_space, make().action_space, actors, critics, **settings)
    buffer = collect(batched, make)
    for _ in range(4):
        assert update(batched, buffer).get_loss_stats_dict() == pytest.approx(
            update(looped, buffer).get_loss_stats_dict(), rel=1e-3, abs=1e-5
        )


def test_an_agents_losses_move_only_its_own_networks():
    def make():
        return tx.ParallelEnvAdapter(tx.make_env("mpe/simple_spread-v4"))

    algorithm = build(tx.MADDPG, make, encoder_sizes=(4,), twin_critics=True, critic_l2=0.1, actor_l2=0.1)
    batch = batch_of(algorithm, collect(algorithm, make), range(20))
    batch["weight"][[0, 2]] = batch["loss_weight"][[0, 2]] = 0
    for step, owner in ((algorithm._step, "critics"), (algorithm._actor_step, "policy.")):
        before = weights(algorithm)
        step(batch)
        for name, value in weights(algorithm).items():
            if not name.startswith("target"):
                moved = (value != before[name]).flatten(1).any(1).tolist()
                assert moved == [False, name.startswith(owner), False], name


def test_an_absent_agent_adds_nothing_while_the_others_learn():
    make = crowd(turnover=True, image=True)
    algorithm = build(tx.MADDPG, make, encoder_sizes=(4,), critic_l2=0.1, actor_l2=0.1)
    buffer = collect(algorithm, make, steps=24, count=1)
    index = np.flatnonzero(buffer.obs.status[:24, 1] == 0)
    expected = [loss(batch_of(algorithm, buffer, index))[0] for loss in (algorithm._critic_loss, algorithm._actor_loss)]
    buffer.obs.agents.agent_1[index] = buffer.obs_next.agents.agent_1[index] = 9
    buffer.act[index, 3] = buffer.info.agent_rewards[index, 1] = -9
    batch = batch_of(algorithm, buffer, index)
    (critic_loss, stats), (actor_loss, _) = algorithm._critic_loss(batch), algorithm._actor_loss(batch)
    assert [critic_loss, actor_loss] == expected
    assert (stats["critic_loss"] != 0).tolist() == [True, False, True]
    assert {name.split(".")[2] for name in reached(actor_loss, algorithm.policy)} == {"0", "2"}
    assert reached(critic_loss, algorithm.critics) >= {
        name for name in weights(algorithm.critics) if ".encoders." in name
    }


def test_n_step_returns_stop_where_an_agent_leaves():
    algorithm = build(tx.MADDPG, crowd(turnover=True), n_step=3, gamma=0.5)
    buffer = collect(algorithm, crowd(turnover=True), steps=6, count=1)
    batch, rewards = batch_of(algorithm, buffer, range(6)), buffer.info.agent_rewards
    assert batch["discount"][0].tolist() == [0.25, 0.5, 0.125, 0.125, 0.25, 0.5]
    assert batch["discount"][1, :2].tolist() == [0, 0]
    assert batch["reward"][1, 0].item() == pytest.approx(rewards[0, 1] + 0.5 * rewards[1, 1])


def test_matd3_delays_the_actors_and_takes_the_lower_target():
    algorithm = build(tx.MADDPG, crowd(), twin_critics=True, actor_delay=2, use_state=True)
    buffer, before = collect(algorithm, crowd()), weights(algorithm)
    update(algorithm, buffer)
    assert {name.split(".")[0] for name in changed(before, algorithm)} == {"critics"}
    update(algorithm, buffer)
    assert {name.split(".")[0] for name in changed(before, algorithm)} == {
        "critics",
        "policy",
        "target_actors",
        "target_critics",
    }
    first, second = (net.parts[0].mlp.layers[-1].bias for net in algorithm.target_critics.net)
    first += 1e3
    second -= 100
    assert algorithm.td_errors(buffer, range(5)) == pytest.approx(95, abs=3)


def test_parameters_are_shared_only_within_a_role():
    algorithm = build(
        tx.MADDPG, lambda: tx.ParallelEnvAdapter(tx.make_env("mpe/simple_adversary-v3")), share_parameters=True
    )
    assert [(part.agents.tolist(), part.size) for part in algorithm.policy.actors.parts] == [([0], 1), ([1, 2], 1)]
    assert algorithm.critics[0].parts[0].members.tolist() == [0, 1, 1]


@pytest.mark.parametrize(("kind", "correlation"), [("gaussian", 0), ("ou", 0.9)])
def test_exploration_noise(kind, correlation):
    def make():
        return tx.ParallelEnvAdapter(tx.make_env("mpe/simple-v3", continuous_actions=True, max_cycles=999))

    algorithm = build(tx.MADDPG, make, exploration=kind, exploration_noise=0.02, ou_theta=0.1)
    rows = collect(algorithm, make, steps=300, count=1)[:]
    noise = rows.act - algorithm.policy(Batch(obs=rows.obs)).act
    assert np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1] == pytest.approx(correlation, abs=0.08)
    assert (noise[1:] - correlation * noise[:-1]).std() == pytest.approx(0.02, rel=0.1)


def test_unlike_agents_learn_and_each_can_act_alone():
    run = tx.train(
        "maddpg",
        Crowd,
        steps=4000,
        updates_per_step=0.15,
        batch_size=64,
        lr=0.01,
        gamma=0,
        score="pick",
        progress=False,
    )
    returns, metrics = tx.evaluate(run, episodes=20).agent_returns, run.metrics()
    assert returns["picker"].mean() == 6  # Random actions get 2 and about -3.3.
    assert returns["7"].mean() > -0.8
    assert metrics["eval/score"][-1] == metrics["eval/picker/return"][-1] == 6
    assert metrics["train/picker/return"][-1] > 4
    agent, (obs, _) = tx.load(run), Crowd().reset(seed=0)
    together = agent.act(obs)
    for name in obs:
        assert agent.act({name: obs[name]}).keys() == {name}
        assert agent.act({name: obs[name]})[name] == pytest.approx(together[name])
    with pytest.raises(tx.UsageError, match="Did you mean 'picker'"):
        agent.act({"piker": 0})


def test_masks_hold_from_the_warm_up_on():
    agent = tx.load(quick_train("maddpg", functools.partial(Crowd, masks=True), normalize_obs=True, prioritized=True))
    assert agent.act({"picker": 0}, info={"picker": {"action_mask": [0, 0, 1]}}) == {"picker": 7}
    with pytest.raises(tx.UsageError, match="Pass info"):
        agent.act({"picker": 0})


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [("sisl/multiwalker-v10", {"terminate_on_fall": False}), ("sisl/pursuit-v6", {"n_pursuers": 3, "n_evaders": 4})],
)
def test_sisl_trains(env, kwargs):
    metrics = quick_train("maddpg", env, env_kwargs=kwargs, steps=240, num_envs=1, eval_every=0).metrics()
    losses = [values[-1] for name, values in metrics.items() if name.endswith("critic_loss")]
    assert len(losses) == 3
    assert np.isfinite(losses).all()
