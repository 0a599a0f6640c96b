import itertools
import time
from collections.abc import Callable, Iterator, Mapping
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
from tianshou_ext.algorithms.ppo.adaptive_lambda import lambda_for, td_noise_after, td_statistics
from tianshou_ext.algorithms.ppo.advantages import Advantages
from tianshou_ext.algorithms.ppo.loss import Minibatch, ppo_loss
from tianshou_ext.algorithms.ppo.networks import (
    build_actor,
    build_critic,
    policy_options,
)
from tianshou_ext.algorithms.ppo.policy import PPOPolicy
from tianshou_ext.algorithms.ppo.rollout import Rollout
from tianshou_ext.algorithms.ppo.schedules import entropy_coefficient, first_pace, next_pace
from tianshou_ext.algorithms.ppo.settings import PPOConfig, PPOLearning
from tianshou_ext.engine.bursts import Packed, fetch, packed
from tianshou_ext.engine.device import send
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import mean_weights, weighted_mean
from tianshou_ext.losses.surrogate import adapt_kl_coef, bound_loss, probability_ratio
from tianshou_ext.nets.distributions import Output, Params
from tianshou_ext.nets.heads import Network, output_of
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.table import Table
from tianshou_ext.settings.declared import Values, value_at
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.tree import Fields, State, Tree, leaves, take, tree_map

_PREDICTION_ELEMENTS = 2**23
"""Observation elements per forward pass over a whole collection, which bounds memory for images."""
_STEPS_PER_ESTIMATE = 40
_POPART_RATE = 0.5
"""PopArt's step size, per collection."""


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
    _infers_state: ClassVar[bool] = False
    """Whether the policy must infer a hidden state, so that its own guesses add noise to its rewards."""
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
        # So that a large gradient of the critic does not use up the actor's share of the clipping norm.
        self.optim.clipped_apart = sum(p.requires_grad for p in policy.actor.parameters())
        policy.priming = True

    def count_env_steps(self, steps: int) -> None:
        self.progress["env_steps"] += steps
        self.policy.priming = not self.progress["env_steps"]

    def protect_clone(self, collections: float) -> None:
        """Nothing pulls PPO back to the expert, so the normaliser is pinned, and the actor's steps follow the KL."""
        self.progress["pace"], self.progress["pace_kl"] = first_pace(collections)
        if self.policy.normalizer is not None:
            self.policy.normalizer.pin()

    def stat_names(self) -> list[str]:
        return [name for name in super().stat_names() if self._adapts_lambda or name != "gae_lambda"]

    def _value_heads(self) -> list[Any]:
        return [] if self.critic is None else [self.critic.head]

    def set_extra_state(self, state: State) -> None:
        super().set_extra_state(state)
        self.policy.priming = not self.progress["env_steps"]

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: Any) -> PPOPolicy:
        actor = build_actor(observation_space, action_space, config)
        return PPOPolicy(actor=actor, **policy_options(observation_space, action_space, config))

    @classmethod
    def _build_critic(cls, policy: Any, config: Any) -> nn.Module:
        return build_critic(policy.actor, policy.observation_space, policy.action_space, config)

    @classmethod
    def build_parts(cls, policy: Any, config: PPOConfig) -> Values:
        critic = cls._build_critic(policy, config) if config.use_gae else None
        return {"critic": critic, "optim": AdamOptimizerFactory(lr=config.lr, eps=1e-5)}

    # What recurrent PPO and MAPPO replace.

    def _arrange(self, table: Table, index: Tensor, same_episode: Tensor, longest: int) -> Fields:
        """The fields of a `Rollout` that depend on what a sample is. `index` and `same_episode` are on the host."""
        rows = torch.arange(len(index))
        cuts = rows[~same_episode]
        following = (rows + 1).index_put((cuts,), len(rows) + torch.arange(len(cuts)))
        places = send({"index": index, "cuts": index[cuts], "rows": rows, "following": following}, table.device)
        samples = self._samples(table, places["index"])
        last_obs = self._normalized(table.inputs("obs_next", places["cuts"], self.policy.mask_size)[0])
        obs = tree_map(lambda *parts: torch.cat(parts), samples["obs"], last_obs)
        return {
            "samples": samples | {"obs": take(obs, slice(len(rows)))},
            "valid": torch.ones_like(same_episode),
            "critic_inputs": {"obs": obs},
            "value_place": places["rows"],
            "next_value_place": places["following"],
        }

    def _samples(self, table: Table, index: Tensor) -> Fields:
        obs, mask = table.inputs("obs", index, self.policy.mask_size)
        rest = {"act": table.read(index, "act")} | ({} if mask is None else {"mask": mask})
        return {"obs": self._normalized(obs)} | self.runner.narrowed(rest)

    def _normalized(self, obs: Tree) -> Tree:
        """Once for all epochs, since the normaliser stands still during an update."""
        return self.policy.normalized(self.runner.tensors({"obs": obs})["obs"])

    def _samples_per_batch(self, batch_size: int) -> int:
        return batch_size

    def _networks(self, batch: Mapping[str, Any]) -> tuple[Output, Tensor | None]:
        """The actor's output and the critic's values."""
        actor = self.policy.actor
        critic = self.critic
        obs = batch["obs"]
        if isinstance(actor, Network) and isinstance(critic, Network) and actor.trunk is critic.trunk:
            features = actor.trunk.forward(obs)
            return actor.head(features), critic.head(features).squeeze(-1)
        return self.policy.actor_output(obs), None if critic is None else self._critic_values(obs)

    def _critic_values(self, obs: Tree) -> Tensor:
        return output_of(self.critic, obs).view(-1)

    def _values(self, inputs: Fields) -> Tensor:
        """Of a rollout's `critic_inputs`."""
        return self._critic_values(inputs["obs"])

    # The step.

    def _forward(self, batch: Mapping[str, Any]) -> tuple[Params, Tensor | None]:
        output, value = self._networks(batch)
        return self.policy.distribution.params(output, batch.get("mask")), value

    def _loss(self, batch: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Scalar: `ppo_loss` of the networks' current outputs, on a [B, ...] minibatch."""
        params, value = self._forward(batch)
        beyond_bounds = self._beyond_bounds(params) if self.settings.bound_coef else None
        return ppo_loss(batch, params, value, beyond_bounds, self.policy.distribution, self.settings)

    def _beyond_bounds(self, params: Params) -> Tensor | None:
        actions = self.policy.actions
        clipped = "mean" in params and actions.bound == "clip" and actions.bounded[: params["mean"].shape[-1]].all()
        return bound_loss(params["mean"]) if clipped else None

    def _step(self, batch: Minibatch) -> dict[str, Tensor]:
        loss, stats = self._loss(batch)
        minimize(loss, self.optim)
        return stats

    # Once a collection or an epoch, on all the samples. Nothing here waits for the device.

    def _predict(self, fn: Callable[[Fields], Tree], samples: Fields) -> Any:
        """`fn` over all samples, in as few pieces as memory allows."""
        count = len(leaves(samples)[0])
        size = max(1, _PREDICTION_ELEMENTS * count // sum(leaf.numel() for leaf in leaves(samples)))
        with self.runner.predicting():
            if size >= count:
                return fn(samples)
            pieces = [fn(take(samples, slice(i, i + size))) for i in range(0, count, size)]
        return tree_map(lambda *parts: torch.cat(parts), *pieces)

    def _old_policy(self, batch: Fields) -> Fields:
        params = self._forward(batch)[0]
        return {"params": params, "log_prob": self.policy.distribution.log_prob(params, batch["act"])}

    def _policy_change(self, batch: Fields) -> dict[str, Tensor]:
        new = self._old_policy(batch)
        distribution = self.policy.distribution
        ratio = probability_ratio(new["log_prob"], batch["log_prob"])
        return {
            "kl": distribution.kl(batch["params"], new["params"]),
            "entropy": distribution.entropy(new["params"]),
            "clip_fraction": ((ratio - 1).abs() > self.settings.eps_clip).float(),
        }

    def _estimate(self, advantages: Advantages) -> None:
        """Estimate advantages with the current critic."""
        values = None if self.critic is None else self._predict(self._values, advantages.rollout.critic_inputs)
        advantages.estimate(values, self._gae_lambda)

    def _statistics(self, advantages: Advantages) -> dict[str, Tensor]:
        """Of a rollout's first estimate, for `_adapt`."""
        stats = advantages.statistics()
        if self._adapts_lambda:
            rewards = advantages.rewards if self._infers_state else None
            stats |= td_statistics(advantages.td_errors, advantages.valid, advantages.rollout.same_episode, rewards)
        return stats

    def _minibatches(self, rollout: Rollout, size: int, normalize: bool) -> Iterator[Fields]:
        order = send(self.rng.permutation(len(rollout.valid)), self.runner.device)
        scale = float(self.reward_pipeline.popart.scale.min())
        for batches in rollout.minibatches(order, size, normalize, 1e-8 / max(scale, 1.0)):
            # In the env's units, but for a team's: the agent with the largest rewards would drown the others.
            yield batches if normalize else batches | {"advantage": batches["advantage"] * scale}

    # The host.

    def _adapt(self, stats: Values) -> None:
        """Move lambda and PopArt, for the next collection."""
        if self._adapts_lambda:
            self.progress["td_noise"] = td_noise_after(stats, self.progress.get("td_noise", 0.0))
        if self.settings.return_scaling:
            self._follow_targets(
                stats["target_mean"], stats["target_mean"] ** 2 + stats["target_spread"] ** 2, _POPART_RATE
            )

    @property
    def _adapts_lambda(self) -> bool:
        return self.settings.use_gae and self.settings.gae_lambda == "auto"

    @property
    def _gae_lambda(self) -> float:
        if self._adapts_lambda:
            return lambda_for(self.progress.get("td_noise", 0.0), self.settings.gamma)
        return float(self.settings.gae_lambda) if self.settings.use_gae else 1.0

    def _apply_schedules(self) -> dict[str, float]:
        """Set the learning rate, and give the weights of the loss terms that are in use."""
        settings = self.settings
        step = self.progress["env_steps"]
        if settings.lr_schedule:
            self.optim.set_lr(value_at(settings.lr_schedule, step))
        if self.optim.paced != ("pace" in self.progress):
            self.optim.paced = not self.optim.paced
            self.runner.forget()
        self.optim.pace.fill_(self.progress.get("pace", 1.0))
        priced_choices = (
            bool(self.reward_pipeline.multipliers.any()) and not Columns(self.policy.action_space).column_is_box.any()
        )
        coefficients = {
            "ent_coef": entropy_coefficient(settings, step, self.totals, priced_choices),
            "kl_coef": self.progress["kl_coef"] if settings.kl_coef else None,
        }
        return {name: value for name, value in coefficients.items() if value is not None}

    def update(self, buffer: ReplayBuffer, batch_size: int | None, repeat: int) -> PPOStats:
        """Learn from all of `buffer` for `repeat` epochs."""
        started = time.monotonic()
        with self._learning_mode():
            stats = self._learn(Rows(buffer), batch_size, repeat)
        self._step_lr_schedulers()
        stats.train_time = time.monotonic() - started
        return stats

    def _rollout(self, rows: Rows) -> Rollout:
        table = rows.table_near(self.runner.device)
        index, same_episode = map(torch.from_numpy, rows.ordered())
        longest = int(rows.lengths.max())
        fields = self._arrange(table, index, same_episode, longest)
        index = send(index, table.device)
        fields |= {"same_episode": same_episode, "terminated": table.read(index, "terminated")}
        fields["rewards"] = self.reward_pipeline.rewards(table, self.reward_pipeline.fitted(table), index)
        return Rollout(**send(self._per_agent(fields, table, index), self.runner.device), longest=longest)

    def _per_agent(self, fields: Fields, table: Table, index: Tensor) -> Fields:
        return fields

    def _begin(self, rows: Rows) -> Rollout:
        """Arrange the rollout, note what the policy is now, and read the rewards."""
        rows.require_obs_next("PPO")
        self.reward_pipeline.catch_up(rows, all_new=True)
        rollout = self._rollout(rows)
        rollout.samples |= self._predict(self._old_policy, rollout.samples)
        return rollout

    def _advantages(self, rollout: Rollout) -> Advantages:
        terms = self.reward_pipeline.terms()
        if self.critic is None and "shift" in terms:  # Every value is then 0 in the env's units.
            terms["shift"] = np.zeros_like(terms["shift"])
        advantages = Advantages(rollout, self.settings.gamma, send(terms, self.runner.device))
        self._estimate(advantages)
        return advantages

    def pretrain_critic(self, buffer: ReplayBuffer, batch_size: int, steps: int) -> None:
        """Pretrain the critic on mean((V - y)^2 + KL(pi_old || pi)). The KL anchors an actor that shares its layers."""
        if self.critic is None:
            return
        rollout = self._begin(Rows(buffer))
        done = 0
        optimizer = Optimizer(self.critic, AdamOptimizerFactory(lr=self.optim.get_lr()), self.settings.max_grad_norm)
        while done < steps:
            self._adapt(self._means(fetch([packed(self._statistics(self._advantages(rollout)))])))
            self._advantages(rollout)
            groups = self._minibatches(rollout, self._samples_per_batch(batch_size), normalize=False)
            batches = (take(group, i) for group in groups for i in range(len(group["weight"])))
            for batch in itertools.islice(batches, _STEPS_PER_ESTIMATE):
                params, value = self._forward(batch)
                drift = self.policy.distribution.kl(batch["params"], params)
                minimize(weighted_mean((value - batch["value_target"]).square() + drift, batch["weight"]), optimizer)
                done += 1

    def _epochs(self, rollout: Rollout, batch_size: int | None, repeat: int, coefficients: Values) -> list[Packed]:
        advantages = self._advantages(rollout)
        stats = self._statistics(advantages)
        size = self._samples_per_batch(batch_size) if batch_size else len(rollout.valid)
        shared = {name: np.array(value, np.float32) for name, value in coefficients.items()}
        outputs = []
        for epoch in range(repeat):
            if epoch and self.settings.recompute_advantage:
                self._estimate(advantages)
            for batches in self._minibatches(rollout, size, self.settings.advantage_normalization):
                count = len(batches["weight"])
                outputs += self.runner.burst(((self._step,),) * count, batches, shared)
                self.progress["updates"] += count
        weight = mean_weights(rollout.valid)
        change = self._predict(self._policy_change, rollout.samples)
        return [*outputs, packed(stats | {name: weighted_mean(values, weight) for name, values in change.items()})]

    def _learn(self, rows: Rows, batch_size: int | None, repeat: int) -> PPOStats:
        coefficients = self._apply_schedules()
        stats = self._means(fetch(self._epochs(self._begin(rows), batch_size, repeat, coefficients))) | coefficients
        if self._adapts_lambda:
            stats["gae_lambda"] = self._gae_lambda
        if self.critic is None:
            del stats["explained_variance"]
        self._adapt(stats)
        self.progress["kl_coef"] = adapt_kl_coef(self.progress["kl_coef"], stats["kl"], self.settings.kl_target)
        if self.optim.paced:
            self.progress["pace"] = next_pace(self.progress["pace"], self.progress["pace_kl"], stats["kl"])
        self.progress["env_steps"] += rows.env_steps
        if self.policy.normalizer is not None and self.policy.normalizer.is_active and not self.policy.priming:
            self.policy.update_normalizer(rows.seen("obs", rows.everything(), self.policy.mask_size))
        self.policy.priming = False
        shown: Values = {name: stats[name] for name in self.stat_names() if name in stats}
        return PPOStats(**shown, lr=self.optim.get_lr())

    def _update_with_batch(self, batch: RolloutBatchProtocol, batch_size: int | None, repeat: int) -> PPOStats:
        with self._as_sampled() as (rows, _):
            return self._learn(rows, batch_size, repeat)
