"""Improve on a PID controller: a tank's heater, whose set point and inflow both change."""

import gymnasium as gym
import numpy as np

import tianshou_ext as tx


class Tank(gym.Env):
    """Set the heater's watts, every ten seconds. Each degree of error costs 1, and the heater is slow to warm up."""

    # The error in degrees, its sum and its change, the litres of cold water a minute, and the heater's present output.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = gym.spaces.Box(0, 30_000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.degrees, self.target, self.flow, self.watts = 0, 45.0, 45.0, 4.0, 8000.0
        self.error = self.total = 0.0
        return self.observe(), {}

    def observe(self):
        change, self.error = self.target - self.degrees - self.error, self.target - self.degrees
        self.total = np.clip(self.total + self.error, -100, 100)
        return np.array([self.error, self.total, change, self.flow, self.watts])

    def step(self, action):
        self.watts += 0.3 * (action[0] - self.watts)
        self.degrees += (self.watts - 70 * self.flow * (self.degrees - 15)) / 8000
        self.t += 1
        if self.t % 20 == 0:
            self.target, self.flow = self.np_random.uniform([40, 1], [50, 8])
        obs = self.observe()
        return obs, -abs(self.error), False, self.t == 120, {}


def pid(obs):
    """The controller in use today. It knows nothing of the inflow."""
    return np.clip([8000 + 2500 * obs[0] + 150 * obs[1] + 3000 * obs[2]], 0, 30_000)


run = tx.train("ppo", Tank, start_from=pid)
print(tx.compare({"pid": pid, "its copy": run.path / "copy.npz", "the agent": run}, env=Tank, episodes=50))
