"""Run folders and checkpoints of every released format still open whole. formats/ is never rewritten."""

import json
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
import torch
from freeze import FORMATS, STEPS, SWEEP, episode_actions, plain_actions, plain_buffer, plain_case
from gymnasium import spaces
from helpers import CASES, assert_identical, case, changed, collect, snapshot, update, weights
from onnx_model import OnnxModel
from tianshou.algorithm.optim import AdamOptimizerFactory, RMSpropOptimizerFactory
from torch import nn
from toy_envs import Counter

import tianshou_ext as tx
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.store import migrations
from tianshou_ext.store.archive import read_archive
from tianshou_ext.store.config_file import read_config

RUNS = sorted(path.parent for path in FORMATS.glob("*/*/config.toml"))
CHECKPOINTS = sorted(FORMATS.glob("*/plain/*.npz"))
each_run = pytest.mark.parametrize("old", RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")


def env_of(folder):
    config = read_config(folder / "config.toml")
    return tx.make_env(config["env"], **config["env_kwargs"])


def saved_rows(folder):
    def whole(value):
        if isinstance(value, dict):
            return {key: whole(item) for key, item in value.items()}
        if isinstance(value, Iterator):  # Where a column is cut into chunks is no part of its content.
            return np.concatenate(chunks) if (chunks := list(value)) else []
        if isinstance(value, list | tuple):
            return dict(enumerate(map(whole, value)))
        return value

    with read_archive(folder / "checkpoint.npz", "checkpoint") as content:
        weights = {name: value for name, value in content["algorithm"].items() if name.endswith("bias")}
        buffer = content["buffer"]
        if frames := buffer.pop("frames", None):  # What counts is the frame that each number stands for.
            by_number = dict(zip(frames["numbers"], np.concatenate(list(frames["data"])), strict=True))
            for key in ("obs", "obs_next"):
                buffer["columns"][key] = np.array(
                    [by_number[n] for n in np.concatenate(list(buffer["columns"][key][2])).flat]
                )
        return whole({"weights": weights, "buffer": buffer, "counters": content["counters"]})


@each_run
def test_an_old_run_acts_as_it_did_and_resumes(old):
    folder = shutil.copytree(old, Path("run"))
    file, steps = (old / "episode.json", 5) if (old / "episode.json").exists() else (old / "actions.json", 1)
    assert episode_actions(folder, env_of(old), steps) == pytest.approx(json.loads(file.read_text()), abs=1e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be replayed")
        tx.resume(folder)  # It is at its end, so this only loads and saves.
    assert_identical(saved_rows(old), saved_rows(folder))
    before = tx.Run(old).metrics()
    after = tx.resume(folder, steps=before["step"][-1] + STEPS).metrics()
    assert_identical(before, {name: after[name][: len(before["step"])] for name in before})
    assert after["step"][-1] == before["step"][-1] + STEPS


@each_run
def test_an_old_config_gets_every_setting_of_today(old):
    """If this fails, put the new setting in its format's table, with the value that gives the old behaviour."""
    config = read_config(old / "config.toml")
    assert config.keys() - {"format", "algorithm", "env", "record"} == ALGORITHMS[
        config["algorithm"]
    ].hints().keys() - {"out"}


@pytest.mark.parametrize("old", ["1/redq", "2/maddpg-shared", "3/redq-demonstrations"])
def test_a_new_run_takes_an_old_config_and_old_networks(old):
    assert tx.train(config=FORMATS / old / "config.toml").metrics()["step"][-1] > 0
    later = tx.train(
        config=FORMATS / old / "config.toml", start_from=FORMATS / old, lr=1e-12, imitation=0, verdict_episodes=0
    )
    ours, theirs = (weights(tx.load(run).policy) for run in (later, FORMATS / old))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "name",
    [
        "1/dqn-masked-dict",
        "1/redq-normalized",
        "1/rnn-sac-stored-state",
        "1/maddpg-unlike",
        "2/ppo",
        "2/mappo",
        "3/redq-rule",
        "3/recurrent-ppo",
    ],
)
def test_an_old_run_exports(name):
    old = FORMATS / name
    obs, info = env_of(old).reset(seed=0)
    if "ma" in name[:4]:
        obs, info = obs["picker"], info["picker"]
    action = OnnxModel(tx.export(old, "model.onnx")[0], 1).act([obs], [0.0], [info]).ravel()
    assert action == pytest.approx(json.loads((old / "episode.json").read_text())[: len(action)], abs=1e-4)


def test_an_old_sweep_keeps_its_scores_and_goes_on():
    folder = shutil.copytree(FORMATS / "2" / "sweep", Path("sweep"))
    before = [json.loads(file.read_text())["score"] for file in sorted(folder.rglob("score.json"))]
    (row,) = tx.sweep("ppo", "CartPole-v1", out=folder, **SWEEP | {"seeds": [0, 1, 2]}).rows
    assert (len(row.scores), [row.scores[0], row.scores[1]]) == (3, before)


def acted(folder, name):
    return pytest.approx(json.loads(folder.with_name(f"{folder.name}-actions.json").read_text())[name], abs=1e-5)


@pytest.mark.parametrize("file", CHECKPOINTS, ids=lambda path: f"{path.parent.parent.name}/{path.stem}")
def test_an_old_checkpoint_acts_as_it_did_and_learns_on(file):
    (algorithm, make), buffer = plain_case(file.stem, seed=5), plain_buffer()
    assert tx.load_checkpoint(file, algorithm, buffer) == {"epoch": (1, None)}
    assert plain_actions(algorithm, make) == acted(file.parent, file.stem)
    assert np.isfinite(list(update(algorithm, buffer).get_loss_stats_dict().values())).all()
    tx.save_checkpoint("again.npz", algorithm)
    tx.load_checkpoint("again.npz", later := plain_case(file.stem, seed=6)[0])
    assert_identical(snapshot(later), snapshot(algorithm))


@pytest.mark.parametrize("name", ["ppo", "recurrent-ppo", "maddpg", "mappo"])
def test_networks_that_an_earlier_recipe_chose_replace_todays(name):
    cls, make, _ = CASES[name]
    make, folder = Counter if name == "recurrent-ppo" else make, FORMATS / "2/nothing-set"
    env = make()
    first, second = (cls.from_spaces(env.observation_space, env.action_space, recipe="auto") for _ in range(2))
    policy = first.policy
    tx.load_checkpoint(folder / f"{name}.npz", first)
    assert first.policy is policy
    tx.save_checkpoint("again.npz", first)
    tx.load_checkpoint("again.npz", second)
    for algorithm in (first, second):
        assert plain_actions(algorithm, make) == acted(folder, name)
        before = weights(algorithm.policy)
        update(algorithm, collect(algorithm, make))
        assert changed(before, algorithm.policy)


def test_an_old_checkpoint_that_does_not_fit_changes_nothing():
    algorithm = case("dqn-auto", hidden_sizes=(3,))[0]
    before = snapshot(algorithm)
    with pytest.raises(tx.UsageError, match="does not fit"):
        tx.load_checkpoint(FORMATS / "2/plain/dqn-auto.npz", algorithm)
    assert_identical(snapshot(algorithm), before)


@pytest.mark.parametrize("name", ["1/ppo", "1/redq", "2/dqn-auto", "3/maddpg-auto", "3/mappo"])
def test_load_state_dict_takes_an_old_state_and_its_critics_keep_their_meaning(name):
    file = FORMATS / name[0] / "plain" / f"{name[2:]}.npz"
    with read_archive(file, "checkpoint") as content:
        old = content["algorithm"]
    (algorithm, make), (alone, _) = plain_case(file.stem), plain_case(file.stem)
    algorithm.load_state_dict(old)
    alone.policy.load_state_dict({key[7:]: value for key, value in old.items() if key.startswith("policy.")})
    assert plain_actions(algorithm, make) == plain_actions(alone, make) == acted(file.parent, file.stem)
    if centred := old.get("centring._extra_state"):
        expected = centred["centre"], centred["unit"]
    else:
        used = [value for key, value in old.items() if re.match("(agent_)?returns|rewards", key) and value["count"]]
        expected = 0, old["_extra_state"].get("scale") or [own["var"].sqrt().item() or 1 for own in used]
    popart = algorithm.reward_pipeline.popart
    np.testing.assert_allclose(popart.shift, expected[0])
    np.testing.assert_allclose(popart.scale, expected[1])


def test_a_stored_reward_scaling_becomes_return_scaling():
    values = migrations.upgraded_config({"algorithm": "redq", "reward_scaling": True, "return_scaling": False}, 3)
    assert (values["return_scaling"], "reward_scaling" in values) == (True, False)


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
