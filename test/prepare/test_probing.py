"""How many copies of its env a run makes, and how many steps it takes in them."""

import collections

import gymnasium as gym
import numpy as np
import pytest
from helpers import quick_train

import tianshou_ext as tx

SEEN = collections.Counter()


class Plant(gym.Env):
    """Hold a level. It ignores its seed, as a real plant does, and counts all that is done to its copies."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, line="a"):
        SEEN["made"] += 1
        self.rng = np.random.default_rng(SEEN["steps"] + SEEN["made"])

    def reset(self, *, seed=None, options=None):
        self.t, self.level = 0, self.rng.uniform(-1, 1)
        return np.float32([self.level]), {}

    def step(self, action):
        SEEN["steps"] += 1
        SEEN[float(action[0])] += 1
        self.t, self.level = self.t + 1, 0.8 * self.level + 0.2 * float(action[0]) + 0.01 * self.rng.normal()
        return np.float32([self.level]), -abs(self.level), False, self.t == 7, {"wear": abs(action[0])}

    def close(self):
        SEEN["closed"] += 1


@pytest.fixture(autouse=True)
def _start_counting():
    SEEN.clear()


def rule(obs):
    return -np.sign(obs)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"baseline": rule, "limits": {"wear": 3}},
        {"start_from": rule, "eval_every": 0},
        {"eval_env_kwargs": {"line": "b"}, "baseline": rule},
        {"eval_envs": 0},
    ],
)
def test_a_run_makes_only_its_own_copies_and_reports_its_other_steps(settings, capsys):
    settings = {"num_envs": 2, "eval_envs": 3, "verdict_episodes": 4, "progress": True} | settings
    run = quick_train("ppo", Plant, **settings)
    assert SEEN["made"] == SEEN["closed"] == 2 + settings["eval_envs"]
    assert SEEN["steps"] == 96 + run.extra_steps
    assert f"took {run.extra_steps} env steps beyond its training" in capsys.readouterr().err


def test_auto_chooses_and_plans_in_the_same_copies():
    run = tx.train("auto", Plant, max_seconds=1, num_envs=2, eval_envs=2, progress=False)
    assert SEEN["made"] == SEEN["closed"] == 4
    assert SEEN["steps"] == run.metrics()["step"][-1] + run.extra_steps


def test_the_probe_does_not_shape_the_training():
    def train(**settings):
        class Walks(Plant):
            def __init__(self):
                self.rng = np.random.default_rng(0)

        return quick_train("ppo", Walks, eval_every=0, recipe="classic", **settings).metrics()["train/return"]

    assert train().tolist() == train(finite_horizon=False).tolist()


LIVE = {"num_envs": 1, "eval_envs": 0, "progress": False, "hidden_sizes": (8,)}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("auto", {"baseline": rule, "updates_per_step": 0.05}),
        ("ppo", {"start_from": rule, "limits": {"wear": 3}, "eval_every": 100, "eval_episodes": 3}),
        ("recurrent-ppo", {"verdict_episodes": 1000, "epochs": 1}),
    ],
)
def test_on_a_real_plant_every_step_counts_within_the_budget(algorithm, settings):
    run = tx.train(algorithm, Plant, steps=2000, **LIVE | settings)
    assert SEEN["made"] == SEEN["closed"] == 1
    assert 1600 <= SEEN["steps"] == run.metrics()["step"][-1] + run.extra_steps <= 2000
    assert run.metrics()["step"][-1] >= 1000
    assert run.verdict.episodes >= 10


def test_on_a_real_plant_no_action_is_replayed_and_a_resume_keeps_to_the_budget(recwarn):
    def stop(progress):
        if progress.step >= 300:
            progress.stop()

    settings = {"steps": 1000, "eval_every": 150, "collect_steps": 50, "epochs": 1, "verdict_episodes": 0}
    run = tx.train("ppo", Plant, log_std_init=-3, callbacks=[stop], **LIVE | settings)
    tx.resume(run, callbacks=[])
    assert SEEN["steps"] == run.metrics()["step"][-1] + run.extra_steps == 1000
    assert max(count for action, count in SEEN.items() if isinstance(action, float)) == 1
    assert not [warning for warning in recwarn if "replay" in str(warning.message)]


def test_a_run_starts_with_one_or_two_lines(capsys):
    quick_train("ppo", Plant, progress=True, out="run")
    assert (
        capsys.readouterr().err.split("\r")[0]
        == "Training ppo for 96 steps on cpu. Its settings are in run/config.toml.\n"
    )
