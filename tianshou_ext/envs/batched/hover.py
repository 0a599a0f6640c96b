"""A batched env in a few lines of torch, and a rule for it. They serve the example and the benchmarks."""

from typing import ClassVar

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from tianshou_ext.tree import Info

_GRAVITY = 9.81
_TURN = 40.0
"""Radians per second squared, for each unit by which the rotors differ."""
_DRAG = 0.3
_DT = 0.025
_START = (2.0, 2.0, 1.0, 1.5, 1.5, 2.0)
_ROOM = 5.0


class Hover:
    """Drones in a vertical plane, each of which is to reach the origin and stay there for 5 seconds.

    `policy` holds the position, the tilt's sine and cosine, and the speeds. Only `critic` shows the episode's wind and
    load. An action is each rotor's thrust, where 0 carries half the unloaded drone. A step earns up to 1, by nearness.
    Leaving the room, 5 m to each side, ends the episode. `info["effort"]` is the actions' mean square.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_action_space = spaces.Box(-1, 1, (2,))
    max_episode_length = 200

    def __init__(self, num_envs: int = 1024, device: str = "cpu") -> None:
        self.num_envs = num_envs
        self.device = torch.device(device)
        self._generator = torch.Generator(self.device)
        self._spread = torch.tensor([*_START, 2.0, 0.2], device=self.device)
        self.reset(seed=0)

    def _drawn(self) -> Tensor:
        """[copy, 8]: x, z, the tilt, their speeds, the wind's push and the load."""
        return (2 * torch.rand(self.num_envs, 8, generator=self._generator, device=self.device) - 1) * self._spread

    def _observations(self) -> dict[str, Tensor]:
        state = self._state
        tilt = state[:, 2:3]
        return {"policy": torch.cat([state[:, :2], tilt.sin(), tilt.cos(), state[:, 3:6]], 1), "critic": state[:, 6:]}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[dict[str, Tensor], Info]:
        if seed is not None:
            self._generator.manual_seed(seed)
        self._state = self._drawn()
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        return self._observations(), {}

    def step(self, action: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor, Info]:
        left, right = action.clamp(-1, 1).unbind(1)
        place, speed, chance = self._state.split([3, 3, 2], 1)
        thrust = _GRAVITY * (1 + (left + right) / 2) / (1 + chance[:, 1])
        tilt = place[:, 2]
        push = [chance[:, 0] - thrust * tilt.sin(), thrust * tilt.cos() - _GRAVITY, _TURN * (right - left) / 2]
        speed = speed + _DT * (torch.stack(push, 1) - _DRAG * speed)
        place = place + _DT * speed
        self._state = torch.cat([place, speed, chance], 1)
        effort = (left.square() + right.square()) / 2
        reward = (-place[:, :2].norm(dim=1)).exp() * (1 - 0.1 * effort)
        self.episode_length_buf += 1
        terminated = place[:, :2].abs().amax(1) > _ROOM
        truncated = self.episode_length_buf >= self.max_episode_length
        info = {"effort": effort, "final_obs": self._observations()}
        done = terminated | truncated
        self._state = self._drawn().where(done[:, None], self._state)
        self.episode_length_buf *= ~done
        return self._observations(), reward, terminated, truncated, info


def hover_rule(obs: dict[str, Tensor]) -> Tensor:
    """A cascade of PD controllers: the position asks for a tilt, and the tilt for a difference between the rotors."""
    x, z, sine, cosine, x_speed, z_speed, turning = obs["policy"].unbind(1)
    sideways = -8.0 * x - 4.5 * x_speed
    upward = _GRAVITY - 12.0 * z - 5.0 * z_speed
    wanted = torch.atan2(-sideways, upward.clamp(min=3.0)).clamp(-0.8, 0.8)
    turn = (3.0 * (wanted - torch.atan2(sine, cosine)) - 0.45 * turning).clamp(-1, 1)
    lift = (upward * cosine - sideways * sine) / _GRAVITY - 1
    lift = lift.clamp(turn.abs() - 1, 1 - turn.abs())
    return torch.stack([lift - turn, lift + turn], 1).clamp(-1, 1)
