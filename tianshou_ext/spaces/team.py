"""Who the agents are, and which of them can run as one batched network."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, cast

from gymnasium import Space

from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.actions import ACTION_SPACES, check_action_space
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.spaces.joint import AgentActions, JointActionSpace
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import Fields, SpaceTree, Tree, tree_map

Value = TypeVar("Value")


@dataclass
class Group:
    """Agents with equal observation spaces and equally shaped actions."""

    space: SpaceTree
    actions: AgentActions
    agents: list[int] = field(default_factory=list)


class Team(Columns):
    def __init__(self, observation_space: Space, action_space: Space) -> None:
        if not isinstance(action_space, JointActionSpace):
            raise UsageError(
                "MADDPG and MAPPO need the spaces of tianshou_ext.ParallelEnvAdapter(env). "
                "For one agent use PPO, DQN, REDQ or RNNSAC."
            )
        super().__init__(action_space)
        self.names = [agent.name for agent in self.agents]
        self.tree = cast(Fields, space_tree(observation_space))
        self.groups: list[Group] = []
        self.group_of: list[int] = []
        for i, agent in enumerate(self.agents):
            check_action_space(agent.space, "MADDPG", ACTION_SPACES)
            space = self.tree["agents"][f"agent_{i}"]
            kinds = [(group.space, group.actions.counts, group.actions.size) for group in self.groups]
            kind = (space, agent.counts, agent.size)
            self.group_of.append(kinds.index(kind) if kind in kinds else len(kinds))
            if kind not in kinds:
                self.groups.append(Group(space, agent))
            self.groups[self.group_of[-1]].agents.append(i)

    def in_order(self, nets: Mapping[Hashable, Value], role: str) -> list[Value]:
        named = {repr(agent) if repr(agent) in self.names else str(agent): net for agent, net in nets.items()}
        if set(named) != set(self.names):
            raise UsageError(f"Give one {role} per agent, keyed by {self.names}, not by {list(named)}.")
        return [named[name] for name in self.names]

    def check_state(self, needed: bool) -> None:
        if needed and "state" not in self.tree:
            raise UsageError("use_state needs the env's state: wrap it as ParallelEnvAdapter(env, state=True).")

    def owners(self, agents: list[int], share: bool) -> list[int]:
        """For each of these agents, which set of weights it uses, counted from 0."""
        roles = [(self.group_of[i], self.names[i].rstrip("0123456789")) if share else i for i in agents]
        distinct = list(dict.fromkeys(roles))
        return [distinct.index(role) for role in roles]

    def grouped(self, agents_obs: Fields, stack: Callable[..., Tree]) -> list[Tree]:
        """Each group's observations, stacked as [agent, batch, ...]."""
        return [
            tree_map(lambda *parts: stack(parts), *(agents_obs[f"agent_{i}"] for i in group.agents))
            for group in self.groups
        ]
