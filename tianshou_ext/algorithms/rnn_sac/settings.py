from dataclasses import dataclass
from typing import Literal

from tianshou_ext.algorithms.base.settings import OffPolicyLearning, Shared, SoloNetworks
from tianshou_ext.nets.recurrent import RNNKind
from tianshou_ext.settings.declared import Shapes, like, setting


@dataclass(frozen=True, kw_only=True)
class RNNSACLearning(OffPolicyLearning):
    tau: float = like(Shared, "tau", 0.01)
    alpha: float | Literal["auto"] = like(Shared, "alpha")
    initial_alpha: float | None = like(Shared, "initial_alpha", 0.1)
    alpha_lr: float | None = like(Shared, "alpha_lr")
    target_entropy: float | None = like(Shared, "target_entropy")
    sequence_length: int = like(Shared, "sequence_length")
    burn_in: int = setting(8, "Steps before a sequence that warm the memory, with no loss or gradient.", ge=0)
    stored_state: bool = setting(False, "Start from the memories stored when acting, not from zeros.", Shapes.START)
    target_entropy_share: float = setting(
        0.5, "For Discrete actions, the target entropy as a share of log(legal actions).", ge=0, lt=1
    )
    centered_entropy: bool = like(Shared, "centered_entropy")
    match_critics: bool = setting(
        False,
        "For a Discrete action, the actor copies the softmax of Q / alpha, so it learns where it is sure and wrong.",
    )
    priority_max_share: float = setting(
        0.9,
        "A sequence's priority is this share of its largest TD error, and the rest of its mean.",
        ge=0,
        le=1,
    )

    def rows_per_update(self, batch_size: int) -> int:
        return max(1, batch_size // self.sequence_length) * (max(self.sequence_length, self.burn_in) + self.n_step)


@dataclass(frozen=True, kw_only=True)
class RNNSACConfig(RNNSACLearning, SoloNetworks):
    hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of the layers after the memory.", Shapes.NETWORKS, ge=1)
    lr: float = like(SoloNetworks, "lr", 1e-3)
    critic_hidden_sizes: tuple[int, ...] | None = like(Shared, "critic_hidden_sizes")
    actor_lr: float | None = like(Shared, "actor_lr")
    critic_lr: float | None = like(Shared, "critic_lr")
    deterministic_eval: bool = like(Shared, "deterministic_eval")
    action_scaling: bool = like(Shared, "action_scaling")
    encoder_sizes: tuple[int, ...] = like(Shared, "encoder_sizes")
    rnn: RNNKind = like(Shared, "rnn")
    rnn_size: int = like(Shared, "rnn_size")
    rnn_layers: int = like(Shared, "rnn_layers")
    memory_norm: bool = like(Shared, "memory_norm")
    skip_memory: bool = like(Shared, "skip_memory")
    twin_critics: bool = setting(True, "Learn two critics and use the lower.", Shapes.NETWORKS)
    shared_critic_memory: bool = setting(
        False, "The two critics are two heads on one encoder and memory.", Shapes.NETWORKS
    )
    layer_norm: bool = like(Shared, "layer_norm")
    action_copies: int = like(Shared, "action_copies")
    critic_encoder_sizes: tuple[int, ...] | None = setting(
        None, "The critics' own encoder_sizes.", Shapes.NETWORKS, ge=1
    )
    critic_rnn: RNNKind | None = setting(None, "The critics' own rnn.", Shapes.NETWORKS)
    critic_rnn_size: int | None = setting(None, "The critics' own rnn_size.", Shapes.NETWORKS, ge=1)
    critic_rnn_layers: int | None = setting(None, "The critics' own rnn_layers.", Shapes.NETWORKS, ge=1, le=1000)
