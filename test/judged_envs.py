"""Small envs that each show one finding, and rules for them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dial(gym.Env):
    """Match a number, five times, beside a bill that differs a hundred times as much between episodes."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (1,))
    length = 5

    def __init__(self, bill=100.0):
        self.size = bill

    def draw(self):
        return np.float32([self.np_random.uniform(-1, 1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.bill = 0, self.size * self.np_random.random()
        self.shown = self.draw()
        return self.shown, {}

    def outcome(self, miss):
        """The reward, terminated and truncated."""
        return -miss - self.bill * (self.t == 1), False, self.t == self.length

    def step(self, action):
        miss, self.t = float(abs(action[0] - self.shown[0])), self.t + 1
        self.shown = self.draw()
        return self.shown, *self.outcome(miss), {"miss": miss, "step": self.t} | ({"alarm": 1} if self.t == 2 else {})


def dial(**members):
    kind = type("Variant", (Dial,), members)
    return lambda: kind(0.0)


def perfect(obs):
    return obs


def half(obs):
    return obs / 2


SHOWS = {
    "repeated_episodes": dial(draw=lambda self: np.float32([np.sin(self.t)])),
    "ignores_seed": dial(draw=lambda self: np.float32([np.random.default_rng().uniform(-1, 1)])),
    "outside_space": dial(draw=lambda self: np.float32([self.np_random.uniform(0, 3)])),
    "time_limit_as_terminal": dial(outcome=lambda self, miss: (-miss, self.t == 8, False)),
    "actions_do_nothing": dial(outcome=lambda self, miss: (self.shown[0], False, self.t == 5)),
    "reward_never_varies": dial(outcome=lambda self, miss: (0, miss > 1.5, self.t == 5)),
    "late_reward": dial(outcome=lambda self, miss: (miss * (self.t == 40), False, self.t == 40)),
}


class Fuse(Dial):
    """Every step costs, and a large action blows the fuse, which ends the episode."""

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, -1 + 0.1 * reward, bool(action[0] > 0.8), self.t == 30, {}


class Fork(gym.Env):
    """Two corridors look the same and need opposite turns, so only a policy that tosses a coin gets out."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.turn = 0, int(self.np_random.integers(2))
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), self.pay(action), False, self.t == 10, {}

    def pay(self, action):
        right = action == self.turn
        self.turn ^= int(right)
        return float(right)


class Market(gym.Env):
    """Bet on the next move of a random walk, from a random start in a record of it. With `rows=0` it is drawn afresh.

    With `leak`, the observation gives the move away, as it does for an agent that knows the record by heart.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, record=0, rows=600, leak=False):
        self.moves, self.leak = np.random.default_rng(record).normal(size=rows), leak

    def look(self):
        return np.float32([self.own[self.t], self.leak * np.sign(self.own[self.t + 1])])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        first = self.np_random.integers(len(self.moves) - 22) if len(self.moves) else None
        self.t, self.own = 0, self.np_random.normal(size=22) if first is None else self.moves[first : first + 22]
        return self.look(), {}

    def step(self, action):
        self.t += 1
        return self.look(), (2 * action - 1) * self.own[self.t], False, self.t == 20, {}


def insider(obs):
    return int(obs[1] > 0)


def always_long(obs):
    return 1
