"""A program written against a release keeps working. Additions pass; a removal or a rename fails."""

import json
import os
import signal

import pytest
import surface
from freeze import FORMATS
from helpers import quick_train
from processes import finish
from toy_envs import Counter

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.store.config_file import read_config

RELEASES = {file.parent.name: json.loads(file.read_text()) for file in sorted(FORMATS.glob("*/surface.json"))}
each_algorithm = pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version, released in RELEASES.items() for name in released["algorithms"]]
)


def test_every_name_keeps_its_parameters():
    today = surface.signatures()
    for released in RELEASES.values():
        for name, parameters in released["signatures"].items():
            kept = {key: about for key, about in parameters.items() if key != "compile"}  # Its default is auto now.
            assert {key: today[name].get(key) for key in kept} == kept, name
            added = today[name].keys() - parameters.keys()
            assert not [key for key in added if today[name][key][2] == "required"], name


def test_every_command_keeps_its_flags():
    today = surface.commands()
    for released in RELEASES.values():
        for command, flags in released["commands"].items():
            assert set(flags) <= set(today[command]), command


@each_algorithm
def test_every_setting_keeps_its_place_its_default_and_its_presets(version, name):
    released, algorithm = RELEASES[version]["algorithms"][name], surface.ALGORITHMS[name]
    assert set(released["constructor"]) <= algorithm.Learning.hints().keys()
    assert set(released["from_spaces"]) <= algorithm.Config.hints().keys()
    for env, preset in {"no preset": {}, **released["presets"]}.items():
        today = surface.classic_values(name, env)
        assert {key: today[key] for key in released["defaults"]} == released["defaults"] | preset, env


@each_algorithm
def test_metrics_keep_their_columns(version, name):
    old = tx.Run(FORMATS / version / name)
    config = read_config(old.path / "config.toml")
    today = quick_train(name, config["env"], env_kwargs=config["env_kwargs"], steps=48)
    assert list(today.metrics())[: len(old.metrics())] == list(old.metrics())


def test_results_and_errors_keep_their_attributes():
    run = quick_train("ppo", "CartPole-v1", steps=32)
    result = tx.evaluate(run.path, episodes=2)
    assert (result.mean, result.std) == (result.returns.mean(), result.returns.std())
    assert (result.lengths.tolist(), result.agent_returns) == (result.returns.tolist(), {})
    assert issubclass(tx.UsageError, ValueError)
    assert issubclass(tx.TrainingError, RuntimeError)


def test_exit_codes():
    def interrupted(number):
        def step(self, action):
            os.kill(os.getpid(), number)
            return original(self, action)

        original, Counter.step = Counter.step, step
        return main(["train", "ppo", "toy_envs:Counter"])

    assert main(["--version"]) == main(["train", "ppo", "CartPole-v1", "--steps", "16"]) == 0
    assert main(["train", "dqn", "toy_envs:Faulty", "--env-kwargs", "fault=obs"]) == 1
    assert main(["train", "ppo", "CartPole-v1", "--steps", "0"]) == 2
    assert finish(lambda: interrupted(signal.SIGINT))[0] == 130
    assert finish(lambda: interrupted(signal.SIGTERM))[0] == 143
