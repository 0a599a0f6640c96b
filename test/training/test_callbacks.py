"""Callbacks, and the changes that they make to the envs."""

import pytest
from awkward_envs import (
    Graded,
    variant,
)
from helpers import (
    assert_same_run,
    quick_train,
)

import tianshou_ext as tx
from tianshou_ext.store.policy_file import read_policy


def harder(progress):
    if progress.step == 32:
        progress.envs.set_env_attr("bonus", 10.0)


@pytest.mark.parametrize("vector_env", ["inline", "subprocess"])
def test_a_curriculum_survives_a_callback_that_stops_or_raises(vector_env):
    def failing(progress):
        if progress.step == 96:
            raise KeyError("pruned")

    options = {"steps": 160, "vector_env": vector_env, "eval_every": 32}
    whole = quick_train("ppo", Graded, callbacks=[harder], **options)
    assert (whole.metrics()["train/return"] > 20).tolist() == [False, True, True, True, True]
    cut = quick_train("ppo", Graded, callbacks=[harder, lambda at: at.step == 64 and at.stop()], **options)
    assert "a callback" in cut.stop_reason
    with pytest.raises(KeyError, match="pruned"):
        tx.resume(cut, callbacks=[failing])
    assert read_policy(cut)["step"] == 96
    assert_same_run(whole, tx.resume(cut, callbacks=[]))
    assert cut.stop_reason is None


def test_a_change_in_mid_episode_is_replayed_where_it_was_made():
    def weaken(progress):
        progress.envs.set_env_attr("max_torque", 2 - progress.step / 100)

    options = {"steps": 128, "eval_every": 32}
    whole = quick_train("ppo", "Pendulum-v1", callbacks=[weaken], **options)
    cut = quick_train("ppo", "Pendulum-v1", callbacks=[weaken, lambda at: at.step == 96 and at.stop()], **options)
    assert_same_run(whole, tx.resume(cut, callbacks=[weaken]))


def test_a_callback_gets_the_envs_own_attribute():
    seen, env = [], variant(steps="mine", _steps="mine too")
    quick_train("ppo", env, callbacks=[lambda p: seen.append([p.envs.get_env_attr(k)[0] for k in ("steps", "_steps")])])
    assert seen[-1] == ["mine", "mine too"]
