from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from tianshou.algorithm.optim import OptimizerFactory
from torch import Tensor, nn

from tianshou_ext.algorithms.base.batches import REDQBatch
from tianshou_ext.algorithms.base.settings import adam_pair, own_or
from tianshou_ext.algorithms.base.temperature import SoftLearner, SoftStats, Temperature
from tianshou_ext.algorithms.redq import recipe
from tianshou_ext.algorithms.redq.policy import REDQPolicy
from tianshou_ext.algorithms.redq.settings import REDQConfig, REDQLearning
from tianshou_ext.engine.device import CPU
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.engine.target import Target
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import spread_of, weighted_mean
from tianshou_ext.losses.td import at_cut, entropy_bonus, near_gaussian, soft_value, steps_followed, td_target
from tianshou_ext.nets.distributions import Params
from tianshou_ext.nets.heads import CriticEnsemble, GaussianHead, Network, Trunk
from tianshou_ext.replay.rows import Rows
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.actions import ActionMap, check_action_space
from tianshou_ext.tree import Fields, Tree, tree_map

_UPDATES_WITH_MASKS = 4


class _NStep(NamedTuple):
    """An n-step sum, the state s' that it bootstraps from, and the policy's parameters there and before it."""

    reward: Tensor
    discount: Tensor
    obs: Tree
    params: Params
    intermediate_params: Params | None = None
    intermediate_discount: Tensor | None = None


class REDQ(SoftLearner):
    """Soft actor-critic with an ensemble of critics, made for many updates per env step.

    `critic(obs, act)` must give every member's value, as [ensemble_size, batch] or [.., 1].
    Layers that the actor and the critic share are trained by the critic's loss alone.
    """

    Learning = REDQLearning
    Config = REDQConfig
    Stats = SoftStats
    auto = staticmethod(recipe.auto)
    observation_fields = ("obs", "obs_next", "obs_intermediate")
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
        self.critic = critic
        self.target = Target(critic)
        self.policy_optim = Optimizer(policy.actor, policy_optim, self.settings.max_grad_norm, leave=critic)
        self.critic_optim = Optimizer(critic, critic_optim, self.settings.max_grad_norm)
        self.temperature = Temperature(
            self.settings.alpha, self.settings.initial_alpha, self.settings.alpha_lr, self.policy_optim
        )

    @classmethod
    def check_actions(cls, action_space: Space) -> None:
        check_action_space(action_space, "REDQ", (spaces.Box,))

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
                config.make_encoder(policy.observation_space, policy.action_space, critic=True),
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
            if self.progress["updates"]:  # The entropy bonus would reward staying alive.
                self.temperature.end_high()
        elif self._optimistic and not self.progress["updates"]:
            self.temperature.start_high()

    @property
    def _optimistic(self) -> bool:
        return self.settings.optimism and not self.progress.get("terminated")

    @property
    def _actor_delay(self) -> int:
        return self.settings.actor_delay

    def _longest_burst(self) -> int:
        """On the CPU, dropout masks are inputs, and large ones."""
        has_masks = isinstance(self.critic, CriticEnsemble) and self.critic.mlp.dropout and self.runner.device == CPU
        return min(super()._longest_burst(), _UPDATES_WITH_MASKS) if has_masks else super()._longest_burst()

    def _noise(self, rng: np.random.Generator, size: int) -> Fields:
        settings = self.settings
        distribution = self.policy.distribution
        noise = {
            "members": rng.permutation(settings.ensemble_size)[: settings.subset_size],
            "noise": distribution.noise(rng, size),
            "keep": self._dropout(rng, settings.ensemble_size, size),
            "target_keep": self._dropout(rng, settings.subset_size, size),
            "actor": {"noise": distribution.noise(rng, size)},
        }
        if settings.n_step > 1:
            noise["noise_intermediate"] = distribution.noise(rng, size * (settings.n_step - 1))
        return noise

    def _dropout(self, rng: np.random.Generator, members: int, count: int) -> dict[str, np.ndarray]:
        return self.critic.mlp.dropout_masks(rng, members, count) if isinstance(self.critic, CriticEnsemble) else {}

    def _shared(self, rows: Rows, for_gathering: bool = False) -> Fields:
        optimism = {"optimistic": np.array(self._optimistic, np.float32)} if self.settings.optimism else {}
        return super()._shared(rows, for_gathering) | optimism

    def _q(self, critic: nn.Module, obs: Tree, act: Tensor, keep: Fields, members: Tensor | None = None) -> Tensor:
        """[member, batch] values, of the given members or of all."""
        if isinstance(critic, CriticEnsemble):
            return critic.forward(obs, act, members, keep).squeeze(-1)
        q = critic(obs, act)
        expected = (self.settings.ensemble_size, len(act))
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
        actions = self.policy.actions
        given = self.settings.target_entropy
        return (-actions.size if given is None else given) + actions.entropy_shift

    @torch.no_grad()
    def _target(self, batch: REDQBatch, alpha: Tensor) -> Tensor:
        """[B]: y = R + discount (min_i Q'_i(s', a') - alpha (log pi(a'|s') + b)) + alpha sum_k gamma^k (H_k - b).

        a' ~ pi(s'), and i runs over the drawn subset. `target_mode` and `optimism` can turn the min into a mean.
        H_k is -log pi of a sample in the intermediate state s_k. b is the target entropy if `centered_entropy`, else 0.
        """
        settings = self.settings
        distribution = self.policy.distribution
        ahead = self._cut_n_step(batch) if self._cuts_n_step else self._whole_n_step(batch)
        act_next, log_prob = distribution.squashed(ahead.params, batch["noise"])
        drawn = self._q(self.target.net, ahead.obs, act_next, batch["target_keep"], batch["members"])
        q_next = drawn.amin(0) if settings.target_mode == "min" else drawn.mean(0)
        if settings.optimism:
            q_next = q_next.lerp(drawn.mean(0), batch["optimistic"])
        baseline = self._target_entropy if settings.centered_entropy else 0.0
        target = td_target(ahead.reward, ahead.discount, soft_value(q_next, log_prob + baseline, alpha))
        if ahead.intermediate_discount is None:
            return target
        entropy = -distribution.squashed(ahead.intermediate_params, batch["noise_intermediate"])[1] - baseline
        return target + entropy_bonus(entropy.view(len(target), -1), ahead.intermediate_discount, alpha)

    def _whole_n_step(self, batch: REDQBatch) -> _NStep:
        policy = self.policy
        obs = policy.normalized(batch["obs_next"])
        ahead = _NStep(batch["reward"], batch["discount"], obs, policy.params(obs))
        if self.settings.n_step == 1:
            return ahead
        params = policy.params(policy.normalized(tree_map(lambda x: x.flatten(0, 1), batch["obs_intermediate"])))
        return ahead._replace(intermediate_params=params, intermediate_discount=batch["discount_intermediate"])

    def _cut_n_step(self, batch: REDQBatch) -> _NStep:
        """Each sum ends before the first action that the current policy would not take."""
        obs = self.policy.normalized(batch["obs_next"])
        params = self.policy.params(tree_map(lambda x: x.flatten(0, 1), obs))
        params = tree_map(lambda x: x.unflatten(0, batch["reward"].shape), params)
        cut = steps_followed(near_gaussian(params["mean"][:, :-1], params["std"][:, :-1], batch["act_next"]))
        before_cut = torch.arange(self.settings.n_step - 1, device=cut.device) < cut[:, None]
        return _NStep(
            reward=at_cut(batch["reward"], cut),
            discount=at_cut(batch["discount"], cut),
            obs=tree_map(lambda x: at_cut(x, cut), obs),
            params=tree_map(lambda x: at_cut(x, cut), params),
            intermediate_params=tree_map(lambda x: x[:, :-1].flatten(0, 1), params),
            intermediate_discount=batch["discount_intermediate"].where(before_cut, 0.0),
        )

    def _critic_loss(self, batch: REDQBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Scalar: L = mean(td_loss(Q_i(s, a), y)) over [member, B]."""
        policy = self.policy
        alpha = self.temperature.for_step(batch)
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

    def _step(self, batch: REDQBatch) -> dict[str, Tensor]:
        loss, stats = self._critic_loss(batch)
        minimize(loss, self.critic_optim)
        self.target.follow(self.settings.tau)
        return stats

    def _actor_step(self, batch: REDQBatch) -> dict[str, Tensor]:
        """Minimise mean(alpha log pi(a|s) - mean_i Q_i(s, a)) over [B], a ~ pi(s), plus imitation. Then tune alpha."""
        policy = self.policy
        obs = policy.normalized(batch["obs"])
        output = policy.output({"obs": obs})
        act, log_prob = policy.distribution.squashed(policy.distribution.params(output), batch["noise"])
        q = self._q(self.critic, obs, act, batch["keep"]).mean(0)
        loss = -weighted_mean(soft_value(q, log_prob, self.temperature.for_step(batch)), batch["weight"])
        if "expert" in batch:
            std = spread_of(q, batch["weight"])
            loss = loss + self._imitation_loss(policy.mean_or_logits(output), batch, batch["weight"], std)
        minimize(loss, self.policy_optim)
        return {
            "actor_loss": loss.detach(),
            **self.temperature.tune(-log_prob, self._target_entropy, batch["weight"]),
        }
