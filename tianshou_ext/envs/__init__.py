"""Env ids, wrappers, workers and adapters."""

import gymnasium as gym

for _name, _steps in (("CartPoleNoVel", 500), ("PendulumNoVel", 200)):
    if f"tianshou_ext/{_name}-v1" not in gym.registry:
        gym.register(f"tianshou_ext/{_name}-v1", f"{__name__}.no_velocity:{_name}", max_episode_steps=_steps)
