"""MADDPG on three agents that must cover three landmarks, with only stock parts. Needs the mpe2 extra."""

import sys

import gymnasium as gym
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams

import tianshou_ext as tx

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000


def make_env() -> gym.Env:
    return tx.ParallelEnvAdapter(tx.make_env("mpe/simple_spread-v4"))


env = make_env()
algorithm = tx.MADDPG.from_spaces(
    env.observation_space, env.action_space, seed=0, lr=3e-3, gamma=0.9, n_step=3, share_parameters=True
)

envs, test_envs = DummyVectorEnv([make_env] * 10), DummyVectorEnv([make_env] * 5)
envs.seed(0)
test_envs.seed(100)
collector = Collector(algorithm, envs, VectorReplayBuffer(100_000, len(envs)), exploration_noise=True)
collector.collect(n_step=1000, random=True, reset_before_collect=True)
result = algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=collector,
        test_collector=Collector(algorithm, test_envs),
        test_step_num_episodes=5,
        max_epochs=2,
        epoch_num_steps=STEPS // 2,
        collection_step_num_env_steps=200,
        update_step_num_gradient_steps_per_sample=0.02,
        batch_size=1024,
    )
)
print(f"Best test return: {result.best_reward:.1f}")
