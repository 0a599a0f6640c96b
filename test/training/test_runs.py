"""`train`, its folder, its settings and its presets."""

import functools
import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from awkward_envs import (
    BIT,
    Echo,
    Features,
    GlobalDice,
    Ledger,
)
from helpers import (
    assert_identical,
    quick_train,
    solve,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Aim, Unruly

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.store.archive import read_archive
from tianshou_ext.store.plans import load_plan, saved_plan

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


def saved(run):
    with read_archive(run.path / "checkpoint.npz", "checkpoint") as content:
        return content["algorithm"]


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


def test_an_inline_envs_exception_says_where_the_run_stopped(capsys):
    for step, where in [(5, "before it began"), (600, "at env step 600.*tianshou-ext resume a")]:
        assert main(["train", "dqn", "toy_envs:Faulty", "--env-kwargs", f"at={step}", "--out", "a"]) == 1
        said = capsys.readouterr().err
        assert re.search(rf"toy_envs.py.*own bug.*stopped {where}", said, re.DOTALL)
        assert "Traceback" not in said


def test_a_borrowed_env_is_not_rewound_again_and_again():
    class Shown(Ledger):
        def show(self):
            return np.float32([self.record])

    Ledger.visited.clear()
    with pytest.warns(UserWarning, match="without seeding it"):
        quick_train("dqn", Shown, steps=192, eval_envs=0, eval_every=16)
    assert max(Ledger.visited) > 25


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_run_started_from_a_solved_one_is_solved_at_once(algorithm):
    def shifted():
        return gym.wrappers.TransformObservation(Echo(), lambda obs: obs + 900, BIT)

    source = solve(algorithm, shifted)
    run = tx.train(algorithm, shifted, start_from=source, lr=1e-9, steps=64, eval_every=8, seed=1, progress=False)
    assert set(run.metrics()["eval/score"]) == {3}
    values = []
    for folder in (source, run):
        kind, config = tx.DQN if algorithm == "dqn" else tx.PPO, saved_plan(folder, shifted).config
        learner, seen = kind.from_spaces(BIT, Echo.action_space, **config.to_dict()), torch.tensor([[-1.0], [1.0]])
        tx.load_checkpoint(folder.path / "checkpoint.npz", learner)
        output = (learner.policy.model if algorithm == "dqn" else learner.critic)(seen).detach().numpy()
        values.append(learner.reward_pipeline.popart.shift + learner.reward_pipeline.popart.scale * output)
    assert values[1] == pytest.approx(values[0], abs=1e-4), "the critic means the same, though its centre may move"
    with pytest.raises(tx.UsageError, match="another observation space"):
        tx.train(algorithm, Aim, start_from=source)
    with pytest.raises(tx.UsageError, match="start_from has hidden_sizes=16"):
        tx.train(algorithm, shifted, start_from=source, hidden_sizes=[4])
