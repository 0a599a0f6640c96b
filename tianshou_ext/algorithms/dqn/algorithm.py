from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from tianshou.algorithm.algorithm_base import TrainingStats
from tianshou.algorithm.optim import AdamOptimizerFactory, OptimizerFactory
from torch import Tensor

from tianshou_ext.algorithms.base.batches import TransitionBatch
from tianshou_ext.algorithms.base.off_policy import OffPolicyLearner
from tianshou_ext.algorithms.dqn import recipe
from tianshou_ext.algorithms.dqn.policy import IMITATION_MARGIN, DQNPolicy
from tianshou_ext.algorithms.dqn.settings import DQNConfig, DQNExploration, DQNLearning
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.engine.target import Target
from tianshou_ext.losses.reduce import spread_of, weighted_mean
from tianshou_ext.losses.td import at_cut, greedy_value, near_best, steps_followed, td_target
from tianshou_ext.nets.heads import DuelingHead, Network, Trunk, output_of
from tianshou_ext.nets.layers import MLP, Style
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.popart import Rescaling
from tianshou_ext.settings.declared import Values
from tianshou_ext.spaces.actions import check_action_space
from tianshou_ext.spaces.masks import mask_size
from tianshou_ext.tree import tree_map

_NOISE_ADAPTATION_INTERVAL = 10


@dataclass(kw_only=True)
class DQNStats(TrainingStats):
    loss: float = 0.0
    q_mean: float = 0.0
    td_error: float = 0.0
    epsilon: float = 0.0


class DQN(OffPolicyLearner):
    """Deep Q-learning, with double Q, a dueling head and n-step returns as options."""

    Learning = DQNLearning
    Config = DQNConfig
    Stats = DQNStats
    auto = staticmethod(recipe.auto)
    one_choice = True
    policy: DQNPolicy
    settings: DQNLearning

    def __init__(
        self,
        *,
        policy: DQNPolicy,
        optim: OptimizerFactory,
        gradient_steps: int = 1,
        seed: int | None = None,
        compile: bool = False,
        **settings: object,
    ) -> None:
        super().__init__(policy, settings, seed, compile, gradient_steps)
        self.target = Target(policy.model)
        self.optim = Optimizer(policy.model, optim, self.settings.max_grad_norm)

    @classmethod
    def check_actions(cls, action_space: Space) -> None:
        check_action_space(action_space, "DQN", (spaces.Discrete,))

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: DQNConfig) -> DQNPolicy:
        cls.check_actions(action_space)
        style = Style(layer_norm=config.layer_norm, unit_weights=config.unit_weights)
        trunk = Trunk(config.make_encoder(observation_space, action_space), config.hidden_sizes, **style)
        head = (DuelingHead if config.dueling else MLP)(
            trunk.out_size, config.head_sizes, mask_size(action_space), **style
        )
        return DQNPolicy(
            model=Network(trunk, head),
            action_space=action_space,
            observation_space=observation_space,
            normalize_obs=config.normalize_obs,
            **DQNExploration.pick(config.to_dict()),
        )

    @classmethod
    def build_parts(cls, policy: DQNPolicy, config: DQNConfig) -> Values:
        return {"optim": AdamOptimizerFactory(lr=config.lr)}

    def update_target(self) -> None:
        """Copy the learning network to the target network now."""
        self.target.follow()

    def _scale_changed(self, before: np.ndarray) -> None:
        vars(self.policy).update(
            value_scale=self.reward_pipeline.popart.scale.item(), value_shift=self.reward_pipeline.popart.shift.item()
        )

    def _critic_optimizers(self) -> list[Optimizer]:
        return [self.optim]

    def _value_heads(self) -> list[Any]:
        return [cast(Network, net).head for net in (self.policy.model, self.target.net)]

    def _follow_targets(self, mean: float, square: float, rate: float) -> Rescaling | None:
        if rescaling := super()._follow_targets(mean, square, rate):
            self._scale_changed(self.reward_pipeline.popart.scale)
        return rescaling

    @torch.no_grad()
    def _target(self, batch: TransitionBatch) -> Tensor:
        """[B]: y = R + discount Q'(s', argmax_a Q(s', a)) over the legal actions. Without `is_double`, Q' chooses.

        With `cut_n_step`, R ends before the first action that is not `near_best`.
        """
        policy = self.policy
        chooser = None
        obs_next = policy.normalized(batch["obs_next"])
        mask = batch.get("mask_next")
        reward = batch["reward"]
        discount = batch["discount"]
        if self._cuts_n_step:
            flat = tree_map(lambda x: x.flatten(0, 1), obs_next)
            chooser = output_of(policy.model, flat).unflatten(0, reward.shape)
            intermediate_mask = None if mask is None else mask[:, :-1]
            cut = steps_followed(near_best(chooser[:, :-1], batch["act_next"], intermediate_mask))
            obs_next = tree_map(lambda x: at_cut(x, cut), obs_next)
            mask = None if mask is None else at_cut(mask, cut)
            reward, discount, chooser = (at_cut(part, cut) for part in (reward, discount, chooser))
        q_next = output_of(self.target.net, obs_next)
        if not self.settings.is_double:
            chooser = q_next
        elif chooser is None:
            chooser = output_of(policy.model, obs_next)
        return td_target(reward, discount, greedy_value(q_next, chooser, mask))

    def _critic_loss(self, batch: TransitionBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Scalar: L = mean(td_loss(Q(s, a), y)) over [B], plus imitation of the expert with Q / margin as logits."""
        policy = self.policy
        target = self._target(batch)
        all_q = output_of(policy.model, policy.normalized(batch["obs"]))
        q = all_q.gather(1, batch["act"].view(-1, 1)).view(-1)
        # Random rows of the stock collector can hold an action that the network rules out.
        q = q.where(q > torch.finfo(q.dtype).min, target)
        loss = weighted_mean(self._td_loss(q, target, batch), batch["loss_weight"])
        if "expert" in batch:  # As in DQfD (Hester et al. 2018), with a soft margin. The TD loss is in squared units.
            std = spread_of(target, batch["weight"])
            margin = IMITATION_MARGIN * (std + 1e-6)
            loss = loss + self._imitation_loss(all_q / margin, batch, batch["weight"], std * margin)
        q = q.detach()
        td = (q - target).abs() * batch["weight"].sign()
        return loss, {
            "loss": loss.detach(),
            "q_mean": weighted_mean(q, batch["weight"]),
            "td_error": weighted_mean(td, batch["weight"]),
            "td": td,
            **self._target_moments(target, batch["weight"]),
        }

    def _step(self, batch: TransitionBatch) -> dict[str, Tensor]:
        loss, stats = self._critic_loss(batch)
        minimize(loss, self.optim)
        return stats

    def _longest_burst(self) -> int:
        every = [self.settings.target_update_freq, *([_NOISE_ADAPTATION_INTERVAL] if self.policy.param_noise else [])]
        return min(super()._longest_burst(), *(interval - self.progress["updates"] % interval for interval in every))

    def _after_burst(self, rows: Rows, size: int) -> None:
        updates = self.progress["updates"]
        if updates % self.settings.target_update_freq == 0:
            self.update_target()
        if self.policy.param_noise is not None and updates % _NOISE_ADAPTATION_INTERVAL == 0:
            index = torch.from_numpy(rows.sample(self.rng.random(size)))
            obs, mask = rows.table.inputs("obs_next", index, self.policy.mask_size)
            seen = self.runner.tensors({"obs": obs} | ({} if mask is None else {"mask": mask}))
            self.policy.adapt_param_noise(seen["obs"], seen.get("mask"), int(self.rng.integers(2**62, 2**63)))

    def _stats(self, rows: Rows, values: Values) -> DQNStats:
        return DQNStats(**values, epsilon=self.policy.eps)
