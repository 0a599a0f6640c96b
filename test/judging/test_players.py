"""A player plays as it would alone, however it is written."""

import functools
import threading

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import Doubled, Echo, Pair
from helpers import mean_return, solve
from judged_envs import Dial, perfect
from toy_envs import Recall

import tianshou_ext as tx


class Memory:
    """For `Recall`, which shows its coin only at the start."""

    def reset(self):
        self.coin = None

    def act(self, obs):
        self.coin = self.coin or obs[0]
        return int(self.coin > 0)


class Locked(Memory):
    __call__ = Memory.act

    def __init__(self):
        self.lock = threading.Lock()


def closure():
    memory = Memory()
    return lambda obs: memory.act(obs)


RULES = {
    "method": lambda: Memory().act,
    "partial": lambda: functools.partial(Memory.act, Memory()),
    "closure": closure,
    "uncopyable": Locked,
}


@pytest.mark.parametrize("form", RULES)
def test_a_rule_with_state_is_judged_and_copied_in_any_form(form):
    assert tx.compare({"rule": RULES[form]()}, env=Recall, episodes=20)["rule"].mean == 1
    settings = {"steps": 400, "copy_steps": 400, "hidden_sizes": (16,), "rnn_size": 8, "eval_every": 0}
    settings |= {} if form == "uncopyable" else {"num_envs": 2}
    run = tx.train("recurrent-ppo", Recall, start_from=RULES[form](), progress=False, **settings)
    assert run.verdict.scores["baseline"] == 1
    assert mean_return(run) > 0.9


def test_a_rule_that_writes_into_its_observation_changes_nothing():
    def scribbles(obs):
        action, obs[:] = obs.copy(), 0
        return action

    assert tx.compare({"a": scribbles, "b": perfect}, env=Dial, episodes=5).difference("a", "b").mean == 0


def test_one_rule_serves_each_agent_of_a_team():
    assert tx.compare({"each": lambda obs: int(obs[0])}, env=Pair, episodes=6)["each"].mean == 1


class Flipped(gym.ObservationWrapper):
    def observation(self, obs):
        return 1 - obs


def test_a_run_sees_through_its_own_wrappers_and_is_paid_as_the_others_are():
    old = solve("ppo", Echo, wrappers=[Flipped])
    new = solve("ppo", Echo, steps=128, wrappers=[Doubled], baseline=old, verdict_episodes=10)
    assert new.verdict.scores["baseline"] == 6


class Orders(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(0, 1000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        return self.np_random.random(1, np.float32), 0.0, True, False, {}


@pytest.mark.parametrize("algorithm", ["ppo", "redq"])
def test_the_copy_of_a_rule_at_a_bound_acts_at_that_bound(algorithm):
    settings = {"steps": 600, "copy_steps": 600, "progress": False, "eval_every": 0, "verdict_episodes": 0}
    run = tx.train(algorithm, Orders, start_from=lambda obs: [0 if obs[0] > 0.5 else 300], **settings)
    assert [tx.load(run.path / "copy.npz").act(np.float32([stock]))[0] for stock in (0.7, 0.8, 0.9)] == [0, 0, 0]
