import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import CASES, assert_same_run, case, collect, quick_train, update, weights

import tianshou_ext as tx
from tianshou_ext.engine.compiling import products
from tianshou_ext.engine.compiling.tape import taped

WATCHED = {"steps": 256, "collect_steps": 64, "log_every": 64, "eval_every": 256, "verdict_episodes": 0, "seed": 0}


def with_tapes(name):
    algorithm, _ = case(name, compile=True)
    for runner in (algorithm.runner, algorithm.policy.runner):
        runner.defers = True
    return algorithm


@pytest.mark.filterwarnings("error:compile is on")
@pytest.mark.parametrize("name", CASES)
def test_a_tape_acts_and_learns_as_the_step_does(name):
    (eager, make), replaying = case(name), with_tapes(name)
    for turn in range(3):
        buffer, acted = (collect(algorithm, make, steps=60 + 2 * turn) for algorithm in (eager, replaying))
        np.testing.assert_allclose(acted.act, buffer.act, atol=1e-5)
        expected = update(eager, copy.deepcopy(buffer)).get_loss_stats_dict()
        assert update(replaying, buffer).get_loss_stats_dict() == pytest.approx(expected, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(weights(replaying), weights(eager), atol=1e-5, rtol=1e-4)
    for runner in (replaying.runner, replaying.policy.runner):
        assert 1 <= len(runner.tapes) <= 2
        assert all(runner.tapes.values())


def test_recording_changes_nothing_and_a_literal_is_fresh_at_each_replay():
    def step(inputs):
        total.add_(inputs[0].sum())
        first, second = torch.tensor([1.0, 2.0]).mul_(inputs[0]).unbind()
        return [first, second + total]

    total = torch.zeros(())
    run = taped(step, [total], [torch.ones(2)])(torch.tensor([[3.0, 4.0]]).unbind())
    assert total == 0
    assert [run() for _ in range(2)] == [(3, 15), (3, 22)]


def test_a_tape_reads_the_weights_as_they_are_now_and_keeps_a_batch_norms_statistics():
    def step(inputs):
        norm(inputs[0])
        return [inputs[0] @ weight.T[:, :1] + torch.arange(2.0).sum()]

    weight, norm, x = torch.ones(3, 2), torch.nn.BatchNorm1d(2, momentum=0.5), torch.tensor([[1.0, 2], [3, 2]])
    run = taped(step, [weight, *norm.buffers()], [x])([x])
    weight.mul_(10)
    assert run()[0].tolist() == [[31], [51]]
    assert norm.running_mean.tolist() == [1, 1]


@pytest.mark.parametrize("fuses", [False, True])
def test_the_faster_products_are_the_same_products(fuses, monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    faster, aten = products.faster_products(fuses), torch.ops.aten
    a, b, bias = torch.randn(2, 160, 128), torch.randn(2, 128, 140), torch.randn(140)
    for left, right in ((a, b), (a.mT.contiguous().mT, b.mT.contiguous().mT), (a[:, 1:], b.repeat(1, 1, 2)[..., :140])):
        torch.testing.assert_close(faster[aten.bmm.default](left, right), left @ right, atol=1e-4, rtol=0)
        affine = faster[aten.addmm.default](bias, left[0], right[0])
        torch.testing.assert_close(affine, left[0] @ right[0] + bias, atol=1e-4, rtol=0)
    assert faster[aten.mm.default](a[0, :20], b[0]) is NotImplemented


def test_a_step_that_branches_on_a_value_is_refused():
    with pytest.raises(ValueError, match="reads a tensor's value"):
        taped(lambda inputs: [inputs[0] * (2 if inputs[0] > 0 else 3)], [torch.zeros(())], [torch.ones(())])


def test_a_run_that_cannot_record_warns_and_ends_the_same(monkeypatch):
    run = quick_train("ppo", "CartPole-v1")
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    monkeypatch.delattr(torch._C, "_create_function_from_graph")
    with pytest.warns(UserWarning, match="recording a step failed"):
        assert_same_run(run, quick_train("ppo", "CartPole-v1"))


def other_settings(algorithm):
    algorithm.settings = dataclasses.replace(algorithm.settings, eps_clip=0.001)


def hooked(algorithm):
    algorithm.policy.actor.register_forward_hook(lambda module, inputs, output: output * 0.5)


def clipped(algorithm):
    algorithm.optim.max_grad_norm = 1e-7


@pytest.mark.parametrize("change", [other_settings, hooked, clipped])
def test_what_a_callback_changes_in_the_algorithm_takes_effect(change, monkeypatch):
    def trained(**settings):
        callbacks = [lambda progress: progress.step == 128 and change(progress.algorithm)]
        return tx.train("ppo", "CartPole-v1", callbacks=callbacks, **WATCHED, **settings)

    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    with pytest.warns(UserWarning, match="a callback changes the algorithm"):
        assert_same_run(trained(), trained(compile=False))


@pytest.mark.filterwarnings("error:compile is on")
def test_a_callback_that_only_acts_keeps_the_tape():
    def act(progress):
        progress.algorithm.policy.compute_action(np.zeros(4, np.float32))
        seen.append(progress.algorithm.runner)

    seen = []
    tx.train("ppo", "CartPole-v1", callbacks=[act], **WATCHED)
    assert seen[-1].compile
    assert all(seen[-1].tapes.values())
