"""Cheaper matrix products and masks give what the plain ones give."""

import numpy as np
import pytest
import torch
from helpers import BOX, build, case, collect, update
from toy_envs import Constant

import tianshou_ext as tx
from tianshou_ext.nets.layers import MLP


@pytest.mark.parametrize("name", ["dqn", "ppo", "redq", "maddpg"])
def test_bfloat16_only_rounds_an_update_and_leaves_the_weights_whole(name):
    (full, make), (half, _) = (case(name, hidden_sizes=(8, 8), precision=kind) for kind in ("float32", "bfloat16"))
    buffer, flags = collect(case(name)[0], make), torch.backends.cuda.matmul.fp32_precision
    expected, stats = (update(algorithm, buffer).get_loss_stats_dict() for algorithm in (full, half))
    assert stats != expected
    assert stats == pytest.approx(expected, rel=0.03, abs=0.01)
    assert {parameter.dtype for parameter in half.parameters()} == {torch.float32}
    assert torch.backends.cuda.matmul.fp32_precision == flags


def test_bfloat16_learns_a_known_value():
    def make():
        return Constant(BOX, False)

    settings = {"gamma": 0.5, "alpha": 0, "tau": 0.1, "lr": 0.01, "gradient_steps": 150, "hidden_sizes": (8, 8)}
    algorithm = build(tx.REDQ, make, precision="bfloat16", **settings)
    buffer = collect(algorithm, make)
    update(algorithm, buffer)
    assert update(algorithm, buffer).q_mean == pytest.approx(2, abs=0.05)


def test_an_accelerators_dropout_masks_keep_their_share_and_are_independent():
    net = MLP(4, [256], 1, ensemble_size=2, dropout=0.25).to("meta")
    seed = net.dropout_masks(np.random.default_rng(0), 2, 200)["0"]
    first, second = (net._mask_from(torch.tensor(seed + i), torch.Size([2, 200, 256])).float() for i in (0, 1))
    assert first.mean() == pytest.approx(0.75, abs=0.005)
    for other in (second, second.roll(1, 2), *(first.roll(1, axis) for axis in range(3))):
        assert (first * other).mean() == pytest.approx(0.75**2, abs=0.008)
