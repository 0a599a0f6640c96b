from dataclasses import dataclass
from typing import Literal

from tianshou_ext.algorithms.base.settings import Learning, Shared, SoloNetworks
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.layers import Activation
from tianshou_ext.settings.declared import Schedule, Shapes, like, setting


@dataclass(frozen=True, kw_only=True)
class PPOLearning(Learning):
    max_grad_norm: float | None = like(Learning, "max_grad_norm", 0.5)
    eps_clip: float = setting(0.2, "How far the probability ratio may move from 1.", gt=0)
    vf_coef: float = setting(0.5, "Weight of the value loss.", ge=0)
    vf_clip: float | None = setting(None, "How far a value may move from its old prediction.", gt=0)
    ent_coef: float = setting(0.0, "Weight of the entropy bonus.", ge=0)
    kl_coef: float = setting(0.0, "Initial weight of the adaptive KL penalty. 0: no penalty.", Shapes.START, ge=0)
    kl_target: float = setting(0.01, "KL per collection that the penalty aims for.", gt=0)
    use_gae: bool = setting(True, "Learn a critic. Without it, advantages are discounted returns.", Shapes.NETWORKS)
    gae_lambda: float | Literal["auto"] = setting(
        0.95,
        "GAE's lambda: 0 trusts the critic, 1 the rewards. auto: low where the TD errors are mostly noise.",
        ge=0,
        le=1,
    )
    bound_coef: float = setting(
        0.0,
        "Weight of a loss on a Box action's mean beyond its bounds, where it no longer has any effect.",
        ge=0,
    )
    advantage_normalization: bool = setting(True, "Standardise advantages in each minibatch.")
    recompute_advantage: bool = setting(False, "Estimate advantages again before each epoch.")
    return_scaling: bool = like(Learning, "return_scaling", True)
    lr_schedule: Schedule | None = setting(None, "Learning rate over env steps. Overrides lr.", ge=0)
    ent_coef_schedule: Schedule | None = setting(None, "Entropy weight over env steps. Overrides ent_coef.", ge=0)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(PPOLearning, SoloNetworks):
    deterministic_eval: bool = like(Shared, "deterministic_eval")
    action_scaling: bool = like(Shared, "action_scaling")
    activation: Activation = setting("tanh", "Activation of the hidden layers.", Shapes.NETWORKS)
    share_layers: bool = setting(False, "The actor and the critic share all but their heads.", Shapes.NETWORKS)
    orthogonal_init: bool = setting(True, "Start from orthogonal weights and a near-uniform policy.", Shapes.START)
    log_std_init: float = setting(0.0, "Initial log standard deviation of Box actions.", Shapes.START)
    action_bound_method: Literal["clip", "tanh"] | None = setting(
        "clip", "How a sampled Box action is brought into [-1, 1].", Shapes.NETWORKS
    )

    def check(self) -> None:
        super().check()
        if self.share_layers and self.critic_only:
            raise UsageError("share_layers would show the actor what is critic_only. Choose one.")
