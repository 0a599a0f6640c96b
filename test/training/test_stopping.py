"""The rules that end a run early."""

import functools

import pytest
from awkward_envs import (
    Echo,
)
from helpers import (
    mean_return,
    quick_train,
)
from toy_envs import UNIT, Constant

import tianshou_ext as tx
from tianshou_ext.store.policy_file import read_policy


def test_stop_at_ends_a_long_run_and_the_callback_sees_every_row(capsys):
    rows = []
    run = tx.train("ppo", Echo, steps=10**6, stop_at=3, compile=False, callbacks=[lambda at: rows.append(at.metrics)])
    metrics = run.metrics()
    assert [row["step"] for row in rows] == metrics["step"].tolist()
    assert metrics["step"][-1] <= 12_288
    assert rows[-1]["eval/score"] == mean_return(run) == 3
    assert "reached stop_at=3" in run.stop_reason
    assert run.stop_reason in capsys.readouterr().err


@pytest.mark.filterwarnings("error:.*verdict failed")
@pytest.mark.parametrize(
    ("setting", "words", "ends"),
    [({"patience": 2}, "patience=2", (48, 80)), ({"max_seconds": 1e-9}, "max_seconds", (0, 0))],
)
def test_a_run_that_stops_early_is_complete_and_resumes(setting, words, ends):
    run = quick_train(
        "ppo", functools.partial(Constant, UNIT, True), steps=999, collect_steps=16, eval_every=16, **setting
    )
    assert words in run.stop_reason
    assert read_policy(run)["step"] == ends[0]
    assert read_policy(tx.resume(run, env=functools.partial(Constant, UNIT, True)))["step"] == ends[1]


def test_patience_waits_for_the_warm_up():
    assert (
        quick_train("dqn", Echo, warmup_steps=96, steps=104, eval_every=2, log_every=2, patience=3).stop_reason is None
    )
