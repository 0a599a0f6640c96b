from dataclasses import dataclass

from tianshou_ext.algorithms.base.settings import Networks, Shared
from tianshou_ext.algorithms.ppo.settings import PPOConfig, PPOLearning
from tianshou_ext.nets.recurrent import RNNKind
from tianshou_ext.settings.declared import Shapes, like, setting


@dataclass(frozen=True, kw_only=True)
class RecurrentPPOLearning(PPOLearning):
    sequence_length: int = like(Shared, "sequence_length")


@dataclass(frozen=True, kw_only=True)
class RecurrentPPOConfig(RecurrentPPOLearning, PPOConfig):
    hidden_sizes: tuple[int, ...] = setting((64,), "Widths of the layers after the memory.", Shapes.NETWORKS, ge=1)
    lr: float = like(Networks, "lr", 1e-3)
    encoder_sizes: tuple[int, ...] = like(Shared, "encoder_sizes")
    rnn: RNNKind = like(Shared, "rnn")
    rnn_size: int = like(Shared, "rnn_size")
    rnn_layers: int = like(Shared, "rnn_layers")
    memory_norm: bool = like(Shared, "memory_norm")
    layer_norm: bool = setting(False, "LayerNorm in the layers after the memory.", Shapes.NETWORKS)
    skip_memory: bool = like(Shared, "skip_memory")
