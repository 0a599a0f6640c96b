"""PPO on CartPole, with only stock parts."""

import sys

import gymnasium as gym
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams

import tianshou_ext as tx

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000


def make_env() -> gym.Env:
    return gym.make("CartPole-v1")


env = make_env()
algorithm = tx.PPO.from_spaces(env.observation_space, env.action_space, seed=0, lr=1e-3)

envs, test_envs = DummyVectorEnv([make_env] * 8), DummyVectorEnv([make_env] * 5)
envs.seed(0)
test_envs.seed(100)
collector = Collector(algorithm, envs, VectorReplayBuffer(512, len(envs)))

result = algorithm.run_training(
    OnPolicyTrainerParams(
        training_collector=collector,
        test_collector=Collector(algorithm, test_envs),
        test_step_num_episodes=5,
        max_epochs=2,
        epoch_num_steps=STEPS // 2,
        collection_step_num_env_steps=512,
        update_step_num_repetitions=10,
        batch_size=128,
    )
)
print(f"Best test return: {result.best_reward:.1f}")
