from dataclasses import dataclass
from typing import Literal

from tianshou_ext.algorithms.base.config import ActorCriticLearning, ActorCriticNetworks, Learning, Networks
from tianshou_ext.settings import Settings, setting, with_default


@dataclass(frozen=True, kw_only=True)
class MADDPGLearning(ActorCriticLearning):
    gamma: float = with_default(Learning, "gamma", 0.95)
    tau: float = with_default(ActorCriticLearning, "tau", 0.01)
    max_grad_norm: float | None = setting(0.5, "Clip the norm of each agent's gradient to this.", gt=0)
    actor_delay: int = setting(1, "Critic steps per step of the actors and the targets.", ge=1)
    policy_noise: float = setting(0.0, "Standard deviation of the noise on Box target actions.", ge=0)
    noise_clip: float = setting(0.5, "Bound on that noise.", ge=0)
    logit_penalty: float = setting(1e-3, "Weight of the actors' mean squared raw output.", ge=0)
    actor_l2: float = setting(0.0, "Weight of half the actors' squared weights. Biases are free.", ge=0)
    critic_l2: float = setting(0.0, "Weight of half the critics' squared weights. Biases are free.", ge=0)
    gumbel_temperature: float = setting(1.0, "Softness of the gradient through a discrete action.", gt=0)
    use_state: bool = setting(False, "The critics see the env's state() in place of all observations.")


@dataclass(frozen=True, kw_only=True)
class MADDPGExploration(Settings):
    exploration: Literal["gaussian", "ou"] = setting(
        "gaussian", "Noise on Box actions: independent, or Ornstein-Uhlenbeck. Discrete actions are sampled."
    )
    exploration_noise: float = setting(0.1, "Standard deviation of that noise, per step.", ge=0)
    ou_theta: float = setting(0.15, "How fast Ornstein-Uhlenbeck noise returns to zero.", gt=0, le=1)


@dataclass(frozen=True, kw_only=True)
class MADDPGConfig(MADDPGExploration, MADDPGLearning, ActorCriticNetworks):
    lr: float = with_default(Networks, "lr", 1e-3)
    twin_critics: bool = setting(False, "Two critics per agent. Targets use the lower.")
    encoder_sizes: tuple[int, ...] = setting(
        (), "Widths of the layers in which each critic encodes each observation before joining them.", ge=1
    )
    share_parameters: bool = setting(
        False, "Agents with equal spaces whose names differ only in a final number share networks."
    )
