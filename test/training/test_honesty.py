"""A run never reports a wrong thing, and never ends in a bare traceback or a hang."""

import functools
import itertools
import os
import re
import signal
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import awkward_envs
import gymnasium as gym
import numpy as np
import psutil
import pytest
import tomli_w
import torch
from awkward_envs import (
    BIT,
    Doubled,
    Echo,
    Features,
    GlobalDice,
    Graded,
    Hangs,
    Ledger,
    Pair,
    Particular,
    variant,
)
from gymnasium import spaces
from helpers import (
    assert_identical,
    assert_same_run,
    quick_train,
)
from processes import alive, child, wait_for

import tianshou_ext as tx
from tianshou_ext.cli.__init__ import main
from tianshou_ext.engine import machine
from tianshou_ext.experiments import workers
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.references import reference_to
from tianshou_ext.spaces.observations import raw_paths
from tianshou_ext.store.archive import DamagedFile, read_archive, write_archive
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.policy_file import read_policy


def edit(run, **changes):
    file = run.path / "config.toml"
    file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | changes))
    return run


def saved(run):
    with read_archive(run.path / "checkpoint.npz", "checkpoint") as content:
        return content["algorithm"]


def test_code_is_told_apart_by_what_it_does():
    def scaled(factor, table=None):
        return lambda: Doubled(Echo(), (factor,)) if table is None else table

    names = [scaled(1), scaled(2), scaled(1, {"a": np.ones(9999)}), scaled(1, {"a": np.eye(1, 9999, 5000)[0] + 1})]
    names += [lambda: Echo(), lambda: Graded(), functools.partial(Particular, a=1), variant(bonus=1), variant(bonus=2)]
    names += [variant(_cost=1), variant(_cost=2)]
    assert len(set(map(reference_to, names))) == len(names)
    assert reference_to(scaled(2)) == reference_to(names[1])
    assert reference_to(Echo) == "awkward_envs:Echo"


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


@pytest.mark.parametrize(("env", "options"), [(Echo, {}), (GlobalDice, {}), (Echo, {"encoder": Features})])
def test_runs_in_parallel_threads_equal_runs_alone(env, options):
    def train(out, seed):
        return quick_train("dqn", env, out=f"{out}-{seed}", seed=seed, **options)

    before, interval = np.random.get_state()[1].tolist(), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(functools.partial(train, "thread"), range(3)))
    sys.setswitchinterval(interval)
    assert np.random.get_state()[1].tolist() == before
    for seed, run in enumerate(together):
        assert_identical(saved(run), saved(train("alone", seed)))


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


def test_any_flipped_bit_in_a_checkpoints_directory_is_harmless_or_found():
    path, content = Path("c.npz"), {"rows": iter([np.arange(3), np.ones(2)]), "extra": None}
    write_archive(path, "checkpoint", content)
    data, found = path.read_bytes(), 0
    for place, bit in itertools.product(range(data.index(b"PK\x01\x02"), len(data)), (1, 8, 64)):
        path.write_bytes(data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :])
        try:
            with read_archive(path, "checkpoint") as content:
                assert [rows.tolist() for rows in content["rows"]] == [[0, 1, 2], [1, 1]]
        except DamagedFile:
            found += 1
    assert found > 100


def test_an_empty_versions_file_does_no_harm():
    run = quick_train("ppo", Echo, steps=32)
    (run.path / "versions.json").write_text("")
    assert tx.resume(run, steps=64).metrics()["step"][-1] == 64


@pytest.mark.parametrize(
    ("algorithm", "settings", "words"),
    [
        ("ppo", {"hidden_sizes": [10**6] * 2}, "networks.*hidden_sizes"),
        ("dqn", {"hidden_sizes": [10**12] * 2}, "too large"),
        ("rnn-sac", {"rnn_size": 10**6}, "rnn_size"),
        ("dqn", {"batch_size": 10**9}, "batch_size"),
        ("dqn", {"buffer_size": 10**12}, "Lower buffer_size"),
        ("recurrent-ppo", {"sequence_length": 10**6}, "sequence_length must be"),
        ("ppo", {"num_envs": 10**5}, "limit is 10,000"),
        ("maddpg", {"buffer_size": 10**12}, "mappo"),
    ],
)
def test_sizes_that_cannot_fit_are_refused_before_memory_is_taken(algorithm, settings, words):
    before = psutil.Process().memory_info().rss
    with pytest.raises(tx.UsageError, match=words):
        quick_train(algorithm, Pair if algorithm == "maddpg" else Echo, **settings)
    assert psutil.Process().memory_info().rss - before < 3e8


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 100"},
        {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "1000"}
        | {"memory/memory.usage_in_bytes": "700", "memory/memory.stat": "cache 9\ntotal_inactive_file 100"},
    ],
)
def test_a_containers_limits(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert (machine.usable_cores(), machine.available_memory()) == (1, 400)


def test_an_inline_envs_exception_says_where_the_run_stopped(capsys):
    for step, where in [(5, "before it began"), (600, "at env step 600.*tianshou-ext resume a")]:
        assert main(["train", "dqn", "toy_envs:Faulty", "--env-kwargs", f"at={step}", "--out", "a"]) == 1
        said = capsys.readouterr().err
        assert re.search(rf"toy_envs.py.*own bug.*stopped {where}", said, re.DOTALL)
        assert "Traceback" not in said


@pytest.mark.parametrize("command", ["plot", "record", "export"])
def test_a_place_that_cannot_be_written_is_one_message(command, capsys):
    run, name = quick_train("ppo", "CartPole-v1", steps=32), {"plot": "a.png", "record": "a.gif", "export": "a.onnx"}
    assert main([command, str(run.path), "--out", str(run.path / "final.npz" / name[command])]) == 2
    assert re.fullmatch(r"error: Cannot write .*\n", capsys.readouterr().err)


def test_sweep_workers_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    trial = workers.Trial(Plan.resolve("ppo", "CartPole-v1"), 1)
    assert [workers._least_busy_gpu(trial, busy) for busy in ([], ["4"], ["4", "7"], ["7"])] == ["4", "7", "4", "4"]
    assert not workers._least_busy_gpu(workers.Trial(trial.plan.with_run(device="cpu"), 1), [])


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


def test_a_borrowed_env_is_not_rewound_again_and_again():
    class Shown(Ledger):
        def show(self):
            return np.float32([self.record])

    Ledger.visited.clear()
    with pytest.warns(UserWarning, match="without seeding it"):
        quick_train("dqn", Shown, steps=192, eval_envs=0, eval_every=16)
    assert max(Ledger.visited) > 25


def test_a_sweep_tells_demonstrations_and_callbacks_apart():
    def label(**settings):
        return Plan.resolve("dqn", "CartPole-v1", settings).stored()

    assert label(demonstrations=[{"rewards": np.ones(3)}]) != label(demonstrations=[{"rewards": np.zeros(3)}])
    assert label(callbacks=[lambda at: at.stop()]) != label(callbacks=[lambda at: None])
