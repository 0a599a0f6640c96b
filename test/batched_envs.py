"""One tiny task behind the interface of each batched simulator.

A copy shows a cue of -1 or 1, its own index and its clock. It earns 1 for an action of the cue's sign. Copy i ends its
episodes after 2 + i % 3 steps, by the time limit if that is 4.
"""

import dataclasses
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

ACTIONS = gym.spaces.Box(-1, 1, (1,))


class Cues:
    """Five values, no stated mode and no last observation. It writes every result into the same tensors."""

    single_action_space = ACTIONS
    max_episode_length = 4
    made = 0

    def __init__(self, num_envs=6):
        Cues.made += 1
        self.num_envs, self.closed = num_envs, False
        self.lengths = 2 + torch.arange(num_envs) % 3
        self.obs = torch.zeros(num_envs, 3)
        self.obs[:, 1] = torch.arange(num_envs)
        self.start(torch.ones(num_envs, dtype=torch.bool))

    def start(self, rows):
        self.obs[rows, 2] = 0
        self.obs[:, 0] = torch.randint(2, (self.num_envs,)) * 2 - 1

    def advance(self, action):
        assert isinstance(action, torch.Tensor)
        assert action.shape == (self.num_envs, 1)
        assert not self.closed
        reward = (action[:, 0] * self.obs[:, 0] > 0) + 0.25
        self.obs[:, 2] += 1
        done = self.obs[:, 2] >= self.lengths
        timed_out = self.obs[:, 2] >= 4
        self.last = self.obs.clone()
        self.info = {"push": action[:, 0].abs(), "log": {"mean": reward.mean()}}
        return reward, done & ~timed_out, timed_out

    def reset(self, *, seed=None, options=None):
        self.start(torch.ones(self.num_envs, dtype=torch.bool))
        return self.shown(self.obs), {}

    def shown(self, obs):
        return obs

    def step(self, action):
        reward, terminated, truncated = self.advance(action)
        self.start(done := terminated | truncated)
        return self.shown(self.obs), reward, terminated, truncated, self.info | self.extras(done)

    def extras(self, done):
        return {}

    def close(self):
        self.closed = True


class LikeIsaacLab(Cues, gym.Env):
    """Its space leaves a group out, its actions have no bounds, and `final_obs` goes stale."""

    single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    single_observation_space = gym.spaces.Dict(policy=gym.spaces.Box(-9999, 9999, (3,)))
    cfg = SimpleNamespace(is_finite_horizon=False)
    stale = None

    def shown(self, obs):
        return {"policy": obs, "critic": obs[:, :2] * 10}

    def extras(self, done):
        self.stale = self.shown(self.last) if done.any() else self.stale
        return {} if self.stale is None else {"final_obs": self.stale}


@dataclasses.dataclass
class Box:
    shape: tuple
    low: float = -np.inf
    high: float = np.inf
    dtype: str = "float32"


class LikeMjlab(Cues):
    single_action_space = Box((1,))
    single_observation_space = SimpleNamespace(spaces={"actor": Box((3,)), "critic": Box((2,))})

    def shown(self, obs):
        return {"actor": obs, "critic": obs[:, :2] * 10}


class LikeManiSkill(Cues, VectorEnv):
    single_action_space = None

    def __init__(self, num_envs=6):
        super().__init__(num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.action_space = gym.vector.utils.batch_space(ACTIONS, num_envs)

    def extras(self, done):
        after_reset = {"push": self.info["push"] * ~done}
        return {"final_observation": self.last, "final_info": self.info, **after_reset} if done.any() else {}


class Foreign:
    """An array of another library, which is known only through DLPack and the array API."""

    def __init__(self, values):
        self.values = torch.as_tensor(values).clone()
        self.shape = tuple(self.values.shape)
        self.__dlpack_device__ = self.values.__dlpack_device__

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __array_namespace__(self):
        return SimpleNamespace(asarray=Foreign)


class LikeGymnax(Cues):
    def shown(self, obs):
        return Foreign(obs)

    def step(self, action):
        obs, *numbers, info = super().step(action.values)
        return obs, *map(Foreign, numbers), {"push": Foreign(info["push"]), "final_observation": Foreign(self.last)}


class LikeRslRl:
    """Four values, flags as floats, and neither spaces nor `reset`."""

    num_actions, max_episode_length = 1, 4

    def __init__(self, num_envs=6):
        self.num_envs, self.inner = num_envs, Cues(num_envs)

    episode_length_buf = property(
        lambda self: self.inner.obs[:, 2].long(), lambda self, clocks: self.inner.obs[:, 2].copy_(clocks)
    )

    def get_observations(self):
        return {"state": self.inner.obs, "privileged_state": self.inner.obs[:, :2] * 10}

    def step(self, action):
        _, reward, terminated, truncated, info = self.inner.step(action)
        return (
            self.get_observations(),
            reward,
            (terminated | truncated).float(),
            info | {"time_outs": truncated.float()},
        )


class NextStep(Cues):
    """It spends the step after an end on the reset, as Gymnasium's own vectors do."""

    def __init__(self, num_envs=6, declared=True):
        super().__init__(num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP} if declared else {}
        self.over = torch.zeros(num_envs, dtype=torch.bool)

    def reset(self, **options):
        self.over[:] = False
        return super().reset()

    def step(self, action):
        results = [own * ~self.over for own in self.advance(action)]
        self.start(self.over)
        self.over = results[1] | results[2]
        return self.obs, *results, self.info


class NeverResets(Cues):
    def step(self, action):
        return self.obs, *self.advance(action), {}


FORMS = [Cues, LikeIsaacLab, LikeMjlab, LikeManiSkill, LikeGymnax, LikeRslRl, NextStep]


def navigation(num_envs=4, **options):
    import vmas

    return vmas.make_env("navigation", num_envs, max_steps=6, n_agents=2, collisions=False, **options)
