"""Tiny envs that pay only for success."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PARTS = ("observation", "achieved_goal", "desired_goal")


class Seek(gym.Env):
    """Step left or right along a line, from 0. A step costs 1 unless it reaches the goal, which `ends` the episode."""

    def __init__(self, goal=None, ends=True, length=6, unit=1.0, origin=0.0, box=False, cliff=None):
        self.fixed, self.ends, self.length, self.unit, self.origin, self.cliff = goal, ends, length, unit, origin, cliff
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)
        self.observation_space = spaces.Dict(dict.fromkeys(PARTS, spaces.Box(-np.inf, np.inf, (1,))))

    def see(self):
        places = np.float32([[self.at], [self.at], [self.goal]]) * self.unit + self.origin
        return dict(zip(PARTS, places, strict=True))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.at, self.goal = 0, 0, self.fixed or self.np_random.choice([-3, -2, -1, 1, 2, 3])
        return self.see(), {}

    def step(self, action):
        self.t, self.at = self.t + 1, self.at + (1 if np.ravel(action)[0] > 0 else -1)
        reached = bool(self.at == self.goal)
        over = (self.ends and reached) or self.at == self.cliff
        return self.see(), reached - 1.0, over, self.t == self.length, {"success": reached}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired).sum(-1) > self.unit / 2)


class Corridor(gym.Env):
    """Only the far end pays. One action of the two leads on, and the other leads back to the start."""

    action_space = spaces.Discrete(2)

    def __init__(self, cells=14, prize=1.0, wage=0.0, unit=1.0):
        self.cells, self.prize, self.wage, self.unit = cells, prize, wage, unit
        self.observation_space = spaces.Box(0, unit * cells, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.at = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t, self.at = self.t + 1, (self.at + 1) * int(action)
        won = self.at == self.cells
        return np.float32([self.at * self.unit]), self.wage + self.prize * won, won, self.t == self.cells + 6, {}
