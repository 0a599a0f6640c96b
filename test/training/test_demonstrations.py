"""Reading demonstrations, and learning from them."""

import functools
import itertools
import warnings
from pathlib import Path

import numpy as np
import pytest
from awkward_envs import (
    BIT,
    Echo,
    Pair,
    variant,
)
from helpers import (
    assert_same_run,
    mean_return,
    quick_train,
    solve,
)

import tianshou_ext as tx


def episodes(count=40, **changes):
    """Of random play in `Echo`, whose observations are moved far from 0."""
    rng = np.random.default_rng(0)
    for bits, actions in zip(rng.integers(2, size=(count, 4, 1)), rng.integers(2, size=(count, 3)), strict=True):
        ends = {"terminations": [0, 0, 1], "truncations": [False] * 3}
        yield {"observations": 900.0 + bits, "actions": actions, "rewards": actions == bits[:3, 0], **ends} | changes


FAR = variant(show=lambda self: np.float32([900 + self.bit]))


@pytest.mark.parametrize("algorithm", ["dqn", "rnn-sac"])
def test_demonstrations_teach_with_almost_no_env_steps(algorithm):
    run = solve(algorithm, FAR, demonstrations=episodes(), steps=4, collect_steps=1, updates_per_step=30)
    assert mean_return(run, FAR) == 3
    assert tx.resume(run, steps=5, env=FAR).metrics()["step"][-1] == 5


def test_demonstrations_from_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    from minari import create_dataset_from_buffers
    from minari.data_collector import EpisodeBuffer

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        buffers = [EpisodeBuffer(**episode) for episode in episodes()]
        create_dataset_from_buffers("far/random-v0", buffers, observation_space=BIT, action_space=Echo.action_space)
    run = solve("dqn", FAR, demonstrations="far/random-v0", steps=4, collect_steps=1, updates_per_step=30)
    assert mean_return(run, FAR) == 3


def test_demonstrations_for_a_team():
    def episode(bit, action):
        own = {"observations": [[bit], [0]], "actions": [action], "rewards": [float(action == bit)]}
        return {name: dict.fromkeys(["agent_0", "agent_1"], value) for name, value in own.items()} | ends

    ends = {"terminations": [True], "truncations": [False]}
    given = [episode(*pair) for pair in itertools.product((0, 1), repeat=2)]
    assert mean_return(solve("maddpg", Pair, demonstrations=given, steps=4, collect_steps=1, updates_per_step=40)) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"observations": np.zeros((3, 1))}, "observations has 3 entries"),
        ({"observations": np.zeros((4, 2))}, "observations has shape"),
        ({"observations": np.full((4, 1), np.nan)}, "observations of step 0 is nan"),
        ({"actions": [0, 2, 1]}, "actions holds 2"),
        ({"actions": [0, 0.5, 1]}, "actions .*holds 0.5"),
        ({"rewards": [0, np.inf, 0]}, "rewards of step 1 is inf"),
        ({"terminations": [1, 0, 1]}, "terminations must be false"),
        ({"truncations": None}, "truncations is missing"),
    ],
)
def test_a_malformed_demonstration_is_refused(change, words):
    with pytest.raises(tx.UsageError, match=f"In episode 2 of demonstrations, {words}"):
        quick_train("dqn", FAR, demonstrations=[*episodes(2), *episodes(1, **change)], out="a")
    assert not Path("a").exists()


ENDS = {"terminations": [False, True], "truncations": [False, False]}


def test_demonstrations_may_be_lists_arrays_or_tables():
    seen = [[0.0], [1.0], [1.0]]
    forms = [seen, np.array(seen), np.rec.fromarrays([[0.0, 1.0, 1.0]], names="bit")]
    logs = [[{"observations": form, "actions": (0, 1), "rewards": np.ones(2), **ENDS}] for form in forms]
    first, *others = (quick_train("dqn", Echo, demonstrations=log) for log in logs)
    for other in others:
        assert_same_run(first, other)


@pytest.mark.parametrize("team", [False, True])
def test_a_demonstrated_action_that_its_mask_forbids_is_refused(team):
    def log(actions):
        own = {
            "observations": [[0.0]] * 3,
            "actions": actions,
            "rewards": [0, 0],
            "infos": [{"action_mask": [1, 0]}] * 3,
        }
        return ({name: {"a": part, "b": part} for name, part in own.items()} if team else own) | ENDS

    class Masked(Pair):
        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {agent: {"action_mask": np.int8([1, 0])} for agent in self.agents}

    env = functools.partial(Masked, names="ab") if team else variant(tell=lambda self: {"action_mask": [1, 0]})
    with pytest.raises(tx.UsageError, match=r"episode 1 .* step 1 .*forbids"):
        quick_train("maddpg" if team else "dqn", env, demonstrations=[log([0, 0]), log([0, 1])])
