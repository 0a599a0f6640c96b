"""Stable-Baselines3 with its defaults and VecNormalize, scored on the episodes of `tx.evaluate`. SAC is its REDQ."""

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from tasks import Task

from tianshou_ext.inference.evaluation import AFTER_TRAINING, episode_seeds

ALGORITHMS = {"dqn": sb3.DQN, "ppo": sb3.PPO, "redq": sb3.SAC}


def peer_score(task: Task, seed: int, episodes: int = 100) -> float:
    torch.set_num_threads(1)
    envs = VecNormalize(DummyVecEnv([task.make]))
    model = ALGORITHMS[task.algorithm]("MlpPolicy", envs, seed=seed, device="cpu").learn(task.steps)
    env, total = task.make(), 0.0
    for episode_seed in episode_seeds((0, AFTER_TRAINING), episodes):
        obs, done = env.reset(seed=episode_seed)[0], False
        while not done:
            obs, reward, *ends, _ = env.step(model.predict(envs.normalize_obs(obs), deterministic=True)[0])
            total, done = total + float(reward), any(ends)
    return total / episodes
