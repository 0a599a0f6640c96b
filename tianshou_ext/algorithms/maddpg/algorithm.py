from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from tianshou.algorithm.algorithm_base import TrainingStats
from tianshou.algorithm.optim import OptimizerFactory
from torch import Tensor, nn

from tianshou_ext.algorithms.base.batches import TeamBatch
from tianshou_ext.algorithms.base.off_policy import OffPolicyLearner
from tianshou_ext.algorithms.base.settings import adam_pair, own_or
from tianshou_ext.algorithms.maddpg import recipe
from tianshou_ext.algorithms.maddpg.networks import (
    BatchedActors,
    BatchedCritics,
    GroupEncoders,
    OwnCritics,
    TeamNetwork,
)
from tianshou_ext.algorithms.maddpg.policy import MADDPGPolicy
from tianshou_ext.algorithms.maddpg.settings import MADDPGConfig, MADDPGExploration, MADDPGLearning
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.engine.target import Target
from tianshou_ext.losses.reduce import mean_weights, spread_of, weighted_mean
from tianshou_ext.losses.td import UNLIKELY, at_cut, steps_followed, td_target
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.table import Table
from tianshou_ext.replay.transitions import Rewards, joint_transitions
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.references import find
from tianshou_ext.spaces.joint import ABSENT, ACTING
from tianshou_ext.spaces.team import Team
from tianshou_ext.tree import Fields, Tree, tree_map

_METRICS = ("actor_loss", "critic_loss", "q_mean", "q_min", "q_max", "td_error", "return")
_MIN_NOISE = 0.1
_RECENT_ROWS = 512
Critics = Mapping[Hashable, nn.Module] | TeamNetwork


@dataclass(kw_only=True)
class MADDPGStats(TrainingStats):
    agents: dict[str, dict[str, float]] = field(default_factory=dict)

    def get_loss_stats_dict(self) -> dict[str, float]:
        return {f"{agent}/{name}": value for agent, values in self.agents.items() for name, value in values.items()}


class MADDPG(OffPolicyLearner):
    """Decentralised actors, each trained against its own critic of the joint observation and action.

    `critics` maps each agent to a network called as `critic(obs, act)`, where `obs` is all agents'
    observations, flat and side by side (or the state), and `act` is the joint action.
    """

    Learning = MADDPGLearning
    Config = MADDPGConfig
    Stats = MADDPGStats
    auto = staticmethod(recipe.auto)
    multi_agent = True
    needs_obs_next = True
    too_large = "Or use mappo, which keeps no replay buffer and shares one critic between the agents."
    policy: MADDPGPolicy
    settings: MADDPGLearning
    own_columns: Tensor
    action_values: Tensor

    def __init__(
        self,
        *,
        policy: MADDPGPolicy,
        policy_optim: OptimizerFactory,
        critics: Critics,
        critic_optim: OptimizerFactory,
        critics2: Critics | None = None,
        gradient_steps: int = 1,
        seed: int | None = None,
        compile: bool = False,
        **settings: object,
    ) -> None:
        super().__init__(policy, settings, seed, compile, gradient_steps)
        team = policy.team
        use_state = self.settings.use_state
        limit = self.settings.max_grad_norm
        team.check_state(use_state)
        given = [nets for nets in (critics, critics2) if nets is not None]
        self.critics: Any = nn.ModuleList(
            nets if isinstance(nets, TeamNetwork) else OwnCritics(team, nets, use_state) for nets in given
        )
        self.target_actors: Any = Target(policy.actors)
        self.target_critics: Any = Target(self.critics)
        self.policy_optims: Any = nn.ModuleList(
            Optimizer(part, policy_optim, limit, part.stacked) for part in policy.actors.parts if part.learns
        )
        self.critic_optims: Any = nn.ModuleList(
            Optimizer(nn.ModuleList(twins), critic_optim, limit, twins[0].stacked)
            for twins in zip(*(network.parts for network in self.critics), strict=True)
            if twins[0].learns
        )
        self._check_no_shared_weights("Give each agent its own, or use from_spaces with share_parameters.")
        own = torch.as_tensor(team.column_agent == np.arange(len(team.agents))[:, None])
        self.register_buffer("own_columns", own.to(self.runner.device, torch.float32), persistent=False)
        sizes = torch.tensor([agent.map.size for agent in team.agents], device=self.runner.device)
        self.register_buffer("action_values", sizes, persistent=False)

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: MADDPGConfig) -> MADDPGPolicy:
        team = Team(observation_space, action_space)
        own = _own_encoders(team, config, config.critic_only)
        return MADDPGPolicy(
            actors=BatchedActors(team, config.hidden_sizes, config.share_parameters, own, config.critic_only),
            observation_space=observation_space,
            action_space=action_space,
            normalize_obs=config.normalize_obs,
            **MADDPGExploration.pick(config.to_dict()),
        )

    @classmethod
    def build_parts(cls, policy: MADDPGPolicy, config: MADDPGConfig) -> Values:
        policy.team.check_state(config.use_state)

        def critics() -> BatchedCritics:
            own = None if config.use_state else _own_encoders(policy.team, config)
            hidden = own_or(config.critic_hidden_sizes, config.hidden_sizes)
            return BatchedCritics(
                policy.team, hidden, config.encoder_sizes, config.share_parameters, config.use_state, own
            )

        return {
            "critics": critics(),
            "critics2": critics() if config.twin_critics else None,
            **adam_pair(config.lr, config.actor_lr, config.critic_lr),
        }

    @property
    def _actor_delay(self) -> int:
        return self.settings.actor_delay

    def _noise(self, rng: np.random.Generator, size: int) -> Fields:
        settings = self.settings
        policy = self.policy
        shape = size, policy.team.size
        noise: Fields = {}
        if policy.has_choices:
            noise |= {"gumbel_next": _gumbel(rng, shape), "actor": {"gumbel": _gumbel(rng, shape)}}
        if policy.has_box and settings.policy_noise:
            drawn = settings.policy_noise * rng.standard_normal(shape, dtype=np.float32)
            noise["target_noise"] = drawn.clip(-settings.noise_clip, settings.noise_clip) * policy.team.column_is_box
        return noise

    def _gather(self, table: Table, index: Tensor, rewards: Rewards, relabel: object) -> Fields:
        settings = self.settings
        return joint_transitions(table, index, settings.n_step, settings.gamma, rewards, settings.cut_n_step)

    def _gather_for_actor(self, table: Table, index: Tensor) -> Fields:
        batch = super()._gather_for_actor(table, index)
        return batch | {"valid": batch["obs"]["status"] == ACTING}

    def _weighted(self, batch: Fields) -> Fields:
        """The losses have the agent on the first axis."""
        batch = batch | {name: batch[name].transpose(0, 1) for name in batch.keys() & {"valid", "reward", "discount"}}
        weight = mean_weights(batch["valid"], dim=1)
        return batch | {
            "weight": weight,
            "loss_weight": weight * batch["importance"] if "importance" in batch else weight,
        }

    def _view(self, obs: Tree) -> tuple[Fields, Tensor, Tensor]:
        """Normalised observations, who is present as [agent, batch], and the same per action column."""
        present = (obs["status"] != ABSENT).float()
        return self.policy.normalized(obs), present.T, present @ self.own_columns

    def _cut(self, batch: TeamBatch) -> TeamBatch:
        """The batch, with each return ending before the first joint action that some agent's actor would not take."""
        policy = self.policy
        act = batch["act_next"].flatten(0, 1)
        obs, _, columns = self._view(tree_map(lambda x: x[:, :-1].flatten(0, 1), batch["obs_next"]))
        raw = policy.actors(obs["agents"])
        best = policy.squash(raw, obs.get("legal"), None)
        # Per column, how far the action's log-probability is below the likeliest, under the actors' own noise.
        noise = max(policy.exploration.exploration_noise, _MIN_NOISE)
        below = ((act - best).square() / (2 * noise**2)).where(policy.is_box, (best - act) * raw) * columns
        followed = (below @ self.own_columns.T <= UNLIKELY * self.action_values).all(-1)
        cut = steps_followed(followed.view(batch["act_next"].shape[:2]))
        batch = batch.copy()
        batch["reward"] = at_cut(batch["reward"].permute(1, 2, 0), cut).T
        batch["discount"] = at_cut(batch["discount"].permute(1, 2, 0), cut).T
        batch["obs_next"] = tree_map(lambda x: at_cut(x, cut), batch["obs_next"])
        return batch

    def _critic_optimizers(self) -> list[Optimizer]:
        return list(self.critic_optims)

    def _value_heads(self) -> list[Any]:
        return [critics.parts[0] for nets in (self.critics, self.target_critics.net) for critics in nets]

    @torch.no_grad()
    def _target(self, batch: TeamBatch) -> Tensor:
        """[A, B]: y_i = R_i + discount_i min_twin Q'_i(s', a'), with the target actors' noisy joint action a'."""
        if self._cuts_n_step:
            batch = self._cut(batch)
        obs, present, columns = self._view(batch["obs_next"])
        act = self.policy.squash(self.target_actors.net(obs["agents"]), obs.get("legal"), batch.get("gumbel_next"))
        if self.policy.has_box and self.settings.policy_noise:
            act = (act + batch["target_noise"]).clamp(-1, 1)
        q_next = torch.stack([critics(obs, present, act * columns) for critics in self.target_critics.net]).amin(0)
        return td_target(batch["reward"], batch["discount"], q_next)

    def _critic_loss(self, batch: TeamBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Scalar: L = sum_i mean(td_loss(Q_i(s, a), y_i)) over [twin, B], plus critic_l2 / 2 |weights|^2."""
        settings = self.settings
        weight = batch["weight"]
        target = self._target(batch)
        obs, present, columns = self._view(batch["obs"])
        q = torch.stack([critics(obs, present, batch["act"] * columns) for critics in self.critics])
        losses = weighted_mean(self._td_loss(q, target, batch).mean(0), batch["loss_weight"], dim=1)
        loss = losses.sum()
        valid = weight > 0
        if settings.critic_l2:
            for critics in self.critics:
                loss = loss + settings.critic_l2 / 2 * critics.squared_weights(weight.sum(1))
        td = (q.detach() - target).abs().mean(0) * valid
        q = q.detach().mean(0)
        seen = valid.any(1)
        return loss, {
            "critic_loss": losses.detach(),
            "q_mean": weighted_mean(q, weight, dim=1),
            "q_min": q.where(valid, torch.inf).amin(1).where(seen, 0.0),
            "q_max": q.where(valid, -torch.inf).amax(1).where(seen, 0.0),
            "td_error": weighted_mean(td, weight, dim=1),
            "td": td.sum(0) / valid.sum(0).clamp(min=1),
            **self._target_moments(target, weight, dim=1),
        }

    def _actor_loss(self, batch: TeamBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Scalar: L = sum_i mean(-Q_i(s, a with a_i = mu_i(o_i)) + logit_penalty mean(raw_i^2)) over [B].

        Imitation and actor_l2 / 2 |weights|^2 are added. Q_i is the first twin.
        """
        settings = self.settings
        policy = self.policy
        weight = batch["weight"]
        own = self.own_columns
        obs, present, columns = self._view(batch["obs"])
        raw = policy.actors(obs["agents"])
        fresh = policy.squash(raw, obs.get("legal"), batch.get("gumbel"), settings.gumbel_temperature)
        # Critic i sees agent i's fresh action beside the others' stored ones.
        act = torch.lerp(batch["act"] * columns, fresh * columns, own.unsqueeze(1))
        q = self.critics[0](obs, present, act)
        objective = -q
        if settings.logit_penalty:
            objective = objective + settings.logit_penalty * (own / own.sum(1, keepdim=True)) @ raw.square().T
        losses = weighted_mean(objective, weight, dim=1)
        loss = losses.sum()
        if "expert" in batch:
            std = torch.stack([spread_of(*agent) for agent in zip(q, weight, strict=True)]).mean()
            counted = weight.amax(0).sign()
            loss = loss + self._imitation_loss(
                policy.mean_or_logits(raw), batch, counted / counted.sum().clamp(min=1), std
            )
        if settings.actor_l2:
            loss = loss + settings.actor_l2 / 2 * policy.actors.squared_weights(weight.sum(1))
        return loss, {"actor_loss": losses.detach()}

    def _step(self, batch: TeamBatch) -> dict[str, Tensor]:
        loss, stats = self._critic_loss(batch)
        minimize(loss, *self.critic_optims)
        return stats

    def _actor_step(self, batch: TeamBatch) -> dict[str, Tensor]:
        """Minimise `_actor_loss`, and then move all target networks: target += tau (online - target)."""
        loss, stats = self._actor_loss(batch)
        minimize(loss, *self.policy_optims)
        self.target_actors.follow(self.settings.tau)
        self.target_critics.follow(self.settings.tau)
        return stats

    def stat_names(self) -> list[str]:
        return [f"{agent}/{metric}" for agent in self.policy.team.names for metric in _METRICS]

    def _stats(self, rows: Rows, values: Values) -> MADDPGStats:
        if (returns := _latest_returns(rows)) is not None:
            values["return"] = returns.tolist()
        return MADDPGStats(
            agents={
                agent: {metric: values[metric][i] if metric in values else 0.0 for metric in _METRICS}
                for i, agent in enumerate(self.policy.team.names)
            }
        )


def _latest_returns(rows: Rows) -> np.ndarray | None:
    """Each agent's return in the episode that each env finished last, averaged over the envs."""
    newest = torch.from_numpy(rows.buffer.last_index[rows.lengths > 0])
    recent = rows.table.walk(newest, 1 - _RECENT_ROWS, 1).numpy()[:, ::-1]
    done = rows.columns["done"][recent]
    ends = recent[np.arange(len(recent)), done.argmax(1)][done.any(1)]
    return rows.optional("info", "agent_returns")[ends].mean(0) if len(ends) else None


def _own_encoders(team: Team, config: MADDPGConfig, hidden: tuple[str, ...] = ()) -> GroupEncoders | None:
    return None if config.encoder is None else GroupEncoders(team, find(config.encoder, "encoder"), hidden)


def _gumbel(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return -np.log(rng.standard_exponential(shape, dtype=np.float32).clip(1e-20))
