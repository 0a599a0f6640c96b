"""A team's actors, critic and action distribution. The agents of a role share one network, and run as one batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_ext.algorithms.mappo.settings import MAPPOConfig
from tianshou_ext.algorithms.ppo.networks import initialized, value_head
from tianshou_ext.nets.distributions import Distribution, Gaussian, Mixed, MultiCategorical, Output
from tianshou_ext.nets.encoders import Encoder
from tianshou_ext.nets.heads import GaussianHead, Trunk, logits_of, output_of
from tianshou_ext.nets.layers import MLP
from tianshou_ext.nets.own_encoder import OwnEncoder
from tianshou_ext.settings.references import find
from tianshou_ext.spaces.joint import ABSENT, AgentActions
from tianshou_ext.spaces.observations import tree_space
from tianshou_ext.spaces.privileged import for_actor
from tianshou_ext.spaces.team import Team
from tianshou_ext.tree import Fields, SpaceTree, Tree, tree_map

_SUMMARY = 64
"""Wider encodings are narrowed to this before a critic joins those of all the agents."""


class Roles(nn.Module):
    """Splits what is per agent by role, and joins it again."""

    agent_order: Tensor
    column_order: Tensor

    def __init__(self, team: Team, share: bool) -> None:
        super().__init__()
        owners = np.array(team.owners(list(range(len(team.agents))), share))
        self.team = team
        self.members = [np.flatnonzero(owners == role).tolist() for role in range(owners.max() + 1)]
        self.actions = [team.agents[agents[0]] for agents in self.members]
        self.spaces = [team.groups[team.group_of[agents[0]]].space for agents in self.members]
        order = np.concatenate(self.members)
        columns = np.concatenate([np.flatnonzero(team.column_agent == agent) for agent in order])
        for name, table in (("agent_order", order), ("column_order", columns)):
            self.register_buffer(name, torch.as_tensor(table.argsort()), persistent=False)

    def observations(self, agents_obs: Fields) -> list[Tree]:
        """Each role's observations, as [batch, agent, ...]."""
        parts = ([agents_obs[f"agent_{agent}"] for agent in agents] for agents in self.members)
        return [tree_map(lambda *own: torch.stack(own, 1), *trees) for trees in parts]

    def columns(self, joint: Tensor) -> list[Tensor]:
        """Each role's part of [batch, columns], as [batch, agent, own columns]."""
        return [torch.stack([joint[:, self.team.agents[i].columns] for i in agents], 1) for agents in self.members]

    def joined_columns(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.flatten(1) for part in parts], 1).index_select(1, self.column_order)

    def per_agent(self, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1).index_select(1, self.agent_order)


def _own_distribution(actions: AgentActions) -> Distribution:
    if not actions.box_size:
        return MultiCategorical(actions.counts)
    return Mixed(actions.box_size, actions.counts) if actions.counts else Gaussian(actions.box_size)


class TeamDistribution(Distribution):
    """Independent agents. Actions are joint ones, and all else comes per agent, as [batch, agent]."""

    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.size = roles.team.size
        self.parts = {str(role): _own_distribution(actions) for role, actions in enumerate(roles.actions)}

    def params(self, output: Output, mask: Tensor | None = None) -> Fields:
        masks = [None] * len(output) if mask is None else self.roles.columns(mask)
        return {
            role: part.params(own, None if legal is None else legal[..., actions.box_size :])
            for (role, part), own, legal, actions in zip(
                self.parts.items(), output, masks, self.roles.actions, strict=True
            )
        }

    def columns(self, output: Output) -> Tensor:
        return self.roles.joined_columns([Distribution.columns(self, own) for own in output])

    def noise(self, rng: np.random.Generator, *lead: int) -> np.ndarray:
        shape = (*lead, self.size)
        is_box = self.roles.team.column_is_box
        return np.where(is_box, rng.standard_normal(shape), rng.gumbel(size=shape)).astype(np.float32)

    def sample(self, params: Fields, noise: Tensor | None) -> Tensor:
        noises = [None] * len(params) if noise is None else self.roles.columns(noise)
        columns = []
        for (role, part), own, actions in zip(self.parts.items(), noises, self.roles.actions, strict=True):
            flat = part.sample(params[role], own)
            split = actions.box_size
            hot = [
                flat[..., split + i, None] == torch.arange(count, device=flat.device)
                for i, count in enumerate(actions.counts)
            ]
            columns.append(torch.cat([value.float() for value in (flat[..., :split], *hot)], -1))
        return self.roles.joined_columns(columns)

    def log_prob(self, params: Fields, act: Tensor) -> Tensor:
        values = []
        for (role, part), own, actions in zip(
            self.parts.items(), self.roles.columns(act), self.roles.actions, strict=True
        ):
            box, *options = own.split([actions.box_size, *actions.counts], -1)
            chosen = [hot.argmax(-1, keepdim=True) for hot in options]
            flat = torch.cat([box, *(index.float() for index in chosen)] if actions.box_size else chosen, -1)
            values.append(part.log_prob(params[role], flat))
        return self.roles.per_agent(values)

    def entropy(self, params: Fields) -> Tensor:
        return self.roles.per_agent([part.entropy(params[role]) for role, part in self.parts.items()])

    def kl(self, old: Fields, new: Fields) -> Tensor:
        return self.roles.per_agent([part.kl(old[role], new[role]) for role, part in self.parts.items()])


def _encoder(space: SpaceTree, config: MAPPOConfig) -> Encoder | OwnEncoder:
    return (
        Encoder(space)
        if config.encoder is None
        else OwnEncoder(find(config.encoder, "encoder"), tree_space(space), space)
    )


class _Indexed(nn.Module):
    """Hidden layers on [batch, agent, features], which also tell each of several agents which one it is."""

    identity: Tensor

    def __init__(self, in_size: int, agents: int, config: MAPPOConfig) -> None:
        super().__init__()
        self.register_buffer("identity", torch.eye(agents)[:, : agents if agents > 1 else 0], persistent=False)
        self.mlp = MLP(in_size + self.identity.shape[1], config.hidden_sizes, activation=config.activation).reading(
            in_size
        )

    def forward(self, features: list[Tensor], agents: slice = slice(None)) -> Tensor:
        return self.mlp.forward(torch.cat([*features, self.identity[agents].expand(features[0].shape[0], -1, -1)], -1))


class RoleActor(nn.Module):
    def __init__(self, space: SpaceTree, actions: AgentActions, agents: int, config: MAPPOConfig) -> None:
        super().__init__()
        self.encoder = initialized(_encoder(for_actor(space, config.critic_only), config), config)
        self.body = initialized(_Indexed(self.encoder.out_size, agents, config), config)
        layers = (self.body.mlp.out_size, (), actions.size, config.activation)
        head = GaussianHead(*layers, config.log_std_init) if actions.box_size else MLP(*layers)
        self.head = initialized(head, config, last_gain=0.01)

    def forward(self, obs: Tree, agents: slice = slice(None)) -> Output:
        return self.head.forward(self.body.forward([self.encoder.forward(obs)], agents))


class OwnActor(nn.Module):
    """The user's network for one agent."""

    def __init__(self, net: nn.Module, box: bool) -> None:
        super().__init__()
        self.net = net
        self.box = box

    def forward(self, obs: Tree, agents: slice = slice(None)) -> Output:
        obs = tree_map(lambda x: x[:, 0], obs)
        return (
            tuple(x.unsqueeze(1) for x in output_of(self.net, obs))
            if self.box
            else logits_of(self.net, obs).unsqueeze(1)
        )


class TeamActors(nn.Module):
    def __init__(self, roles: Roles, nets: Iterable[nn.Module]) -> None:
        super().__init__()
        self.roles = roles
        self.nets: Any = nn.ModuleList(nets)

    def forward(self, obs: Fields) -> list[Output]:
        return [net.forward(own) for net, own in zip(self.nets, self.roles.observations(obs["agents"]), strict=True)]


class TeamCritic(nn.Module):
    """Each agent's value, as [batch, agent]: from its own observation, and from all of them or from the state."""

    def __init__(self, roles: Roles, config: MAPPOConfig) -> None:
        super().__init__()
        self.roles = roles
        self.joins = config.centralized_critic and not config.use_state

        def encoding(encoder: Encoder | OwnEncoder) -> Trunk:
            wide = config.centralized_critic and encoder.out_size > 2 * _SUMMARY
            return initialized(Trunk(encoder, (_SUMMARY,) if wide else (), config.activation), config)

        encoders = [encoding(_encoder(space, config)) for space in roles.spaces]
        self.state = encoding(Encoder(roles.team.tree["state"])) if config.use_state else None
        widths = [(encoder.out_size, len(agents)) for encoder, agents in zip(encoders, roles.members, strict=True)]
        joined = sum(width * count for width, count in widths) if self.joins else 0
        context = self.state.out_size if self.state else joined
        bodies = [initialized(_Indexed(width + context, count, config), config) for width, count in widths]
        self.encoders = nn.ModuleList(encoders)
        self.bodies = nn.ModuleList(bodies)
        self.heads = nn.ModuleList(value_head(body.mlp.out_size, (), config) for body in bodies)

    def forward(self, obs: Fields) -> Tensor:
        own = [net(seen) for net, seen in zip(self.encoders, self.roles.observations(obs["agents"]), strict=True)]
        context = [] if self.state is None else [self.state(obs["state"])]
        if self.joins:
            present = [torch.stack([obs["status"][:, i] != ABSENT for i in agents], 1) for agents in self.roles.members]
            context = [(x * there.unsqueeze(-1)).flatten(1) for x, there in zip(own, present, strict=True)]
        values = [
            head(body([x, *(part.unsqueeze(1).expand(-1, x.shape[1], -1) for part in context)])).squeeze(-1)
            for x, body, head in zip(own, self.bodies, self.heads, strict=True)
        ]
        return self.roles.per_agent(values)
