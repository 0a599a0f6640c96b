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
import torch
from awkward_envs import (
    BIT,
    Doubled,
    Features,
    Graded,
    Pair,
    variant,
)
from gymnasium import spaces
from helpers import (
    assert_same_run,
    quick_train,
)

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.envs.vector.local_ray import start_ray
from tianshou_ext.experiments import workers
from tianshou_ext.plan.plan import Plan
from tianshou_ext.spaces.observations import raw_paths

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


@pytest.mark.slow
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


def test_unnamed_envs_are_not_mixed_up_in_sweeps_or_plots(monkeypatch):
    monkeypatch.setattr("tianshou_ext.experiments.sweep.run_locally", lambda trials, _: [t.run() or t for t in trials])
    options = {"seeds": [0], "steps": 16, "episodes": 1, "progress": False}
    makers = [
        lambda bonus=bonus: variant(step=lambda self, _: (self.show(), bonus, True, False, {}))() for bonus in (1, 5)
    ]
    sweeps = [tx.sweep("ppo", make, **options) for make in makers]
    assert [sweep.rows[0].scores for sweep in sweeps] == [{0: 1}, {0: 5}]
    with pytest.raises(tx.UsageError, match="not the same"):
        tx.sweep("ppo", makers[1], out=sweeps[0].path, **options)
    assert tx.plot("runs", "both.svg").read_text().count("<!-- &lt;lambda") == 2


def test_names_stay_apart_and_stay_text(monkeypatch):
    names = ["кот", "пёс", "x-5", "x", "x!", "X", "$a_$\nb"]
    run = quick_train("mappo", lambda: Pair(names=names), steps=32)
    assert "eval/$a_$\nb/return" in run.metrics()
    assert tx.plot(run, metric="eval/$a_$\nb/return").exists()
    monkeypatch.setattr("tianshou_ext.inference.export._write", lambda *_: None)
    assert len({file.name.casefold() for file in tx.export(run)}) == len(names)
    space = spaces.Dict({"a.b": BIT, "a": spaces.Dict(b=BIT, c=BIT)})
    assert sorted(raw_paths(space, "obs")) == ["obs.a.c", "obs['a']['b']", "obs['a.b']"]


def test_a_grid_value_is_no_formula_and_shares_no_folder(monkeypatch):
    monkeypatch.setattr("tianshou_ext.experiments.sweep.run_locally", lambda trials, _: [t.run() or t for t in trials])
    make, grid = lambda: Pair(names=["=1 x", "=1_x"]), {"score": ["=1 x", "=1_x"]}
    result = tx.sweep("mappo", make, seeds=[0], steps=8, episodes=1, grid=grid, progress=False)
    assert [line[:5] for line in (result.path / "results.csv").read_text().splitlines()[1:]] == ["'=1 x", "'=1_x"]


def test_sweep_workers_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    trial = workers.Trial(Plan.resolve("ppo", "CartPole-v1"), 1)
    assert [workers._least_busy_gpu(trial, busy) for busy in ([], ["4"], ["4", "7"], ["7"])] == ["4", "7", "4", "4"]
    assert not workers._least_busy_gpu(workers.Trial(trial.plan.with_run(device="cpu"), 1), [])


def test_a_sweep_tells_demonstrations_and_callbacks_apart():
    def label(**settings):
        return Plan.resolve("dqn", "CartPole-v1", settings).stored()

    assert label(demonstrations=[{"rewards": np.ones(3)}]) != label(demonstrations=[{"rewards": np.zeros(3)}])
    assert label(callbacks=[lambda at: at.stop()]) != label(callbacks=[lambda at: None])


def test_the_users_code_reaches_a_sweeps_workers():
    options = {"encoder": lambda space: Features(space), "wrappers": [lambda env: Doubled(env)], "score": "info/share"}
    result = tx.sweep("ppo", Graded, seeds=[0], episodes=5, callbacks=[lambda at: at.stop()], progress=False, **options)
    assert not result.failures
    assert 0 <= result.rows[0].scores[0] <= 1
    assert "a callback" in tx.Run(result.path / "default/seed-0").stop_reason
