"""Run folders and checkpoints of every released format still open whole. formats/ is never rewritten."""

import json
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
from freeze import FORMATS, STEPS, SWEEP, episode_actions, plain_buffer, plain_case
from gymnasium import spaces
from helpers import assert_identical, case, collect, snapshot, update, weights
from onnx_model import OnnxModel
from tianshou.algorithm.optim import AdamOptimizerFactory, RMSpropOptimizerFactory
from torch import nn
from toy_envs import Counter

import tianshou_ext as tx
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.store import migrations
from tianshou_ext.store.archive import read_archive
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.plans import saved_plan

RUNS = sorted(path.parent for path in FORMATS.glob("*/*/config.toml"))
CHECKPOINTS = sorted(FORMATS.glob("*/plain/*.npz"))
each_run = pytest.mark.parametrize("old", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")


def env_of(folder):
    config = read_config(folder / "config.toml")
    return tx.make_env(config["env"], **config["env_kwargs"])


def saved_state(folder):
    def whole(value):
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items()}
        if isinstance(value, Iterator | list | tuple):
            return dict(enumerate(map(whole, value)))
        return value

    with read_archive(folder / "checkpoint.npz", "checkpoint") as content:
        return whole({key: content[key] for key in ("algorithm", "buffer", "counters")})


@each_run
def test_an_old_run_acts_as_it_did_and_resumes(old):
    folder = shutil.copytree(old, Path("run"))
    file, steps = (old / "episode.json", 5) if (old / "episode.json").exists() else (old / "actions.json", 1)
    assert episode_actions(folder, env_of(old), steps) == pytest.approx(json.loads(file.read_text()), abs=1e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be replayed")
        tx.resume(folder)  # It is at its end, so this only loads and saves.
    assert_identical(saved_state(old), saved_state(folder))
    before = tx.Run(old).metrics()
    after = tx.resume(folder, steps=before["step"][-1] + STEPS).metrics()
    assert_identical(before, {name: after[name][: len(before["step"])] for name in before})
    assert after["step"][-1] == before["step"][-1] + STEPS


@pytest.mark.parametrize("old", [run for run in RUNS if "late-pay" not in run.name], ids=lambda path: str(path)[-30:])
def test_an_old_config_repeats_its_run(old):
    """Up to rounding, which differs between processors. Late pay is shared in another way now."""
    before, again = tx.Run(old).metrics(), tx.train(config=old / "config.toml").metrics()
    for name in before.keys() - {"seconds"}:
        np.testing.assert_allclose(again[name], before[name], rtol=1e-2, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["dqn-masked-dict", "redq-normalized", "rnn-sac-stored-state", "maddpg-unlike"])
def test_an_old_run_exports(name):
    old = FORMATS / "1" / name
    obs, info = env_of(old).reset(seed=0)
    if name.startswith("maddpg"):
        obs, info = obs["picker"], info["picker"]
    action = OnnxModel(tx.export(old, "model.onnx")[0], 1).act([obs], [0.0], [info]).ravel()
    assert action == pytest.approx(json.loads((old / "episode.json").read_text())[: len(action)], abs=1e-4)


def test_an_old_sweep_keeps_its_scores_and_goes_on():
    folder = shutil.copytree(FORMATS / "2" / "sweep", Path("sweep"))
    before = [json.loads(file.read_text())["score"] for file in sorted(folder.rglob("score.json"))]
    (row,) = tx.sweep("ppo", "CartPole-v1", out=folder, **SWEEP | {"seeds": [0, 1, 2]}).rows
    assert (len(row.scores), [row.scores[0], row.scores[1]]) == (3, before)
    old, new = (saved_plan(tx.Run(folder / "lr=0.01" / seed)).stored() for seed in ("seed-0", "seed-2"))
    assert {name for name in new if new[name] != old[name]} == {"seed"}


@pytest.mark.parametrize("file", CHECKPOINTS, ids=lambda path: f"{path.parent.parent.name}/{path.stem}")
def test_an_old_checkpoint_learns_on_as_it_did(file):
    (algorithm, _), buffer = plain_case(file.stem, seed=5), plain_buffer()
    assert tx.load_checkpoint(file, algorithm, buffer) == {"epoch": (1, None)}
    for expected in json.loads(file.with_suffix(".json").read_text()):
        assert update(algorithm, buffer).get_loss_stats_dict() == pytest.approx(expected, rel=1e-3, abs=1e-5)
    tx.save_checkpoint("again.npz", algorithm)
    tx.load_checkpoint("again.npz", later := plain_case(file.stem, seed=6)[0])
    assert later.settings == algorithm.settings


def test_an_old_checkpoint_that_does_not_fit_leaves_todays_recipe_in_force():
    algorithm = case("dqn-auto", hidden_sizes=(3,))[0]
    before = snapshot(algorithm)
    with pytest.raises(tx.UsageError, match="does not fit"):
        tx.load_checkpoint(FORMATS / "2/plain/dqn-auto.npz", algorithm)
    assert algorithm.settings.centered_values
    assert_identical(snapshot(algorithm), before)


@pytest.mark.parametrize("file", sorted(FORMATS.glob("*/surface.json")), ids=lambda file: file.parent.name)
def test_every_later_setting_says_what_old_files_meant(file):
    """If this fails, declare the new setting with `Added(format, the value that gives the old behaviour)`."""
    for algorithm, released in json.loads(file.read_text())["algorithms"].items():
        later = migrations.upgraded_settings(algorithm, {}, int(file.parent.name))
        assert later.keys() == ALGORITHMS[algorithm].hints().keys() - released["defaults"].keys(), algorithm


@pytest.mark.parametrize("factory", [AdamOptimizerFactory(lr=0.1), RMSpropOptimizerFactory()])
def test_moments_follow_their_parameters_when_layers_are_reordered(factory):
    class Net(nn.ModuleDict):
        def forward(self, obs):
            return self["a"](self["b"](self["c"](obs)))

    def dqn(order):
        model = Net({name: nn.Linear(2, 3 if name == "a" else 2) for name in order})
        return tx.DQN(policy=tx.DQNPolicy(model=model, action_space=spaces.Discrete(3)), optim=factory, seed=0)

    then, now = dqn("abc"), dqn("bca")
    update(then, buffer := collect(then, Counter))
    tx.save_checkpoint("c.npz", then)
    tx.load_checkpoint("c.npz", now)
    for algorithm in (then, now):
        update(algorithm, buffer)
    assert_identical(weights(then), weights(now))
