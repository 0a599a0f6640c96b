import dataclasses
import functools

import numpy as np
import pytest
import torch
from awkward_envs import variant
from gymnasium import spaces
from helpers import BOX, MEMORY, batch_of, build, collect, mean_return, reached, solve, update, weights
from tianshou.data import PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.utils.net.common import Net
from toy_envs import Counter, Recall

import tianshou_ext as tx
from tianshou_ext.losses.td import matching_loss
from tianshou_ext.nets.distributions import MultiCategorical
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.sequences import sequences_around

both = pytest.mark.parametrize("box", [True, False], ids=["box", "discrete"])


def prepared(box, **settings):
    make = functools.partial(Counter, BOX if box else None, 10, not box)
    algorithm = build(
        tx.RNNSAC, make, **MEMORY | {"burn_in": 2, "n_step": 2, "gamma": 0.9, "initial_alpha": 0.3} | settings
    )
    for parameter in algorithm.target.parameters():
        parameter.add_(torch.randn_like(parameter) / 10)
    buffer = collect(algorithm, make, steps=50, count=1)
    return algorithm, buffer, batch_of(algorithm, buffer, range(50))


@both
@pytest.mark.parametrize("stored", [False, True])
@torch.no_grad()
def test_losses_equal_a_step_by_step_computation(box, stored):
    algorithm, buffer, batch = prepared(box, stored_state=stored, priority_max_share=0.25)
    actor, critics, targets = algorithm.policy.actor, algorithm.critics, algorithm.target.net
    replay = sequences_around(Rows(buffer).table, torch.arange(50), 4, 2, 2)

    def features(net, name, rows, last_obs):
        state = torch.tensor(buffer.policy.memory[name][rows[:1]]) if stored else torch.zeros(1, net.state_size)
        for obs in [*buffer.obs[rows[:-1]], *last_obs]:
            result, state = net.step(torch.tensor(obs[None]), state)
        return result

    def soft_value(nets, rows, last_obs, mask):
        output = actor.head(features(actor, "actor", rows, last_obs))
        memories = [(net, features(net, name, rows, last_obs)) for name, net in nets.items()]
        if box:  # With the noise at zero the action is tanh(mean).
            log_prob = (
                torch.distributions.Normal(*output).log_prob(output[0]) - (1 - output[0].tanh() ** 2).log()
            ).sum()
            return min(net.head(memory, output[0].tanh()) for net, memory in memories).item() - 0.3 * log_prob.item()
        p, q = output[0, mask].softmax(0), torch.minimum(*(net.head(memory)[0, mask] for net, memory in memories))
        return (p * (q - 0.3 * p.log())).sum().item()

    def entropy(rows, last_obs, mask):
        output = actor.head(features(actor, "actor", rows, last_obs))
        if box:
            return -(torch.distributions.Normal(*output).log_prob(output[0]) - (1 - output[0].tanh() ** 2).log()).sum()
        return torch.distributions.Categorical(logits=output[0, mask]).entropy()

    errors, values, priorities = [], [], []
    for i in range(50):
        history = replay.burn_in[i].tolist() if replay.burns[i] else []
        rows, own = replay.sequences.index[i, : replay.sequences.lengths[i]].tolist(), []
        for t, row in enumerate(rows[: replay.valid[i].sum()]):
            past, window = history + rows[: t + 1], rows[t : t + 2]
            last, mask = window[-1], None if box else buffer.info.action_mask[window[-1]]
            future = soft_value(
                targets, history + rows[: t + len(window)], [buffer.obs[last], buffer.obs_next[last]], mask
            )
            target = sum(0.9**k * buffer.rew[r] for k, r in enumerate(window))
            target += 0 if buffer.terminated[last] else 0.9 ** len(window) * future
            if len(window) == 2:  # The state in between earns its entropy bonus too.
                between = [buffer.obs[row], buffer.obs_next[row]]
                target += 0.9 * 0.3 * entropy(past, between, None if box else buffer.info.action_mask[row]).item()
            memories = [(net, features(net, name, past, [buffer.obs[row]])) for name, net in critics.items()]
            act = torch.tensor(buffer.act[[row]])
            own.append([(net.head(m, act) if box else net.head(m)[0, act]).item() - target for net, m in memories])
            values.append(soft_value(critics, past, [buffer.obs[row]], None if box else buffer.policy.mask[row]))
        errors += own
        priorities.append(0.25 * np.abs(own).mean(1).max() + 0.75 * np.abs(own).mean())

    stats = algorithm._losses(batch | ({"noise": torch.zeros_like(batch["noise"])} if box else {}))[3]
    assert stats["critic_loss"].item() == pytest.approx(np.square(errors).mean(), rel=1e-4)
    assert stats["actor_loss"].item() == pytest.approx(-np.mean(values), rel=1e-4)
    assert stats["td"].numpy() == pytest.approx(priorities, rel=1e-3)


def results(algorithm, batch):
    critic_loss, actor_loss, entropy, stats = algorithm._losses(batch)
    grads = torch.autograd.grad(critic_loss + actor_loss, algorithm.policy_optim.params + algorithm.critic_optim.params)
    return stats, grads, entropy * batch["weight"]


@both
def test_whatever_fills_the_padding_changes_nothing(box):
    algorithm, buffer, batch = prepared(box)
    expected, lengths = (
        results(algorithm, batch),
        sequences_around(Rows(buffer).table, torch.arange(50), 4, 2, 2).sequences.lengths,
    )
    padding, past_end = batch["weight"] == 0, torch.arange(6) > lengths[:, None]
    assert padding.any()
    assert not batch["burns"].all()
    batch["obs"][past_end], batch["burn_obs"][~batch["burns"][:, 0]] = 77, -55
    batch["act"][padding], batch["reward"][padding], batch["discount"][padding] = 1, 1e3, 9
    torch.testing.assert_close(results(algorithm, batch), expected)


@both
def test_burn_in_warms_the_memory_without_a_gradient(box):
    algorithm, _, batch = prepared(box)
    batch["burn_obs"].requires_grad_()
    critic_loss, actor_loss, *_ = algorithm._losses(batch)
    assert torch.autograd.grad(critic_loss + actor_loss, batch["burn_obs"], allow_unused=True) == (None,)
    assert algorithm._losses(batch | {"burn_obs": batch["burn_obs"] + 5})[0] != critic_loss


@both
def test_each_loss_trains_only_its_own_networks(box):
    algorithm, _, batch = prepared(box)
    critic_loss, actor_loss, *_ = algorithm._losses(batch)
    names = set(weights(algorithm))
    assert reached(critic_loss, algorithm) == {name for name in names if name.startswith("critics")}
    # A Box action's gradient passes through the critics' heads, which the actor's optimizer does not hold.
    assert {
        name for name in reached(actor_loss, algorithm) if not (box and "critics" in name and ".head." in name)
    } == {name for name in names if name.startswith("policy.")}
    assert set(algorithm.policy_optim.params) == set(algorithm.policy.parameters())


def test_the_target_entropy_counts_legal_actions_or_dimensions():
    algorithm, _, batch = prepared(False, target_entropy_share=0.4)
    assert algorithm._target_entropy(batch).numpy() == pytest.approx(0.4 * np.log(2))
    algorithm, _, batch = prepared(True)
    assert algorithm._target_entropy(batch) == -2


@pytest.mark.parametrize(("target", "rises"), [(9, True), (-9, False)])
def test_the_temperature_moves_towards_the_target_entropy(target, rises):
    algorithm, buffer, _ = prepared(False, target_entropy=target)
    update(algorithm, buffer)
    assert (algorithm.temperature.alpha > 0.3) == rises


def test_critics_have_their_own_sizes_and_one_priority_per_sequence():
    algorithm = build(
        tx.RNNSAC,
        Counter,
        **MEMORY,
        twin_critics=False,
        critic_rnn="gru",
        critic_rnn_size=7,
        critic_rnn_layers=2,
        huber_loss_delta=1,
    )
    assert {name: net.state_size for name, net in algorithm.critics.items()} == {"critic": 14}
    buffer = collect(algorithm, Counter, buffer=PrioritizedVectorReplayBuffer(60, 2, alpha=1, beta=1))
    update(algorithm, buffer, 13)
    assert len(algorithm.last_td_errors) == 3
    assert 1 <= (buffer.weight[np.arange(60)] != 1).sum() <= 3


def test_impossible_settings_are_refused():
    with pytest.raises(tx.UsageError, match="burn_in must be at least 0"):
        build(tx.RNNSAC, Counter, burn_in=-1)
    with pytest.raises(tx.UsageError, match=r"holds 8 steps per env.*needs 24"):
        tx.train("rnn-sac", Recall, buffer_size=16, num_envs=2)
    with pytest.raises(tx.UsageError, match="has no memory"):
        tx.RNNSACPolicy(actor=Net(state_shape=2, action_shape=2), action_space=spaces.Discrete(2))
    algorithm = build(tx.RNNSAC, Counter)
    with pytest.raises(tx.UsageError, match="ignore_obs_next"):
        update(algorithm, collect(algorithm, Counter, buffer=VectorReplayBuffer(99, 2, ignore_obs_next=True)))


@both
def test_the_defaults_learn_to_recall(box):
    make = functools.partial(Recall, box)
    run = tx.train("rnn-sac", make, steps=2400, progress=False, eval_every=0)
    assert tx.evaluate(run, env=make).mean > 0.6  # No memoryless policy expects more than 0.


def test_a_centred_bonus_takes_the_target_entropy_off_every_state_reached():
    """With the critics at 0, no reward and a uniform policy, a target is the discounted bonuses alone."""
    errors = []
    for centered in (False, True):
        settings = {"gamma": 0.5, "n_step": 2, "alpha": 2.0, "target_entropy": 0.25, "centered_entropy": centered}
        algorithm = build(tx.RNNSAC, Counter, **MEMORY | settings | {"sequence_length": 1, "burn_in": 0})
        for parameter in algorithm.parameters():
            parameter.data.mul_(parameter is algorithm.temperature.log_alpha)
        buffer = collect(algorithm, functools.partial(Counter, longest=10**6), steps=8, count=1)
        buffer.rew[:] = 0
        errors.append(algorithm.td_errors(buffer, [2]).item())
    assert errors == pytest.approx([2 * 0.75 * np.log(3), 2 * 0.75 * (np.log(3) - 0.25)])


def test_the_probabilities_of_combinations_by_hand():
    choices = MultiCategorical([2, 3])
    params = choices.params(torch.tensor([[0.25, 0.75, 0.5, 0.5, 9]]).log(), torch.tensor([[1, 1, 1, 1, 0]]) > 0)
    assert choices.joint_log_probs(params).exp()[0].tolist() == pytest.approx([0.125, 0.125, 0, 0.375, 0.375, 0])


def test_multidiscrete_actions_are_learnt():
    env = variant(action_space=spaces.MultiDiscrete([3, 2]), answer=lambda self, act: act[1] if act[0] == 2 else -1)
    assert mean_return(solve("rnn-sac", env), env) == 3


@both
def test_critics_on_one_memory_equal_two_copies_of_it(box):
    options = {"memory_norm": True, "skip_memory": True, "action_copies": 3}
    (shared, _, batch), (apart, _, _) = (prepared(box, shared_critic_memory=on, **options) for on in (True, False))
    assert len(shared.critic_optim.params) < len(apart.critic_optim.params)
    for part in ("policy", "critics", "target"):
        getattr(apart, part).load_state_dict(getattr(shared, part).state_dict())
    batch_for_two = batch | {"memory": batch["memory"] | {"critic2": batch["memory"]["critic"]}}
    torch.testing.assert_close(shared._losses(batch), apart._losses(batch_for_two))


def test_the_head_sees_the_observation_and_a_normalised_memory():
    net = build(tx.RNNSAC, Counter, **MEMORY, memory_norm=True, skip_memory=True).policy.actor
    obs, state = torch.randn(3, 1, 2), torch.randn(3, net.state_size)
    features = net.unroll(obs, state)[0][:, 0]
    torch.testing.assert_close(net.step(obs[:, 0], state)[0], features)
    assert torch.equal(features[:, :2], obs[:, 0])
    assert features[:, -5:].var(1, correction=0).tolist() == pytest.approx([1, 1, 1], abs=0.01)


@pytest.mark.parametrize(("alpha", "best"), [(2.0, [0.25, 0.75, 0]), (0.0, [0, 1, 0])])
def test_matching_pulls_even_a_saturated_actor_to_the_softmax_of_the_legal_values(alpha, best):
    logits, legal = torch.tensor([200.0, 0, 0], requires_grad=True), torch.tensor([True, True, False])
    q, log_probs = torch.tensor([5, 5 + 2 * np.log(3), 99]).float(), logits.where(legal, -1e9).log_softmax(0)
    (loss := matching_loss(q, log_probs, torch.tensor(alpha), legal)).backward()
    assert loss.item() == pytest.approx(200 * best[1])
    assert logits.grad.tolist() == pytest.approx([1 - best[0], -best[1], 0])


def test_an_actor_that_matches_the_critics_reaches_the_highest_soft_value():
    algorithm, _, batch = prepared(False, match_critics=True, alpha=0.5, critic_lr=1e-12, actor_lr=0.05)
    for net, values in zip(algorithm.critics.values(), ([0.0, 2, 1], [1.0, 0.5, 1]), strict=True):
        net.head.layers[-1].weight.data.zero_()
        net.head.layers[-1].bias.data[:] = torch.tensor(values)
    for _ in range(150):
        algorithm._step(batch)
    algorithm.settings = dataclasses.replace(algorithm.settings, match_critics=False)
    legal = batch["mask"][:, : batch["weight"].shape[1]]
    highest = 0.5 * torch.tensor([0.0, 1, 2]).where(legal, -1e9).logsumexp(-1)
    assert -algorithm._losses(batch)[1].item() == pytest.approx((highest * batch["weight"]).sum().item(), abs=0.005)


def test_matching_is_refused_for_a_box():
    with pytest.raises(tx.UsageError, match="match_critics needs a Discrete action"):
        prepared(True, match_critics=True)
