"""Several agents' observations and actions as one joint observation and one flat action."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.actions import ACTION_SPACES, ActionMap, random_actions
from tianshou_ext.spaces.masks import flat_mask, info_mask, mask_size, split_mask
from tianshou_ext.spaces.observations import batch_stacker, space_tree, stacker, tree_space, zeros
from tianshou_ext.spaces.structured import ActionFormat, is_structured, option_counts
from tianshou_ext.tree import Fields, Info, Raw, Tree, take, tree_map

ABSENT, ACTING, TRUNCATED = range(3)
"""An agent's `status`. A truncated agent acts no more, but its last observation bootstraps."""
AGENT_INFO_KEYS: tuple[str, ...] = ("agent_rewards", "agent_returns")


class AgentActions:
    """One agent's columns in the joint action: [-1, 1] for a Box, and a score per option otherwise."""

    def __init__(self, name: str, space: Any, start: int) -> None:
        self.format = ActionFormat(space) if is_structured(space) else None
        self.name = name
        self.env_space = space
        self.space = self.format.space if self.format else space
        if not isinstance(self.space, ACTION_SPACES):
            raise UsageError(
                f"Agent {name} acts in {space}, which is not supported. "
                "Wrap the env so that it takes a Box, Discrete, MultiDiscrete or MultiBinary action."
            )
        self.map = ActionMap(self.space)
        self.counts = option_counts(self.space)
        self.box_size = self.map.size - len(self.counts)
        self.size = self.box_size + sum(self.counts)
        self.columns = slice(start, start + self.size)
        self.options = slice(start + self.box_size, start + self.size)
        ends = (self.options.start + np.cumsum(self.counts, dtype=int)).tolist()
        self.choices = [slice(end - count, end) for end, count in zip(ends, self.counts, strict=True)]

    def to_env(self, joint_action: np.ndarray) -> Raw:
        if self.map.is_index:
            return int(joint_action[self.columns].argmax() + self.space.start)
        flat = joint_action[self.columns.start : self.options.start]
        if self.choices:
            flat = np.r_[flat, [joint_action[choice].argmax() for choice in self.choices]]
        action = self.map.to_env(flat)[0]
        return self.format.restore(action) if self.format else action

    def to_env_batch(self, joint_actions: np.ndarray) -> Raw:
        chosen = [joint_actions[:, choice].argmax(1) for choice in self.choices]
        box = joint_actions[:, self.columns.start : self.options.start]
        actions = self.map.to_env(np.column_stack([box, *chosen]))
        return self.format.restore_batch(actions) if self.format else actions

    def from_env(self, action: Raw) -> np.ndarray:
        """An env action as the agent's own columns."""
        flat = self.map.from_env(np.asarray(self.format.flatten(action) if self.format else action)).ravel()
        chosen = zip(self.counts, flat[self.box_size :].astype(int), strict=True)
        return np.concatenate([flat[: self.box_size], *(np.eye(count)[i] for count, i in chosen)])

    def mask(self, info: Info) -> np.ndarray | None:
        return info_mask(self.format.flat_info(info) if self.format else info, mask_size(self.space))


class JointActionSpace(spaces.Box):
    """A flat Box, as Tianshou requires, that remembers which columns are whose."""

    def __init__(self, agent_spaces: Mapping[str, Space]) -> None:
        self.agents: list[AgentActions] = []
        low: list[float] = []
        for name, space in agent_spaces.items():
            agent = AgentActions(name, space, len(low))
            self.agents.append(agent)
            if agent.box_size:
                low += np.where(agent.map.bounded[: agent.box_size], -1.0, -np.inf).tolist()
            low += [0.0] * sum(agent.counts)
        high = np.where(np.isinf(low), np.inf, 1).astype(np.float32)
        super().__init__(np.array(low, np.float32), high, dtype=np.float32)


class JointFormat:
    """Builds joint observations: `agents`, `status`, `legal` if any action is discrete, and `state`."""

    def __init__(
        self,
        observation_spaces: Mapping[str, Space],
        action_spaces: Mapping[str, Space],
        state_space: Space | None = None,
    ) -> None:
        self.observation_spaces = dict(observation_spaces)
        self.state_space = state_space
        self.action_space = JointActionSpace(action_spaces)
        agents = self.action_space.agents
        self._stackers = [stacker(observation_spaces[a.name], f"The observation of {a.name}") for a in agents]
        self._batch_stackers = [batch_stacker(observation_spaces[a.name], f"obs[{a.name!r}]") for a in agents]
        self._mask_sizes = [mask_size(agent.space) for agent in agents]
        trees = {
            f"agent_{i}": split_mask(space_tree(observation_spaces[agent.name]), size, batch_dims=0)[0]
            for i, (agent, size) in enumerate(zip(agents, self._mask_sizes, strict=True))
        }
        tree: Fields = {"agents": trees, "status": spaces.Box(0, 2, (len(agents),), np.int8)}
        if any(agent.counts for agent in agents):
            tree["legal"] = spaces.MultiBinary(self.action_space.shape[0])
        if state_space is not None:
            tree["state"] = space_tree(state_space)
            self._stack_state = stacker(state_space, "state()")
        self.saw_mask_in_info = False
        self.observation_space = tree_space(tree)
        self._blank = zeros(tree)

    def observe(
        self, obs: Mapping[int, Raw], infos: Mapping[int, Raw], status: np.ndarray, state: Raw = None
    ) -> Fields:
        """`obs` and `infos` are keyed by the agent's position. Agents left out read as zeros."""
        blanks = enumerate(self._blank["agents"].items())
        agents = {key: None if i in obs else tree_map(np.copy, blank) for i, (key, blank) in blanks}
        joint: Fields = {"agents": agents, "status": status}
        legal = np.ones(self.action_space.shape, np.int8)
        for i, raw in obs.items():
            seen, mask = split_mask(self._stackers[i]([raw]), self._mask_sizes[i])
            joint["agents"][f"agent_{i}"] = take(seen, 0)
            if mask is not None:
                mask = flat_mask(mask)[0]
            elif (mask := self.action_space.agents[i].mask(infos.get(i) or {})) is not None:
                self.saw_mask_in_info = True
            if mask is not None and mask.any():
                legal[self.action_space.agents[i].options] = mask
        if "legal" in self._blank:
            joint["legal"] = legal
        if state is not None:
            joint["state"] = take(self._stack_state([state]), 0)
        elif self.state_space is not None:
            joint["state"] = tree_map(np.copy, self._blank["state"])
        return joint

    def observe_batch(self, obs: Mapping[str, Raw], status: np.ndarray) -> Fields:
        """`obs` has a batch for each agent, by name. In a row, all the agents have the same `status`."""
        agents = self.action_space.agents
        joint: Fields = {"agents": {}, "status": status.astype(np.int8)[:, None].repeat(len(agents), 1)}
        legal = np.ones((len(status), *self.action_space.shape), np.int8)
        for i, (agent, stack) in enumerate(zip(agents, self._batch_stackers, strict=True)):
            joint["agents"][f"agent_{i}"], mask = split_mask(stack(obs[agent.name]), self._mask_sizes[i])
            if mask is not None:
                legal[:, agent.options] = (allowed := flat_mask(mask)) | ~allowed.any(1, keepdims=True)
        joint |= {"legal": legal} if "legal" in self._blank else {}
        if self.state_space is not None:
            joint["state"] = tree_map(lambda blank: blank[None].repeat(len(status), 0), self._blank["state"])
        return joint


def random_joint_action(space: JointActionSpace, obs: Tree, rng: np.random.Generator) -> np.ndarray:
    """For `obs`, which is a batch of one. An illegal option's score is below all others."""
    penalty = 3 * obs["legal"][0] - 3 if isinstance(obs, dict) and "legal" in obs else 0
    return rng.uniform(-1, 1, space.shape) + penalty


def random_action(agent: AgentActions, obs: Tree, info: Info, rng: np.random.Generator) -> Raw:
    """A random legal action in the env's form, for `obs`, which is a batch of one."""
    legal = legal_options(agent, obs, info)
    action = agent.map.to_env(random_actions(rng, agent.map, 1, None if legal is None else legal[None]))[0]
    return agent.format.restore(action) if agent.format else action


def legal_options(agent: AgentActions, obs: Tree, info: Info) -> np.ndarray | None:
    mask = split_mask(obs, mask_size(agent.space))[1]
    return agent.mask(info) if mask is None else flat_mask(mask)[0]
