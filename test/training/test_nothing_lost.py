"""Work survives errors beside training, long budgets, and the ways of Windows."""

import builtins
import errno
import os
import signal
import stat
import sys
import time
from pathlib import Path

import pytest
from awkward_envs import Echo, Nim
from helpers import assert_same_run, quick_settings, quick_train
from sparse_envs import Corridor
from toy_envs import Aim

import tianshou_ext as tx
from tianshou_ext.store.archive import atomic_write, read_archive
from tianshou_ext.training.periodic import jobs, messages


def saved_step(folder):
    with read_archive(Path(folder, "checkpoint.npz"), "checkpoint") as content:
        return content["extra"]["run_state"]["saved_at"]


def test_a_failed_evaluation_leaves_a_checkpoint_that_resumes_exactly(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(jobs, "play", lambda *_, **__: 1 / 0)
        quick_train("dqn", Echo, out="run")
    assert saved_step("run") == 48
    assert_same_run(tx.resume("run"), quick_train("dqn", Echo))


def test_an_exit_in_a_callback_leaves_a_checkpoint():
    with pytest.raises(SystemExit):
        quick_train("dqn", Echo, out="run", callbacks=[lambda progress: progress.step > 60 and sys.exit()])
    assert saved_step("run") == 72


def test_a_huge_budget_is_saved_by_the_clock(monkeypatch):
    now, saved = [0.0], []

    def an_hour_passes(progress):
        now[0] += 3600
        if progress.step > 32:
            saved.append(saved_step("run"))
        if len(saved) == 2:
            progress.stop()

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    quick_train("ppo", Echo, steps=10**9, compile=False, out="run", callbacks=[an_hour_passes])
    assert saved == [32, 64]


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", Nim, {"param_noise": True}),
        ("dqn", Corridor, {"novelty": 1.0, "waves": 3, "num_envs": 8}),
        ("ppo", lambda: Aim(box=True), {"patience": 3, "steps": 320, "eval_every": 32, "eval_episodes": 20}),
    ],
)
def test_a_run_killed_long_after_its_checkpoint_resumes_exactly(algorithm, env, settings, monkeypatch):
    settings = {"steps": 192, "checkpoint_every": 64} | settings

    def kill(progress):
        if progress.step >= 120:
            patch.setattr(jobs.Jobs, "save", lambda *_: None)
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        quick_train(algorithm, env, out="run", callbacks=[kill], **settings)
    assert saved_step("run") == 64
    assert_same_run(tx.resume("run", env=env, callbacks=[]), quick_train(algorithm, env, **settings))


def test_a_sweep_that_mixes_two_budgets_says_so(monkeypatch):
    monkeypatch.setattr("tianshou_ext.experiments.sweep.run_locally", lambda trials, _: [t.run() or t for t in trials])
    settings = quick_settings("ppo") | {"episodes": 2, "out": "sweep"}
    tx.sweep("ppo", Echo, seeds=[0], **settings)
    with pytest.warns(UserWarning, match=r"began with different steps \(128, 96\)"):
        tx.sweep("ppo", Echo, seeds=[0, 1], **settings | {"steps": 128})


def test_the_folder_is_synced_after_a_renaming(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), Path("a").exists())))
    with atomic_write(Path("a")) as file:
        file.write(b"1")
    assert synced == [(False, False), (True, True)]


def test_files_that_another_program_holds_for_a_while_cost_nothing(monkeypatch):
    held = []

    def refusing(function, place):
        def call(*args, **kwargs):
            if held and str(args[place]).endswith(("final.npz", "metrics.csv")):
                raise PermissionError(13, "Access is denied")
            return function(*args, **kwargs)

        return call

    def hold(progress):
        held[:] = [True] * (progress.step < 60)

    monkeypatch.setattr(os, "replace", refusing(os.replace, 1))
    monkeypatch.setattr(builtins, "open", refusing(open, 0))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with pytest.warns(UserWarning, match="open in another program"):
        run = quick_train("dqn", Echo, checkpoint_every=24, callbacks=[hold])
    assert_same_run(run, quick_train("dqn", Echo))


@pytest.mark.parametrize(("platform", "quoted"), [("linux", "'my run'"), ("win32", '"my run"')])
def test_the_resume_command_is_quoted_for_the_systems_shell(platform, quoted, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert messages.quoted(Path("my run")) == quoted


def aim(obs):
    return int(obs[0] > obs[1])


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_run_that_is_stopped_while_it_copies_a_rule_resumes_exactly(algorithm, monkeypatch):
    settings, steps, step = {"start_from": aim, "steps": 256, "copy_steps": 160, "verdict_episodes": 0}, [], Aim.step

    def counted(self, action):
        steps.append(1)
        if len(steps) == 120:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, action)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Aim, "step", counted)
        quick_train(algorithm, Aim, out="run", **settings)
    assert 0 < saved_step("run") < 160
    assert_same_run(tx.resume("run"), quick_train(algorithm, Aim, **settings))


@pytest.mark.parametrize("start", [None, aim])
def test_a_failed_first_save_leaves_no_dead_end(start, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    advice = "The same out will do" if start else r"device\)\. Free some space, then run: tianshou-ext resume"
    with monkeypatch.context() as patch, pytest.raises(tx.TrainingError, match=advice):
        patch.setattr("tianshou_ext.training.periodic.saving.Saver.save", full)
        quick_train("ppo", Aim, out="run", start_from=start)
    run = quick_train("ppo", Aim, out="run", start_from=start) if start else tx.resume("run")
    assert run.metrics()["step"][-1] == 96


def test_a_resume_needs_its_callbacks_or_the_word_to_do_without():
    run = quick_train("ppo", Echo, callbacks=[lambda progress: None], verdict_episodes=0)
    with pytest.raises(tx.UsageError, match=r"callbacks=\[\]"):
        tx.resume(run, 128)
    assert tx.resume(run, 128, callbacks=[]).metrics()["step"][-1] == 128


def test_a_resume_on_a_changed_env_must_be_asked_for():
    run = quick_train("ppo", Corridor, env_kwargs={"prize": 1.5}, verdict_episodes=0)
    config = run.path / "config.toml"
    config.write_text(config.read_text().replace("1.5", "2.5"))
    with pytest.raises(tx.UsageError, match="env_kwargs was changed"):
        tx.resume(run, 128)
    assert tx.resume(run, 128, env_kwargs={"prize": 2.5}).metrics()["step"][-1] == 128
