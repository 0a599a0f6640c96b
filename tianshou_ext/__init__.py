"""Recurrent SAC, MADDPG, REDQ, DQN, PPO and MAPPO for Tianshou. Only the names exported here are public.

Each is imported when it is first used, so that the command answers without waiting for torch.
"""

import typing

from tianshou_ext import envs  # noqa: F401  Registers our env ids.
from tianshou_ext.imports import import_part
from tianshou_ext.store.version import __version__

if typing.TYPE_CHECKING:
    from tianshou_ext.algorithms.dqn.algorithm import DQN
    from tianshou_ext.algorithms.dqn.policy import DQNPolicy
    from tianshou_ext.algorithms.maddpg.algorithm import MADDPG
    from tianshou_ext.algorithms.maddpg.policy import MADDPGPolicy
    from tianshou_ext.algorithms.mappo.algorithm import MAPPO
    from tianshou_ext.algorithms.mappo.policy import MAPPOPolicy
    from tianshou_ext.algorithms.ppo.algorithm import PPO
    from tianshou_ext.algorithms.ppo.policy import PPOPolicy
    from tianshou_ext.algorithms.recurrent_ppo.algorithm import RecurrentPPO
    from tianshou_ext.algorithms.recurrent_ppo.policy import RecurrentPPOPolicy
    from tianshou_ext.algorithms.redq.algorithm import REDQ
    from tianshou_ext.algorithms.redq.policy import REDQPolicy
    from tianshou_ext.algorithms.rnn_sac.algorithm import RNNSAC
    from tianshou_ext.algorithms.rnn_sac.policy import RNNSACPolicy
    from tianshou_ext.collect.collector import FastCollector
    from tianshou_ext.envs.batched.hover import Hover, hover_rule
    from tianshou_ext.envs.make import make_env
    from tianshou_ext.envs.several.parallel import ParallelEnvAdapter
    from tianshou_ext.envs.wrappers import CollectableEnv, PreviousActionReward
    from tianshou_ext.errors import TrainingError, UsageError
    from tianshou_ext.experiments.builder import ExperimentBuilder
    from tianshou_ext.experiments.entry import resume, train
    from tianshou_ext.experiments.sweep import sweep
    from tianshou_ext.inference.agent import Agent, load
    from tianshou_ext.inference.evaluation import Evaluation, evaluate
    from tianshou_ext.inference.export import export
    from tianshou_ext.inference.record import record
    from tianshou_ext.judging.check import check
    from tianshou_ext.judging.comparison import Comparison, compare
    from tianshou_ext.judging.report.curves import plot
    from tianshou_ext.judging.report.page import report
    from tianshou_ext.logs.reading import read_logs
    from tianshou_ext.logs.record import Logs
    from tianshou_ext.nets.recurrent import RecurrentNet
    from tianshou_ext.replay.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer
    from tianshou_ext.store.checkpoint import load_checkpoint, save_checkpoint
    from tianshou_ext.store.folder import Run
    from tianshou_ext.store.verdict_file import Finding, Verdict
    from tianshou_ext.training.periodic.callbacks import Progress

_HOMES = {
    "algorithms.dqn.algorithm": ("DQN",),
    "algorithms.dqn.policy": ("DQNPolicy",),
    "algorithms.maddpg.algorithm": ("MADDPG",),
    "algorithms.maddpg.policy": ("MADDPGPolicy",),
    "algorithms.mappo.algorithm": ("MAPPO",),
    "algorithms.mappo.policy": ("MAPPOPolicy",),
    "algorithms.ppo.algorithm": ("PPO",),
    "algorithms.ppo.policy": ("PPOPolicy",),
    "algorithms.recurrent_ppo.algorithm": ("RecurrentPPO",),
    "algorithms.recurrent_ppo.policy": ("RecurrentPPOPolicy",),
    "algorithms.redq.algorithm": ("REDQ",),
    "algorithms.redq.policy": ("REDQPolicy",),
    "algorithms.rnn_sac.algorithm": ("RNNSAC",),
    "algorithms.rnn_sac.policy": ("RNNSACPolicy",),
    "collect.collector": ("FastCollector",),
    "envs.batched.hover": ("Hover", "hover_rule"),
    "envs.make": ("make_env",),
    "envs.several.parallel": ("ParallelEnvAdapter",),
    "envs.wrappers": ("CollectableEnv", "PreviousActionReward"),
    "errors": ("TrainingError", "UsageError"),
    "experiments.builder": ("ExperimentBuilder",),
    "judging.report.curves": ("plot",),
    "experiments.sweep": ("sweep",),
    "inference.agent": ("Agent", "load"),
    "inference.evaluation": ("evaluate", "Evaluation"),
    "inference.export": ("export",),
    "inference.record": ("record",),
    "judging.check": ("check",),
    "judging.comparison": ("compare", "Comparison"),
    "judging.report.page": ("report",),
    "store.verdict_file": ("Finding", "Verdict"),
    "logs.reading": ("read_logs",),
    "logs.record": ("Logs",),
    "nets.recurrent": ("RecurrentNet",),
    "replay.buffers": ("FastPrioritizedReplayBuffer", "FastReplayBuffer"),
    "store.checkpoint": ("load_checkpoint", "save_checkpoint"),
    "store.folder": ("Run",),
    "training.periodic.callbacks": ("Progress",),
    "experiments.entry": ("resume", "train"),
}
__all__ = [
    "DQN",
    "MADDPG",
    "MAPPO",
    "PPO",
    "REDQ",
    "RNNSAC",
    "Agent",
    "CollectableEnv",
    "Comparison",
    "DQNPolicy",
    "Evaluation",
    "ExperimentBuilder",
    "FastCollector",
    "FastPrioritizedReplayBuffer",
    "FastReplayBuffer",
    "Finding",
    "Hover",
    "Logs",
    "MADDPGPolicy",
    "MAPPOPolicy",
    "PPOPolicy",
    "ParallelEnvAdapter",
    "PreviousActionReward",
    "Progress",
    "REDQPolicy",
    "RNNSACPolicy",
    "RecurrentNet",
    "RecurrentPPO",
    "RecurrentPPOPolicy",
    "Run",
    "TrainingError",
    "UsageError",
    "Verdict",
    "__version__",
    "check",
    "compare",
    "evaluate",
    "export",
    "hover_rule",
    "load",
    "load_checkpoint",
    "make_env",
    "plot",
    "read_logs",
    "record",
    "report",
    "resume",
    "save_checkpoint",
    "sweep",
    "train",
]


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_part(home), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
