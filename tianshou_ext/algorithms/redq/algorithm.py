from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from tianshou.algorithm.optim import OptimizerFactory
from torch import Tensor, nn

from tianshou_ext.algorithms.base.settings import adam_pair, own_or
from tianshou_ext.algorithms.base.temperature import SoftLearner, SoftStats, Temperature
from tianshou_ext.algorithms.redq import recipe
from tianshou_ext.algorithms.redq.policy import REDQPolicy
from tianshou_ext.algorithms.redq.settings import REDQConfig, REDQLearning
from tianshou_ext.engine.optimizer import Optimizer, Target, minimize
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import spread_of, weighted_mean
from tianshou_ext.losses.td import at_cut, entropy_bonus, near_gaussian, soft_value, steps_followed, td_target
from tianshou_ext.nets.heads import CriticEnsemble, GaussianHead, Network, Trunk
from tianshou_ext.replay.rows import Rows
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.actions import ActionMap, check_action_space
from tianshou_ext.tree import Fields, Tree, tree_map


class REDQ(SoftLearner):
    """Soft actor-critic with an ensemble of critics, made for many updates per env step.

    `critic(obs, act)` must give every member's value, as [ensemble_size, batch] or [.., 1].
    Layers that the actor and the critic share are trained by the critic's loss alone.
    """

    Learning, Config, Stats = REDQLearning, REDQConfig, SoftStats
    auto = staticmethod(recipe.auto)
    observation_fields = ("obs", "obs_next", "obs_passed")
    policy: REDQPolicy
    settings: REDQLearning

    def __init__(
        self,
        *,
        policy: REDQPolicy,
        policy_optim: OptimizerFactory,
        critic: nn.Module,
        critic_optim: OptimizerFactory,
        gradient_steps: int = 1,
        seed: int | None = None,
        compile: bool = False,
        **settings: object,
    ) -> None:
        super().__init__(policy, settings, seed, compile, gradient_steps)
        self.critic, self.target = critic, Target(critic)
        self.policy_optim = Optimizer(policy.actor, policy_optim, self.settings.max_grad_norm, leave=critic)
        self.critic_optim = Optimizer(critic, critic_optim, self.settings.max_grad_norm)
        self.temperature = Temperature(
            self.settings.alpha, self.settings.initial_alpha, self.settings.alpha_lr, self.policy_optim
        )

    @classmethod
    def check_actions(cls, action_space: Space) -> None:
        check_action_space(action_space, "REDQ", (spaces.Box,), squashed=True)

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: REDQConfig) -> REDQPolicy:
        cls.check_actions(action_space)
        trunk = Trunk(
            config.make_encoder(observation_space, action_space),
            config.hidden_sizes,
            layer_norm=config.actor_layer_norm,
            unit_weights=config.unit_weights,
        )
        return REDQPolicy(
            actor=Network(trunk, GaussianHead(trunk.out_size, (), ActionMap(action_space).size)),
            action_space=action_space,
            observation_space=observation_space,
            exploration_noise=config.exploration_noise,
            deterministic_eval=config.deterministic_eval,
            action_scaling=config.action_scaling,
            normalize_obs=config.normalize_obs,
        )

    @classmethod
    def build_parts(cls, policy: Any, config: REDQConfig) -> Values:
        return {
            "critic": CriticEnsemble(
                config.make_encoder(policy.observation_space, policy.action_space),
                policy.actions.size,
                config.ensemble_size,
                own_or(config.critic_hidden_sizes, config.hidden_sizes),
                config.dropout,
                config.action_copies,
                layer_norm=config.layer_norm,
                unit_weights=config.unit_weights,
            ),
            **adam_pair(config.lr, config.actor_lr, config.critic_lr),
        }

    def _catch_up(self, rows: Rows) -> None:
        super()._catch_up(rows)
        if self._optimistic and rows.columns["terminated"].any():
            self.progress["terminated"] = True
            if self.progress["updates"]:  # Its bonus would now pay for staying alive.
                self.temperature.end_high()
        elif self._optimistic and not self.progress["updates"]:
            self.temperature.start_high()

    @property
    def _optimistic(self) -> bool:
        return self.settings.optimism and not self.progress.get("terminated")

    def _gather(self, rows: Rows, index: np.ndarray, rng: np.random.Generator) -> Fields:
        settings, count = self.settings, len(index)
        batch = self._transitions(rows, index, rng, soft=True)
        batch["members"] = rng.permutation(settings.ensemble_size)[: settings.subset_size]
        batch["noise"] = self.policy.distribution.noise(rng, count)
        if settings.optimism:
            batch["optimistic"] = np.array(self._optimistic, np.float32)
        if "discount_passed" in batch:
            batch["noise_passed"] = self.policy.distribution.noise(rng, batch["discount_passed"].size)
        batch["keep"] = self._dropout(rng, settings.ensemble_size, count)
        batch["target_keep"] = self._dropout(rng, settings.subset_size, count)
        return batch | self._advised(rows, index)

    def _dropout(self, rng: np.random.Generator, members: int, count: int) -> dict[str, np.ndarray]:
        return self.critic.mlp.dropout_masks(rng, members, count) if isinstance(self.critic, CriticEnsemble) else {}

    def _q(self, critic: nn.Module, obs: Tree, act: Tensor, keep: Fields, members: Tensor | None = None) -> Tensor:
        """[member, batch] values, of the given members or of all."""
        if isinstance(critic, CriticEnsemble):
            return critic.forward(obs, act, members, keep).squeeze(-1)
        q, expected = critic(obs, act), (self.settings.ensemble_size, len(act))
        if q.shape not in (expected, (*expected, 1)):
            raise UsageError(f"The critic gave shape {tuple(q.shape)}, not (ensemble_size, batch) = {expected}.")
        q = q.reshape(expected)
        return q if members is None else q.index_select(0, members)

    def _critic_optimizers(self) -> list[Optimizer]:
        return [self.critic_optim]

    def _value_heads(self) -> list[Any]:
        return [cast(CriticEnsemble, net).mlp for net in (self.critic, self.target.net)]

    @property
    def _target_entropy(self) -> float:
        actions, given = self.policy.actions, self.settings.target_entropy
        return (-actions.size if given is None else given) + actions.entropy_shift

    @torch.no_grad()
    def _target(self, batch: Fields, alpha: Tensor) -> Tensor:
        policy, settings, obs_next = self.policy, self.settings, self.policy.normalized(batch["obs_next"])
        reward, discount, discount_passed = batch["reward"], batch["discount"], batch.get("discount_passed")
        if "act_next" in batch:
            ahead = policy.params(tree_map(lambda x: x.flatten(0, 1), obs_next))
            ahead = tree_map(lambda x: x.unflatten(0, reward.shape), ahead)
            cut = steps_followed(near_gaussian(ahead["mean"][:, :-1], ahead["std"][:, :-1], batch["act_next"]))
            passed = tree_map(lambda x: x[:, :-1].flatten(0, 1), ahead)
            discount_passed = batch["discount_passed"] * (
                torch.arange(reward.shape[1] - 1, device=cut.device) < cut[:, None]
            )
            chosen = tree_map(lambda x: at_cut(x, cut), {"obs": obs_next, "params": ahead, "r": reward, "d": discount})
            obs_next, params, reward, discount = chosen.values()
        else:
            params = policy.params(obs_next)
            passed = policy.params(policy.normalized(batch["obs_passed"])) if "obs_passed" in batch else None
        act_next, log_prob = policy.distribution.squashed(params, batch["noise"])
        drawn = self._q(self.target.net, obs_next, act_next, batch["target_keep"], batch["members"])
        q_next = drawn.amin(0) if settings.target_mode == "min" else drawn.mean(0)
        if "optimistic" in batch:
            q_next = q_next.lerp(drawn.mean(0), batch["optimistic"])
        unpaid = self._target_entropy if settings.centered_entropy else 0.0
        target = td_target(reward, discount, soft_value(q_next, log_prob + unpaid, alpha))
        if discount_passed is None:
            return target
        entropy = -policy.distribution.squashed(passed, batch["noise_passed"])[1] - unpaid
        return target + entropy_bonus(entropy.view(len(target), -1), discount_passed, alpha)

    def _critic_loss(self, batch: Fields) -> tuple[Tensor, dict[str, Tensor]]:
        policy, alpha = self.policy, self.temperature.for_step(batch)
        target = self._target(batch, alpha)
        q = self._q(self.critic, policy.normalized(batch["obs"]), batch["act"], batch["keep"])
        loss = weighted_mean(self._td_loss(q, target, batch).mean(0), batch["loss_weight"])
        q = q.detach()
        td = (q - target).abs().mean(0) * batch["weight"].sign()
        return loss, {
            "critic_loss": loss.detach(),
            "q_mean": weighted_mean(q.mean(0), batch["weight"]),
            "td_error": weighted_mean(td, batch["weight"]),
            "alpha": alpha,
            "td": td,
            **self._target_moments(target, batch["weight"]),
        }

    def _critic_step(self, batch: Fields) -> dict[str, Tensor]:
        loss, stats = self._critic_loss(batch)
        minimize(loss, self.critic_optim)
        self.target.follow(self.settings.tau)
        return stats

    def _actor_step(self, batch: Fields) -> dict[str, Tensor]:
        policy = self.policy
        obs = policy.normalized(batch["obs"])
        output = policy.output({"obs": obs})
        act, log_prob = policy.distribution.squashed(policy.distribution.params(output), batch["noise"])
        q = self._q(self.critic, obs, act, batch["keep"]).mean(0)
        loss = -weighted_mean(soft_value(q, log_prob, self.temperature.for_step(batch)), batch["weight"])
        if "advice" in batch:
            spread = spread_of(q, batch["weight"])
            loss = loss + self._imitation_loss(policy.leaning(output), batch, batch["weight"], spread)
        minimize(loss, self.policy_optim)
        return {
            "actor_loss": loss.detach(),
            **self.temperature.tune(-log_prob, self._target_entropy, batch["weight"]),
        }

    def _learn(self, batch: Fields) -> dict[str, Tensor]:
        advice = {key: batch.pop(key) for key in ("advice", "imitation") if key in batch}
        stats, count = self.runner(self._critic_step, batch), len(batch["weight"])
        if self.progress["updates"] % self.settings.actor_delay == 0:
            noise = self.policy.distribution.noise(self.rng, count)
            keep = self._dropout(self.rng, self.settings.ensemble_size, count)
            actor_batch: Fields = {key: batch[key] for key in ("obs", "weight", "per_unit") if key in batch}
            actor_batch |= {"noise": noise, "keep": keep} | advice
            stats |= self.runner(self._actor_step, actor_batch)
        return stats
