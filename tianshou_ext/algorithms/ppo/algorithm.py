import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space
from tianshou.algorithm.algorithm_base import OnPolicyAlgorithm, TrainingStats
from tianshou.algorithm.optim import AdamOptimizerFactory, OptimizerFactory
from tianshou.data import ReplayBuffer
from tianshou.data.types import RolloutBatchProtocol
from torch import Tensor, nn

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.ppo import recipe
from tianshou_ext.algorithms.ppo.luck import lambda_for, luck_in
from tianshou_ext.algorithms.ppo.networks import actor_head, initialized, policy_options, value_head
from tianshou_ext.algorithms.ppo.policy import PPOPolicy
from tianshou_ext.algorithms.ppo.rollout import Rollout
from tianshou_ext.algorithms.ppo.settings import PPOConfig, PPOLearning
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import weighted_mean
from tianshou_ext.losses.surrogate import adapt_kl_coef, bound_loss, probability_ratio, surrogate_loss, value_loss
from tianshou_ext.nets.distributions import Output, Params
from tianshou_ext.nets.heads import Network, Trunk, output_of
from tianshou_ext.replay.returns import gae
from tianshou_ext.replay.rows import Rows
from tianshou_ext.settings.declared import Values, value_at
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.tree import Fields, State, Tree, leaves, take, tree_map

_PREDICTION_ELEMENTS = 2**23
"""Observation elements per forward pass over a whole collection, which bounds memory for images."""
_STEPS_PER_ESTIMATE = 40
_NEWEST_SHARE = 0.5
"""Of a collection's targets, in the centre and the unit of the values."""

_ENTROPY_UNDER_A_PRICE = 0.05
"""A policy that has grown sure of a costly choice tries no other, however high the price."""


@dataclass(kw_only=True)
class PPOStats(TrainingStats):
    loss: float = 0.0
    policy_loss: float = 0.0
    value_loss: float = 0.0
    explained_variance: float = 0.0
    kl: float = 0.0
    entropy: float = 0.0
    clip_fraction: float = 0.0
    kl_coef: float = 0.0
    ent_coef: float = 0.0
    lr: float = 0.0
    gae_lambda: float | None = None
    """Only where it is chosen automatically."""


class PPO(Learner, OnPolicyAlgorithm):
    """The clipped surrogate with an optional adaptive KL penalty. `critic(obs)` gives one value per row."""

    Learning: ClassVar[type[PPOLearning]] = PPOLearning
    Config: ClassVar[type[PPOLearning]] = PPOConfig
    Stats = PPOStats
    auto = staticmethod(recipe.auto)
    _guesses: ClassVar[bool] = False
    """Whether it must infer what it cannot see, so that its rewards hold the luck of its own guesses."""
    policy: PPOPolicy
    settings: PPOLearning

    def __init__(
        self,
        *,
        policy: PPOPolicy,
        critic: nn.Module | None = None,
        optim: OptimizerFactory,
        seed: int | None = None,
        compile: bool = False,
        **settings: object,
    ) -> None:
        super().__init__(policy, settings, seed, compile)
        if self.settings.use_gae != (critic is not None):
            raise UsageError("Give PPO a critic, or set use_gae=False and give it none.")
        self.critic: Any = critic
        networks = nn.ModuleList([policy.actor] if critic is None else [policy.actor, critic])
        self.optim = Optimizer(networks, optim, self.settings.max_grad_norm)
        self.progress.update(env_steps=0, kl_coef=self.settings.kl_coef)
        # So that a large gradient of the critic does not leave the actor's little of a shared limit.
        self.optim.clipped_apart = sum(p.requires_grad for p in policy.actor.parameters())
        policy.priming = True

    def count_env_steps(self, steps: int) -> None:
        self.progress["env_steps"] += steps
        self.policy.priming = not self.progress["env_steps"]

    def stat_names(self) -> list[str]:
        chosen = self.settings.gae_lambda == "auto" and self.settings.use_gae
        return [name for name in super().stat_names() if chosen or name != "gae_lambda"]

    def _value_heads(self) -> list[Any]:
        return [] if self.critic is None else [self.critic.head]

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        self.policy.priming = not self.progress["env_steps"]

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: Any) -> PPOPolicy:
        trunk = cls._trunk(observation_space, action_space, config)
        actor = Network(trunk, actor_head(trunk.out_size, (), action_space, config))
        return PPOPolicy(actor=actor, **policy_options(observation_space, action_space, config))

    @staticmethod
    def _trunk(observation_space: Space, action_space: Space, config: PPOConfig) -> Trunk:
        encoder = config.make_encoder(observation_space, action_space)
        return initialized(Trunk(encoder, config.hidden_sizes, config.activation), config)

    @classmethod
    def _build_critic(cls, policy: Any, config: Any) -> nn.Module:
        spaces = (policy.observation_space, policy.action_space)
        trunk = policy.actor.trunk if config.share_layers else cls._trunk(*spaces, config)
        return Network(trunk, value_head(trunk.out_size, (), config))

    @classmethod
    def build_parts(cls, policy: Any, config: PPOConfig) -> Values:
        critic = cls._build_critic(policy, config) if config.use_gae else None
        return {"critic": critic, "optim": AdamOptimizerFactory(lr=config.lr, eps=1e-5)}

    # What recurrent PPO and MAPPO replace.

    def _arrange(self, rows: Rows) -> Rollout:
        index, linked = rows.ordered()
        obs, mask = rows.inputs("obs", index, self.policy.mask_size)
        units = {"obs": obs, "act": rows.columns["act"][index]} | ({} if mask is None else {"mask": mask})
        return Rollout(rows, index, linked, np.arange(len(index)), np.ones(len(index), bool), units)

    def _units_per_batch(self, batch_size: int) -> int:
        return batch_size

    def _networks(self, batch: Fields) -> tuple[Output, Tensor | None]:
        """The actor's output and the critic's values."""
        actor, critic, obs = self.policy.actor, self.critic, self.policy.normalized(batch["obs"])
        if isinstance(actor, Network) and isinstance(critic, Network) and actor.trunk is critic.trunk:
            features = actor.trunk.forward(obs)
            return actor.head(features), critic.head(features).squeeze(-1)
        return self.policy.actor_output(obs), None if critic is None else self._critic_values(obs)

    def _critic_values(self, obs: Tree) -> Tensor:
        return output_of(self.critic, obs).view(-1)

    def _values(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """The critic's values of `obs` and `obs_next`, in time order."""

        def value(batch: Fields) -> Tensor:
            return self._critic_values(self.policy.normalized(batch["obs"]))

        values = self._predict(value, {"obs": rollout.units["obs"]})
        next_values, cuts = np.roll(values, -1, 0), ~rollout.linked
        last_obs = rollout.rows.inputs("obs_next", rollout.index[cuts], self.policy.mask_size)[0]
        next_values[cuts] = self._predict(value, {"obs": last_obs})
        return values, next_values

    # The step.

    def _forward(self, batch: Fields) -> tuple[Params, Tensor | None]:
        output, value = self._networks(batch)
        return self.policy.distribution.params(output, batch.get("mask")), value

    def _loss(self, batch: Fields) -> tuple[Tensor, dict[str, Tensor]]:
        settings, distribution, weight = self.settings, self.policy.distribution, batch["weight"]
        params, value = self._forward(batch)
        ratio = probability_ratio(distribution.log_prob(params, batch["act"]), batch["log_prob"])
        loss = weighted_mean(surrogate_loss(ratio, batch["advantage"], settings.eps_clip), weight)
        stats = {"policy_loss": loss.detach()}
        if value is not None:
            error = weighted_mean(value_loss(value, batch["value"], batch["return"], settings.vf_clip), weight)
            loss, stats["value_loss"] = loss.add(error, alpha=settings.vf_coef), error.detach()
        if settings.bound_coef and (beyond := self._beyond_bounds(params)) is not None:
            loss = loss + settings.bound_coef * weighted_mean(beyond, weight)
        if "ent_coef" in batch:
            loss = loss - batch["ent_coef"] * weighted_mean(distribution.entropy(params), weight)
        if "kl_coef" in batch:
            loss = loss + batch["kl_coef"] * weighted_mean(distribution.kl(batch["params"], params), weight)
        return loss, stats | {"loss": loss.detach()}

    def _beyond_bounds(self, params: Params) -> Tensor | None:
        actions = self.policy.actions
        clipped = "mean" in params and actions.bound == "clip" and actions.bounded[: params["mean"].shape[-1]].all()
        return bound_loss(params["mean"]) if clipped else None

    def _step(self, batch: Fields) -> dict[str, Tensor]:
        loss, stats = self._loss(batch)
        minimize(loss, self.optim)
        return stats

    # The host.

    def _predict(self, fn: Callable[[Fields], Tree], units: Fields) -> Any:
        """`fn` over all units, in as few pieces as memory allows."""
        count = len(leaves(units)[0])
        size = max(1, _PREDICTION_ELEMENTS * count // sum(leaf.size for leaf in leaves(units)))
        with self.runner.predicting():
            pieces = [fn(self.runner.tensors(take(units, slice(i, i + size)))) for i in range(0, count, size)]
        return tree_map(lambda *parts: torch.cat(parts).cpu().numpy(), *pieces)

    def _old_policy(self, batch: Fields) -> Fields:
        params = self._forward(batch)[0]
        return {"params": params, "log_prob": self.policy.distribution.log_prob(params, batch["act"])}

    def _policy_change(self, batch: Fields) -> dict[str, Tensor]:
        new, distribution = self._old_policy(batch), self.policy.distribution
        ratio = probability_ratio(new["log_prob"], batch["log_prob"])
        return {
            "kl": distribution.kl(batch["params"], new["params"]),
            "entropy": distribution.entropy(new["params"]),
            "clip_fraction": ((ratio - 1).abs() > self.settings.eps_clip).float(),
        }

    def _estimate(self, rollout: Rollout, rewards: np.ndarray, first: bool) -> tuple[np.ndarray, np.ndarray]:
        """Put advantages and value targets in the rollout. Returns values and returns, in the env's units."""
        settings, (scale, centre) = self.settings, self._unit_of(rollout)
        values = next_values = np.zeros(len(rewards))
        if self.critic is not None:
            values, next_values = (centre + scale * part.astype(np.float64) for part in self._values(rollout))
            next_values[rollout.terminated] = 0
        gae_lambda = settings.gae_lambda if settings.use_gae else 1.0
        if gae_lambda == "auto":
            if first:
                errors = (rewards + settings.gamma * next_values - values) / scale
                paid = rewards / scale if self._guesses else None
                self.progress["td_noise"] = luck_in(errors, rollout.linked, self.progress.get("td_noise", 0.0), paid)
            gae_lambda = lambda_for(self.progress["td_noise"], settings.gamma)
        advantage = gae(rewards, values, next_values, rollout.linked, settings.gamma, gae_lambda)
        returns = values + advantage
        if first and settings.return_scaling:
            targets = (returns - centre) / scale
            self._follow_targets(float(targets.mean()), float(np.square(targets).mean()), _NEWEST_SHARE)
            scale, centre = self._unit_of(rollout)
        # In one common unit, or the agent with the largest rewards would drown the others.
        rollout.units["advantage"] = (advantage * (scale.min() / scale))[rollout.position]
        rollout.units["return"] = ((returns - centre) / scale).astype(np.float32)[rollout.position]
        rollout.units.setdefault("value", ((values - centre) / scale).astype(np.float32)[rollout.position])
        return values, returns

    def _unit_of(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """The unit and the centre of each row's value."""
        return self.way.popart.scale.reshape(-1)[rollout.agent], self.way.popart.shift.reshape(-1)[rollout.agent]

    def _apply_schedules(self) -> dict[str, float]:
        """Set the learning rate, and give the weights of the loss terms that are in use."""
        settings, steps, coefficients = self.settings, self.progress["env_steps"], {}
        if settings.lr_schedule:
            self.optim.set_lr(value_at(settings.lr_schedule, steps))
        if settings.ent_coef_schedule:
            first, now = self.totals  # A schedule that ends with the run follows that end when it moves.
            follows = settings.ent_coef_schedule[-1][0] == first
            coefficients["ent_coef"] = value_at(settings.ent_coef_schedule, steps * first // now if follows else steps)
        elif settings.ent_coef:
            coefficients["ent_coef"] = settings.ent_coef
        elif self.way.prices.any() and not Columns(self.policy.action_space).column_is_box.any():
            coefficients["ent_coef"] = _ENTROPY_UNDER_A_PRICE
        if settings.kl_coef:
            coefficients["kl_coef"] = self.progress["kl_coef"]
        return coefficients

    def update(self, buffer: ReplayBuffer, batch_size: int | None, repeat: int) -> PPOStats:
        """Learn from all of `buffer` for `repeat` epochs."""
        started = time.monotonic()
        with self._learning_mode():
            stats = self._learn(Rows(buffer), batch_size, repeat)
        self._step_lr_schedulers()
        stats.train_time = time.monotonic() - started
        return stats

    def _begin(self, rows: Rows) -> tuple[Rollout, np.ndarray]:
        """The rollout, with what the policy is now, and its rewards."""
        rows.require_obs_next("PPO")
        rollout = self._arrange(rows)
        rollout.units |= self._predict(self._old_policy, rollout.units)
        self.way.catch_up(rows, all_new=True)
        return rollout, rollout.rewards(self.way.read)

    def catch_up_critic(self, buffer: ReplayBuffer, batch_size: int, steps: int) -> None:
        """A KL penalty holds the actor in place where it shares the critic's layers."""
        if self.critic is None:
            return
        (rollout, rewards), done = self._begin(Rows(buffer)), 0
        optimizer = Optimizer(self.critic, AdamOptimizerFactory(lr=self.optim.get_lr()), self.settings.max_grad_norm)
        while done < steps:
            self._estimate(rollout, rewards, first=True)
            batches = rollout.minibatches(self.rng, self._units_per_batch(batch_size), normalize=False)
            for batch in map(self.runner.tensors, itertools.islice(batches, _STEPS_PER_ESTIMATE)):
                params, value = self._forward(batch)
                drift = self.policy.distribution.kl(batch["params"], params)
                minimize(weighted_mean((value - batch["return"]).square() + drift, batch["weight"]), optimizer)
                done += 1

    def _learn(self, rows: Rows, batch_size: int | None, repeat: int) -> PPOStats:
        settings, coefficients = self.settings, self._apply_schedules()
        rollout, rewards = self._begin(rows)
        values, returns = self._estimate(rollout, rewards, first=True)
        unit = min(self._unit_of(rollout)[0].min(), 1.0)

        size = self._units_per_batch(batch_size) if batch_size else len(rollout.valid)
        scalars = {name: np.array(value, np.float32) for name, value in coefficients.items()}
        collected: dict[str, list[Tensor]] = defaultdict(list)
        for epoch in range(repeat):
            if epoch and settings.recompute_advantage:
                self._estimate(rollout, rewards, first=False)
            for batch in rollout.minibatches(self.rng, size, settings.advantage_normalization, unit):
                self.progress["updates"] += 1
                for name, value in self.runner(self._step, batch | scalars).items():
                    collected[name].append(value)

        stats: Values = self._fetch_means(collected) | coefficients
        for name, per_unit in self._predict(self._policy_change, rollout.units).items():
            stats[name] = float(rollout.in_time_order(per_unit).mean())
        if self.critic is not None and returns.var() > 0:
            stats["explained_variance"] = float(1 - (returns - values).var() / returns.var())
        if settings.gae_lambda == "auto" and settings.use_gae:
            stats["gae_lambda"] = lambda_for(self.progress["td_noise"], settings.gamma)
        self.progress["kl_coef"] = adapt_kl_coef(self.progress["kl_coef"], stats["kl"], settings.kl_target)
        self.progress["env_steps"] += rows.env_steps
        if self.policy.normalizer is not None and not self.policy.priming:
            self.policy.update_normalizer(rollout.observations)
        self.policy.priming = False
        return PPOStats(**stats, lr=self.optim.get_lr())

    def _update_with_batch(self, batch: RolloutBatchProtocol, batch_size: int | None, repeat: int) -> PPOStats:
        with self._as_sampled() as (rows, _):
            return self._learn(rows, batch_size, repeat)
