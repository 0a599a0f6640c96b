"""Recurrent SAC, MADDPG, REDQ, DQN and PPO for Tianshou. Only the names exported here are public."""

from tianshou_ext.algorithms.dqn.algorithm import DQN
from tianshou_ext.algorithms.dqn.policy import DQNPolicy
from tianshou_ext.algorithms.maddpg.algorithm import MADDPG
from tianshou_ext.algorithms.maddpg.policy import MADDPGPolicy
from tianshou_ext.algorithms.ppo.algorithm import PPO
from tianshou_ext.algorithms.ppo.policy import PPOPolicy
from tianshou_ext.algorithms.recurrent_ppo.algorithm import RecurrentPPO
from tianshou_ext.algorithms.recurrent_ppo.policy import RecurrentPPOPolicy
from tianshou_ext.algorithms.redq.algorithm import REDQ
from tianshou_ext.algorithms.redq.policy import REDQPolicy
from tianshou_ext.algorithms.rnn_sac.algorithm import RNNSAC
from tianshou_ext.algorithms.rnn_sac.policy import RNNSACPolicy
from tianshou_ext.collect.collector import FastCollector
from tianshou_ext.envs.make import make_env
from tianshou_ext.envs.parallel import ParallelEnvAdapter
from tianshou_ext.envs.wrappers import CollectableEnv, PreviousActionReward
from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.experiments.plot import plot
from tianshou_ext.experiments.sweep import sweep
from tianshou_ext.inference.agent import Agent, load
from tianshou_ext.inference.evaluation import evaluate
from tianshou_ext.inference.export import export
from tianshou_ext.inference.record import record
from tianshou_ext.nets.recurrent import RecurrentNet
from tianshou_ext.replay.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer
from tianshou_ext.store.checkpoint import load_checkpoint, save_checkpoint
from tianshou_ext.store.folder import Run
from tianshou_ext.training.train import resume, train
from tianshou_ext.version import __version__

__all__ = [
    "DQN",
    "MADDPG",
    "PPO",
    "REDQ",
    "RNNSAC",
    "Agent",
    "CollectableEnv",
    "DQNPolicy",
    "FastCollector",
    "FastPrioritizedReplayBuffer",
    "FastReplayBuffer",
    "MADDPGPolicy",
    "PPOPolicy",
    "ParallelEnvAdapter",
    "PreviousActionReward",
    "REDQPolicy",
    "RNNSACPolicy",
    "RecurrentNet",
    "RecurrentPPO",
    "RecurrentPPOPolicy",
    "Run",
    "TrainingError",
    "UsageError",
    "__version__",
    "evaluate",
    "export",
    "load",
    "load_checkpoint",
    "make_env",
    "plot",
    "record",
    "resume",
    "save_checkpoint",
    "sweep",
    "train",
]
