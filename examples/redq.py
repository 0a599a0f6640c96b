"""A small REDQ on Pendulum, with the fast collector and buffer."""

import sys

import gymnasium as gym
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams

import tianshou_ext as tx

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 4000


def make_env() -> gym.Env:
    return gym.make("Pendulum-v1")


env = make_env()
# The trainer calls update() once per env step, and each call makes five gradient steps.
algorithm = tx.REDQ.from_spaces(
    env.observation_space,
    env.action_space,
    seed=0,
    gradient_steps=5,
    hidden_sizes=(64, 64),
    ensemble_size=4,
    actor_delay=2,
    lr=1e-3,
)

envs, test_envs = DummyVectorEnv([make_env] * 1), DummyVectorEnv([make_env] * 5)
envs.seed(0)
test_envs.seed(100)
collector = tx.FastCollector(algorithm, envs, tx.FastReplayBuffer(10_000, len(envs)), exploration_noise=True)
collector.collect(n_step=500, random=True, reset_before_collect=True)
result = algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=collector,
        test_collector=tx.FastCollector(algorithm, test_envs),
        test_step_num_episodes=5,
        max_epochs=2,
        epoch_num_steps=STEPS // 2,
        collection_step_num_env_steps=1,
        batch_size=128,
    )
)
print(f"Best test return: {result.best_reward:.1f}")
