"""VMAS, whose copies each hold a team, and which leaves it to its caller to start new episodes."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces

from tianshou_ext.envs.batched.arrays import copied_to_host
from tianshou_ext.envs.batched.simulator import Simulator, Step
from tianshou_ext.envs.batched.spaces import converted, observation_space_of
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.tree import Info, Raw


def is_vmas(env: object) -> bool:
    return all(hasattr(env, name) for name in ("reset_at", "get_from_scenario", "agents"))


class VMASTeams(Simulator):
    """The reward is the agents' mean, and `info` is that of a `ParallelEnvAdapter`, with a row for each copy."""

    def __init__(self, env: Any) -> None:
        self.agents = tuple(agent.name for agent in env.agents)
        super().__init__(env, (env.reset(), {}))
        self._returns = np.zeros((self.count, len(self.agents)))

    def _by_agent(self, values: Raw) -> dict[str, Raw]:
        if isinstance(values, Mapping):
            return {name: values[name] for name in self.agents}
        return dict(zip(self.agents, values, strict=True))

    def _spaces(self) -> tuple[Space, Space]:
        taken = self._by_agent(cast(spaces.Tuple, converted(self.env.action_space)).spaces)
        return observation_space_of(self.obs, self.count), spaces.Dict(list(taken.items()))

    def _show(self, obs: Raw, info: Raw) -> None:
        self.raw = obs, info
        self.obs = copied_to_host(self._by_agent(obs))

    def from_rule(self, actions: Raw) -> Raw:
        return copied_to_host(self._by_agent(actions))

    def _info(self, rewards: np.ndarray, infos: dict[str, Info]) -> Info:
        """A number that the agents give is also there as their mean."""
        numbers: dict[str, list[torch.Tensor]] = {}
        for key, value in (item for own in infos.values() for item in own.items()):
            if isinstance(value, torch.Tensor) and value.numel() == self.count:
                numbers.setdefault(key, []).append(value.reshape(-1).float())
        means = {key: torch.stack(values).mean(0) for key, values in numbers.items()}
        return means | {"agent_rewards": rewards, "agent_returns": self._returns, AGENT_INFOS: infos}

    @torch.no_grad()
    def reset(self, seed: int | None, options: Info | None = None) -> tuple[Raw, Info]:
        self._show(self.env.reset(seed=seed), {})
        self._returns = np.zeros_like(self._returns)
        return self.obs, self._info(self._returns, {name: {} for name in self.agents})

    @torch.no_grad()
    def step(self, actions: Raw) -> Step:
        env = self.env
        obs, rewards, *flags, infos = env.step(self.as_its_own([actions[name] for name in self.agents]))
        self._show(obs, infos)
        rewards = np.stack([self.per_copy(own, "reward") for own in self._by_agent(rewards).values()], 1, dtype=float)
        done = np.any(copied_to_host(flags), axis=0)
        self._returns = self._returns + rewards
        info = self._info(rewards, self._by_agent(infos))
        terminated = done
        if done.any():
            terminated = copied_to_host(env.scenario.done())  # Four values do not tell it from the time limit.
            info["final_obs"] = self.obs
            self._returns = self._returns * ~done[:, None]
            if done.all():
                env.reset(return_observations=False)
            for copy in () if done.all() else np.flatnonzero(done).tolist():
                env.reset_at(copy, return_observations=False)
            self._show(env.get_from_scenario(True, False, False, False)[0], infos)
        return Step(self.obs, rewards.mean(1), terminated, done & ~terminated, info)

    def render(self) -> Raw:
        return self.env.render(mode="rgb_array")
