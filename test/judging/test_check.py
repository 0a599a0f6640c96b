import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import Nim, Pair, variant
from judged_envs import SHOWS, Dial, Market, dial

import tianshou_ext as tx


@pytest.mark.parametrize("name", SHOWS)
def test_check_finds_each_fault_and_no_other(name):
    assert [finding.name for finding in tx.check(SHOWS[name])] == [name]


@pytest.mark.parametrize(
    "env", [Dial, Nim, Pair, "CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "mpe/simple_spread-v4"]
)
def test_check_finds_nothing_in_a_sound_env(env, capsys):
    assert {finding.name for finding in tx.check(env)} <= ({"reward_never_varies"} if env == "FrozenLake-v1" else set())
    assert "Return of random play" in capsys.readouterr().out


def test_a_clock_in_the_observation_makes_a_deadline_real():
    clocked = dial(
        outcome=lambda self, miss: (-miss - self.np_random.random(), self.t == 8, False),
        draw=lambda self: np.float32([self.t / 8]),
    )
    assert tx.check(clocked) == []


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"outcome": lambda self, miss: 1 / 0}, "ZeroDivisionError.*test_check.py"),
        ({"outcome": lambda self, miss: (np.nan, False, False)}, "reward .* is nan"),
        ({"outcome": lambda self, miss: (0, False)}, "old Gym"),
        ({"action_space": None}, "action"),
    ],
)
def test_an_env_that_fails_gets_a_clear_error(members, words):
    with pytest.raises(tx.UsageError, match=words):
        tx.check(dial(**members))


def test_a_nan_is_found_in_any_observation():
    with pytest.raises(tx.UsageError, match=r"obs\[0\] is nan after 5 steps"):
        tx.check(dial(draw=lambda self: np.float32([np.nan if self.t == 5 else 0])))


def test_the_users_wrappers_are_checked_too():
    tripled = (gym.wrappers.TransformObservation, {"func": lambda obs: 3 * obs, "observation_space": None})
    assert [finding.name for finding in tx.check(Dial, wrappers=[tripled])] == ["outside_space"]


def test_a_record_is_found_before_training_and_fresh_draws_are_not():
    assert [finding.name for finding in tx.check(Market)] == ["seen_in_training"]
    assert tx.check(Market, env_kwargs={"rows": 0}) == []


def test_a_cameras_frames_are_not_kept():
    frame = np.zeros((240, 320, 3), np.uint8)
    camera = variant(
        observation_space=gym.spaces.Box(0, 255, frame.shape, np.uint8), show=lambda self: frame + self.bit
    )
    tracemalloc.start()
    tx.check(camera)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * frame.nbytes
