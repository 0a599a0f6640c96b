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


run = tx.train("ppo", Shop, steps=200_000, log_info=["service"], patience=4)
result = tx.evaluate(run, env=Shop)
print(f"Profit over 8 weeks: {result.mean:,.0f} euros, with {result.info['service'].mean():.1%} of demand served.")

model = onnxruntime.InferenceSession(tx.export(run)[0])
print("On a Friday with 900 cartons, order", model.run(None, {"obs": np.array([[900.0, 4]])})[0].round())
