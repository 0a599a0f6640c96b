from dataclasses import dataclass
from typing import Literal

from tianshou_ext.algorithms.base.config import ActorCriticNetworks, Networks, SoftLearning, Stochastic
from tianshou_ext.errors import UsageError
from tianshou_ext.settings import setting, with_default


@dataclass(frozen=True, kw_only=True)
class REDQLearning(SoftLearning):
    ensemble_size: int = setting(10, "Number of critics.", ge=1)
    subset_size: int = setting(2, "Critics drawn for each target.", ge=1)
    target_mode: Literal["min", "mean"] = setting("min", "How the drawn critics are combined.")
    actor_delay: int = setting(20, "Critic steps per step of the actor and the temperature.", ge=1)
    reward_scaling: bool = setting(False, "Divide rewards by their running standard deviation.")

    def check(self) -> None:
        if self.subset_size > self.ensemble_size:
            raise UsageError(f"subset_size ({self.subset_size}) must be at most ensemble_size ({self.ensemble_size}).")


@dataclass(frozen=True, kw_only=True)
class REDQConfig(REDQLearning, Stochastic, ActorCriticNetworks):
    hidden_sizes: tuple[int, ...] = with_default(Networks, "hidden_sizes", (256, 256))
    layer_norm: bool = setting(False, "LayerNorm in the critics (DroQ).")
    dropout: float = setting(0.0, "Dropout rate in the critics (DroQ uses about 0.01).", ge=0, lt=1)
    exploration_noise: float = setting(0.0, "Standard deviation of extra noise on training actions.", ge=0)
