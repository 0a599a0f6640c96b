from collections.abc import Hashable, Mapping

import numpy as np
from gymnasium import Space
from torch import Tensor, nn

from tianshou_ext.algorithms.base.policy import TeamPolicy
from tianshou_ext.algorithms.mappo.networks import OwnActor, Roles, TeamActors, TeamDistribution
from tianshou_ext.algorithms.mappo.settings import MAPPOConfig
from tianshou_ext.algorithms.ppo.policy import PPOPolicy
from tianshou_ext.collect.acting import Decision
from tianshou_ext.nets.distributions import Output
from tianshou_ext.nets.heads import GaussianHead
from tianshou_ext.spaces.team import Team
from tianshou_ext.tree import Fields, Tree, tree_map


class MAPPOPolicy(TeamPolicy, PPOPolicy):
    """Every agent's actor. Each sees only its own observation.

    `actors` maps each agent to a network that gives logits, or for a Box action (mean, standard deviation).
    The spaces are those of a `ParallelEnvAdapter`.
    """

    def __init__(
        self,
        *,
        actors: Mapping[Hashable, nn.Module] | TeamActors,
        observation_space: Space,
        action_space: Space,
        deterministic_eval: bool = MAPPOConfig.deterministic_eval,
        normalize_obs: bool = MAPPOConfig.normalize_obs,
    ) -> None:
        self.team = team = Team(observation_space, action_space)
        if not isinstance(actors, TeamActors):
            nets = zip(team.in_order(actors, "actor"), team.agents, strict=True)
            actors = TeamActors(Roles(team, share=False), [OwnActor(net, agent.box_size > 0) for net, agent in nets])
        super().__init__(
            actor=actors,
            action_space=action_space,
            observation_space=observation_space,
            deterministic_eval=deterministic_eval,
            action_scaling=False,
            normalize_obs=normalize_obs,
        )
        self.distribution = TeamDistribution(actors.roles)

    def actor_output(self, normalized_obs: Tree) -> Output:
        return self.actor.forward(normalized_obs)

    def set_exploration_std(self, std: np.ndarray) -> None:
        for net, agents in zip(self.actor.nets, self.actor.roles.members, strict=True):
            if isinstance(net.head, GaussianHead):
                net.head.set_std(np.mean([std[self.team.agents[i].columns] for i in agents], 0))

    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        legal = inputs["obs"].get("legal")
        return super().compute(inputs | ({} if legal is None else {"mask": legal != 0}))

    def raw_action(self, agent: int, obs: Tree) -> Tensor:
        if self.normalizer is not None:
            obs = self.normalizer.subtree(obs, "agents", f"agent_{agent}")
        role, agents = next((role, agents) for role, agents in enumerate(self.actor.roles.members) if agent in agents)
        place = agents.index(agent)
        output = self.actor.nets[role].forward(tree_map(lambda x: x.unsqueeze(1), obs), slice(place, place + 1))
        return (output[0] if isinstance(output, tuple) else output)[:, 0]

    def box_action(self, raw: Tensor) -> Tensor:
        return raw

    def random_actions(self, decision: Decision) -> np.ndarray:
        legal = decision.inputs["obs"].get("legal", 1)
        return self.map_action_inverse(self.rng.uniform(-1, 1, decision.act.shape) + 3 * (legal - 1))

    def map_action_inverse(self, act: Tree) -> np.ndarray:
        return self.team.one_hot(np.asarray(act), np.asarray(act))
