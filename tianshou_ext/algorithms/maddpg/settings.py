from dataclasses import dataclass
from typing import Literal

from tianshou_ext.algorithms.base.settings import Learning, Networks, OffPolicyLearning, Shared
from tianshou_ext.settings.declared import Settings, Shapes, like, setting


@dataclass(frozen=True, kw_only=True)
class MADDPGLearning(OffPolicyLearning):
    gamma: float = like(Learning, "gamma", 0.95)
    tau: float = like(Shared, "tau", 0.01)
    max_grad_norm: float | None = setting(0.5, "Clip the norm of each agent's gradient to this.", gt=0)
    actor_delay: int = setting(1, "Critic steps per step of the actors and the targets.", ge=1)
    policy_noise: float = setting(0.0, "Standard deviation of the noise on Box target actions.", ge=0)
    noise_clip: float = setting(0.5, "Bound on that noise.", ge=0)
    logit_penalty: float = setting(1e-3, "Weight of the actors' mean squared raw output.", ge=0)
    actor_l2: float = setting(0.0, "Weight of half the actors' squared weights. Biases are free.", ge=0)
    critic_l2: float = setting(0.0, "Weight of half the critics' squared weights. Biases are free.", ge=0)
    gumbel_temperature: float = setting(1.0, "Softness of the gradient through a discrete action.", gt=0)
    use_state: bool = like(Shared, "use_state")

    @property
    def reads_state(self) -> bool:
        return self.use_state


@dataclass(frozen=True, kw_only=True)
class MADDPGExploration(Settings):
    exploration: Literal["gaussian", "ou"] = setting(
        "gaussian",
        "Noise on Box actions: independent, or Ornstein-Uhlenbeck. Discrete actions are sampled.",
        Shapes.START,
    )
    exploration_noise: float = setting(0.1, "Standard deviation of that noise, per step.", ge=0)
    ou_theta: float = setting(0.15, "How fast Ornstein-Uhlenbeck noise returns to zero.", gt=0, le=1)


@dataclass(frozen=True, kw_only=True)
class MADDPGConfig(MADDPGExploration, MADDPGLearning, Networks):
    lr: float = like(Networks, "lr", 1e-3)
    critic_hidden_sizes: tuple[int, ...] | None = like(Shared, "critic_hidden_sizes")
    actor_lr: float | None = like(Shared, "actor_lr")
    critic_lr: float | None = like(Shared, "critic_lr")
    twin_critics: bool = setting(False, "Two critics per agent. Targets use the lower.", Shapes.NETWORKS)
    encoder_sizes: tuple[int, ...] = setting(
        (),
        "Widths of the layers in which each critic encodes each observation before joining them.",
        Shapes.NETWORKS,
        ge=1,
    )
    share_parameters: bool = like(Shared, "share_parameters")
