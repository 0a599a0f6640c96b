from typing import Any

import torch
from gymnasium import Space
from tianshou.algorithm.optim import OptimizerFactory
from torch import Tensor, nn

from tianshou_ext.algorithms.mappo import recipe
from tianshou_ext.algorithms.mappo.networks import RoleActor, Roles, TeamActors, TeamCritic
from tianshou_ext.algorithms.mappo.policy import MAPPOPolicy
from tianshou_ext.algorithms.mappo.settings import MAPPOConfig, MAPPOLearning
from tianshou_ext.algorithms.ppo.algorithm import PPO
from tianshou_ext.engine.device import send
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.surrogate import bound_loss
from tianshou_ext.nets.heads import output_of
from tianshou_ext.replay.table import Table
from tianshou_ext.spaces.joint import ABSENT, ACTING
from tianshou_ext.spaces.team import Team
from tianshou_ext.tree import Fields, Tree


class MAPPO(PPO):
    """PPO's loss on one stream of steps per agent. Each agent has its own reward, advantage and end.

    `critic(obs)` takes the joint observation of a `ParallelEnvAdapter`, and gives [batch, agents].
    """

    Learning = MAPPOLearning
    Config = MAPPOConfig
    auto = staticmethod(recipe.auto)
    multi_agent = True
    policy: MAPPOPolicy

    def __init__(
        self, *, policy: MAPPOPolicy, critic: nn.Module | None = None, optim: OptimizerFactory, **options: Any
    ) -> None:
        if not isinstance(policy, MAPPOPolicy):
            raise UsageError(f"{type(policy).__name__} acts for one agent. Use MAPPOPolicy, or PPO.")
        super().__init__(policy=policy, critic=critic, optim=optim, **options)

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: Any) -> MAPPOPolicy:
        roles = Roles(Team(observation_space, action_space), config.share_parameters)
        parts = zip(roles.spaces, roles.actions, roles.members, strict=True)
        return MAPPOPolicy(
            actors=TeamActors(
                roles, [RoleActor(space, actions, len(agents), config) for space, actions, agents in parts]
            ),
            observation_space=observation_space,
            action_space=action_space,
            deterministic_eval=config.deterministic_eval,
            normalize_obs=config.normalize_obs,
        )

    @classmethod
    def _build_critic(cls, policy: Any, config: Any) -> nn.Module:
        policy.team.check_state(config.use_state)
        return TeamCritic(policy.actor.roles, config)

    def _per_agent(self, fields: Fields, table: Table, index: Tensor) -> Fields:
        """A sample is a joint step, with an element for each agent."""
        samples = fields["samples"]
        if "legal" in samples["obs"]:
            samples["mask"] = samples["obs"]["legal"] != 0
        valid = table.read(index, "obs", "status") == ACTING
        after = table.read(index, "obs_next", "status")
        same_episode = send(fields["same_episode"], table.device).unsqueeze(1) & valid & (after == ACTING)
        return fields | {"valid": valid, "same_episode": same_episode, "terminated": after == ABSENT}

    def _critic_values(self, obs: Tree) -> Tensor:
        values = output_of(self.critic, obs)
        if values.shape != obs["status"].shape:
            raise UsageError(
                f"The critic gave shape {tuple(values.shape)}, not (batch, agents) = {tuple(obs['status'].shape)}."
            )
        return values

    def _value_heads(self) -> list[Any]:
        return [] if self.critic is None else list(self.critic.heads)

    def _beyond_bounds(self, params: Fields) -> Tensor | None:
        roles = self.policy.actor.roles
        bounded = [actions.box_size and actions.map.bounded[: actions.box_size].all() for actions in roles.actions]
        parts = [
            bound_loss(own["mean"]) if box else torch.zeros_like(next(iter(own.values()))[..., 0])
            for own, box in zip(params.values(), bounded, strict=True)
        ]
        return roles.per_agent(parts) if any(bounded) else None
