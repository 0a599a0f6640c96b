"""The envs that the frozen runs in formats/ name. Their names and behaviour must not change."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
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
