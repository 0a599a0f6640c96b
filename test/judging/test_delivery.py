"""A run delivers its best policy within the limits, and everything takes that one."""

import warnings

import numpy as np
import pytest
import torch
from awkward_envs import Echo
from helpers import assert_identical, mean_return, quick_train, solve, weights
from onnx_model import OnnxModel
from toy_envs import Tolls

import tianshou_ext as tx


def ruin_at(step):
    def ruin(progress):
        if progress.step == step:
            with torch.no_grad():
                progress.algorithm.policy.actor.head.layers[-1].weight.neg_()
                progress.algorithm.policy.actor.head.layers[-1].bias.neg_()

    return ruin


def test_a_run_that_collapsed_delivers_its_best_policy_everywhere():
    run = solve("ppo", Echo, steps=1664, eval_every=512, callbacks=[ruin_at(1536)], anneal_lr=True, verdict_episodes=20)
    assert (run.verdict.policy, run.verdict.outcome) == ("best.npz", "better")
    assert "collapsed" in {finding.name for finding in run.verdict.findings}
    assert (mean_return(run), mean_return(run.path / "final.npz")) == (3, 0)
    assert tx.compare({"run": run}, episodes=5)["run"].mean == 3
    bits = np.float32([[0], [1]])
    assert [tx.load(run).act(bit) for bit in bits] == [0, 1]
    assert OnnxModel(tx.export(run)[0], 2).act(bits, None, None).tolist() == [0, 1]
    assert "Better than" in tx.report(run, episodes=10).read_text()
    later = solve("ppo", Echo, start_from=run, steps=128, lr=1e-12)
    assert mean_return(later) == 3
    (run.path / "verdict.json").unlink()
    assert mean_return(run) == 0


def test_a_run_that_fell_below_its_copy_delivers_the_copy():
    settings = {"start_from": lambda obs: int(obs[0]), "copy_steps": 256, "callbacks": [ruin_at(384)], "log_every": 128}
    run = solve("ppo", Echo, steps=512, lr=1e-3, verdict_episodes=20, **settings)
    assert (run.verdict.policy, run.verdict.outcome, mean_return(run)) == ("copy.npz", "level", 3)


def test_limits_come_before_the_score():
    settings = {"start_from": lambda obs: 0, "copy_steps": 256, "callbacks": [ruin_at(384)], "log_every": 128}
    run = solve("ppo", Tolls, steps=512, lr=1e-3, limits={"toll": 1}, verdict_episodes=20, **settings)
    assert mean_return(run.path / "final.npz") > mean_return(run)
    assert (run.verdict.policy, run.verdict.within_limits) == ("copy.npz", True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tx.load(run)


def test_the_final_policy_stays_unless_another_is_plainly_better():
    run = quick_train("ppo", Echo, lr=1e-12, verdict_episodes=20)
    assert run.verdict.policy == "final.npz"
    assert_identical(*(weights(tx.load(path).policy) for path in (run, run.path / "final.npz")))


def test_a_policy_over_its_limits_is_handed_out_with_a_warning():
    run = quick_train("ppo", Tolls, limits={"toll": -1}, verdict_episodes=5)
    for take in (tx.load, tx.export):
        with pytest.warns(UserWarning, match="limit"):
            take(run)


@pytest.mark.parametrize("toll", [1e-3, np.float32(0.1)])
def test_a_cost_that_just_meets_its_limit_keeps_it(toll):
    limit = round(2 * float(toll), 6)
    rule = {"baseline": lambda obs: int(obs[1] + obs[3]), "verdict_episodes": 30}
    verdict = quick_train("ppo", lambda: Tolls(toll=toll), limits={"toll": limit}, **rule).verdict
    assert verdict.scores["baseline"] == 36
    assert "within the limit" in verdict.summary.split("For your baseline")[1]
