"""Recurrent PPO on CartPole without its velocities, with only stock parts."""

import sys

import gymnasium as gym
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams

import tianshou_ext as tx

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000


def make_env() -> gym.Env:
    return tx.PreviousActionReward(gym.make("tianshou_ext/CartPoleNoVel-v1"), reward=False)


env = make_env()
algorithm = tx.RecurrentPPO.from_spaces(env.observation_space, env.action_space, seed=0, normalize_obs=True)

envs, test_envs = DummyVectorEnv([make_env] * 8), DummyVectorEnv([make_env] * 5)
envs.seed(0)
test_envs.seed(100)
collector = Collector(algorithm, envs, VectorReplayBuffer(1024, len(envs)))

result = algorithm.run_training(
    OnPolicyTrainerParams(
        training_collector=collector,
        test_collector=Collector(algorithm, test_envs),
        test_step_num_episodes=5,
        max_epochs=2,
        epoch_num_steps=STEPS // 2,
        collection_step_num_env_steps=1024,
        update_step_num_repetitions=10,
        batch_size=256,
    )
)
print(f"Best test return: {result.best_reward:.1f}")
