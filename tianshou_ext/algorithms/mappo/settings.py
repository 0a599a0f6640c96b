from dataclasses import dataclass

from tianshou_ext.algorithms.base.settings import Networks, Shared
from tianshou_ext.algorithms.ppo.settings import PPOConfig, PPOLearning
from tianshou_ext.errors import UsageError
from tianshou_ext.nets.layers import Activation
from tianshou_ext.settings.declared import Shapes, like, setting


@dataclass(frozen=True, kw_only=True)
class MAPPOLearning(PPOLearning):
    ent_coef: float = like(PPOLearning, "ent_coef", 0.01)


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig(MAPPOLearning, Networks):
    lr: float = like(Networks, "lr", 7e-4)
    deterministic_eval: bool = like(Shared, "deterministic_eval")
    activation: Activation = like(PPOConfig, "activation")
    orthogonal_init: bool = like(PPOConfig, "orthogonal_init")
    log_std_init: float = like(PPOConfig, "log_std_init")
    share_parameters: bool = like(Shared, "share_parameters", True)
    centralized_critic: bool = setting(
        True, "An agent's critic also sees the others. Without that it is IPPO.", Shapes.NETWORKS
    )
    use_state: bool = like(Shared, "use_state")

    @property
    def reads_state(self) -> bool:
        return self.use_state

    def check(self) -> None:
        super().check()
        if self.use_state and not self.centralized_critic:
            raise UsageError("use_state is for a centralised critic, but centralized_critic is off.")
