"""What all algorithms promise."""

import copy
import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    CASES,
    OFF_POLICY,
    assert_identical,
    batch_of,
    build,
    case,
    changed,
    collect,
    quick_train,
    snapshot,
    update,
    vector,
    weights,
)
from tianshou.algorithm.optim import (
    AdamOptimizerFactory,
    LRSchedulerFactoryLinear,
    RMSpropOptimizerFactory,
    TorchOptimizerFactory,
)
from tianshou.data import Collector, PrioritizedVectorReplayBuffer
from torch import nn
from toy_envs import LOPSIDED, OBSERVATIONS, Counter, Strict, image

import tianshou_ext as tx
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.nets.encoders import Encoder
from tianshou_ext.nets.normalizer import Standardizer

every = pytest.mark.parametrize("name", CASES)


@every
def test_one_seed_decides_everything(name):
    algorithm, make = case(name)
    buffer, states = collect(algorithm, make), []
    for seed, disturbance in ((5, 0), (5, 1), (6, 0)):
        torch.manual_seed(disturbance)
        np.random.seed(disturbance)
        algorithm, _ = case(name, seed=seed)
        update(algorithm, buffer)
        states.append(snapshot(algorithm))
    assert_identical(states[0], states[1])
    with pytest.raises(AssertionError):
        assert_identical(states[0], states[2])


@every
def test_the_state_dict_holds_all_learning_state(name):
    (algorithm, make), (restored, _) = case(name, normalize_obs=True), case(name, normalize_obs=True, seed=9)
    buffer, file = collect(algorithm, make), io.BytesIO()
    for _ in range(3):
        update(algorithm, buffer)
    torch.save(algorithm.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    untouched = copy.deepcopy(loaded)
    restored.load_state_dict(loaded)
    for _ in range(3):
        assert update(algorithm, buffer).get_loss_stats_dict() == update(restored, buffer).get_loss_stats_dict()
    assert_identical(snapshot(algorithm), snapshot(restored))
    assert_identical(loaded, untouched)


@every
def test_statistics_are_floats_and_a_copy_learns_by_itself(name):
    algorithm, make = case(name)
    buffer, before, twin = collect(algorithm, make), weights(algorithm), copy.deepcopy(algorithm)
    stats = update(twin, buffer).get_loss_stats_dict()
    assert list(stats) == algorithm.stat_names()
    assert {type(value) for value in stats.values()} == {float}
    assert changed(before, twin)
    assert not changed(before, algorithm)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_priorities_and_importance_weights(name):
    algorithm, make = case(name)
    buffer = collect(algorithm, make, buffer=PrioritizedVectorReplayBuffer(60, 2, alpha=1, beta=1))
    buffer.update_weight(np.arange(60), np.r_[1e6, 1, 4, np.ones(57)])
    before = snapshot(algorithm)
    assert (algorithm.td_errors(buffer, [0, 1, 2]) > 0).all()
    assert_identical(before, snapshot(algorithm))

    batch = batch_of(algorithm, buffer, [1, 2])
    ratio = (batch["loss_weight"] / batch["weight"]).movedim(-1 if "maddpg" in name else 0, 0).reshape(2, -1)
    assert ratio.nanmean(1).tolist() == pytest.approx([1, 0.25])
    halved = algorithm._critic_loss(batch | {"loss_weight": batch["loss_weight"] / 2})[0]
    torch.testing.assert_close(2 * halved, algorithm._critic_loss(batch)[0])

    update(algorithm, buffer, 1)
    assert buffer.weight[0] == pytest.approx(
        algorithm.last_td_errors[0] / algorithm.reward_pipeline.popart.scale.mean(), abs=1e-5
    )


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_burst_equals_single_updates(name):
    (single, make), (burst, _) = case(name), case(name, gradient_steps=4)
    buffer = collect(case(name)[0], make)
    update(burst, buffer)
    for _ in range(4):
        update(single, buffer)
    assert single.progress["updates"] == 4
    assert not changed(weights(single), burst)


SINGLE_AGENT = ["dqn", "ppo", "redq", "rnn-sac", "recurrent-ppo"]


def play(run, env):
    """One episode of a loaded agent. Strict checks each action."""
    agent, (obs, info), reward = tx.load(run), env.reset(seed=0), None
    for step in range(7):
        obs, reward, _, truncated, info = env.step(agent.act(obs, reward, info, deterministic=step % 2 == 0))
    return truncated


@pytest.mark.parametrize("algorithm", SINGLE_AGENT)
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_observation_spaces(algorithm, kind):
    def make():
        return Strict(OBSERVATIONS[kind], LOPSIDED if algorithm == "redq" else None)

    assert play(quick_train(algorithm, make, normalize_obs=True, steps=48), make())


@pytest.mark.parametrize(
    ("algorithms", "space"),
    [
        (["dqn", "ppo", "rnn-sac"], spaces.Discrete(3, start=-7)),
        (["redq", "ppo", "rnn-sac"], LOPSIDED),
        (["redq", "ppo"], spaces.Box(0, 5, (2,), np.int32)),
        (["ppo", "recurrent-ppo"], spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[5, 5], [0, -1]])),
        (["ppo", "recurrent-ppo"], spaces.MultiBinary((2, 3))),
        (["ppo"], spaces.Box(np.float32([-np.inf, 3]), np.float32([np.inf, np.inf]))),
    ],
    ids=["discrete", "box", "integers", "multi-discrete", "multi-binary", "unbounded"],
)
def test_actions_lie_in_their_space(algorithms, space):
    for algorithm in algorithms:
        assert play(quick_train(algorithm, lambda: Strict(action_space=space), steps=48), Strict(action_space=space))


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "rnn-sac", "recurrent-ppo"])
@pytest.mark.parametrize("where", ["mask", "action_mask", "info"])
def test_masks_hold_in_warm_up_training_and_deployment(algorithm, where):
    run = quick_train(algorithm, lambda: Strict(mask=where))
    assert play(run, Strict(mask=where))
    if where == "info":
        with pytest.raises(tx.UsageError, match="Pass info"):
            tx.load(run).act(np.zeros(1))


def test_box_actions_span_their_bounds():
    policy = build(tx.REDQ, lambda: Strict(action_space=LOPSIDED)).policy
    assert_identical(policy.map_action(np.array([[-1] * 4, [1] * 4])), np.stack([LOPSIDED.low, LOPSIDED.high]))
    assert policy.map_action_inverse(LOPSIDED.high[None]).tolist() == [[1, 1, 1, 0]]


def test_channel_order_does_not_matter_and_pixels_stay_bytes():
    first, last, x = Encoder(image(3, 20, 24)), Encoder(image(20, 24, 3)), torch.randint(256, (2, 3, 20, 24))
    last.load_state_dict(first.state_dict())
    torch.testing.assert_close(first(x), last(x.permute(0, 2, 3, 1)))
    algorithm = build(tx.DQN, lambda: Strict(image(8, 8, 3)))
    assert batch_of(algorithm, collect(algorithm, lambda: Strict(image(8, 8, 3))), [0])["obs"].dtype == torch.uint8


def test_the_normaliser_is_exact_and_frozen_in_evaluation():
    rows, moments = np.random.default_rng(0).normal(3, 2, (50, 2)), Standardizer(spaces.Box(-99, 99, (2,)))
    for part in np.split(rows, [1, 8]):
        moments.update(part)
    assert np.r_[moments.origin + moments.mean, moments.var] == pytest.approx(np.r_[rows.mean(0), rows.var(0)])
    algorithm = build(tx.DQN, Counter, normalize_obs=True)
    obs = collect(algorithm, Counter)[:].obs
    Collector(algorithm, vector(Counter)).collect(n_episode=4, reset_before_collect=True)
    assert algorithm.policy.normalized(torch.tensor(obs)).numpy() == pytest.approx(
        (obs - obs.mean(0)) / obs.std(0), abs=1e-4
    )


@pytest.mark.parametrize(
    "factory",
    [
        AdamOptimizerFactory(lr=0.1, weight_decay=0.1).with_lr_scheduler_factory(LRSchedulerFactoryLinear(1, 8, 1)),
        TorchOptimizerFactory(torch.optim.AdamW, lr=0.1, weight_decay=0.5),
        RMSpropOptimizerFactory(),
    ],
)
def test_the_optimizer_equals_torch(factory):
    net, x = nn.ModuleList([nn.LSTM(3, 3), nn.Conv2d(2, 3, 2)]), torch.randn(4, 5, 3, 2)
    twin = copy.deepcopy(net)
    ours, (theirs, scheduler) = Optimizer(net, factory, max_grad_norm=0.1), factory.create_instances(twin)

    def loss(model):  # Channels-last input gives gradients whose strides differ from the weights'.
        return model[0](x[..., 0])[0].sum() + model[1](x.permute(0, 3, 1, 2)).square().sum()

    for _ in range(4):
        minimize(loss(net), ours)
        ours.advance_schedule()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
        theirs.zero_grad()
        loss(twin).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        theirs.step()
        if scheduler:
            scheduler.step()
    torch.testing.assert_close(weights(net), weights(twin), atol=1e-4, rtol=1e-4)


def test_compute_action_takes_tuples_and_a_loss_that_is_not_finite_stops():
    algorithm = build(tx.DQN, lambda: tx.make_env("Blackjack-v1"))
    assert algorithm.policy.compute_action((14, 2, 0), {"action_mask": [0, 1]}) == 1
    algorithm = build(tx.DQN, Counter)
    buffer = collect(algorithm, Counter)
    buffer.rew[:] = np.inf
    with pytest.raises(tx.TrainingError, match="loss is inf at gradient step 1"):
        update(algorithm, buffer)
