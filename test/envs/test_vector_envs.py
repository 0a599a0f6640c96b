"""A vector env is read right, or refused."""

import contextlib
import cProfile
import functools
import pstats
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from awkward_envs import Echo, variant
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import MEMORY, assert_same_run, quick_train

import tianshou_ext as tx
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.training.build.setup import build


class Own(gym.vector.VectorEnv):
    """As users write one: it resets in the same step, and its `info` is the last step's. An episode costs 6."""

    num_envs, single_observation_space, single_action_space = 2, Echo.observation_space, Echo.action_space

    def __init__(self, mode=None, final=True, array=np.asarray):
        self.metadata, self.final, self.array = {"autoreset_mode": mode} if mode else {}, final, array

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.array(np.zeros((2, 1), np.float32)), {}

    def step(self, actions):
        self.t += 1
        obs, over = np.full((2, 1), self.t / 3, np.float32), np.full(2, self.t == 3)
        info = {"cost": self.array(np.full(2, float(self.t)))}
        if over.all():
            info |= {"final_obs": self.array(obs)} if self.final else {}
            obs, self.t = 0 * obs, 0
        return self.array(obs), self.array(np.float32(actions)), self.array(over), self.array(over & False), info


def costs(env):
    metrics = quick_train("ppo", env, log_info=["cost:sum"]).metrics()
    return metrics["train/info/cost:sum"][-1], metrics["eval/info/cost:sum"][-1], metrics["train/length"][-1]


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_the_last_steps_info_counts(mode):
    assert costs(functools.partial(Own, mode)) == (6, 6, 3)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (functools.partial(Own, final=False), "does not say when it starts a new episode.*autoreset_mode"),
        (functools.partial(Own, AutoresetMode.NEXT_STEP), "states the autoreset mode NEXT_STEP, but breaks it"),
        (lambda: SyncVectorEnv([lambda: gym.wrappers.NormalizeObservation(Echo())] * 2), "NormalizeObservation"),
        (lambda: gym.vector.AsyncVectorEnv([lambda: gym.wrappers.NormalizeReward(Echo())] * 2), "NormalizeReward"),
    ],
)
def test_refusals(env, words):
    with pytest.raises(tx.UsageError, match=words):
        quick_train("ppo", env)


def test_tensors_give_the_same_run_as_arrays():
    train = functools.partial(quick_train, "dqn", limits={"cost": 1}, verdict_episodes=0)
    with pytest.warns(UserWarning, match="kept the limits"):
        assert_same_run(train(Own), train(functools.partial(Own, array=torch.as_tensor)))
    assert_same_run(*(quick_train("dqn", env) for env in (Echo, variant(show=lambda self: torch.ones(1) * self.bit))))


def test_a_cost_is_not_cast_to_the_type_of_the_first_copys():
    def make():
        return SyncVectorEnv([variant(tell=lambda self, cost=cost: {"cost": cost}) for cost in (0, 0.5)])

    assert make().reset(seed=0)[1]["cost"].tolist() == [0, 0], "Gymnasium still casts"
    assert [info["cost"] for info in NativeEnvs(make(), ["cost"]).reset(0)[1]] == [0, 0.5]


def test_a_cost_that_only_reset_reports_is_not_seen():
    with pytest.raises(tx.UsageError, match="names 'cost', but info never held it"):
        quick_train("ppo", variant(tell=lambda self: {"cost": 0} if self.left == 3 else {}), limits={"cost": 1})


def test_the_old_api_is_named_for_an_id_too(monkeypatch):
    old = variant(reset=lambda self, seed=None, options=None: np.float32([0]))
    monkeypatch.setitem(gym.registry, "Old-v0", gym.envs.registration.EnvSpec("Old-v0", lambda: old()))
    with pytest.raises(tx.UsageError, match=r"reset\(\) must return \(observation, info\)"):
        quick_train("ppo", "Old-v0")


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_env_is_not_asked_for_masks_after_an_end(mode):
    env = variant(action_masks=lambda self: np.eye(2, dtype=bool)[{1: self.bit, 2: self.bit, 3: self.bit}[self.left]])

    def make():
        envs = gym.vector.SyncVectorEnv([env] * 2, autoreset_mode=mode)
        gym.vector.SyncVectorEnv([env], autoreset_mode=gym.vector.AutoresetMode.DISABLED)  # They share their metadata.
        return envs

    assert np.nanmin(quick_train("ppo", make).metrics()["train/return"]) == 3


class Crowd(gym.vector.VectorEnv):
    """Many copies as whole arrays, with Dict observations and actions, masks and a cost. Episodes have 1 to 3 steps."""

    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = gym.spaces.Dict(age=gym.spaces.Box(0, 9, (1,)), kind=gym.spaces.Discrete(3))
    single_action_space = gym.spaces.Dict(push=gym.spaces.Box(-1, 1, (1,)))

    def __init__(self, num_envs):
        self.num_envs, self.kind = num_envs, np.arange(num_envs) % 3

    def seen(self):
        return {"age": self.age[:, None].astype(np.float32), "kind": self.kind}

    def reset(self, *, seed=None, options=None):
        self.age = np.zeros(self.num_envs, int)
        return self.seen(), {}

    def step(self, action):
        self.age += 1
        done, last = self.age > self.kind, self.seen()
        self.age[done] = 0
        info = {"final_obs": last, "cost": last["age"][:, 0]}
        return self.seen(), action["push"][:, 0], done, np.zeros_like(done), info


def test_a_collection_runs_no_more_python_on_more_envs():
    def calls(count):
        plan = Plan.resolve("recurrent-ppo", lambda: Crowd(count), {"limits": {"cost": 9}, "eval_every": 0, **MEMORY})
        with contextlib.ExitStack() as stack:
            collector = build(plan, stack).collector
            collector.collect(n_step=count)
            with cProfile.Profile() as profile:
                stats = collector.collect(n_step=5 * count)
        rows = collector.buffer[:]
        assert np.bincount(stats.lens).tolist() == [0, 5 * count // 3, count, 2 * count // 3]
        assert rows.info.costs[:, 0].tolist() == (rows.obs.age[:, 0] + 1).tolist() == rows.obs_next.age[:, 0].tolist()
        assert rows.obs_next.prev_reward[:, 0] == pytest.approx(rows.rew)
        return pstats.Stats(profile).total_calls

    assert calls(600) < 1.05 * calls(30)
