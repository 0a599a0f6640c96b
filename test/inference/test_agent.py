"""How a loaded agent acts and is evaluated."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import (
    Pair,
    variant,
)
from gymnasium import spaces
from helpers import (
    mean_return,
    quick_train,
    solve,
)
from toy_envs import UNIT, Strict

import tianshou_ext as tx


def test_a_batch_keeps_a_memory_per_row():
    run = quick_train("rnn-sac", "Pendulum-v1", lr=0.02)
    batched, alone, rng = tx.load(run), [tx.load(run) for _ in range(3)], np.random.default_rng(0)
    for step in range(6):
        if step == 3:
            batched.reset(rows=[False, True, False])
            alone[1].reset()
        obs, rewards = rng.uniform(-1, 1, (3, 3)), rng.normal(size=3)
        expected = [agent.act(*own) for agent, *own in zip(alone, obs, rewards, strict=True)]
        np.testing.assert_allclose(batched.act_batch(obs, rewards), expected, atol=1e-5)
    with pytest.raises(tx.UsageError, match="remembers 3 episodes"):
        batched.act_batch(obs[:2], rewards[:2])


def test_a_batch_may_come_from_a_vector_env():
    make = functools.partial(Strict, spaces.Dict(x=UNIT), mask="info")
    envs, agent = gym.vector.SyncVectorEnv([make] * 9), tx.load(quick_train("ppo", make))
    obs, info = envs.reset(seed=0)
    assert info["action_mask"][np.arange(9), agent.act_batch(obs, info=info)].all()


def test_evaluation_can_sample():
    make = variant(show=lambda self: [0], answer=lambda self, action: self.bit + action)
    run = quick_train("ppo", make, steps=8)
    assert mean_return(run, make) in (0, 3)
    assert 0.5 < mean_return(run, make, deterministic=False) < 2.5


def test_an_episode_that_evaluation_cuts_is_not_the_envs_fault():
    make = variant(tell=lambda self: {} if self.left else {"done": 1})
    run = quick_train("ppo", make, log_info=["done"], eval_max_steps=2)
    assert np.isnan(tx.evaluate(run, episodes=2, env=make).info["done"]).all()
    with pytest.raises(tx.UsageError, match="cut at eval_max_steps"):
        quick_train("ppo", make, score="info/done", eval_max_steps=2)


def switches(*names):
    space = spaces.Dict([(name, spaces.Discrete(2)) for name in names])
    return variant(action_space=space, answer=lambda self, action: action["bit"] if action["on"] else -1)


def test_an_actions_parts_are_matched_by_name():
    run, turned = solve("ppo", switches("bit", "on"), eval_every=1536), switches("on", "bit")
    assert mean_return(run, turned) == 3
    assert tx.resume(run, 1664, env=turned).metrics()["eval/return"][-1] == 3


def test_agents_are_matched_by_name():
    team = functools.partial(Pair, action_space=spaces.Discrete(2))
    run = quick_train("mappo", functools.partial(team, names="ab"))
    turned = tx.evaluate(run, env=functools.partial(team, lambda action, own, other: 1, names="ba"), episodes=2)
    assert list(turned.agent_returns) == ["a", "b"]
