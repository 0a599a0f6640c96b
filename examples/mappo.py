"""MAPPO on three agents that must cover three landmarks, with only stock parts. Needs the mpe2 extra."""

import sys

import gymnasium as gym
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams

import tianshou_ext as tx

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 500_000


def make_env() -> gym.Env:
    return tx.ParallelEnvAdapter(tx.make_env("mpe/simple_spread-v4"))


env, envs = make_env(), DummyVectorEnv([make_env] * 8)
envs.seed(0)
algorithm = tx.MAPPO.from_spaces(env.observation_space, env.action_space, seed=0, gamma=0.95)
result = algorithm.run_training(
    OnPolicyTrainerParams(
        training_collector=Collector(algorithm, envs, VectorReplayBuffer(1000, len(envs))),
        test_collector=Collector(algorithm, DummyVectorEnv([make_env] * 5)),
        test_step_num_episodes=5,
        max_epochs=1,
        epoch_num_steps=STEPS,
        collection_step_num_env_steps=1000,
        update_step_num_repetitions=5,
        batch_size=250,
    )
)
print(f"Best test return: {result.best_reward:.1f}")
