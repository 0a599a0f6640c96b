import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from tianshou.algorithm.optim import OptimizerFactory
from tianshou.data import ReplayBuffer
from torch import Tensor, nn

from tianshou_ext.algorithms.base.batches import SequenceBatch
from tianshou_ext.algorithms.base.recurrent import stored_memories, zero_memories
from tianshou_ext.algorithms.base.settings import adam_pair, own_or
from tianshou_ext.algorithms.base.temperature import SoftLearner, SoftStats, Temperature
from tianshou_ext.algorithms.rnn_sac import recipe
from tianshou_ext.algorithms.rnn_sac.policy import RNNSACPolicy, check_actions
from tianshou_ext.algorithms.rnn_sac.settings import RNNSACConfig, RNNSACLearning
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.engine.target import Target
from tianshou_ext.errors import UsageError
from tianshou_ext.losses.reduce import spread_of, weighted_mean
from tianshou_ext.losses.td import (
    UNLIKELY,
    entropy_bonus,
    expected_soft_value,
    matching_loss,
    near_gaussian,
    soft_value,
    steps_followed,
    td_target,
)
from tianshou_ext.nets.distributions import Gaussian, Params, distribution_for
from tianshou_ext.nets.heads import ActionValueHead, GaussianHead, Trunk
from tianshou_ext.nets.layers import MLP
from tianshou_ext.nets.recurrent import Memory, RecurrentNet, check_recurrent
from tianshou_ext.replay.sequences import sequence_inputs, sequences_around
from tianshou_ext.replay.table import Table
from tianshou_ext.replay.transitions import Rewards
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.structured import option_counts
from tianshou_ext.tree import Fields


class RNNSAC(SoftLearner):
    """Soft actor-critic on sequences, for Box, Discrete and MultiDiscrete actions.

    Each critic is a `RecurrentNet`. Its head is called as `head(features, act)` and gives one value
    for Box actions, and as `head(features)` and gives one value per action for discrete ones.
    For MultiDiscrete that is one per combination, the last part varying fastest.
    """

    Learning = RNNSACLearning
    Config = RNNSACConfig
    Stats = SoftStats
    auto = staticmethod(recipe.auto)
    needs_obs_next = True
    observation_fields = ("obs", "burn_obs")
    policy: RNNSACPolicy
    settings: RNNSACLearning

    def __init__(
        self,
        *,
        policy: RNNSACPolicy,
        policy_optim: OptimizerFactory,
        critic: RecurrentNet,
        critic_optim: OptimizerFactory,
        critic2: RecurrentNet | None = None,
        gradient_steps: int = 1,
        seed: int | None = None,
        compile: bool = False,
        **settings: object,
    ) -> None:
        critics = {"critic": critic} | ({} if critic2 is None else {"critic2": critic2})
        for name, net in critics.items():
            check_recurrent(net, name, "REDQ")
        super().__init__(policy, settings, seed, compile, gradient_steps)
        if self.settings.match_critics and not policy.actions.is_index:
            raise UsageError(f"match_critics needs a Discrete action, not {policy.action_space}.")
        self.critics: Any = nn.ModuleDict(critics)
        self.target: Any = Target(self.critics)
        self.policy_optim = Optimizer(policy.actor, policy_optim, self.settings.max_grad_norm)
        self.critic_optim = Optimizer(self.critics, critic_optim, self.settings.max_grad_norm)
        self.temperature = Temperature(
            self.settings.alpha, self.settings.initial_alpha, self.settings.alpha_lr, self.policy_optim
        )
        self._check_no_shared_weights("Give the actor and the critics their own encoder and rnn.")
        if critic2 is not None and critic2.shares_memory(critic):
            del critics["critic2"]
        self.runner.unrolls = self.settings.burn_in + self.settings.sequence_length
        self._counts = option_counts(policy.action_space)
        self._memory_sizes = {name: net.state_size for name, net in {"actor": policy.actor, **critics}.items()}
        if self.settings.stored_state:
            policy.record_memories(critics)

    @classmethod
    def check_actions(cls, action_space: Space) -> None:
        check_actions(action_space)

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: RNNSACConfig) -> RNNSACPolicy:
        check_actions(action_space)
        trunk = Trunk(config.make_encoder(observation_space, action_space), config.encoder_sizes)
        memory = Memory(trunk, config.rnn, config.rnn_size, config.rnn_layers, config.memory_norm, config.skip_memory)
        distribution = distribution_for(action_space)
        head = (GaussianHead if isinstance(distribution, Gaussian) else MLP)(
            memory.out_size, config.hidden_sizes, distribution.size
        )
        policy = RNNSACPolicy(
            actor=memory.with_head(head),
            action_space=action_space,
            observation_space=observation_space,
            deterministic_eval=config.deterministic_eval,
            action_scaling=config.action_scaling,
            normalize_obs=config.normalize_obs,
        )
        return policy

    @classmethod
    def build_parts(cls, policy: Any, config: RNNSACConfig) -> Values:
        def memory() -> Memory:
            encoder = config.make_encoder(policy.observation_space, policy.action_space, critic=True)
            return Memory(
                Trunk(encoder, own_or(config.critic_encoder_sizes, config.encoder_sizes)),
                config.critic_rnn or config.rnn,
                config.critic_rnn_size or config.rnn_size,
                config.critic_rnn_layers or config.rnn_layers,
                config.memory_norm,
                config.skip_memory,
            )

        def critic(memory: Memory) -> RecurrentNet:
            sizes = memory.out_size, own_or(config.critic_hidden_sizes, config.hidden_sizes)
            if policy.actions.is_box:
                head = ActionValueHead(*sizes, policy.actions.size, config.action_copies, layer_norm=config.layer_norm)
                return memory.with_head(head)
            values = math.prod(option_counts(policy.action_space))
            return memory.with_head(MLP(*sizes, values, layer_norm=config.layer_norm))

        first = memory()
        return {
            "critic": critic(first),
            "critic2": critic(first if config.shared_critic_memory else memory()) if config.twin_critics else None,
            **adam_pair(config.lr, config.actor_lr, config.critic_lr),
        }

    def check_buffer(self, buffer: ReplayBuffer) -> None:
        settings = self.settings
        per_env = int(buffer.subbuffer_edges[1])  # The first env's. Demonstrations may have a smaller part.
        needed = settings.burn_in + settings.sequence_length + settings.n_step - 1
        if per_env < needed:
            raise UsageError(
                f"The buffer holds {per_env} steps per env, but one sequence with its burn-in and n-step "
                f"return needs {needed}. Raise buffer_size, or lower sequence_length or burn_in."
            )

    def _draws(self, sample_size: int) -> int:
        return max(1, sample_size // self.settings.sequence_length)

    def _noise(self, rng: np.random.Generator, size: int) -> Fields:
        steps = max(self.settings.sequence_length, self.settings.burn_in) + self.settings.n_step
        return {"noise": self.policy.distribution.noise(rng, size, steps)} if self.policy.actions.is_box else {}

    def _gather(self, table: Table, index: Tensor, rewards: Rewards, relabel: object) -> Fields:
        settings = self.settings
        policy = self.policy
        replay = sequences_around(table, index, settings.sequence_length, settings.burn_in, settings.n_step)
        members = replay.sequences.index
        steps = replay.valid.shape[1]
        obs, mask = sequence_inputs(table, members, policy.mask_size)
        act = table.read(members, "act")
        if self._counts and not policy.actions.is_index:
            act = sum(part * math.prod(self._counts[i + 1 :]) for i, part in enumerate(act.unbind(-1)))
        batch = {"obs": obs, "act": act[:, :steps], "valid": replay.valid, "index": members[:, :steps]}
        batch |= replay.returns(table, settings.gamma, rewards, settings.cut_n_step)
        if self._cuts_n_step:
            batch["act_next"] = act[:, 1:]
        if mask is not None:
            batch["mask"] = mask
        if settings.burn_in:
            batch["burn_obs"] = table.inputs("obs", replay.burn_in, policy.mask_size)[0]
            batch["burns"] = replay.burns.unsqueeze(1)
        if not settings.stored_state:
            return batch | {"memory": zero_memories(index, self._memory_sizes)}
        first = (replay.burn_in if settings.burn_in else members)[:, 0]
        return batch | {"memory": stored_memories(table, first, self._memory_sizes)}

    def _unroll(self, net: RecurrentNet, name: str, batch: SequenceBatch) -> Tensor:
        """Features for every step, the steps that only bootstrap included."""
        state = batch["memory"][name]
        if self.settings.burn_in:
            with torch.no_grad():
                state = net.unroll(batch["burn_obs"], state)[1].where(batch["burns"], state)
        return net.unroll(batch["obs"], state)[0]

    def _critic_features(self, critics: Any, batch: SequenceBatch) -> dict[str, Tensor]:
        own = {name: self._unroll(net, name, batch) for name, net in critics.items() if name in self._memory_sizes}
        return {name: own.get(name, own["critic"]) for name in critics}

    @torch.no_grad()
    def _min_q(self, critics: Any, features: dict[str, Tensor]) -> Tensor:
        """[B, T, action]: min_i Q_i(h, a), for discrete actions."""
        return functools.reduce(torch.minimum, [net.head(features[name]) for name, net in critics.items()])

    def _soft_values(
        self,
        critics: Any,
        features: dict[str, Tensor],
        params: Params,
        sample: tuple[Tensor, Tensor] | None,
        alpha: Tensor,
    ) -> Tensor:
        """[B, time]: V = min_i Q_i(h, a) - alpha log pi(a|h), for the `sample` (a, log pi), or else its mean over a."""
        if sample is None:
            return expected_soft_value(
                self._min_q(critics, features), self.policy.distribution.joint_log_probs(params), alpha
            )
        q = functools.reduce(torch.minimum, [net.head(features[name], sample[0]) for name, net in critics.items()])
        return soft_value(q.squeeze(-1), sample[1], alpha)

    def _cut(self, batch: SequenceBatch, params: Params) -> SequenceBatch:
        """The batch, with each return ending before the first action that the current policy would not take."""
        act = batch["act_next"]
        intermediate = {name: value[:, 1:-1] for name, value in params.items()}
        if self.policy.actions.is_box:
            followed = near_gaussian(intermediate["mean"], intermediate["std"], act)
        else:
            log_probs = self.policy.distribution.joint_log_probs(intermediate)
            taken = log_probs.gather(-1, act.unsqueeze(-1)).squeeze(-1)
            followed = taken >= log_probs.amax(-1) - UNLIKELY * len(self._counts)
        ahead = torch.arange(self.settings.n_step - 1, device=act.device)
        cut = steps_followed(followed.unfold(1, len(ahead), 1))
        batch = batch.copy()
        batch["reward"] = batch["reward"].gather(-1, cut.unsqueeze(-1)).squeeze(-1)
        batch["discount"] = batch["discount"].gather(-1, cut.unsqueeze(-1)).squeeze(-1)
        batch["bootstrap"] = torch.minimum(batch["bootstrap"], torch.arange(cut.shape[1], device=act.device) + cut + 1)
        batch["discount_intermediate"] = batch["discount_intermediate"].where(ahead < cut.unsqueeze(-1), 0.0)
        return batch

    def _critic_optimizers(self) -> list[Optimizer]:
        return [self.critic_optim]

    def _value_heads(self) -> list[Any]:
        return [net.head for nets in (self.critics, self.target.net) for net in nets.values()]

    @torch.no_grad()
    def _target(
        self, batch: SequenceBatch, params: Params, sample: tuple[Tensor, Tensor] | None, entropy: Tensor, alpha: Tensor
    ) -> Tensor:
        """[B, T]: y_t = R_t + discount (V'(h_{t+n}) - alpha b) + alpha sum_{0<k<n} gamma^k (H_{t+k} - b).

        V' is the target critics' `_soft_values`. b is the target entropy if `centered_entropy`, else 0.
        """
        settings = self.settings
        target_entropy = self._target_entropy(batch)
        features = self._critic_features(self.target.net, batch)
        values = self._soft_values(self.target.net, features, params, sample, alpha)
        if settings.centered_entropy:
            values = values - alpha * target_entropy
            entropy = entropy - target_entropy
        if self._cuts_n_step:
            batch = self._cut(batch, params)
        target = td_target(batch["reward"], batch["discount"], values.gather(1, batch["bootstrap"]))
        if settings.n_step == 1:
            return target
        intermediate = entropy[:, 1:-1].unfold(1, settings.n_step - 1, 1)
        return target + entropy_bonus(intermediate, batch["discount_intermediate"], alpha)

    def _losses(self, batch: SequenceBatch) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """The critics' loss, the actor's loss, the [B, T] entropy, and statistics. h is the history up to a step.

        L_critic = mean(td_loss(Q_i(h, a), y)) over [critic, B, T]. L_actor = mean(alpha log pi(a|h) - min_i Q_i(h, a))
        over [B, T] for a ~ pi(h), or with `match_critics` the mean `matching_loss`, plus imitation.
        """
        policy = self.policy
        settings = self.settings
        distribution = self.policy.distribution
        batch = batch.copy()
        batch["obs"] = policy.normalized(batch["obs"])
        if settings.burn_in:
            batch["burn_obs"] = policy.normalized(batch["burn_obs"])
        weight = batch["weight"]
        steps = batch["weight"].shape[1]
        alpha = self.temperature.for_step(batch)
        # One unroll serves the actor's loss and, shifted, the targets.
        output = policy.actor.head(self._unroll(policy.actor, "actor", batch))
        params = distribution.params(output, batch.get("mask"))
        sample = distribution.squashed(params, batch["noise"]) if isinstance(distribution, Gaussian) else None
        entropy = distribution.entropy(params) if sample is None else -sample[1]
        target = self._target(batch, params, sample, entropy, alpha)

        features = {name: value[:, :steps] for name, value in self._critic_features(self.critics, batch).items()}
        if sample is None:
            taken = [
                net.head(features[name]).gather(-1, batch["act"].unsqueeze(-1)) for name, net in self.critics.items()
            ]
        else:
            taken = [net.head(features[name], batch["act"]) for name, net in self.critics.items()]
        q = torch.stack(taken).squeeze(-1)
        critic_loss = weighted_mean(self._td_loss(q, target, batch).mean(0), batch["loss_weight"])

        params = {name: value[:, :steps] for name, value in params.items()}
        sample = None if sample is None else (sample[0][:, :steps], sample[1][:, :steps])
        fixed = {name: value.detach() for name, value in features.items()}
        if settings.match_critics:
            legal = batch["mask"][:, :steps] if "mask" in batch else None
            losses = matching_loss(self._min_q(self.critics, fixed), params["log_probs"], alpha, legal)
        else:
            losses = -self._soft_values(self.critics, fixed, params, sample, alpha)
        actor_loss = weighted_mean(losses, weight)
        if "expert" in batch:
            mean_or_logits = policy.mean_or_logits(output)[:, :steps]
            scale = torch.ones_like(alpha) if settings.match_critics else spread_of(target, weight)
            actor_loss = actor_loss + self._imitation_loss(mean_or_logits, batch, weight, scale)

        q = q.detach()
        valid = weight > 0
        td = (q - target).abs().mean(0) * valid
        share = settings.priority_max_share
        stats = {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q_mean": weighted_mean(q.mean(0), weight),
            "td_error": weighted_mean(td, weight),
            "alpha": alpha,
            "td": share * td.amax(1) + (1 - share) * td.sum(1) / valid.sum(1),
            **self._target_moments(target, weight),
        }
        return critic_loss, actor_loss, entropy[:, :steps], stats

    def _critic_loss(self, batch: SequenceBatch) -> tuple[Tensor, dict[str, Tensor]]:
        loss, _, _, stats = self._losses(batch)
        return loss, stats

    def _target_entropy(self, batch: SequenceBatch) -> Tensor | float:
        settings = self.settings
        size = self.policy.distribution.size
        if settings.target_entropy is not None:
            return settings.target_entropy + self.policy.actions.entropy_shift
        if self.policy.actions.is_box:
            return self.policy.actions.entropy_shift - size
        if "mask" not in batch:
            return settings.target_entropy_share * math.log(math.prod(self._counts))
        parts = batch["mask"].split(self._counts, -1)
        legal = torch.stack([part.sum(-1) for part in parts])
        return settings.target_entropy_share * legal.clamp(min=1).log().sum(0)

    def _step(self, batch: SequenceBatch) -> dict[str, Tensor]:
        critic_loss, actor_loss, entropy, stats = self._losses(batch)
        # The actor goes first: its backward pass reads the critics' heads, but theirs never reads it.
        minimize(actor_loss, self.policy_optim)
        minimize(critic_loss, self.critic_optim)
        self.target.follow(self.settings.tau)
        target_entropy = self._target_entropy(batch)
        target_entropy = target_entropy[:, : entropy.shape[1]] if isinstance(target_entropy, Tensor) else target_entropy
        return stats | self.temperature.tune(entropy, target_entropy, batch["weight"])
