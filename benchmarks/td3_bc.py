"""Tianshou's TD3+BC on a table of logs, with the settings of its paper (Fujimoto and Gu 2021)."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from tianshou.algorithm import TD3BC
from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import ReplayBuffer
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousCritic
from tianshou.utils.torch_utils import policy_within_training_step

FEWEST_UPDATES = 15_000
"""The paper makes one update for each row."""


def trained(frame: pd.DataFrame, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """It acts within the range of the logged actions, as ours does."""
    torch.manual_seed(seed)
    obs, act = (frame.filter(regex=rf"^{letter}\d").to_numpy(np.float32) for letter in "oa")
    mean, std = obs.mean(0), obs.std(0) + 1e-3
    middle, reach = (act.max(0) + act.min(0)) / 2, np.ptp(act, axis=0) / 2
    obs, act = (obs - mean) / std, (act - middle) / reach
    ended = frame["end"].to_numpy(bool)
    rows = np.flatnonzero(ended | (frame["episode"].shift(-1) == frame["episode"]))
    reward, following = frame["reward"].to_numpy(np.float32), np.roll(obs, -1, 0)
    columns = obs, act, reward / reward.std(), ended, np.zeros_like(ended), ended, following
    buffer = ReplayBuffer.from_data(*(own[rows] for own in columns))
    shapes = {"state_shape": obs.shape[1], "hidden_sizes": [256, 256]}
    actor = ContinuousActorDeterministic(preprocess_net=Net(**shapes), action_shape=act.shape[1])
    critic, critic2 = (
        ContinuousCritic(preprocess_net=Net(**shapes, action_shape=act.shape[1], concat=True)) for _ in range(2)
    )
    policy = ContinuousDeterministicPolicy(
        actor=actor, action_space=gym.spaces.Box(-1, 1, act.shape[1:]), action_scaling=False
    )
    adam = AdamOptimizerFactory(lr=3e-4)
    algorithm = TD3BC(policy=policy, policy_optim=adam, critic=critic, critic_optim=adam, critic2=critic2)
    with policy_within_training_step(policy):
        for _ in range(max(len(rows), FEWEST_UPDATES)):
            algorithm.update(buffer, 256)
    return lambda seen: middle + reach * actor((seen[None] - mean) / std)[0][0].detach().numpy()
