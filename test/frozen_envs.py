"""The envs that the frozen runs in formats/ name. Their names and behaviour must not change."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn
from toy_envs import Crowd, Strict


def wide_floats():
    return Strict(spaces.Box(100, 900, (3,), np.float64), spaces.Box(-2, 3, (2,)))


def masked_dict():
    return Strict(spaces.Dict(cell=spaces.Discrete(5), level=spaces.Box(0, 9, (2,))), mask="action_mask")


def masked_in_info():
    return Strict(mask="info")


def stacked_frames():
    return gym.wrappers.FrameStackObservation(Strict(spaces.Box(0, 255, (8, 8), np.uint8)), 3)


def unlike_agents():
    return Crowd(turnover=True, image=True, masks=True)


def dict_actions():
    return Strict(action_space=spaces.Dict(gear=spaces.Discrete(3), throttle=spaces.Box(-2, 3, (2,))))


def dict_choices():
    return Strict(action_space=spaces.Dict(gear=spaces.Discrete(3), lights=spaces.MultiBinary(2)))


class Features(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(spaces.flatdim(space), 6), nn.BatchNorm1d(6), nn.Tanh())


def demonstrations():
    angles = np.linspace(0, 1, 13)
    observations = np.stack([np.cos(angles), np.sin(angles), angles], 1).astype(np.float32)
    steps = {"actions": angles[1:, None], "rewards": -angles[1:], "terminations": [False] * 12}
    return [steps | {"observations": observations, "truncations": np.arange(12) == 11}]


class Walk(gym.Env):
    """16 steps along a line. `pay` is "now", "late" for the sum at the end, or "never"."""

    observation_space, action_space = spaces.Box(-20, 20, (2,)), spaces.Discrete(2)

    def __init__(self, pay="now"):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x, self.total = 0, self.np_random.uniform(-1, 1), 0.0
        return np.float32([self.x, 0]), {}

    def step(self, action):
        self.t, self.x = self.t + 1, self.x + 0.3 * (2 * action - 1)
        self.total -= abs(self.x)
        over = self.t == 16
        reward = {"now": -abs(self.x), "late": self.total * over, "never": 0.0}[self.pay]
        return np.float32([self.x, self.t / 16]), reward, False, over, {"cost": float(action)}


def towards_zero(obs):
    return int(obs[0] < 0)


def gentle_torque(obs):
    return np.float32([0.1 * obs[1]])


class Reach(gym.Env):
    """Step along a line to a goal, which ends the episode."""

    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-9, 9, (1,))))
    action_space = spaces.Discrete(2)

    def see(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([self.goal])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.at, self.goal = 0, 0, self.np_random.choice([-7, -6, 6, 7])
        return self.see(), {}

    def step(self, action):
        self.t, self.at = self.t + 1, self.at + 2 * int(action) - 1
        return self.see(), float(self.at == self.goal), bool(self.at == self.goal), self.t == 8, {}

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (achieved == desired).all(-1)
