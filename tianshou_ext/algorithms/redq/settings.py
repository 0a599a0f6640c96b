from dataclasses import dataclass
from typing import Literal

from tianshou_ext.algorithms.base.settings import GoalLearning, Shared, SoloNetworks
from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Shapes, like, setting


@dataclass(frozen=True, kw_only=True)
class REDQLearning(GoalLearning):
    tau: float = like(Shared, "tau")
    alpha: float | Literal["auto"] = like(Shared, "alpha")
    initial_alpha: float | None = like(Shared, "initial_alpha")
    alpha_lr: float | None = like(Shared, "alpha_lr")
    target_entropy: float | None = like(Shared, "target_entropy")
    centered_entropy: bool = like(Shared, "centered_entropy")
    ensemble_size: int = setting(10, "Number of critics.", Shapes.NETWORKS, ge=1)
    subset_size: int = setting(2, "Critics drawn for each target.", ge=1)
    target_mode: Literal["min", "mean"] = setting("min", "How the drawn critics are combined.")
    optimism: bool = setting(
        False,
        "Until an episode terminates, targets take the critics' mean. An unset initial_alpha is 30 times higher.",
        Shapes.START,
    )
    actor_delay: int = setting(20, "Critic steps per step of the actor and the temperature.", ge=1)

    def check(self) -> None:
        super().check()
        if self.subset_size > self.ensemble_size:
            raise UsageError(f"subset_size ({self.subset_size}) must be at most ensemble_size ({self.ensemble_size}).")


@dataclass(frozen=True, kw_only=True)
class REDQConfig(REDQLearning, SoloNetworks):
    hidden_sizes: tuple[int, ...] = like(SoloNetworks, "hidden_sizes", (256, 256))
    critic_hidden_sizes: tuple[int, ...] | None = like(Shared, "critic_hidden_sizes")
    actor_lr: float | None = like(Shared, "actor_lr")
    critic_lr: float | None = like(Shared, "critic_lr")
    deterministic_eval: bool = like(Shared, "deterministic_eval")
    action_scaling: bool = like(Shared, "action_scaling")
    layer_norm: bool = like(Shared, "layer_norm")
    actor_layer_norm: bool = setting(False, "LayerNorm in the actor's hidden layers.", Shapes.NETWORKS)
    unit_weights: bool = like(Shared, "unit_weights")
    action_copies: int = like(Shared, "action_copies")
    dropout: float = setting(0.0, "Dropout rate in the critics (DroQ uses about 0.01).", ge=0, lt=1)
    exploration_noise: float = setting(0.0, "Standard deviation of extra noise on training actions.", ge=0)
