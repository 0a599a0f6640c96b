import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, build, changed, collect, reached, spy_on_batches, update, weights
from tianshou.algorithm.modelfree import ppo as stock
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor
from torch.distributions import Categorical, Independent, Normal
from toy_envs import Constant, Counter

import tianshou_ext as tx
from tianshou_ext.algorithms.ppo.rollout import Rollout


@pytest.mark.parametrize(
    ("box", "options"),
    [(False, {}), (True, {}), (True, {"advantage_normalization": False, "recompute_advantage": True})],
)
def test_equals_tianshou(box, options):
    space, body = BOX if box else spaces.Discrete(3), Net(state_shape=2, hidden_sizes=[8])
    actor = (ContinuousActorProbabilistic if box else DiscreteActor)(preprocess_net=body, action_shape=2 if box else 3)
    critic = ContinuousCritic(preprocess_net=Net(state_shape=2, hidden_sizes=[8]))
    shared = {
        "optim": AdamOptimizerFactory(lr=0.02),
        "gamma": 0.9,
        "ent_coef": 0.01,
        "max_grad_norm": None,  # Tianshou clips the actor's gradient and the critic's together.
        "return_scaling": False,
        **options,
    }
    dist = (lambda pair: Independent(Normal(*pair), 1)) if box else Categorical
    policy = ProbabilisticActorPolicy(actor=copy.deepcopy(actor), dist_fn=dist, action_space=space, action_scaling=box)
    theirs = stock.PPO(policy=policy, critic=copy.deepcopy(critic), value_clip=True, **shared)
    ours = tx.PPO(policy=tx.PPOPolicy(actor=actor, action_space=space), critic=critic, vf_clip=0.2, **shared)
    buffer = collect(ours, lambda: Counter(space))
    # With recomputed advantages Tianshou also moves the centre of its value clip, so that is left off.
    if options:
        theirs.value_clip, ours.settings = False, ours.Learning(**ours.settings.to_dict() | {"vf_clip": None})
    expected, stats = update(theirs, buffer, 60, epochs=8), update(ours, buffer, 60, epochs=8)
    assert stats.clip_fraction > 0
    assert stats.loss == pytest.approx(expected.loss.mean, rel=1e-3)
    assert stats.policy_loss == pytest.approx(expected.actor_loss.mean, rel=1e-3)
    assert stats.value_loss == pytest.approx(expected.vf_loss.mean, rel=1e-3)
    torch.testing.assert_close(weights(actor), weights(theirs.policy.actor), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(weights(critic), weights(theirs.critic), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("shared", [False, True])
def test_each_loss_reaches_only_its_own_parameters(shared):
    algorithm = build(tx.PPO, Counter, vf_coef=0, share_layers=shared)
    batches, actor = spy_on_batches(algorithm), {f"policy.{name}" for name in weights(algorithm.policy)}
    update(algorithm, collect(algorithm, Counter))
    assert reached(algorithm._loss(batches[0])[0], algorithm) == actor
    algorithm.settings = algorithm.Learning(vf_coef=1)
    value_only = reached(algorithm._loss(batches[0] | {"advantage": torch.zeros(16)})[0], algorithm)
    assert value_only & actor == ({name for name in actor if "trunk" in name} if shared else set())
    assert "critic.head.layers.0.weight" in value_only


def test_the_kl_penalty_is_exact_and_adapts_once_per_collection():
    algorithm = build(tx.PPO, Counter, kl_coef=0.2, kl_target=1e-6, lr=0.01, ent_coef=0.1)
    batches, buffer = spy_on_batches(algorithm), collect(algorithm, Counter)
    assert [update(algorithm, buffer).kl_coef for _ in range(3)] == pytest.approx([0.2, 0.3, 0.45])
    batch = batches[0]
    old, new = (
        Categorical(logits=batch["params"]["log_probs"]),
        Categorical(logits=algorithm.policy.actor(batch["obs"])),
    )
    loss, stats = algorithm._loss(batch)
    extra = ((0.2 * torch.distributions.kl_divergence(old, new) - 0.1 * new.entropy()) * batch["weight"]).sum()
    torch.testing.assert_close(loss, stats["policy_loss"] + 0.5 * stats["value_loss"] + extra)


def test_schedules_follow_env_steps():
    schedules = {"lr_schedule": [(0, 0.01), (120, 0)], "ent_coef_schedule": "60:0.4 180:0"}
    algorithm = build(tx.PPO, Counter, **schedules, return_scaling=False)
    buffer = collect(algorithm, Counter)
    stats = [update(algorithm, buffer) for _ in range(2)]
    before = weights(algorithm)
    stats.append(update(algorithm, buffer))
    assert [s.lr for s in stats] == pytest.approx([0.01, 0.005, 0])
    assert [s.ent_coef for s in stats] == pytest.approx([0.4, 0.4, 0.2])
    assert not changed(before, algorithm)


def test_without_gae_advantages_are_discounted_returns():
    algorithm = build(tx.PPO, Counter, use_gae=False, gamma=0.5, advantage_normalization=False)
    batches, buffer = spy_on_batches(algorithm), collect(algorithm, Counter, steps=20, count=1)
    update(algorithm, buffer, 20)
    expected, running = [], 0
    for row in reversed(range(20)):
        expected.append(running := buffer.rew[row] + 0.5 * running * ~buffer.done[row])
    assert algorithm.critic is None
    assert sorted(batches[0]["advantage"].tolist()) == pytest.approx(sorted(expected), rel=1e-5)


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
def test_only_termination_stops_bootstrapping(terminates, value):
    def make():
        return Constant(spaces.Discrete(2), terminates)

    algorithm = build(tx.PPO, make, gamma=0.5, lr=0.02, return_scaling=False)
    buffer = collect(algorithm, make, steps=16)
    for _ in range(30):
        update(algorithm, buffer, epochs=10)
    assert algorithm.critic(torch.zeros(1, 1)).item() == pytest.approx(value, abs=0.05)


def test_return_scaling_makes_learning_independent_of_the_reward_unit():
    results = []
    for unit in (1, 1024):
        algorithm = build(tx.PPO, Counter, lr=0.01)
        buffer = collect(algorithm, Counter)
        buffer.rew[:] *= unit
        update(algorithm, buffer, epochs=3)
        results.append(weights(algorithm))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("steps", "size"), [(1, 8), (5, 1), (9, 8)])
def test_tiny_minibatches_stay_finite(steps, size):
    algorithm = build(tx.PPO, Counter)
    stats = update(algorithm, collect(algorithm, Counter, steps=steps, count=1), size)
    assert np.isfinite(list(stats.get_loss_stats_dict().values())).all()


def test_an_epoch_uses_each_row_once_in_batches_of_one_shape():
    samples = {"row": torch.arange(21), "advantage": torch.zeros(21)}
    rollout = Rollout(samples, torch.ones(21, dtype=torch.bool), *[None] * 7)
    (batches,) = rollout.minibatches(torch.randperm(21), 10, True)
    assert batches["row"].shape == (3, 10)
    assert sorted(batches["row"][batches["weight"] > 0].tolist()) == list(range(21))


def test_the_unclipped_sample_is_stored_and_the_normaliser_waits_for_the_update():
    algorithm = build(tx.PPO, lambda: Counter(BOX), normalize_obs=True, log_std_init=1)
    first, moments = collect(algorithm, lambda: Counter(BOX)), algorithm.policy.normalizer.parts[0]
    assert abs(first.act).max() > 2
    assert moments.count == 60, "it learns during the first collection"
    update(algorithm, first)
    second = collect(algorithm, lambda: Counter(BOX))
    counts, step = [], algorithm._step
    algorithm._step = lambda batch: (counts.append(moments.count), step(batch))[1]
    update(algorithm, second)
    assert set(counts) == {60}
    seen = algorithm.policy.normalizer(torch.tensor(np.concatenate([first[:].obs, second[:].obs])))
    assert seen.mean(0).tolist() == pytest.approx([0, 0], abs=1e-5)


def test_entropy_counts_legal_actions_only():
    algorithm = build(tx.PPO, Counter, lr=1e-6)
    stats = update(algorithm, collect(algorithm, lambda: Counter(masks=True)))
    assert stats.entropy == pytest.approx(np.log(2), abs=1e-3)


def test_learns_cartpole_with_the_defaults():
    run = tx.train("ppo", lambda: tx.make_env("CartPole-v1"), steps=15_000, progress=False, eval_episodes=5)
    assert run.metrics()["eval/return"][-1] > 200
