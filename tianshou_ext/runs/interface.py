"""How a run's env meets its policy, as data that can be saved without the env's code."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium import Space, spaces

from tianshou_ext.envs.make import make_env
from tianshou_ext.envs.parallel import ParallelEnvAdapter
from tianshou_ext.envs.wrappers import PreviousActionReward, PreviousFormat
from tianshou_ext.errors import UsageError
from tianshou_ext.joint import JointFormat
from tianshou_ext.runs.plan import Plan


def training_env(plan: Plan, **extra_kwargs: Any) -> gym.Env:
    """The plan's env, wrapped as its policy expects."""
    env = make_env(plan.env, **(plan.run.env_kwargs | extra_kwargs))
    several = isinstance(env, ParallelEnvAdapter) or not isinstance(env, gym.Env)
    if several != plan.entry.multi_agent:
        env.close()
        if several:
            raise UsageError(f"This is a multi-agent env, which {plan.algorithm} cannot drive. Use maddpg.")
        raise UsageError("maddpg needs a PettingZoo env. For one agent use ppo, dqn, redq or rnn-sac.")
    if several:
        inner = env.env if isinstance(env, ParallelEnvAdapter) else env
        return ParallelEnvAdapter(inner, state=plan.config.use_state)
    action, reward = _previous(plan)
    return PreviousActionReward(env, action=action, reward=reward) if action or reward else env


def check_distinct(envs: list[gym.Env]) -> None:
    cores = [(env.env if isinstance(env, ParallelEnvAdapter) else env).unwrapped for env in envs]
    if len(set(map(id, cores))) < len(cores):
        raise UsageError("The env factory returned the same env twice. It must build a new one each time it is called.")


def _previous(plan: Plan) -> tuple[bool, bool]:
    return getattr(plan.run, "prev_action", False), getattr(plan.run, "prev_reward", False)


@dataclass(frozen=True)
class Interface:
    """The raw env's spaces, keyed by name for several agents, and what is added to observations."""

    observation_space: Any
    action_space: Any
    state_space: Space | None = None
    prev_action: bool = False
    prev_reward: bool = False

    @classmethod
    def of(cls, plan: Plan, env: Any) -> "Interface":
        if isinstance(env, ParallelEnvAdapter):
            actions = {agent.name: agent.space for agent in env.format.action_space.agents}
            return cls(env.format.observation_spaces, actions, env.format.state_space)
        action, reward = _previous(plan)
        return cls((env.env if action or reward else env).observation_space, env.action_space, None, action, reward)

    @property
    def agents(self) -> list[str]:
        """Empty for a single-agent env."""
        return list(self.action_space) if isinstance(self.action_space, dict) else []

    def joint(self) -> JointFormat:
        return JointFormat(self.observation_space, self.action_space, self.state_space)

    def previous(self) -> PreviousFormat | None:
        if not (self.prev_action or self.prev_reward):
            return None
        return PreviousFormat(self.observation_space, self.action_space, self.prev_action, self.prev_reward)

    def policy_spaces(self) -> tuple[Space, Space]:
        if self.agents:
            joint = self.joint()
            return joint.observation_space, joint.action_space
        previous = self.previous()
        return self.observation_space if previous is None else previous.space, self.action_space

    def to_data(self) -> dict[str, Any]:
        return {name: _to_data(value) for name, value in vars(self).items()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Interface":
        return cls(**{name: _from_data(value) for name, value in data.items()})


def _to_data(space: Any) -> Any:
    if isinstance(space, dict):
        return ["agents", {name: _to_data(part) for name, part in space.items()}]
    if isinstance(space, spaces.Dict):
        return ["Dict", {key: _to_data(part) for key, part in space.spaces.items()}]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", [_to_data(part) for part in space.spaces]]
    if isinstance(space, spaces.Box):
        return ["Box", {"low": space.low, "high": space.high, "dtype": str(space.dtype)}]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", {"n": int(space.n), "start": int(space.start)}]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", {"nvec": space.nvec, "start": space.start, "dtype": str(space.dtype)}]
    return ["MultiBinary", {"n": space.n}] if isinstance(space, spaces.MultiBinary) else space


def _from_data(data: Any) -> Any:
    match data:
        case ["agents", parts]:
            return {name: _from_data(part) for name, part in parts.items()}
        case ["Dict", parts]:
            return spaces.Dict([(key, _from_data(part)) for key, part in parts.items()])
        case ["Tuple", parts]:
            return spaces.Tuple([_from_data(part) for part in parts])
        case ["Box" | "Discrete" | "MultiDiscrete" | "MultiBinary" as kind, arguments]:
            return getattr(spaces, kind)(**arguments)
    return data
