"""Tiny envs whose right answers are known."""

import os
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

UNIT = spaces.Box(-1, 1, (1,))


class Counter(gym.Env):
    """Observes (episode, step). Episodes have random lengths, and end either way. Rewards are unique."""

    def __init__(self, action_space=None, longest=9, masks=False):
        self.observation_space = spaces.Box(0, np.inf, (2,))
        self.action_space, self.longest, self.masks = action_space or spaces.Discrete(3), longest, masks
        self.episode = 0

    def _see(self):
        info = {"action_mask": np.arange(3) != self.t % 3} if self.masks else {}
        return np.array([self.episode / 100, self.t / 10], np.float32), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        self.length, self.terminates = self.np_random.integers(1, self.longest + 1), self.np_random.random() < 0.5
        return self._see()

    def step(self, action):
        self.t += 1
        (obs, info), over = self._see(), bool(self.t == self.length)
        return obs, self.np_random.random(), over and self.terminates, over and not self.terminates, info


class Constant(gym.Env):
    """Reward 1 for one step. The value is 1 if that terminates, and 1 / (1 - gamma) if it is a time limit."""

    observation_space = UNIT

    def __init__(self, action_space, terminates):
        self.action_space, self.terminates = action_space, terminates

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, self.terminates, not self.terminates, {}


class Recall(gym.Env):
    """A fair coin is shown once, and must be named `delay` steps later, for +1 or -1.

    The last observation does not depend on the coin, so every memoryless policy expects exactly 0.
    """

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, box=False, delay=3):
        self.action_space, self.box, self.delay = UNIT if box else spaces.Discrete(2), box, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin, self.t = self.np_random.choice([-1, 1]), 0
        return np.array([self.coin, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        if self.t > self.delay:
            return (
                np.zeros(2, np.float32),
                float(self.coin * (action[0] if self.box else 2 * action - 1)),
                True,
                False,
                {},
            )
        return np.array([0, self.t == self.delay], np.float32), 0.0, False, False, {}


class Strict(gym.Env):
    """Random observations of any space. It fails on an action outside its space or its mask."""

    def __init__(self, observation_space=UNIT, action_space=None, mask=None):
        self.inner, self.action_space, self.mask = observation_space, action_space or spaces.Discrete(4), mask
        self.observation_space = observation_space
        if mask in ("mask", "action_mask"):
            self.observation_space = spaces.Dict({"obs": observation_space, mask: spaces.MultiBinary(4)})

    def _see(self):
        self.inner.seed(int(self.np_random.integers(2**31)))
        obs, self.legal = self.inner.sample(), self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        if self.mask == "info":
            return obs, {"action_mask": self.legal}
        return ({"obs": obs, self.mask: self.legal} if self.mask else obs), {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._see()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.mask or self.legal[action - self.action_space.start], "illegal action"
        self.t += 1
        obs, info = self._see()
        return obs, self.np_random.random(), False, self.t == 7, info


class Unruly(gym.Env):
    """Does all that breaks the stock collector: see docs/plain-tianshou.md."""

    observation_space = spaces.Dict({"keys": spaces.Box(0, 9, (1,)), "pair": spaces.Tuple([spaces.Discrete(9), UNIT])})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t, self.reused = 0, np.zeros(1, np.float32)
        return {"keys": np.zeros(1, int), "pair": (0, self.reused)}, {}

    def step(self, action):
        self.t += 1
        self.reused += 0.125
        info = {"none": None, "nan": np.nan, 3: "three", "grows": np.zeros(self.t), "text": "x" if self.t % 2 else 0}
        return {"keys": np.array([self.t + 0.5]), "pair": (self.t, self.reused)}, 1, self.t == 4, False, info


class Faulty(gym.Wrapper):
    """CartPole that goes wrong at its `at`th step."""

    def __init__(self, fault="raise", at=60):
        super().__init__(gym.make("CartPole-v1"))
        self.fault, self.left = fault, at

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.left -= 1
        if self.left == 0:
            if self.fault == "raise":
                raise ZeroDivisionError("the user's own bug")
            if self.fault == "exit":
                os._exit(7)
            return (obs * np.nan, reward, *rest) if self.fault == "obs" else (obs, np.inf, *rest)
        return obs, reward, *rest


class Unseeded(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))

    def reset(self, *, seed=None, options=None):
        return self.env.reset()


class Crowd(ParallelEnv):
    """Three unlike agents. One is rewarded for naming its cue, and one for matching its own.

    With `turnover`, the second terminates after step 2 and the third joins after step 3. Otherwise
    all stay for the 6 steps of an episode, which then hits a time limit.
    """

    metadata: ClassVar = {"name": "crowd"}
    state_space = spaces.Box(0, 9, (1,))
    render_mode = None

    def __init__(self, turnover=False, names=("picker", 7, ("a", 1)), image=False, masks=False):
        self.possible_agents, self.turnover, self.masks = list(names), turnover, masks
        self.rng = np.random.default_rng()
        third = spaces.Box(0, 255, (6, 6, 2), np.uint8) if image else spaces.Dict({"x": UNIT})
        self.observation_spaces = dict(zip(names, [spaces.Discrete(3), UNIT, third], strict=True))
        actions = [spaces.Discrete(3, start=5), spaces.Box(0, 2, (1,)), spaces.MultiDiscrete([2, 3])]
        self.action_spaces = dict(zip(names, actions, strict=True))

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def state(self):
        return np.array([self.t], np.float32)

    def _see(self, agents):
        for space in self.observation_spaces.values():
            space.seed(int(self.rng.integers(2**31)))
        self.obs = {agent: self.observation_spaces[agent].sample() for agent in agents}
        infos = {agent: {} for agent in agents}
        if self.masks:
            infos[self.possible_agents[0]]["action_mask"] = np.arange(3) != self.t % 3
        return self.obs, infos

    def reset(self, seed=None, options=None):
        self.rng, self.t = self.rng if seed is None else np.random.default_rng(seed), 0
        self.agents = self.possible_agents[: 2 if self.turnover else 3]
        return self._see(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_spaces[agent].contains(action) for agent, action in actions.items())
        first, second, third = self.possible_agents
        assert not self.masks or actions[first] - 5 != self.t % 3, "illegal action"
        rewards = {first: float(actions[first] - 5 == self.obs[first])}
        if second in actions:
            rewards[second] = -abs(float(actions[second][0] - 1 - self.obs[second][0] / 2))
        self.t += 1
        seen = self.agents + ([third] if self.turnover and self.t == 3 else [])
        terminations = {agent: self.turnover and agent == second and self.t == 2 for agent in seen}
        truncations = dict.fromkeys(seen, self.t == 6)
        self.agents = [agent for agent in seen if not (terminations[agent] or truncations[agent])]
        obs, infos = self._see(seen)
        return obs, rewards, terminations, truncations, infos


def image(*shape, dtype=np.uint8):
    return spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype)


OBSERVATIONS = {
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "matrix": spaces.Box(0, 9, (2, 3), np.uint16),
    "discrete": spaces.Discrete(4, start=-2),
    "images": spaces.Tuple(
        [image(3, 36, 40), image(18, 18, 3), image(5, 5, 2, dtype=bool), image(16, 20), image(2, 8, 8, 3)]
    ),
    "nested": spaces.Dict(
        {
            "items": spaces.Tuple(
                [spaces.MultiDiscrete([[2, 3]], start=[[1, 1]]), spaces.Dict({3: spaces.MultiBinary((2, 2))})]
            ),
            "x": UNIT,
        }
    ),
}
LOPSIDED = spaces.Box(np.array([[-3, 0], [1, 5]], np.float32), np.array([[0.1, 9], [2, 5]], np.float32))


def unbounded():
    env = gym.make("Pendulum-v1")
    env.action_space = type(env.action_space)(-np.inf, np.inf, (1,))
    return env


class Aim(gym.Env):
    """Two fields decide the right action, which pays 1 per step against 0 for a wrong one. The best return is 4.

    Rewards come in `reward_unit`, and each field is multiplied by its `scale` and then moved by its `shift`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, box=False, reward_unit=1.0, scale=(1, 1, 1), shift=(0, 0, 0)):
        self.action_space, self.box = UNIT if box else spaces.Discrete(2), box
        self.reward_unit, self.scale, self.shift = reward_unit, np.array(scale), np.array(shift)

    def _see(self):
        self.fields = np.r_[self.np_random.uniform(-1, 1, 2), 0.1]  # The last never changes.
        return self.fields * self.scale + self.shift

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._see(), {}

    def step(self, action):
        wanted, self.t = (self.fields[0] - self.fields[1]) / 2, self.t + 1
        reward = 1 - abs(action[0] - wanted) if self.box else action == (wanted > 0)
        return self._see(), self.reward_unit * float(reward), self.t == 4, False, {}


class Tolls(gym.Env):
    """Four roads in turn, each with a short cut that gains 1, 9, 3 and 27 and costs one toll.

    Within two tolls, the best policy takes the second and the fourth, for 36. A step without a toll reports nothing.
    """

    observation_space = spaces.Box(0, 1, (4,))

    def __init__(self, box=False, reward_unit=1.0, toll=True):
        self.action_space, self.box = UNIT if box else spaces.Discrete(2), box
        self.reward_unit, self.toll = reward_unit, toll

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.eye(4, dtype=np.float32)[0], {"road": 0}

    def step(self, action):
        short, self.t = bool(np.ravel(action)[0] > 0), self.t + 1
        reward, info = short * (1, 9, 3, 27)[self.t - 1] * self.reward_unit, {"toll": self.toll} if short else {}
        return np.eye(4, dtype=np.float32)[self.t % 4], reward, self.t == 4, False, info
