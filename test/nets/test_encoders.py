"""The user's own encoder in a run."""

import functools

import numpy as np
import pytest
import torch
from awkward_envs import (
    Echo,
    Features,
    Pair,
)
from gymnasium import spaces
from helpers import (
    assert_identical,
    build,
    collect,
    mean_return,
    quick_train,
    update,
)
from onnx_model import OnnxModel
from torch import nn
from toy_envs import UNIT, Aim, Strict

import tianshou_ext as tx
from tianshou_ext.plan.table import ALGORITHMS


def weights_of(run, **options):
    return tx.load(run, **options).policy.state_dict()


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_with_an_encoder_acting_agrees_everywhere_and_resuming_is_exact(algorithm):
    options = (
        {"encoder": Features, "anneal_lr": False, "eps_steps": 50} if algorithm == "dqn" else {"encoder": Features}
    )
    options |= {"recipe": "classic", "lr": 0.02, "eval_every": 32}
    make, kwargs = Aim, {"box": algorithm == "ppo"}
    whole, cut = (quick_train(algorithm, make, env_kwargs=kwargs, steps=steps, **options) for steps in (128, 64))
    assert_identical(weights_of(whole, encoder=Features), weights_of(tx.resume(cut, 128), encoder=Features))
    with pytest.raises(tx.UsageError, match="trained with the encoder awkward_envs:Features"):
        tx.load(whole)
    agent, rows = tx.load(whole, encoder=Features), np.random.default_rng(0).uniform(-9, 9, (30, 3))
    expected = [agent.act(row) for row in rows]
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(agent.act_batch(rows), expected, atol=1e-5)
    exported = OnnxModel(tx.export(whole, encoder="awkward_envs:Features")[0], 30)
    np.testing.assert_allclose(exported.act(rows, None, None), expected, atol=1e-5)
    assert np.isfinite(mean_return(whole))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_encoder_is_in_training_mode_only_where_its_gradient_is_taken(algorithm):
    calls, made = set(), []

    class Spy(Features):
        def __init__(self, space):
            super().__init__(space)
            made.append((self, self[0].weight.detach().clone()))

        def forward(self, obs):
            calls.add((self.training, torch.is_grad_enabled()))
            return super().forward(obs)

    env = Pair if algorithm in ("maddpg", "mappo") else functools.partial(Aim, algorithm != "dqn")
    quick_train(algorithm, env, encoder=Spy, verdict_episodes=0)
    assert calls == {(True, True), (False, False)}
    assert len(made) == (1 if algorithm == "dqn" else 2)
    assert all(0 < (net[0].weight - first).abs().max() < 0.1 for net, first in made), (
        "trained, and not initialised again"
    )


def test_an_encoder_sees_the_envs_own_structure():
    seen = []

    class RewardStage(nn.Module):
        def __init__(self, space):
            super().__init__()
            seen.append(space)

        def forward(self, obs):
            return obs["obs"][1]["keys"].float()

    inner = spaces.Tuple([UNIT, spaces.Dict(keys=spaces.Box(0, 9, (2,), np.int64))])
    for algorithm in ("dqn", "recurrent-ppo"):
        quick_train(
            algorithm, lambda: Strict(inner, mask="action_mask"), encoder=RewardStage, steps=40, verdict_episodes=0
        )
    assert seen == [spaces.Dict(obs=inner)] * 3
    with pytest.raises(tx.UsageError, match=r"must give \[batch, features\]"):
        quick_train("ppo", Echo, encoder=lambda space: nn.Flatten(0))


class Pretrained(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.frozen, self.mixing = nn.BatchNorm1d(1).requires_grad_(False), torch.randn(1, 4)
        self.layer = nn.Linear(4, 4)

    def forward(self, obs):
        return self.layer((self.frozen(obs) @ self.mixing).sin())


def test_an_encoder_loads_as_it_was_trained_with_its_frozen_parts_unmoved():
    policies = []
    run = quick_train("ppo", Echo, encoder=Pretrained, callbacks=[lambda p: policies.append(p.algorithm.policy)])
    trained, loaded = (
        next(part for part in policy.modules() if isinstance(part, Pretrained))
        for policy in (policies[-1], tx.load(run, encoder=Pretrained).policy)
    )
    assert torch.equal(loaded.mixing, trained.mixing)
    assert (loaded.frozen.running_mean.item(), loaded.frozen.num_batches_tracked.item()) == (0, 0)


def test_an_encoder_with_effects_in_python_is_not_compiled():
    class Counting(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.passes = 0

        def forward(self, obs):
            self.passes += self.training
            return obs

    counts, buffer = [], collect(build(tx.DQN, Echo), Echo)
    with pytest.warns(UserWarning, match=r"changes Counting\.passes"):
        for compile in (False, True):
            dqn = build(tx.DQN, Echo, encoder=Counting, compile=compile, gradient_steps=3)
            update(dqn, buffer)
            counts.append(next(part.passes for part in dqn.policy.modules() if isinstance(part, Counting)))
    assert counts[0] == counts[1] > 0
