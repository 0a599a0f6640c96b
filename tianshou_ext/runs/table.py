"""The algorithms by name."""

from typing import Any, NamedTuple

from tianshou_ext.algorithms.dqn.algorithm import DQN
from tianshou_ext.algorithms.maddpg.algorithm import MADDPG
from tianshou_ext.algorithms.ppo.algorithm import PPO
from tianshou_ext.algorithms.ppo.recurrent import RecurrentPPO
from tianshou_ext.algorithms.redq.algorithm import REDQ
from tianshou_ext.algorithms.rnn_sac.algorithm import RNNSAC
from tianshou_ext.errors import unknown
from tianshou_ext.runs import settings
from tianshou_ext.settings import Settings


class Entry(NamedTuple):
    algorithm: Any
    run: type[Settings]
    multi_agent: bool = False

    def hints(self) -> dict[str, Any]:
        return self.run.hints() | self.algorithm.Config.hints()

    def fields(self) -> dict[str, Any]:
        return self.run.__dataclass_fields__ | self.algorithm.Config.__dataclass_fields__


ALGORITHMS = {
    "dqn": Entry(DQN, settings.DQNRun),
    "ppo": Entry(PPO, settings.PPORun),
    "redq": Entry(REDQ, settings.REDQRun),
    "rnn-sac": Entry(RNNSAC, settings.RNNSACRun),
    "recurrent-ppo": Entry(RecurrentPPO, settings.RecurrentPPORun),
    "maddpg": Entry(MADDPG, settings.MADDPGRun, multi_agent=True),
}


def entry_for(name: str) -> Entry:
    if name not in ALGORITHMS:
        raise unknown("algorithm", str(name), ALGORITHMS, f"Choose from {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name]
