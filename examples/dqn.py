"""DQN on CartPole, with one of Tianshou's own networks and only stock parts."""

import sys

import gymnasium as gym
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import tianshou_ext as tx

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000


def make_env() -> gym.Env:
    return gym.make("CartPole-v1")


env = make_env()
policy = tx.DQNPolicy(
    model=Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64]), action_space=env.action_space, eps_steps=5000
)
algorithm = tx.DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), n_step=3, target_update_freq=100, seed=0)

envs, test_envs = DummyVectorEnv([make_env] * 4), DummyVectorEnv([make_env] * 5)
envs.seed(0)
test_envs.seed(100)
collector = Collector(algorithm, envs, VectorReplayBuffer(20_000, len(envs)), exploration_noise=True)
collector.collect(n_step=500, random=True, reset_before_collect=True)
result = algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=collector,
        test_collector=Collector(algorithm, test_envs),
        test_step_num_episodes=5,
        max_epochs=2,
        epoch_num_steps=STEPS // 2,
        collection_step_num_env_steps=32,
        update_step_num_gradient_steps_per_sample=0.5,
        batch_size=64,
    )
)
print(f"Best test return: {result.best_reward:.1f}")
