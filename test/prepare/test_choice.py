"""What "auto" settles before a run. The env's cost is given, or far from any threshold, so no test depends on speed."""

import functools
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pairs
import pytest
from helpers import quick_train
from sparse_envs import Seek

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.probing import probed
from tianshou_ext.prepare.random_play import RandomPlay
from tianshou_ext.prepare.speed import with_compiling_settled, with_workers_settled
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.plans import load_plan, saved_plan

USUAL = {name: values[0] for name, values in pairs.FEATURES.items()}


def task(**features):
    return functools.partial(pairs.make, USUAL | features)


@pytest.fixture
def costing(monkeypatch):
    def use(seconds, cores=2):
        monkeypatch.setattr(RandomPlay, "step_seconds", seconds)
        for module in ("speed", "choice"):
            monkeypatch.setattr(f"tianshou_ext.prepare.{module}.usable_cores", lambda: cores)

    return use


@pytest.mark.parametrize(
    ("env", "seconds", "settings", "expected"),
    [
        (task(), 1e-5, {}, "ppo"),
        (task(), 1e-5, {"steps": 5000}, "dqn"),
        (task(), 1e-5, {"max_seconds": 120}, "ppo"),
        (task(), 0.05, {"max_seconds": 120}, "dqn"),
        (task(), 0.05, {"max_seconds": 36_000}, "ppo"),
        (task(), 0.05, {"steps": 10**6}, "dqn"),
        (task(actions="box"), 1e-5, {"steps": 10**6}, "ppo"),
        (task(actions="box"), 1e-5, {"steps": 60_000}, "redq"),
        (task(actions="box"), 1e-5, {"max_seconds": 20}, "ppo"),
        (task(actions="dict"), 1e-5, {"steps": 5000}, "dqn"),
        (task(algorithm="mappo"), 1e-5, {"steps": 10**6}, "mappo"),
        (task(algorithm="mappo"), 1e-5, {"steps": 10**5}, "maddpg"),
        (task(algorithm="mappo"), 1e-5, {"opponents": "random"}, "ppo"),
        (task(players="self-play"), 1e-5, {}, "ppo"),
        (task(vector="native"), 1e-5, {}, "ppo"),
        (Seek, 1e-5, {"steps": 10**7}, "dqn"),
        (task(), 1e-5, {"buffer_size": 1000}, "dqn"),
        (task(), 1e-5, {"steps": 5000, "epochs": 2}, "ppo"),
        (task(), 1e-5, {"rnn_size": 8}, "recurrent-ppo"),
    ],
)
def test_the_algorithm_follows_from_the_env_its_cost_and_the_budget(costing, env, seconds, settings, expected):
    costing(seconds)
    plan = load_plan("auto", env, settings)
    assert plan.algorithm == expected
    assert [line.startswith(f"Auto took {expected}, as ") for line in plan.remarks] == [True]
    assert ("steps" in plan.open) == ("max_seconds" in settings)


def test_actions_that_only_ppo_takes_get_ppo():
    def make():
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformAction(env, lambda act: int(act[0] > 0), gym.spaces.Box(-np.inf, np.inf, (1,)))

    assert load_plan("auto", make, {"steps": 100}).algorithm == "ppo"


def test_the_folder_records_the_real_algorithm_and_a_run_from_it_takes_that_one(capsys):
    assert (
        main(["train", "auto", "CartPole-v1", "--steps", "64", "--epochs", "1", "--compile", "auto", "--out", "a"]) == 0
    )
    saved = read_config(tx.Run("a").path / "config.toml")
    assert (saved["algorithm"], saved["compile"], saved["vector_env"]) == ("ppo", True, "inline")
    assert "Auto took ppo, as it has the settings that you gave." in capsys.readouterr().err
    assert load_plan("auto", "CartPole-v1", {"steps": 64, "start_from": "a"}).algorithm == "ppo"
    assert load_plan("auto", None, {}, "a/config.toml").algorithm == "ppo"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tx.train("ppo", "CartPole-v1", steps="auto"), "max_seconds"),
        (lambda: tx.train("auto", "CartPole-v1", steps="auto"), "max_seconds"),
        (lambda: tx.train("auto", "CartPole-v1", epochs=2, buffer_size=9), "No algorithm has both"),
        (lambda: tx.train("auto", "CartPole-v1", ensemble_size=2), "no setting 'ensemble_size'"),
        (lambda: tx.train("auto", "CartPole-v1", learning_rate=1), "Did you mean 'lr'"),
        (lambda: tx.train("aut", "CartPole-v1"), "auto"),
        (lambda: tx.sweep("auto", "CartPole-v1", max_seconds=9), "steps as a number"),
        (lambda: tx.sweep("auto", "CartPole-v1", candidates=2), "leave out candidates"),
        (lambda: tx.train("ppo", "CartPole-v1", candidates=2), "not under ppo"),
        (lambda: tx.train("ppo", "CartPole-v1", ray=True), "vector_env"),
        (lambda: tx.train("auto", "CartPole-v1", candidates=2, eval_envs=0), "no race, as eval_envs=0"),
        (lambda: tx.sweep("ppo", "CartPole-v1", steps="auto", max_seconds=9), "steps as a number"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(tx.UsageError, match=words):
        call()


@pytest.mark.parametrize(
    ("algorithm", "settings", "expected"),
    [
        ("ppo", {"steps": 50_000}, "taped"),
        ("ppo", {"steps": 2 * 10**6}, "built"),
        ("ppo", {"steps": 2 * 10**6, "compile": False}, "eager"),
        ("ppo", {"steps": 2 * 10**6, "recipe": "classic"}, "eager"),
        ("ppo", {"steps": 2 * 10**6, "recipe": "classic", "compile": "auto"}, "built"),
        ("ppo", {"steps": 2 * 10**6, "encoder": pairs.Encoder}, "eager"),
        ("recurrent-ppo", {"steps": 10**8, "sequence_length": 25}, "taped"),
        ("redq", {"steps": 3000}, "taped"),
        ("redq", {"steps": 100_000}, "built"),
    ],
)
def test_compiling_follows_from_the_settings_alone(monkeypatch, algorithm, settings, expected):
    monkeypatch.setattr("tianshou_ext.prepare.speed.has_compiler", lambda: True)
    plan = with_compiling_settled(Plan.resolve(algorithm, "an env", settings | {"device": "cpu"}))
    assert (plan.open, plan.remarks) == (set(), ())
    assert (plan.run.compile, plan.run.builds) == (expected != "eager", expected == "built")
    assert (0 < (plan.run.record.compile_after or 0) <= plan.run.steps / 2) == (expected == "built")


def test_with_no_compiler_it_says_so_in_one_line_and_does_not_warn(monkeypatch, capsys, recwarn):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("tianshou_ext.prepare.speed._REPAID_AFTER", 1)
    run = quick_train("ppo", "CartPole-v1", progress=True)
    assert capsys.readouterr().err.count("No C++ compiler") == 1
    assert not saved_plan(run, None).run.builds
    assert not [warning for warning in recwarn if "compile" in str(warning.message)]


def with_effect(effect):
    """A function that makes an env which calls `effect` at every step."""
    return lambda: gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: (effect(), reward)[1])


def counting_copies(made):
    return lambda: made.append(1) or gym.make("CartPole-v1")


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (with_effect(lambda: np.random.random()), {}, "global random generator"),
        (with_effect(functools.partial(list.append, [], 1)), {}, "shares with your script"),
        (counting_copies([]), {}, "shares with your script"),
        (with_effect(threading.Lock().locked), {}, "cannot be pickled"),
        (with_effect(int), {"callbacks": [print]}, "callbacks"),
    ],
)
def test_a_slow_env_stays_inline_where_moving_it_could_change_the_run(monkeypatch, env, settings, words):
    monkeypatch.setattr(RandomPlay, "step_seconds", 0.01)
    monkeypatch.setattr("tianshou_ext.prepare.speed.usable_cores", lambda: 2)
    plan = with_workers_settled(probed(Plan.resolve("ppo", env, settings | {"vector_env": "auto"})))
    assert plan.run.vector_env == "inline"
    assert words in plan.remarks[0]


@pytest.mark.parametrize(
    ("seconds", "cores", "steps", "expected"),
    [
        (0.01, 4, 9000, ("subprocess", 4)),
        (0.01, 1, 9000, ("inline", 1)),
        (0.01, 4, 90, ("inline", 1)),
        (1e-5, 4, 9000, ("inline", 1)),
    ],
)
def test_a_slow_env_gets_a_subprocess_for_each_core(costing, seconds, cores, steps, expected):
    costing(seconds, cores)
    run = with_workers_settled(load_plan("auto", with_effect(int), {"steps": steps})).run
    assert (run.vector_env, run.num_envs) == expected


def test_a_named_algorithm_keeps_a_slow_env_inline_and_gives_a_hint(monkeypatch, capsys):
    monkeypatch.setattr("tianshou_ext.training.loop._HINT_SECONDS", 0.01)
    monkeypatch.setattr("tianshou_ext.training.periodic.messages.usable_cores", lambda: 2)
    run = quick_train("ppo", with_effect(functools.partial(time.sleep, 0.002)), progress=True)
    assert read_config(run.path / "config.toml")["vector_env"] == "inline"
    assert capsys.readouterr().err.count("With vector_env=auto, its copies could use 2 cores.") == 1


@pytest.mark.filterwarnings("ignore:compile is on")
def test_nothing_waits_for_a_build_before_compile_after(monkeypatch):
    def built(step, state, examples):
        asked.append(rows[-1])
        raise RuntimeError("not needed")

    asked, rows = [], [0]
    monkeypatch.setattr("tianshou_ext.engine.steps.compiled", built)
    Path("c.toml").write_text("compile = true\n[record]\ncompile_after = 64")
    monkeypatch.setattr("tianshou_ext.engine.steps.has_compiler", lambda: True)
    quick_train("ppo", "CartPole-v1", config="c.toml", callbacks=[lambda at: rows.append(at.step)])
    assert asked == [64, 64]


def test_a_simulators_steps_are_scarce_only_if_the_user_counts_them():
    few = {"env_kwargs": {"num_envs": 32}}
    assert load_plan("auto", tx.Hover, few).algorithm == "ppo"
    assert load_plan("auto", tx.Hover, few | {"steps": 32 * 1600}).algorithm == "redq"
