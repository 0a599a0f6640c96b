"""What an env finds in a worker process."""

import os
import subprocess

import awkward_envs
import gymnasium as gym
import numpy as np
import psutil
from awkward_envs import (
    Doubled,
    Echo,
    GlobalDice,
    Graded,
    variant,
)
from helpers import (
    assert_same_run,
    quick_train,
)

from tianshou_ext.settings.references import reference_to
from tianshou_ext.store.archive import read_archive


def test_workers_seed_their_global_generators_apart():
    runs = [quick_train("dqn", GlobalDice, vector_env="subprocess") for _ in range(2)]
    assert_same_run(*runs)
    with read_archive(runs[0].path / "checkpoint.npz", "checkpoint") as content:
        assert len(np.unique(content["collector"]["obs"])) == 2


def test_workers_start_clean_and_know_the_scripts_envs(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", variant(pid=property(lambda _: os.getppid())))
    )
    parents = []
    quick_train(
        "ppo", "Own-v0", vector_env="subprocess", callbacks=[lambda at: parents.extend(at.envs.get_env_attr("pid"))]
    )
    assert parents
    assert os.getpid() not in parents


def test_workers_and_fingerprints_follow_what_a_script_set_in_a_module(monkeypatch):
    def make():
        return Doubled(Echo(), (awkward_envs.KEYWORDS["env"],))

    before = reference_to(make)
    monkeypatch.setattr(awkward_envs, "KEYWORDS", {"env": 2})
    assert reference_to(make) != before
    monkeypatch.setattr(Graded, "bonus", 10.0)
    assert (quick_train("ppo", "awkward_envs:Graded", vector_env="subprocess").metrics()["train/return"] >= 30).all()


def test_a_worker_knows_a_replaced_id_and_can_end_its_simulator(monkeypatch):
    def simulated():
        env, simulator = gym.make("Pendulum-v1"), subprocess.Popen(["sleep", "30"])
        simulator.terminate()
        assert psutil.Process(simulator.pid).wait(10) is not None
        return env

    spec = gym.envs.registration.EnvSpec("Pendulum-v1", gym.spec("Pendulum-v1").entry_point, max_episode_steps=7)
    monkeypatch.setitem(gym.registry, "Pendulum-v1", spec)
    run = quick_train("ppo", simulated, vector_env="subprocess", num_envs=1, eval_every=0)
    assert np.nanmax(run.metrics()["train/length"]) == 7
