import copy

import numpy as np
import pytest
import torch
from helpers import BOX, batch_of, build, changed, collect, spy_on_batches, update, weights
from tianshou.algorithm.modelfree import redq as stock
from tianshou.algorithm.modelfree.sac import AutoAlpha
from tianshou.algorithm.optim import AdamOptimizerFactory, RMSpropOptimizerFactory
from tianshou.data import Batch
from tianshou.utils.net.common import EnsembleLinear, Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch import nn
from toy_envs import UNIT, Constant, Counter

import tianshou_ext as tx
from tianshou_ext.nets.layers import MLP


def make():
    return Counter(BOX)


@pytest.mark.parametrize(("mode", "n_step", "alpha"), [("min", 1, "auto"), ("mean", 1, 0.3), ("mean", 3, 0.0)])
def test_equals_tianshou(mode, n_step, alpha, monkeypatch):
    """Its n-step target lacks the entropy of the states passed, so there the two agree only at alpha 0."""

    def layer(a, b):
        return EnsembleLinear(4, a, b)

    actor = ContinuousActorProbabilistic(
        preprocess_net=Net(state_shape=2, hidden_sizes=[8]), action_shape=2, unbounded=True, conditioned_sigma=True
    )
    body = Net(state_shape=2, action_shape=2, hidden_sizes=[8], concat=True, linear_layer=layer)
    critic = ContinuousCritic(preprocess_net=body, linear_layer=layer, flatten_input=False)
    adam = AdamOptimizerFactory(lr=0.01)
    shared = {
        "policy_optim": adam,
        "critic_optim": adam,
        "ensemble_size": 4,
        "target_mode": mode,
        "actor_delay": 2,
        "tau": 0.1,
    }
    policy = stock.REDQPolicy(actor=copy.deepcopy(actor), action_space=BOX)
    their_alpha = AutoAlpha(-2, 0.0, adam) if alpha == "auto" else alpha
    theirs = stock.REDQ(
        policy=policy, critic=copy.deepcopy(critic), alpha=their_alpha, n_step_return_horizon=n_step, **shared
    )
    ours = tx.REDQ(
        policy=tx.REDQPolicy(actor=actor, action_space=BOX),
        critic=critic,
        alpha=alpha,
        n_step=n_step,
        seed=0,
        **shared,
    )
    buffer = collect(ours, make)
    index, draws = buffer.sample_indices(0), spy_on_batches(ours)
    actor_step = ours._actor_step
    ours._actor_step = lambda batch: (draws.append(batch), actor_step(batch))[1]
    # Tianshou gets the subset and the noise that we drew.
    monkeypatch.setattr(np.random, "choice", lambda *_, **__: members)
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda d, *_: d.loc + d.scale * draws.pop(0)["noise"])
    for step in range(1, 5):
        stats = ours._update_with_batch(ours._preprocess_batch(buffer[index], buffer, index))
        members = draws[0]["members"].numpy()
        assert len(set(members)) == 2
        with policy_within_training_step(policy):
            expected = theirs._update_with_batch(theirs._preprocess_batch(buffer[index], buffer, index))
        assert stats.critic_loss == pytest.approx(expected.critic_loss, rel=1e-3)
        assert stats.actor_loss == pytest.approx(expected.actor_loss, rel=1e-3)
        assert ours.temperature.alpha.item() == pytest.approx(expected.alpha, rel=1e-4), step
    for mine, other in ((actor, policy.actor), (critic, theirs.critic), (ours.target.net, theirs.critic_old.module)):
        torch.testing.assert_close(weights(mine), weights(other), atol=1e-4, rtol=1e-3)


def test_each_step_moves_only_its_own_parameters():
    algorithm = build(tx.REDQ, make)
    batch = batch_of(algorithm, collect(algorithm, make), range(20))
    for step, owners in (
        (algorithm._step, {"critic", "target"}),
        (algorithm._actor_step, {"policy", "temperature"}),
    ):
        before = weights(algorithm)
        step(batch)
        assert changed(before, algorithm) == {name for name in before if name.split(".")[0] in owners}


def test_only_the_drawn_target_critics_are_evaluated():
    algorithm = build(tx.REDQ, make)
    batch = batch_of(algorithm, collect(algorithm, make), range(20))
    loss, others = algorithm._critic_loss(batch)[0], np.setdiff1d(range(10), batch["members"])
    for parameter in algorithm.target.parameters():
        parameter[others] = torch.nan
    assert algorithm._critic_loss(batch)[0] == loss


def test_an_ensemble_equals_separate_networks_with_dropout_and_layer_norm():
    net, x = MLP(4, [200], 1, ensemble_size=3, layer_norm=True, dropout=0.25), torch.randn(50, 4)
    for parameter in net.norms.parameters():
        torch.nn.init.normal_(parameter)
    keep = torch.tensor(net.dropout_masks(np.random.default_rng(0), 2, 50)["0"])
    assert keep.float().mean() == pytest.approx(0.75, abs=0.01)
    (first, last), norm, together = net.layers, net.norms[0], net(x, torch.tensor([2, 0]), {"0": keep})
    for row, i in enumerate([2, 0]):
        hidden = (x @ first.weight[i] + first.bias[i]) * keep[row] / 0.75
        hidden = torch.nn.functional.layer_norm(hidden, [200], norm.scale[i, 0], norm.bias[i, 0]).relu()
        torch.testing.assert_close(together[row], hidden @ last.weight[i] + last.bias[i])


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
def test_only_termination_stops_bootstrapping(terminates, value):
    algorithm = build(
        tx.REDQ, lambda: Constant(BOX, terminates), gamma=0.5, alpha=0, tau=0.1, lr=0.02, gradient_steps=150
    )
    buffer = collect(algorithm, lambda: Constant(BOX, terminates))
    update(algorithm, buffer)
    assert update(algorithm, buffer).q_mean == pytest.approx(value, abs=0.05)


def test_optimism_takes_the_mean_until_an_episode_terminates_and_never_after():
    def endless():
        return Constant(BOX, False)

    def target_of(algorithm):
        """The critics say 1 and 3 everywhere, and a step pays 1."""
        last = algorithm.target.net.mlp.layers[-1]
        last.weight.data.zero_()
        last.bias.data[:, 0, 0] = torch.tensor([1.0, 3.0])
        return algorithm._target(batch_of(algorithm, buffer, [0]), torch.tensor(0.0)).item()

    algorithm, resumed = (build(tx.REDQ, endless, optimism=True, ensemble_size=2, gamma=0.5) for _ in range(2))
    buffer = collect(algorithm, endless)
    update(algorithm, buffer)
    assert target_of(algorithm) == 1 + 0.5 * 2
    update(algorithm, collect(algorithm, lambda: Constant(BOX, True)))
    resumed.load_state_dict(algorithm.state_dict())
    update(resumed, buffer)
    assert target_of(resumed) == 1 + 0.5 * 1


@pytest.mark.parametrize(
    ("terminates", "settings", "alpha"),
    [
        (False, {}, 0.3),
        (True, {}, 0.01),
        (False, {"optimism": False}, 0.01),
        (False, {"initial_alpha": 0.01}, 0.01),
        (False, {"alpha": 0.01}, 0.01),
    ],
)
def test_optimism_starts_a_temperature_high_unless_it_was_given_and_a_termination_ends_that(
    terminates, settings, alpha
):
    algorithm = build(
        tx.REDQ, lambda: Constant(BOX, terminates), **{"optimism": True, "initial_alpha": None} | settings
    )
    stats = update(algorithm, collect(algorithm, lambda: Constant(BOX, terminates)))
    assert stats.alpha == pytest.approx(alpha, rel=0.01)
    assert update(algorithm, collect(algorithm, lambda: Constant(BOX, True))).alpha == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("centered", [False, True])
def test_a_soft_n_step_target_holds_the_entropy_of_every_state_passed(centered):
    """With no noise and a standard normal actor, each state's -log pi is log(2 pi) / 2 per action value."""
    algorithm = build(tx.REDQ, make, n_step=3, gamma=0.5, alpha=2.0, target_entropy=0.25, centered_entropy=centered)
    for parameter in algorithm.parameters():
        if parameter is not algorithm.temperature.log_alpha:
            parameter.data.zero_()
    buffer = collect(algorithm, make, count=1)
    buffer.rew[:] = 0
    batch = batch_of(algorithm, buffer, range(50))
    td = algorithm._critic_loss(batch | {key: 0 * batch[key] for key in ("noise", "noise_intermediate")})[1]["td"]
    for row in range(50):
        steps = next((k + 1 for k in range(2) if buffer.done[row + k]), 3)
        states = steps - buffer.terminated[row + steps - 1]
        assert td[row].item() == pytest.approx(2 * (np.log(2 * np.pi) - 0.25 * centered) * (1 - 0.5**states), abs=1e-5)


def test_the_value_of_pure_entropy_does_not_depend_on_n_step():
    """The best policy is uniform on [-1, 1], with entropy ln 2, so Q is ln 2 * 0.8 / (1 - 0.8)."""

    class Endless(Constant):
        def step(self, action):
            return np.zeros(1, np.float32), 0.0, False, False, {}

    algorithm = build(
        tx.REDQ,
        lambda: Endless(UNIT, False),
        gamma=0.8,
        alpha=1,
        n_step=3,
        tau=0.1,
        lr=0.01,
        actor_delay=1,
        ensemble_size=2,
        gradient_steps=200,
    )
    buffer = collect(algorithm, lambda: Endless(UNIT, False), 200)
    update(algorithm, buffer, 64)
    assert update(algorithm, buffer, 64).q_mean == pytest.approx(4 * np.log(2), abs=0.1)


@pytest.mark.parametrize("factory", [AdamOptimizerFactory(weight_decay=0.1), RMSpropOptimizerFactory()])
def test_only_the_critics_loss_trains_shared_layers(factory):
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = trunk, nn.Linear(8 + 2, 2)

        def forward(self, obs, act):
            return self.head(torch.cat([self.trunk(obs), act], -1)).T

    policy = build(tx.REDQ, make).policy
    trunk = policy.actor.trunk
    critic = Critic()
    algorithm = tx.REDQ(policy=policy, policy_optim=factory, critic=critic, critic_optim=factory, ensemble_size=2)
    batch = batch_of(algorithm, collect(algorithm, make), range(20))
    parts = nn.ModuleDict({"shared": trunk, "actor": policy.actor.head, "critic": critic.head})
    for step, moved in ((algorithm._actor_step, {"actor"}), (algorithm._step, {"shared", "critic"})):
        before = weights(parts)
        step(batch)
        assert {name.split(".")[0] for name in changed(before, parts)} == moved


def test_noisy_actions_are_stored_as_executed_and_evaluation_can_sample():
    algorithm = build(tx.REDQ, make, exploration_noise=5)
    assert abs(collect(algorithm, make).act).max() == 1
    for deterministic in (True, False):
        policy = build(tx.REDQ, make, deterministic_eval=deterministic).policy
        assert (np.ptp(policy(Batch(obs=np.zeros((4, 2)))).act, axis=0) < 1e-6).all() == deterministic


def test_learns_pendulum():
    run = tx.train(
        "redq",
        "Pendulum-v1",
        steps=3000,
        recipe="classic",
        ensemble_size=2,
        updates_per_step=2,
        batch_size=64,
        actor_delay=1,
        lr=2e-3,
        eval_every=0,
        progress=False,
    )
    assert tx.evaluate(run, episodes=10).mean > -400  # Random actions get about -1200.
