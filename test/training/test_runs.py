"""`train`, its folder, its settings and its presets."""

import json
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_identical, quick_train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Unruly

import tianshou_ext as tx
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.store.archive import read_archive
from tianshou_ext.store.plans import load_plan

CLASSIC = {"recipe": "classic"}


def checkpoint(run):
    with read_archive(run.path / "checkpoint.npz", "checkpoint") as content:
        return content


def test_the_run_folder():
    run = quick_train("dqn", "CartPole-v1", eval_max_steps=500)
    metrics, events = run.metrics(), EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert run.path == Path("runs/dqn-CartPole-v1-1")
    assert json.loads((run.path / "versions.json").read_text())["tianshou_ext"] == tx.__version__
    evaluated = ~np.isnan(metrics["eval/return"])
    assert metrics["step"][evaluated].tolist() == [48, 96]
    assert [event.value for event in events.Scalars("eval/return")] == metrics["eval/return"][evaluated].tolist()
    with read_archive(run.path / "best.npz", "policy") as best:
        assert best["score"] == np.nanmax(metrics["eval/score"])


def test_a_run_is_never_overwritten():
    first, second = (quick_train("ppo", "CartPole-v1") for _ in range(2))
    assert first.path != second.path
    before = {file: file.read_bytes() for file in first.path.glob("*.*")}
    with pytest.raises(tx.UsageError, match="tianshou-ext resume"):
        quick_train("ppo", "CartPole-v1", out=first.path)
    assert before == {file: file.read_bytes() for file in first.path.glob("*.*")}


def test_a_runs_config_repeats_it():
    first = quick_train(
        "ppo",
        "Pendulum-v1",
        seed=4,
        max_grad_norm=None,
        lr_schedule=[(0, 0.1), (50, 0.01)],
        env_kwargs={"g": 3, "render_mode": None},
    )
    assert_identical(
        checkpoint(first)["algorithm"], checkpoint(tx.train(config=first.path / "config.toml"))["algorithm"]
    )


def test_evaluation_does_not_disturb_training():
    states = [
        checkpoint(quick_train("redq", "Pendulum-v1", eval_every=every, normalize_obs=True))["algorithm"]
        for every in (0, 16)
    ]
    for state in states:
        del state["policy._extra_state"]["eval_rng"]
    assert_identical(*states)


@pytest.mark.parametrize(("ratio", "expected"), [(0.03, 2), (1 / 3, 23), (2.5, 175)])
def test_steps_and_update_ratios_are_exact(ratio, expected):
    content = checkpoint(quick_train("dqn", "CartPole-v1", steps=102, updates_per_step=ratio))
    assert content["counters"]["collect_step"] == 102
    assert content["algorithm"]["_extra_state"]["progress"]["updates"] == expected


def test_the_process_is_left_as_it_was():
    def state():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            1e-320 * 2,
        )

    before = state()
    quick_train("ppo", "CartPole-v1", threads=2, steps=32)
    assert state() == before


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
@pytest.mark.parametrize(
    "env",
    [
        "Blackjack-v1",
        "FrozenLake-v1",
        "Taxi-v4",
        "CliffWalking-v1",
        "popgym:popgym-RepeatPreviousEasy-v0",
        "MinAtar/Breakout-v1",
        Unruly,
    ],
)
def test_envs_train_with_no_wrapper(algorithm, env):
    agent, made = tx.load(quick_train(algorithm, env)), tx.make_env(env)
    obs, info = made.reset(seed=0)
    assert made.action_space.contains(agent.act(obs, info=info))


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_atari_stores_each_frame_once(algorithm):
    run = quick_train(algorithm, "ALE/Pong-v5", num_envs=1, eval_every=0)
    assert len(checkpoint(run)["buffer"]["frames"]["numbers"]) <= 97
    assert tx.resume(run, steps=128).metrics()["step"][-1] == 128


def test_precedence_is_defaults_preset_file_keywords(tmp_path):
    (tmp_path / "c.toml").write_text("gamma = 0.5\nepochs = 3\n[env_kwargs]\na = 1\nb = 2")
    plan = load_plan("ppo", "Pendulum-v1", {"epochs": 4, "env_kwargs": "b=3"}, "c.toml")
    assert (plan.config.eps_clip, plan.config.normalize_obs, plan.config.gamma, plan.run.epochs) == (0.2, True, 0.5, 4)
    assert plan.run.env_kwargs == {"a": 1, "b": 3}


TEXT = '# Größe\nsteps = 1e6\nhidden-sizes = [32, 16.0]\nlr = "3e-4"\nmax_grad_norm = "None"\n'


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
    ],
)
def test_config_files_as_people_save_them(data, tmp_path):
    (tmp_path / "c.toml").write_bytes(data)
    plan = load_plan("ppo", "CartPole-v1", {}, "c.toml")
    assert (plan.run.steps, plan.config.hidden_sizes, plan.config.lr, plan.config.max_grad_norm) == (
        10**6,
        (32, 16),
        3e-4,
        None,
    )


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_config_file_in_another_encoding_is_refused(encoding, tmp_path):
    (tmp_path / "c.toml").write_bytes(TEXT.encode(encoding))
    with pytest.raises(tx.UsageError, match="Save it as UTF-8"):
        load_plan("ppo", "CartPole-v1", {}, "c.toml")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("steps = 1,000", "line 1"),
        ("n-step = 1\nn_step = 2", "twice"),
        ("[run]\nsteps = 1", "top level"),
        ("algorithm = 'ppo'", "is for ppo"),
        ("steps = 1.5", "whole number"),
    ],
)
def test_bad_config_files(text, words, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(tx.UsageError, match=words):
        load_plan("dqn", "CartPole-v1", {}, "c.toml")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_preset_is_valid_and_no_setting_has_two_owners(algorithm):
    entry = ALGORITHMS[algorithm]
    assert not entry.run.hints().keys() & entry.algorithm.Config.hints().keys()
    presets = entry.presets()["classic"]
    assert presets
    for patterns in presets:
        for pattern in patterns.split("|"):
            assert load_plan(algorithm, pattern, CLASSIC).values() != load_plan(algorithm, "other", CLASSIC).values()
            load_plan(algorithm, pattern, {})


def test_an_env_from_a_local_function_must_be_given_again():
    run = quick_train("ppo", lambda: gym.make("CartPole-v1"))
    with pytest.raises(tx.UsageError, match="Give it again"):
        tx.resume(run)
    with pytest.raises(tx.UsageError, match="was trained on"):
        tx.resume(run, env="Acrobot-v1")
    assert tx.resume(run, steps=128, env="CartPole-v1").metrics()["step"][-1] == 128


def test_loading_needs_neither_the_env_nor_the_checkpoint(tmp_path):
    run = quick_train("ppo", "CartPole-v1", eval_every=0)
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    (run.path / "config.toml").write_text('algorithm = "ppo"\nenv = "trap:make"')
    (run.path / "checkpoint.npz").unlink()
    agent = tx.load(run.path)
    assert agent.act([0, 0, 0, 0]) in (0, 1)
    assert {agent.act([0, 0, 0, 0], deterministic=False) for _ in range(40)} == {0, 1}
    with pytest.raises(tx.UsageError, match=r"has shape \(3,\)"):
        agent.act([0, 0, 0])
    with pytest.raises(tx.UsageError, match="not been evaluated"):
        tx.load(run.path, best=True)
