"""Limit an actuator's travel: beat a valve's controller with hardly more movement of the valve."""

import gymnasium as gym
import numpy as np

import tianshou_ext as tx


class Basin(gym.Env):
    """Set an outlet valve, from shut to open, to hold a level under a gusty inflow. A metre of error costs 1."""

    # The level's error, the inflow, and where the valve stands. An agent that is to spare the valve must see that.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.error, self.base, self.inflow, self.valve = 0, 0.0, 0.5, 0.5, 0.5
        return np.array([self.error, self.inflow, self.valve]), {}

    def step(self, action):
        travel, self.valve = abs(action[0] - self.valve), float(action[0])
        self.error += 0.5 * (self.inflow - self.valve)
        self.t += 1
        if self.t % 25 == 0:
            self.base = self.np_random.uniform(0.25, 0.75)
        self.inflow = self.base + 0.08 * self.np_random.standard_normal()
        obs = np.array([self.error, self.inflow, self.valve])
        return obs, -abs(self.error), False, self.t == 100, {"travel": travel}


def proportional(obs):
    """The controller in use today. It moves the valve by about 2 strokes in an episode."""
    return np.clip([0.5 + 0.5 * obs[0]], 0, 1)


# With no limit, the agent follows every gust, and the verdict has the finding restless_action.
free = tx.train("ppo", Basin, start_from=proportional)
gentle = tx.train("ppo", Basin, start_from=proportional, limits={"travel": 2.5})
players = {"proportional": proportional, "free": free, "gentle": gentle}
print(tx.compare(players, env=Basin, episodes=50))
