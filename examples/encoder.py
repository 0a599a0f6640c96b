"""DQN with a torch module of your own in front of its head."""

import gymnasium as gym
from torch import nn

import tianshou_ext as tx


def encoder(space: gym.spaces.Box) -> nn.Module:
    return nn.Sequential(nn.Linear(space.shape[0], 64), nn.BatchNorm1d(64), nn.GELU())


run = tx.train("dqn", "CartPole-v1", encoder=encoder, stop_at=475)
print("Mean return:", tx.evaluate(run, episodes=10, encoder=encoder).mean)
print("Its action at rest:", tx.load(run, encoder=encoder).act([0, 0, 0, 0]))
