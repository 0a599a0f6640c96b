from dataclasses import dataclass

from tianshou_ext.algorithms.base.config import (
    ActorCriticNetworks,
    Memory,
    Networks,
    SequenceLearning,
    SoftLearning,
    Stochastic,
)
from tianshou_ext.nets.recurrent import RNNKind
from tianshou_ext.settings import setting, with_default


@dataclass(frozen=True, kw_only=True)
class RNNSACLearning(SequenceLearning, SoftLearning):
    initial_alpha: float = with_default(SoftLearning, "initial_alpha", 0.1)
    tau: float = with_default(SoftLearning, "tau", 0.01)
    burn_in: int = setting(8, "Steps before a sequence that warm the memory, with no loss or gradient.", ge=0)
    stored_state: bool = setting(False, "Start from the memories stored when acting, not from zeros.")
    target_entropy_share: float = setting(
        0.5, "For Discrete actions, the target entropy as a share of log(legal actions).", ge=0, lt=1
    )
    priority_max_share: float = setting(
        0.9,
        "A sequence's priority is this share of its largest TD error, and the rest of its mean.",
        ge=0,
        le=1,
    )


@dataclass(frozen=True, kw_only=True)
class RNNSACConfig(RNNSACLearning, Memory, Stochastic, ActorCriticNetworks):
    hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of the layers after the memory.", ge=1)
    lr: float = with_default(Networks, "lr", 1e-3)
    twin_critics: bool = setting(True, "Learn two critics and use the lower.")
    critic_encoder_sizes: tuple[int, ...] | None = setting(None, "The critics' own encoder_sizes.", ge=1)
    critic_rnn: RNNKind | None = setting(None, "The critics' own rnn.")
    critic_rnn_size: int | None = setting(None, "The critics' own rnn_size.", ge=1)
    critic_rnn_layers: int | None = setting(None, "The critics' own rnn_layers.", ge=1)
