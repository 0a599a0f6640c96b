from typing import Any

from torch import Tensor, nn

from tianshou_ext.algorithms.base.recurrent import RecurrentPolicy
from tianshou_ext.algorithms.ppo.policy import PPOPolicy
from tianshou_ext.nets.recurrent import check_recurrent
from tianshou_ext.tree import Fields


class RecurrentPPOPolicy(RecurrentPolicy, PPOPolicy):
    """`PPOPolicy` with a `RecurrentNet` as its actor."""

    def __init__(self, *, actor: nn.Module, **options: Any) -> None:
        check_recurrent(actor, "actor", "PPO")
        super().__init__(actor=actor, **options)

    def compute(self, inputs: Fields) -> dict[str, Tensor]:
        output, memories = self.advance(inputs)
        return {"act": self._act(output, inputs), **memories}
