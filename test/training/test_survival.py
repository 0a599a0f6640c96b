"""Runs that are killed, interrupted, starved of disk or given a faulty env."""

import os
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from awkward_envs import (
    Hangs,
)
from helpers import (
    assert_identical,
    assert_same_run,
    quick_train,
    rewrite_header,
)
from processes import alive, child, finish, wait_for

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.store import archive
from tianshou_ext.store.state_dicts import FORMAT_VERSION
from tianshou_ext.training import loop

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and POSIX signals")

RUNS = {
    "dqn": ("Taxi-v4", {"prioritized": True, "n_step": 3, "param_noise": True, "buffer_size": 60}),
    "ppo": ("Pendulum-v1", {"normalize_obs": True, "anneal_lr": True, "kl_coef": 0.1}),
    "redq": ("Pendulum-v1", {"dropout": 0.1, "actor_delay": 3, "return_scaling": True, "updates_per_step": 0.3}),
    "rnn-sac": ("tianshou_ext/PendulumNoVel-v1", {"stored_state": True, "prioritized": True, "anneal_lr": True}),
    "recurrent-ppo": ("tianshou_ext/CartPoleNoVel-v1", {"deterministic_eval": False}),
    "maddpg": ("mpe/simple_spread-v4", {"exploration": "ou", "env_kwargs": {"continuous_actions": True}}),
}


def train(algorithm, out, **settings):
    env, options = RUNS[algorithm]
    return quick_train(algorithm, env, out=out, **{"steps": 192, "checkpoint_every": 56} | options | settings)


def signal_at(step, number):
    """Make the run in this process get a signal once it reaches `step`."""
    collected = loop.Training._collected

    def patched(self, stats):
        collected(self, stats)
        if self.step >= step:
            loop.Training._collected = collected
            os.kill(os.getpid(), number)

    loop.Training._collected = patched


@pytest.mark.parametrize("algorithm", RUNS)
def test_a_run_killed_again_and_again_ends_bit_identical(algorithm):
    train(algorithm, "whole")
    # Before any checkpoint, then in the warm-up, then between checkpoints and after an evaluation.
    assert finish(lambda: (signal_at(10, signal.SIGKILL), train(algorithm, "cut")))[0] == -9
    for step, number, code in ((20, signal.SIGTERM, 143), (104, signal.SIGKILL, -9), (160, signal.SIGKILL, -9)):
        assert finish(lambda s=step, n=number: (signal_at(s, n), tx.resume("cut")))[0] == code
    tx.resume("cut")
    assert_same_run("whole", "cut")
    tx.resume("cut")  # Nothing is left to do.
    assert_same_run("whole", "cut")


@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_kill_in_mid_save(moment):
    def run():
        module, name = (np.lib.format, "write_array") if moment == "writing" else (os, "replace")
        original = getattr(module, name)

        def dying(*args, **kwargs):
            original(*args, **kwargs)
            if Path("cut/checkpoint.npz.partial").exists() and Path("cut/final.npz").exists():
                os.kill(os.getpid(), signal.SIGKILL)

        setattr(module, name, dying)
        train("dqn", "cut")

    assert finish(run)[0] == -9
    assert Path("cut/checkpoint.npz.partial").exists()
    assert_same_run(tx.resume("cut"), train("dqn", "whole"))


def test_a_full_disk_keeps_the_last_checkpoint():
    def run():  # A file size limit makes writes fail as a full disk does.
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path("cut/checkpoint.npz").stat().st_size // 2,) * 2)
        return main(["resume", "cut", "--no-progress"])

    finish(lambda: (signal_at(70, signal.SIGKILL), train("dqn", "cut")))
    code, message = finish(run)
    assert code == 1
    assert "no room left" in message
    assert "tianshou-ext resume cut" in message
    assert "Traceback" not in message
    assert_same_run(tx.resume("cut"), train("dqn", "whole"))


def test_a_damaged_checkpoint_falls_back_to_the_one_before():
    train("ppo", "whole")
    path = train("ppo", "cut").path / "checkpoint.npz"
    path.write_bytes(path.read_bytes()[:999])
    with pytest.warns(UserWarning, match="damaged.*Resuming from the checkpoint before"):
        assert_same_run(tx.resume("cut"), "whole")
    rewrite_header(path, version=FORMAT_VERSION + 1)
    with pytest.raises(tx.UsageError, match="Upgrade"):
        tx.resume("cut")
    for file in Path("cut").glob("checkpoint*.npz"):
        file.write_text("foreign")
    with pytest.raises(tx.UsageError, match="no other checkpoint"):
        tx.resume("cut")
    assert_identical(tx.load("cut").policy.state_dict(), tx.load("whole").policy.state_dict())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_leave_no_worker_and_a_second_process_is_kept_out(number):
    flags = "train ppo CartPole-v1 --steps 1e8 --out a --vector-env subprocess --num-envs 2"
    flags += " --collect-steps 64 --log-every 64 --no-compile"
    with child(lambda: main(flags.split())) as process:
        wait_for(lambda: Path("a/config.toml").exists() and len(tx.Run("a").metrics().get("step", ())) > 1)
        workers = psutil.Process(process.pid).children(recursive=True)
        with pytest.raises(tx.UsageError, match="Another process"):
            tx.resume("a")
        # A terminal signals the whole group. kill -9 hits the parent alone.
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        wait_for(lambda: not process.is_alive())
        assert len(workers) >= 2
        wait_for(lambda: not any(map(alive, workers)), 10)
    if number != signal.SIGKILL:
        assert process.exitcode == 128 + number
        assert "Continue with: tianshou-ext resume a" in Path("child.log").read_text()
    steps = int(tx.Run("a").metrics()["step"][-1]) + 200
    assert tx.resume("a", steps=steps, progress=False).metrics()["step"][-1] == steps


def test_an_env_that_ignores_its_seed_is_cut_and_says_so_once():
    run = quick_train("redq", "toy_envs:Unseeded")
    with pytest.warns(UserWarning, match=r"envs \[0, 1\] could not be replayed") as caught:
        tx.resume(run, steps=144)
    assert len(caught) == 1
    assert run.metrics()["step"][-1] == 144


def test_each_off_policy_learning_rate_anneals_from_its_own_start():
    def rates():
        with archive.read_archive(Path("a/checkpoint.npz"), "checkpoint") as content:
            return [content["algorithm"][f"{name}_optim.lr"].item() for name in ("policy", "critic")]

    quick_train("redq", "Pendulum-v1", out="a", steps=80, actor_lr=0.01, critic_lr=0.02, anneal_lr=True)
    assert rates() == pytest.approx([0.001, 0.002])  # The last collection began at step 72 of 80.
    tx.resume("a", 160)
    assert rates() == pytest.approx([0.0005, 0.001])


def test_an_annealed_run_that_is_extended_keeps_learning():
    run = tx.resume(train("ppo", "a"), steps=384)
    assert run.metrics()["train/lr"][-3] > 0
    assert "steps = 384" in (run.path / "config.toml").read_text()
    with pytest.raises(tx.UsageError, match="at step 384 already"):
        tx.resume(run, steps=100)


@pytest.mark.parametrize(
    ("fault", "vector_env", "words"),
    [
        ("obs", "inline", "obs of env 0 is nan at step 120"),
        ("reward", "subprocess", "reward of env 0 is inf at step 120"),
        ("raise", "inline", "toy_envs.py"),
        ("raise", "subprocess", "toy_envs.py"),
        ("exit", "subprocess", "died with exit code 7"),
    ],
)
def test_a_faulty_env_stops_the_run_and_spares_the_checkpoint(fault, vector_env, words):
    with pytest.raises((tx.TrainingError, ZeroDivisionError)) as caught:
        quick_train(
            "dqn",
            "toy_envs:Faulty",
            env_kwargs={"fault": fault},
            vector_env=vector_env,
            steps=200,
            out="a",
            checkpoint_every=50,
            eval_every=0,
        )
    assert words in "".join(traceback.format_exception(caught.value))
    assert tx.resume("a", steps=112).metrics()["step"][-1] == 112


def test_subprocess_envs_give_the_same_run():
    assert_same_run(train("maddpg", "a"), train("maddpg", "b", vector_env="subprocess"))


@pytest.mark.parametrize(("vector_env", "number"), [("inline", signal.SIGTERM), ("subprocess", signal.SIGKILL)])
def test_a_hung_env_cannot_hold_a_run_or_outlive_it(vector_env, number):
    with child(lambda: quick_train("ppo", Hangs, episode_length=3, num_envs=1, vector_env=vector_env)) as process:
        wait_for(Path("hung").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        for _ in range(2):
            os.kill(process.pid, number)
            time.sleep(0.4)
        wait_for(lambda: not process.is_alive() and not any(map(alive, family)), 20)
    assert process.exitcode == (143 if number == signal.SIGTERM else -9)
