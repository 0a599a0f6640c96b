from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from tianshou.algorithm.optim import OptimizerFactory
from torch import Tensor, nn

from tianshou_ext.algorithms.base.recurrent import stored_memories
from tianshou_ext.algorithms.ppo.algorithm import PPO
from tianshou_ext.algorithms.ppo.networks import actor_head, initialized, policy_options, value_head
from tianshou_ext.algorithms.recurrent_ppo import recipe
from tianshou_ext.algorithms.recurrent_ppo.policy import RecurrentPPOPolicy
from tianshou_ext.algorithms.recurrent_ppo.settings import RecurrentPPOConfig, RecurrentPPOLearning
from tianshou_ext.engine.device import send
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.distributions import Output
from tianshou_ext.nets.heads import Trunk
from tianshou_ext.nets.recurrent import Memory, check_recurrent
from tianshou_ext.replay.sequences import sequence_inputs, split_into_sequences
from tianshou_ext.replay.table import Table
from tianshou_ext.tree import Fields


class RecurrentPPO(PPO):
    """PPO on sequences, each unrolled from the memory that the networks had when acting.

    The actor and the critic are `RecurrentNet`s. Given the same encoder and rnn, they share one memory.
    """

    Learning = RecurrentPPOLearning
    Config = RecurrentPPOConfig
    auto = staticmethod(recipe.auto)
    _infers_state = True
    policy: RecurrentPPOPolicy
    settings: RecurrentPPOLearning

    def __init__(
        self,
        *,
        policy: RecurrentPPOPolicy,
        critic: nn.Module | None = None,
        optim: OptimizerFactory,
        **options: Any,
    ) -> None:
        if not isinstance(policy, RecurrentPPOPolicy):
            raise UsageError(f"{type(policy).__name__} has no memory. Use RecurrentPPOPolicy, or PPO.")
        if critic is not None:
            check_recurrent(critic, "critic", "PPO")
        super().__init__(policy=policy, critic=critic, optim=optim, **options)
        self.runner.unrolls = self.settings.sequence_length
        self._shared = critic is None or self.critic.shares_memory(policy.actor)
        policy.record_memories({} if self._shared else {"critic": self.critic})

    @staticmethod
    def _memory(
        observation_space: Space, action_space: Space, config: RecurrentPPOConfig, critic: bool = False
    ) -> Memory:
        trunk = Trunk(config.make_encoder(observation_space, action_space, critic), config.encoder_sizes)
        memory = Memory(trunk, config.rnn, config.rnn_size, config.rnn_layers, config.memory_norm, config.skip_memory)
        initialized(trunk, config)
        return memory

    @classmethod
    def _build_policy(cls, observation_space: Space, action_space: Space, config: Any) -> RecurrentPPOPolicy:
        memory = cls._memory(observation_space, action_space, config)
        actor = memory.with_head(
            actor_head(memory.out_size, config.hidden_sizes, action_space, config, config.layer_norm)
        )
        policy = RecurrentPPOPolicy(actor=actor, **policy_options(observation_space, action_space, config))
        return policy

    @classmethod
    def _build_critic(cls, policy: Any, config: Any) -> nn.Module:
        memory = cls._memory(policy.observation_space, policy.action_space, config, critic=True)
        actor = policy.actor
        if config.share_layers:
            memory.trunk = actor.encoder
            memory.rnn = actor.rnn
            memory.norm = actor.norm
        return memory.with_head(value_head(memory.out_size, config.hidden_sizes, config, config.layer_norm))

    def _arrange(self, table: Table, index: Tensor, same_episode: Tensor, longest: int) -> Fields:
        """The critic unrolls each sequence over one more step, so that each `obs_next` meets the right memory."""
        pieces = split_into_sequences(same_episode, min(self.settings.sequence_length, longest))
        sequence, step = pieces.valid.nonzero(as_tuple=True)
        width = pieces.index.shape[1]
        members = send(index[pieces.index], table.device)
        samples = self._samples(table, members)
        samples["memory"] = send(stored_memories(table, members[:, 0], self.policy.memory_sizes()), self.runner.device)
        obs = self._normalized(sequence_inputs(table, members, self.policy.mask_size)[0])
        return {
            "samples": samples,
            "valid": pieces.valid,
            "critic_inputs": {"obs": obs, "state": samples["memory"]["actor" if self._shared else "critic"]},
            "value_place": sequence * (width + 1) + step,
            "next_value_place": sequence * (width + 1) + step + 1,
            "row_of": pieces.index,
            "place_of": sequence * width + step,
        }

    def _samples_per_batch(self, batch_size: int) -> int:
        return max(1, batch_size // self.settings.sequence_length)

    def _networks(self, batch: Mapping[str, Any]) -> tuple[Output, Tensor | None]:
        actor = self.policy.actor
        obs = batch["obs"]
        features = critic_features = actor.unroll(obs, batch["memory"]["actor"])[0]
        if not self._shared:
            critic_features = self.critic.unroll(obs, batch["memory"]["critic"])[0]
        return actor.head(features), None if self.critic is None else self.critic.head(critic_features).squeeze(-1)

    def _values(self, inputs: Fields) -> Tensor:
        return self.critic(inputs["obs"], inputs["state"])[0].flatten()
