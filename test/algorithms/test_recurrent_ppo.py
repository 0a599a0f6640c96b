import functools

import pytest
import torch
from helpers import BOX, MEMORY, build, collect, reached, spy_on_batches, update, vector, weights
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.utils.torch_utils import policy_within_training_step
from toy_envs import Counter, Recall

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows


@pytest.mark.parametrize(
    ("options", "space"), [({}, None), ({"rnn": "gru", "rnn_layers": 2}, BOX), ({"share_layers": True}, None)]
)
def test_replayed_log_probabilities_equal_the_acting_ones(options, space):
    make = functools.partial(Counter, space, 14, space is None)
    algorithm = build(tx.RecurrentPPO, make, **MEMORY, **options, orthogonal_init=False, normalize_obs=True, lr=0.01)
    policy, acting, act = algorithm.policy, [], algorithm.policy._act

    def spy(output, inputs):
        action = act(output, inputs)
        acting.append(policy.distribution.log_prob(policy.distribution.params(output, inputs.get("mask")), action))
        return action

    policy._act = spy
    collector = Collector(algorithm, vector(make), VectorReplayBuffer(99, 2))
    collector.reset()
    policy.priming = False  # Else the normaliser would move under the first collection.
    for _ in range(3):  # Later collections start mid-episode, from a memory that older weights made.
        acting.clear()
        with policy_within_training_step(policy):
            collector.collect(n_step=42)
        rollout = algorithm._rollout(Rows(collector.buffer))
        replayed = rollout.by_row(algorithm._predict(algorithm._old_policy, rollout.samples)["log_prob"])
        assert replayed.numpy() == pytest.approx(torch.stack(acting).T.flatten().numpy(), abs=1e-5)
        update(algorithm, collector.buffer)
        collector.reset_buffer(keep_statistics=True)


@torch.no_grad()
def test_values_equal_a_step_by_step_unroll():
    algorithm = build(tx.RecurrentPPO, Counter, **MEMORY)
    buffer, critic = collect(algorithm, lambda: Counter(longest=14), steps=50, count=1), algorithm.critic
    rollout = algorithm._rollout(Rows(buffer))
    found = algorithm._values(rollout.critic_inputs).numpy()
    values, next_values = found[rollout.value_place], found[rollout.next_value_place]
    state = torch.zeros(1, critic.state_size)
    for row in range(50):
        features, state = critic.step(torch.tensor(buffer.obs[[row]]), state)
        following, _ = critic.step(torch.tensor(buffer.obs_next[[row]]), state)
        assert (values[row], next_values[row]) == pytest.approx(
            (critic.head(features).item(), critic.head(following).item()), abs=1e-5
        )
        state = state * (not buffer.done[row])


def test_whatever_fills_the_padding_changes_nothing():
    algorithm = build(tx.RecurrentPPO, Counter, **MEMORY, ent_coef=0.1, kl_coef=0.1, vf_clip=0.1)
    batches = spy_on_batches(algorithm)
    update(algorithm, collect(algorithm, Counter), 64)
    batch, results = batches[0], []
    padding = batch["weight"] == 0
    assert padding.any()
    for _ in range(2):
        loss, stats = algorithm._loss(batch)
        results.append((stats, torch.autograd.grad(loss, algorithm.optim.params)))
        for key, junk in {
            "obs": 50,
            "act": 2,
            "advantage": 1e3,
            "value_target": -1e3,
            "value": 7,
            "log_prob": -300,
        }.items():
            batch[key][padding] = junk
    torch.testing.assert_close(*results)
    assert reached(algorithm._loss(batch)[0], algorithm) == set(weights(algorithm))


def test_a_policy_without_memory_is_refused():
    with pytest.raises(tx.UsageError, match="has no memory"):
        tx.RecurrentPPO(policy=build(tx.PPO, Counter).policy, optim=None, use_gae=False)


def test_the_defaults_learn_to_recall_where_ppo_cannot():
    scores = [
        tx.evaluate(tx.train(name, Recall, steps=8000, progress=False, eval_every=0), episodes=400).mean
        for name in ("recurrent-ppo", "ppo")
    ]
    assert scores[0] > 0.95
    assert abs(scores[1]) < 0.2
