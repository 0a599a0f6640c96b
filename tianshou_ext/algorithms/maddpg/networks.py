"""All agents' actors, or critics, behind one call: batched by group, or the user's own, one by one.

Actors map `obs["agents"]` to raw joint actions, [batch, columns]. Critics take joint actions as
[batch, columns], or one version per critic as [agent, batch, columns], and give [agent, batch].
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from tianshou_ext.errors import UsageError
from tianshou_ext.nets.encoders import Encoder, join
from tianshou_ext.nets.heads import output_of
from tianshou_ext.nets.layers import MLP, EnsembleLinear, select, uniform_parameter
from tianshou_ext.nets.own_encoder import OwnEncoder
from tianshou_ext.spaces.observations import tree_space
from tianshou_ext.spaces.privileged import for_actor
from tianshou_ext.spaces.team import Team
from tianshou_ext.tree import Fields, SpaceTree, Tree, tree_map


class Part(nn.Module):
    """The networks of some agents, which one optimizer trains."""

    agents: Tensor
    members: Tensor | None
    stacked = True
    """Whether the first axis of each parameter is a member."""

    def __init__(self, agents: list[int], owners: list[int]) -> None:
        super().__init__()
        self.size = max(owners) + 1
        self.register_buffer("agents", torch.tensor(agents), persistent=False)
        self.register_buffer("members", torch.tensor(owners) if self.size < len(owners) else None, persistent=False)

    @property
    def learns(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters())

    def squared_weights(self) -> Tensor:
        """Per agent, the sum of squares of the weight matrices and kernels."""
        weights = [p for name, p in self.named_parameters() if p.ndim > 1 and "bias" not in name]
        if not self.stacked:
            return torch.stack([weight.square().sum() for weight in weights]).sum(0, keepdim=True)
        return select(torch.stack([weight.square().flatten(1).sum(1) for weight in weights]).sum(0), self.members)


class _Own(Part):
    stacked = False

    def __init__(self, agent: int, net: nn.Module) -> None:
        super().__init__([agent], [0])
        self.net = net
        self.to(next(net.parameters()).device)


class TeamNetwork(nn.Module):
    parts: Any

    def squared_weights(self, share: Tensor) -> Tensor:
        """Each agent's `share` of its squared weights, summed."""
        return torch.stack(
            [(part.squared_weights() * share[part.agents]).sum() for part in self.parts if part.learns]
        ).sum()


def _own_parts(team: Team, nets: Mapping[Hashable, nn.Module], role: str) -> nn.ModuleList:
    return nn.ModuleList(_Own(i, net) for i, net in enumerate(team.in_order(nets, role)))


class OwnActors(TeamNetwork):
    def __init__(self, team: Team, nets: Mapping[Hashable, nn.Module]) -> None:
        super().__init__()
        self.parts = _own_parts(team, nets, "actor")

    def forward(self, agents_obs: Fields) -> Tensor:
        return torch.cat([output_of(part.net, agents_obs[f"agent_{i}"]) for i, part in enumerate(self.parts)], -1)


class OwnCritics(TeamNetwork):
    def __init__(self, team: Team, nets: Mapping[Hashable, nn.Module], use_state: bool) -> None:
        super().__init__()
        self.parts = _own_parts(team, nets, "critic")
        self.use_state = use_state
        seen = [team.tree["state"]] if use_state else team.tree["agents"].values()
        self.encoders = nn.ModuleList(Encoder(space) for space in seen).to(self.parts[0].agents.device)
        if any(True for _ in self.encoders.parameters()):
            raise UsageError("Your own critics get flat observations. For images, use MADDPG.from_spaces.")

    def forward(self, obs: Fields, present: Tensor, act: Tensor) -> Tensor:
        if self.use_state:
            seen = self.encoders[0](obs["state"])
        else:
            encoded = [encoder(obs["agents"][f"agent_{i}"]) for i, encoder in enumerate(self.encoders)]
            seen = torch.cat([features * present[i, :, None] for i, features in enumerate(encoded)], -1)
        act = act.expand(len(self.parts), -1, -1)
        return torch.stack([part.net(seen, act[i]).view(-1) for i, part in enumerate(self.parts)])


class GroupEncoders(Part):
    """The user's encoder, one for each group of like agents. The layers after it see its features."""

    stacked = False

    def __init__(self, team: Team, make: Callable[[Space], nn.Module], critic_only: Sequence[str]) -> None:
        super().__init__(list(range(len(team.agents))), [0] * len(team.agents))
        self.team = team
        seen = [for_actor(group.space, critic_only) for group in team.groups]
        nets = [OwnEncoder(make, tree_space(space), space) for space in seen]
        self.nets: Any = nn.ModuleList(nets)
        self.spaces = [spaces.Box(-np.inf, np.inf, (net.out_size,)) for net in nets]

    def forward(self, agents_obs: Fields) -> list[Tensor]:
        return [net(obs) for net, obs in zip(self.nets, self.team.grouped(agents_obs, torch.stack), strict=True)]


class GroupActor(Part):
    identity: Tensor

    def __init__(
        self, space: SpaceTree, agents: list[int], owners: list[int], hidden: Sequence[int], actions: int
    ) -> None:
        super().__init__(agents, owners)
        self.encoder = Encoder(space, self.size)
        width = 0 if self.members is None else len(agents)  # A shared actor is told which agent it acts for.
        self.register_buffer("identity", torch.eye(len(agents))[:, None, :width], persistent=False)
        self.mlp = MLP(self.encoder.out_size + width, hidden, actions, ensemble_size=self.size).reading(
            self.encoder.out_size
        )

    def forward(self, obs: Tree, members: Tensor | None, agents: slice = slice(None)) -> Tensor:
        x = self.encoder.forward(obs, members)
        if self.identity.shape[-1]:
            x = torch.cat([x, self.identity[agents].expand(-1, x.shape[1], -1)], -1)
        return self.mlp.forward(x, members)


class BatchedActors(TeamNetwork):
    order: Tensor

    def __init__(
        self, team: Team, hidden: Sequence[int], share: bool, own: GroupEncoders | None, critic_only: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.team = team
        self._own = [] if own is None else [own]
        seen = own.spaces if own else [for_actor(group.space, critic_only) for group in team.groups]
        self.parts = nn.ModuleList(
            GroupActor(space, group.agents, team.owners(group.agents, share), hidden, group.actions.size)
            for group, space in zip(team.groups, seen, strict=True)
        ).extend(self._own)
        columns = np.concatenate([np.flatnonzero(team.column_agent == i) for g in team.groups for i in g.agents])
        self.register_buffer("order", torch.as_tensor(columns.argsort()), persistent=False)

    def forward(self, agents_obs: Fields) -> Tensor:
        seen = self._own[0](agents_obs) if self._own else self.team.grouped(agents_obs, torch.stack)
        groups = zip(self.parts, seen, strict=False)
        outputs = [part.forward(obs, part.members).transpose(0, 1).flatten(1) for part, obs in groups]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1).index_select(-1, self.order)

    def alone(self, agent: int, obs: Tree) -> Tensor:
        """One agent's raw action, from its observation alone."""
        group = self.team.group_of[agent]
        part = self.parts[group]
        position = self.team.groups[group].agents.index(agent)
        members = torch.tensor([position]) if part.members is None else part.members[position : position + 1]
        obs = self._own[0].nets[group](obs) if self._own else obs
        return part.forward(tree_map(lambda x: x.unsqueeze(0), obs), members, slice(position, position + 1)).squeeze(0)


class _CriticEnsemble(Part):
    """Every agent's critic. A critic encodes all observations of one group with the same layers."""

    def __init__(
        self,
        team: Team,
        hidden: Sequence[int],
        encoder_sizes: Sequence[int],
        share: bool,
        sources: list[tuple[SpaceTree, int]],
        use_state: bool,
    ) -> None:
        """`sources` are the spaces that it sees, each with the number of agents who have it."""
        agents = list(range(len(team.agents)))
        super().__init__(agents, team.owners(agents, share))
        self.team = team
        self.use_state = use_state
        encoders = [Encoder(space, self.size) for space, _ in sources]
        layers = [MLP(encoder.out_size, encoder_sizes, ensemble_size=self.size) for encoder in encoders]
        self.encoders = nn.ModuleList(encoders)
        self.encoder_layers = nn.ModuleList(layers)
        seen = sum(layer.out_size * count for layer, (_, count) in zip(layers, sources, strict=True))
        # The first layer is split, so that observations, which all critics share, are not copied for each.
        width = hidden[0] if hidden else 1
        self.obs_layer = EnsembleLinear(self.size, seen, width)
        self.obs_layer.fields = seen
        self.action_weight = uniform_parameter(seen + team.size, self.size, team.size, width)
        self.mlp = MLP(width, hidden[1:], 1, ensemble_size=self.size) if hidden else None
        # A critic that several agents share must know whose value to give.
        self.agent_bias = None if self.members is None else nn.Parameter(torch.zeros(self.size, len(agents), width))

    @torch.no_grad()
    def rescale(self, shift: float, factor: float) -> None:
        if self.mlp is not None:
            return self.mlp.rescale(shift, factor)
        self.obs_layer.bias.sub_(shift)
        for part in (*self.obs_layer.parameters(), self.action_weight, self.agent_bias):
            if part is not None:
                part.div_(factor)

    def forward(self, sources: list[Tree], present: Tensor, act: Tensor) -> Tensor:
        members = self.members
        features = []
        for g, source in enumerate(sources):
            rows = tree_map(lambda x: x.flatten(0, 1).unsqueeze(0), source)
            encoded = self.encoder_layers[g](self.encoders[g](rows, members), members)
            encoded = encoded.unflatten(1, (-1, present.shape[1]))
            if not self.use_state:
                encoded = encoded * torch.stack([present[i] for i in self.team.groups[g].agents]).unsqueeze(-1)
            features.append(encoded.transpose(1, 2).flatten(2))
        x = self.obs_layer.forward(join(features), members)
        x = torch.baddbmm(x, act.expand(len(x), -1, -1), select(self.action_weight, members))
        if self.agent_bias is not None:
            x = x + self.agent_bias[members, self.agents].unsqueeze(1)
        return (x if self.mlp is None else self.mlp.forward(torch.relu_(x), members)).squeeze(-1)


class BatchedCritics(TeamNetwork):
    def __init__(
        self,
        team: Team,
        hidden: Sequence[int],
        encoder_sizes: Sequence[int],
        share: bool,
        use_state: bool,
        own: GroupEncoders | None,
    ) -> None:
        super().__init__()
        self.team = team
        self.use_state = use_state
        self._own = [] if own is None else [own]
        seen = own.spaces if own else [group.space for group in team.groups]
        sources = [(space, len(group.agents)) for space, group in zip(seen, team.groups, strict=True)]
        sources = [(team.tree["state"], 1)] if use_state else sources
        self.parts = nn.ModuleList(
            [_CriticEnsemble(team, hidden, encoder_sizes, share, sources, use_state), *self._own]
        )

    def forward(self, obs: Fields, present: Tensor, act: Tensor) -> Tensor:
        if self.use_state:
            sources = [tree_map(lambda x: x.unsqueeze(0), obs["state"])]
        else:
            sources = self._own[0](obs["agents"]) if self._own else self.team.grouped(obs["agents"], torch.stack)
        return self.parts[0].forward(sources, present, act)
