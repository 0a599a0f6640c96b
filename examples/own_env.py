"""A shop's own env, in euros and cartons, from its first line to an ONNX model. Needs the onnx extra."""

import gymnasium as gym
import numpy as np
import onnxruntime

import tianshou_ext as tx


class Shop(gym.Env):
    """Each day, order cartons of milk for tomorrow. A fifth of what is left goes off."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float64)  # Cartons in stock, and the weekday.
    action_space = gym.spaces.Box(0, 3000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.sold, self.wanted = 0, 800.0, 0.0, 0.0
        return np.array([self.stock, 0]), {}

    def step(self, order):
        wanted = self.np_random.gamma(25, 80 if self.day % 7 == 5 else 32)
        sold = min(self.stock, wanted)
        self.day, self.sold, self.wanted = self.day + 1, self.sold + sold, self.wanted + wanted
        self.stock = 0.8 * (self.stock - sold) + order[0]
        profit = 1.5 * sold - 0.6 * order[0]
        return np.array([self.stock, self.day % 7]), profit, False, self.day == 56, {"service": self.sold / self.wanted}


def usual_order(obs):
    """The rule that the shop uses today: order what it sells on such a day."""
    return [2000 if obs[1] == 4 else 800]


tx.check(Shop)
run = tx.train("ppo", Shop, steps=200_000, baseline=usual_order, log_info=["service"])
print("Open", tx.report(run, env=Shop, baseline=usual_order))

model = onnxruntime.InferenceSession(tx.export(run)[0])
print("On a Friday with 900 cartons, order", model.run(None, {"obs": np.array([[900.0, 4]])})[0].round())
