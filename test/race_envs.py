"""Envs that a race's workers can import."""

import os
from pathlib import Path

import gymnasium as gym


class Recall(gym.Env):
    """The first step shows a cue, and the second pays for naming it. Without memory, half is the most.

    The first worker that steps it in training dies if `dies` names a file that does not exist yet.
    """

    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, dies="", parent=0):
        self.dies, self.parent = dies, parent

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        if self.dies and os.getpid() != self.parent and not Path(self.dies).exists():
            Path(self.dies).touch()
            os._exit(9)
        self.t += 1
        return 2, float(self.t == 2 and action == self.cue), self.t == 2, False, {}
