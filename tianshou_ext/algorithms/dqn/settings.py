from dataclasses import dataclass

from tianshou_ext.algorithms.base.settings import GoalLearning, OffPolicyLearning, Shared, SoloNetworks
from tianshou_ext.settings.declared import Settings, Shapes, like, setting


@dataclass(frozen=True, kw_only=True)
class DQNLearning(GoalLearning):
    huber_loss_delta: float | None = like(OffPolicyLearning, "huber_loss_delta", 1.0)
    target_update_freq: int = setting(250, "Gradient steps between copies to the target network.", ge=1)
    is_double: bool = setting(True, "Choose the next action with the learning network (double Q).")


@dataclass(frozen=True, kw_only=True)
class DQNExploration(Settings):
    eps_start: float = setting(1.0, "Chance of a random action at the first step.", ge=0, le=1)
    eps_end: float = setting(0.05, "Chance of a random action once the decay is over.", ge=0, le=1)
    eps_steps: int = setting(10_000, "Env steps over which that chance falls linearly.", ge=0)
    param_noise: bool = setting(False, "Explore with perturbed weights instead of random actions.", Shapes.START)
    param_noise_scale: float = setting(0.01, "Initial standard deviation of that perturbation.", Shapes.START, gt=0)
    param_noise_divergence: float | None = setting(
        None, "KL that the perturbation aims for. none: that of epsilon-greedy at the current epsilon.", gt=0
    )


@dataclass(frozen=True, kw_only=True)
class DQNConfig(DQNExploration, DQNLearning, SoloNetworks):
    lr: float = like(SoloNetworks, "lr", 1e-3)
    head_sizes: tuple[int, ...] = setting((), "Widths of the Q head's own hidden layers.", Shapes.NETWORKS, ge=1)
    layer_norm: bool = like(Shared, "layer_norm")
    unit_weights: bool = like(Shared, "unit_weights")
    dueling: bool = setting(False, "Split the head into a value and advantages.", Shapes.NETWORKS)
