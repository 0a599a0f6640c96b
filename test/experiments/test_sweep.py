import csv
import os
import shutil
import signal
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from awkward_envs import Graded
from helpers import assert_same_run, quick_train

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.envs.vector.local_ray import start_ray

SMALL = {
    "steps": 128,
    "num_envs": 2,
    "collect_steps": 32,
    "epochs": 1,
    "eval_every": 64,
    "eval_episodes": 1,
    "checkpoint_every": 32,
    "device": "cpu",
}


def test_a_failed_trial_stops_no_other_and_a_rerun_does_only_what_is_missing(capsys):
    Path("own_env.py").write_text(
        "import os, gymnasium\n"
        "def make(g):\n"
        "    assert g == 5 or os.path.exists('fixed'), 'too heavy'\n"
        "    return gymnasium.make('Pendulum-v1', g=g)\n"
    )
    command = [
        "sweep",
        "ppo",
        "own_env:make",
        "--seeds",
        "3",
        "--grid",
        "env-kwargs=g=5,g=9",
        "--out",
        "s",
        "--episodes",
        "2",
        "--workers",
        "2",
    ]
    command += [word for name, value in SMALL.items() for word in (f"--{name}", str(value))]
    with pytest.raises(SystemExit, match="1"):
        main(command)
    assert "too heavy" in capsys.readouterr().out
    (done,) = Path("s").glob("*/seed-3/checkpoint.npz")
    written = done.stat().st_mtime_ns
    Path("fixed").touch()
    assert main(command) == 0
    assert done.stat().st_mtime_ns == written
    rows = list(csv.DictReader(Path("s/results.csv").read_text().splitlines()))
    assert [row["seeds"] for row in rows] == ["1", "1"]
    assert float(rows[0]["iqm"]) == tx.evaluate(done.parent, episodes=2).mean
    assert Path("s/curves.png").exists()
    assert not list(Path("s").rglob("*.error.txt"))
    assert main([*command, "--gamma", "0.5"]) == 2
    assert "was run with gamma=0.975" in capsys.readouterr().err


def listening_addresses():
    family = {process.pid for process in [psutil.Process(), *psutil.Process().children(recursive=True)]}
    sockets = [s for s in psutil.net_connections("tcp") if s.pid in family and s.status == psutil.CONN_LISTEN]
    return {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets}


@pytest.fixture(scope="module")
def local_ray():
    ray = pytest.importorskip("ray")
    directory = tempfile.mkdtemp(prefix="ray")
    handler = signal.getsignal(signal.SIGTERM)
    start_ray("local", num_cpus=2, _temp_dir=directory, object_store_memory=10**8)
    try:
        assert listening_addresses() == {"127.0.0.1"}
        assert signal.getsignal(signal.SIGTERM) == handler
        yield
    finally:
        ray.shutdown()
        shutil.rmtree(directory, ignore_errors=True)


def test_a_ray_worker_killed_in_mid_run_resumes(local_ray, tmp_path):
    class Dying(gym.Wrapper):
        def step(self, action):
            if (tmp_path / "s/default/seed-1/checkpoint.npz").exists() and f"{os.getpid()}" in (
                owner := tmp_path / "pid"
            ).read_text():
                owner.write_text("killed")
                os.kill(os.getpid(), signal.SIGKILL)
            return self.env.step(action)

    def make():
        if np.random.get_state()[1][0] == 1 and not (tmp_path / "pid").exists():  # Seed 1's first attempt.
            (tmp_path / "pid").write_text(str(os.getpid()))
        return Dying(gym.make("Pendulum-v1"))

    result = tx.sweep("ppo", make, seeds=[0, 1], out="s", episodes=2, ray=True, **SMALL)
    assert (tmp_path / "pid").read_text() == "killed"
    assert not result.failures
    (row,) = result.rows
    assert row.low <= row.iqm <= row.high
    assert_same_run("s/default/seed-1", tx.train("ppo", make, seed=1, progress=False, **SMALL))


def test_envs_on_ray_give_the_same_run(local_ray):
    assert_same_run(*(quick_train("ppo", "Blackjack-v1", vector_env=kind) for kind in ("ray", "inline")))


def test_envs_on_ray_report_their_errors_and_keep_info_that_cannot_travel(local_ray):
    assert "train/info/share" in quick_train("ppo", Graded, vector_env="ray", num_envs=1, log_info=["share"]).metrics()
    with pytest.raises(tx.TrainingError, match="the user's own bug"):
        quick_train("ppo", "toy_envs:Faulty", vector_env="ray", num_envs=1)
