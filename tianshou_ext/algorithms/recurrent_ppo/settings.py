from dataclasses import dataclass

from tianshou_ext.algorithms.base.run import RunSettings
from tianshou_ext.algorithms.base.settings import Networks, Shared
from tianshou_ext.algorithms.ppo.settings import PPOConfig, PPOLearning, PPORun
from tianshou_ext.nets.recurrent import RNNKind
from tianshou_ext.settings import like, setting


@dataclass(frozen=True, kw_only=True)
class RecurrentPPOLearning(PPOLearning):
    sequence_length: int = like(Shared, "sequence_length")


@dataclass(frozen=True, kw_only=True)
class RecurrentPPOConfig(RecurrentPPOLearning, PPOConfig):
    hidden_sizes: tuple[int, ...] = setting((64,), "Widths of the layers after the memory.", ge=1)
    lr: float = like(Networks, "lr", 1e-3)
    encoder_sizes: tuple[int, ...] = like(Shared, "encoder_sizes")
    rnn: RNNKind = like(Shared, "rnn")
    rnn_size: int = like(Shared, "rnn_size")
    rnn_layers: int = like(Shared, "rnn_layers")
    memory_norm: bool = like(Shared, "memory_norm")
    skip_memory: bool = like(Shared, "skip_memory")


@dataclass(frozen=True, kw_only=True)
class RecurrentPPORun(PPORun):
    batch_size: int = like(RunSettings, "batch_size", 256)
    episode_length: int | None = like(Shared, "episode_length")
    prev_action: bool = like(Shared, "prev_action")
    prev_reward: bool = like(Shared, "prev_reward")

    @property
    def previous(self) -> tuple[bool, bool]:
        return self.prev_action, self.prev_reward
