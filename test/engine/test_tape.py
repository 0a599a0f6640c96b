import copy
import dataclasses

import numpy as np
import pytest
import torch
from helpers import CASES, assert_same_run, case, collect, quick_train, update, weights

import tianshou_ext as tx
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
        return {"first": first, "second": second + total}

    total = torch.zeros(())
    run = taped(step, [total], [np.ones(2, np.float32)])
    assert total == 0
    results = [run([np.array([3, 4], np.float32)]) for _ in range(2)]
    assert results == [{"first": 3, "second": 15}, {"first": 3, "second": 22}]


def test_a_step_that_branches_on_a_value_is_refused():
    with pytest.raises(ValueError, match="reads a tensor's value"):
        taped(lambda inputs: {"x": inputs[0] * (2 if inputs[0] > 0 else 3)}, [torch.zeros(())], [np.ones(())])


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
