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
