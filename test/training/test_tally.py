"""What goes into a row of metrics, and to a logger."""

import numpy as np
import pytest
import torch
from awkward_envs import (
    Echo,
    Graded,
    Pair,
    variant,
)
from helpers import (
    quick_train,
)
from tianshou.utils import LazyLogger

import tianshou_ext as tx


@pytest.mark.parametrize("vector_env", ["inline", "subprocess"])
def test_values_in_info_are_logged_and_can_be_the_score(vector_env):
    run = quick_train("dqn", Graded, score="info/share", vector_env=vector_env)
    metrics, result = run.metrics(), tx.evaluate(run, deterministic=False)
    for scope in ("train", "eval"):
        np.testing.assert_allclose(metrics[f"{scope}/info/share"], metrics[f"{scope}/return"] / 3, atol=1e-6)
    np.testing.assert_array_equal(metrics["eval/score"], metrics["eval/info/share"])
    assert 0 < np.nanmean(metrics["train/info/is_success"]) < 1
    assert (result.info["is_success"] == (result.returns == 3)).all()
    assert tx.plot(run, metric="info/share").exists()
    with pytest.raises(tx.UsageError, match=r"info\['shares'\] is to be logged"):
        quick_train("dqn", Graded, log_info="shares")


def test_a_teams_info_is_the_mean_over_its_agents():
    result = tx.evaluate(quick_train("maddpg", Pair, log_info=["paid"]))
    assert (result.info["paid"] == result.returns).all()


def test_a_logger_gets_every_row():
    class Memo(LazyLogger):
        def write(self, step_type, step, data):
            written.update({(f"{step_type.split('/')[0]}/{name}", step): value for name, value in data.items()})

    written = {}
    metrics = quick_train("dqn", Echo, logger=Memo()).metrics()
    for name in metrics.keys() - {"step", "seconds"}:
        np.testing.assert_allclose([written.get((name, step), np.nan) for step in metrics["step"]], metrics[name], 1e-6)


def test_success_that_is_reported_only_when_it_happens():
    make = variant(tell=lambda self: {"is_success": True} if self.right == 3 else {})
    rates = [quick_train("dqn", env, log_every=96, eval_every=96).metrics() for env in (make, Graded)]
    for name in ("train/info/is_success", "eval/info/is_success"):
        assert rates[0][name] == rates[1][name] < 1


@pytest.mark.parametrize("form", [float, np.float32, lambda x: [x], lambda x: np.array([[x]]), torch.tensor])
def test_a_number_in_info_may_have_any_form_with_one_element(form):
    run = quick_train("ppo", variant(tell=lambda self: {"cost": form(1.5)}), log_info=["cost", "cost:sum"])
    assert [run.metrics()[f"eval/info/{key}"][-1] for key in ("cost", "cost:sum")] == [1.5, 4.5]
