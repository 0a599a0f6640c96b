"""PettingZoo envs as Gymnasium envs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel

from tianshou_ext.envs.logged import UNASKED, Totals, is_number
from tianshou_ext.envs.results import checked_reset, checked_step, scalars
from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.joint import ABSENT, ACTING, TRUNCATED, JointFormat
from tianshou_ext.tree import Info, Raw


class ParallelEnvAdapter(gym.Env):
    """One joint step of a PettingZoo env per Gymnasium step.

    The reward is the mean over `possible_agents`. `info["agent_rewards"]` and
    `info["agent_returns"]` hold each agent's own, in that order. An episode ends when no agent is
    left. With `state=True` the observation also holds the env's `state()`.
    """

    def __init__(self, env: ParallelEnv | AECEnv, *, state: bool = False) -> None:
        self.env = env = as_parallel(env)
        self.agents: list[Hashable] = list(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise UsageError("The env must list every agent that can ever appear in possible_agents.")
        named = {str(agent): agent for agent in self.agents}
        if len(named) < len(self.agents):
            named = {repr(agent): agent for agent in self.agents}
        state_space = getattr(env, "state_space", None) if state else None
        if state and state_space is None:
            raise UsageError("use_state needs an env that has state() and state_space.")
        self.format = JointFormat(
            {name: env.observation_space(agent) for name, agent in named.items()},
            {name: env.action_space(agent) for name, agent in named.items()},
            state_space,
        )
        self.observation_space = self.format.observation_space
        self.action_space = self.format.action_space
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self._acting: list[int] = []
        self._returns = np.zeros(len(self.agents))
        self.log(())
        self._logged: dict[str, dict[Hashable, Raw]] = {}

    def log(self, keys: Sequence[str]) -> None:
        """From now on `info` has each of these, as the mean over the agents who gave it."""
        self._keys = keys
        self._totals = Totals(keys)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        super().reset(seed=seed)
        obs, infos = checked_reset(self.env.reset(seed=seed, options=options))
        self._check_keys(self.env.agents, observations=obs)
        self._totals.reset()
        self._acting = []
        self._returns = np.zeros(len(self.agents))
        self._logged = {}
        return self._observe(obs, infos, {}, {}), self._info(np.zeros(len(self.agents)))

    def step(self, action: np.ndarray) -> tuple[Raw, float, bool, bool, Info]:
        parts = self.format.action_space.agents
        return self.step_agents({self.agents[i]: parts[i].to_env(action) for i in self._acting})

    def step_agents(self, actions: dict[Hashable, Raw]) -> tuple[Raw, float, bool, bool, Info]:
        obs, rewards, terminations, truncations, infos = checked_step(self.env.step(actions))
        self._check_keys(actions, observations=obs, rewards=rewards, terminations=terminations, truncations=truncations)
        reward = scalars([rewards.get(agent, 0.0) for agent in self.agents], np.float64, "reward for an agent")
        self._returns = self._returns + reward
        joint = self._observe(obs, infos, terminations, truncations)
        truncated = not self._acting and TRUNCATED in joint["status"].tolist()
        return (
            joint,
            float(reward.sum()) / len(reward),
            not (self._acting or truncated),
            truncated,
            self._info(reward) | self._log(infos),
        )

    def _log(self, infos: Mapping) -> Info:
        """At the episode's end, the mean is over the agents' latest values."""
        now: Info = {}
        for key in (*self._keys, *self._totals.names):
            given = {
                agent: info[key]
                for agent, info in {**infos, None: infos}.items()
                if isinstance(info, Mapping) and key in info
            }
            if given := {agent: value for agent, value in given.items() if key not in UNASKED or is_number(value)}:
                self._logged.setdefault(key, {}).update(given)
                now |= {key: _mean(given, key)} if key in self._totals.names else {}
        ended = {} if self._acting else {key: _mean(values, key) for key, values in self._logged.items()}
        return (self._totals.added_to(now) if self._totals.names else {}) | ended

    def _check_keys(self, agents: Iterable[Hashable], **results: object) -> None:
        """A value under a wrong key would otherwise read as an absent agent, or as no reward."""
        for name, result in results.items():
            if not isinstance(result, Mapping):
                raise UsageError(f"The env's {name} must be a dict keyed by agent, not {type(result).__name__}.")
            # PettingZoo allows extra entries, such as "common", beside the agents' own.
            missing = [agent for agent in agents if agent not in result]
            if missing and (strangers := [key for key in result if key not in self.agents]):
                raise UsageError(f"The env's {name} have the keys {strangers}, and none for the agents {missing}.")

    def _info(self, reward: np.ndarray) -> Info:
        return {"agent_rewards": reward, "agent_returns": self._returns}

    def _observe(self, obs: Mapping, infos: Mapping, terminations: Mapping, truncations: Mapping) -> Raw:
        live = set(self.env.agents)
        status = []
        if strangers := live.difference(self.agents):
            raise UsageError(f"Agents {sorted(map(str, strangers))} appeared, but are not in possible_agents.")
        for i, agent in enumerate(self.agents):
            if agent not in obs or terminations.get(agent):
                status.append(ABSENT)
            elif truncations.get(agent):
                status.append(TRUNCATED if i in self._acting else ABSENT)
            else:
                status.append(ACTING if agent in live else ABSENT)
        self._acting = [i for i, value in enumerate(status) if value == ACTING]
        self.seen = {self.agents[i]: (obs[self.agents[i]], infos.get(self.agents[i]) or {}) for i in self._acting}
        """The observation and the info of each agent that is to act, as the env gave them."""
        present = {i: agent for i, agent in enumerate(self.agents) if status[i] != ABSENT}
        return self.format.observe(
            {i: obs[agent] for i, agent in present.items()},
            {i: infos.get(agent) for i, agent in present.items()},
            np.array(status, np.int8),
            self.env.state() if self.format.state_space is not None and present else None,
        )

    def plain(self, _: Raw, *rest: Raw) -> Raw:
        """The latest result of `reset` or `step`, in the form that `PlainTeam` gives."""
        obs, infos = ({agent: pair[i] for agent, pair in self.seen.items()} for i in (0, 1))
        return obs, *rest[:-1], rest[-1] | {AGENT_INFOS: infos}

    def render(self) -> Raw:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _mean(values: Mapping[Hashable, Raw], key: str) -> float:
    return scalars(list(values.values()), np.float64, f"info[{key!r}]").mean()


TURN_BASED = (
    "This env is turn-based: it changes after each agent's move, so the agents cannot act at once. "
    "Use ppo, recurrent-ppo or dqn, which learn it by self-play."
)
AGENT_INFOS = "tianshou_ext/agent_infos"


class PlainTeam(gym.Wrapper):
    """Observations and actions are dicts by agent, as the env has them. The agents' infos are in `AGENT_INFOS`."""

    env: ParallelEnvAdapter

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> Raw:
        return self.env.plain(*self.env.reset(seed=seed, options=options))

    def step(self, action: Raw) -> Raw:
        return self.env.plain(*self.env.step_agents(action))


def as_parallel(env: object) -> ParallelEnv:
    if isinstance(env, AECEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            raise UsageError(TURN_BASED)
        return aec_to_parallel(env)
    if not isinstance(env, ParallelEnv):
        raise UsageError(f"ParallelEnvAdapter needs a PettingZoo env, not {type(env).__name__}.")
    return env
