"""Resuming a run whose env, settings or files have changed."""

import functools
import tomllib

import gymnasium as gym
import pytest
import tomli_w
from awkward_envs import (
    Doubled,
    Echo,
)
from helpers import (
    assert_same_run,
    mean_return,
    quick_train,
    solve,
)

import tianshou_ext as tx
from tianshou_ext.cli.__init__ import main
from tianshou_ext.store.archive import read_archive
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.policy_file import read_policy


def edit(run, **changes):
    file = run.path / "config.toml"
    file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | changes))
    return run


def saved(run):
    with read_archive(run.path / "checkpoint.npz", "checkpoint") as content:
        return content["algorithm"]


def test_resuming_on_a_changed_env_scores_the_best_policy_again_and_keeps_the_name():
    run = quick_train("ppo", Echo)
    tx.resume(run, steps=192, env=lambda: gym.wrappers.TransformReward(Echo(), lambda reward: reward - 10))
    assert read_policy(run, best=True)["score"] <= -27
    assert read_config(run.path / "config.toml")["env"] == "awkward_envs:Echo"


def test_edited_settings_are_used():
    run = quick_train("redq", "Pendulum-v1", alpha=0.5, anneal_lr=False, prioritized=True)
    tx.resume(edit(run, lr=0.25, alpha=0.125, updates_per_step=0.5, priority_beta=0.75), steps=112)
    state = saved(run)
    assert state["critic_optim.lr"] == state["policy_optim.lr"] == 0.25
    assert state["temperature.log_alpha"].exp() == pytest.approx(0.125)
    assert state["_extra_state"]["progress"]["updates"] == 64 * 0.125 + 16 * 0.5
    with read_archive(run.path / "checkpoint.npz", "checkpoint") as content:
        assert content["buffer"]["priorities"]["beta"] == 0.75


@pytest.mark.parametrize(
    "change", [{"seed": 5}, {"hidden_sizes": [9]}, {"initial_alpha": 0.5}, {"alpha": 0.1}, {"num_envs": 4}]
)
def test_edits_that_cannot_be_used_are_refused(change):
    run = edit(quick_train("redq", "Pendulum-v1", steps=40), **change)
    with pytest.raises(tx.UsageError, match=f"{next(iter(change))} was changed"):
        tx.resume(run, steps=96)


@pytest.mark.parametrize(
    "harm",
    [lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), lambda data: data[:-7], lambda data: data[:-1]],
)
def test_metrics_that_were_saved_again_or_cut_short_resume_whole(harm):
    whole, cut = (quick_train("ppo", Echo, steps=steps, eval_every=32, recipe="classic") for steps in (128, 64))
    file = cut.path / "metrics.csv"
    file.write_bytes(harm(file.read_bytes()))
    assert_same_run(whole, tx.resume(cut, steps=128))
    file.write_text(file.read_text().replace(",", ";"))
    with pytest.raises(tx.UsageError, match=r"Row 1 of .*metrics.csv"):
        tx.resume(cut, steps=160)


def test_an_empty_versions_file_does_no_harm():
    run = quick_train("ppo", Echo, steps=32)
    (run.path / "versions.json").write_text("")
    assert tx.resume(run, steps=64).metrics()["step"][-1] == 64


def test_wrappers_apply_everywhere_and_are_remembered(capsys):
    run = solve("ppo", Echo, wrappers=[Doubled, (Doubled, {"factors": (2, 5)})], eval_every=9999)
    assert run.metrics()["eval/return"][-1] == mean_return(tx.resume(run)) == 60
    assert run.metrics()["train/return"][-1] > 30
    local = quick_train("ppo", Echo, wrappers=[lambda env: Doubled(env)])
    with pytest.raises(tx.UsageError, match="as wrappers="):
        tx.evaluate(local)
    assert mean_return(local, wrappers=[Doubled]) == 2 * mean_return(local, wrappers=[])
    flags = "train ppo awkward_envs:Echo --steps 8 --out a"
    flags += " --wrappers awkward_envs:Doubled factors=(3,) awkward_envs:Doubled"
    assert main(flags.split()) == 0
    assert mean_return("a") == pytest.approx(6 * mean_return("a", wrappers=[]))


def priced(price=1.0):
    return gym.wrappers.TransformReward(Echo(), lambda reward: price)


def test_what_the_caller_binds_wins_over_the_saved_arguments():
    run = quick_train("ppo", priced, env_kwargs={"price": 2.0})
    assert mean_return(run, priced) == 6
    assert mean_return(run, functools.partial(priced, price=5.0)) == mean_return(run, lambda: priced(5.0)) == 15
    assert mean_return(run, priced, env_kwargs={"price": 7.0}) == 21
