"""rsl_rl's PPO on `tx.Hover`, with the settings that most of Isaac Lab's tasks use."""

import contextlib
import io
from typing import Any, ClassVar

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import tianshou_ext as tx

STEPS_PER_ENV = 24


class FourValues(tx.Hover):
    num_actions = 2
    cfg: ClassVar = {}

    def get_observations(self) -> TensorDict:
        return TensorDict(self._observations(), [self.num_envs])

    def step(self, action: torch.Tensor) -> Any:
        obs, reward, terminated, truncated, _ = super().step(action)
        return TensorDict(obs, [self.num_envs]), reward, terminated | truncated, {"time_outs": truncated}


def runner(num_envs: int, device: str, seed: int = 0) -> OnPolicyRunner:
    """Its episodes are staggered, as Isaac Lab's training script has them."""
    torch.manual_seed(seed)
    env = FourValues(num_envs, device)
    env.reset(seed=seed)
    env.episode_length_buf = torch.randint_like(env.episode_length_buf, env.max_episode_length)
    net = {"class_name": "MLPModel", "hidden_dims": [128, 128], "activation": "elu", "obs_normalization": True}
    config = {
        "num_steps_per_env": STEPS_PER_ENV,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": net | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": dict(net),
        "algorithm": {"class_name": "PPO", "entropy_coef": 0.005},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        return OnPolicyRunner(env, config, device=device)
