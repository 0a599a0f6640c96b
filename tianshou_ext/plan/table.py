"""The algorithms by name."""

import dataclasses
import fnmatch
import tomllib
from importlib import resources

from tianshou_ext.algorithms.base.learner import Learner
from tianshou_ext.algorithms.dqn.algorithm import DQN
from tianshou_ext.algorithms.maddpg.algorithm import MADDPG
from tianshou_ext.algorithms.mappo.algorithm import MAPPO
from tianshou_ext.algorithms.ppo.algorithm import PPO
from tianshou_ext.algorithms.recurrent_ppo.algorithm import RecurrentPPO
from tianshou_ext.algorithms.redq.algorithm import REDQ
from tianshou_ext.algorithms.rnn_sac.algorithm import RNNSAC
from tianshou_ext.errors import unknown
from tianshou_ext.plan import runs
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.settings.declared import Declaration, Hint, Shapes, Values


@dataclasses.dataclass(frozen=True)
class Entry:
    algorithm: type[Learner]
    run: type[RunSettings]

    def hints(self) -> dict[str, Hint]:
        return self.run.hints() | self.algorithm.Config.hints()

    def declarations(self) -> dict[str, Declaration]:
        return self.run.declarations() | self.algorithm.Config.declarations()

    def shaping(self, *kinds: Shapes) -> set[str]:
        return {name for name, about in self.declarations().items() if about.shapes in kinds}

    def presets(self) -> dict[str, dict[str, Values]]:
        """The tables of presets.toml in the algorithm's package, by recipe. A table's name is patterns joined by |."""
        package = self.algorithm.__module__.rpartition(".")[0]
        return tomllib.loads((resources.files(package) / "presets.toml").read_text("utf-8"))

    def preset(self, env: str, recipe: str) -> Values:
        """The tables that match the env's id, merged in order."""
        values: Values = {}
        for patterns, table in self.presets().get(recipe, {}).items():
            if any(fnmatch.fnmatchcase(env.rpartition(":")[2], pattern) for pattern in patterns.split("|")):
                values |= table
        return values


ALGORITHMS = {
    "dqn": Entry(DQN, runs.DQNRun),
    "ppo": Entry(PPO, runs.PPORun),
    "redq": Entry(REDQ, runs.REDQRun),
    "rnn-sac": Entry(RNNSAC, runs.RNNSACRun),
    "recurrent-ppo": Entry(RecurrentPPO, runs.RecurrentPPORun),
    "maddpg": Entry(MADDPG, runs.MADDPGRun),
    "mappo": Entry(MAPPO, runs.MAPPORun),
}


def entry_for(name: str) -> Entry:
    if name not in ALGORITHMS:
        raise unknown("algorithm", str(name), ALGORITHMS, f"Choose from auto, {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name]
