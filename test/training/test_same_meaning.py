"""An env, an encoder or a log means the same however it arrives, and in whichever process."""

import functools
import subprocess

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from awkward_envs import Echo, Pair, variant
from gymnasium import spaces
from helpers import assert_same_run, build, collect, mean_return, quick_train, solve, update
from torch import nn

import tianshou_ext as tx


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


def priced(price=1.0):
    return gym.wrappers.TransformReward(Echo(), lambda reward: price)


def test_what_the_caller_binds_wins_over_the_saved_arguments():
    run = quick_train("ppo", priced, env_kwargs={"price": 2.0})
    assert mean_return(run, priced) == 6
    assert mean_return(run, functools.partial(priced, price=5.0)) == mean_return(run, lambda: priced(5.0)) == 15
    assert mean_return(run, priced, env_kwargs={"price": 7.0}) == 21


@pytest.mark.parametrize("form", [float, np.float32, lambda x: [x], lambda x: np.array([[x]]), torch.tensor])
def test_a_number_in_info_may_have_any_form_with_one_element(form):
    run = quick_train("ppo", variant(tell=lambda self: {"cost": form(1.5)}), log_info=["cost", "cost:sum"])
    assert [run.metrics()[f"eval/info/{key}"][-1] for key in ("cost", "cost:sum")] == [1.5, 4.5]


@pytest.mark.parametrize("vector_env", ["inline", "subprocess"])
def test_an_info_of_none_is_an_empty_one(vector_env):
    quiet = quick_train("ppo", variant(tell=lambda self: None), vector_env=vector_env, num_envs=1)
    assert_same_run(quiet, quick_train("ppo", Echo, num_envs=1))


def test_a_team_that_sees_nothing_is_told_so():
    class Blind(Pair):
        def observation_space(self, agent):
            return spaces.Box(0, 1, (0,))

        def reset(self, seed=None, options=None):
            obs, infos = super().reset(seed)
            return dict.fromkeys(obs, np.zeros(0, np.float32)), infos

    with pytest.raises(tx.UsageError, match=r"agent_0.*empty"):
        quick_train("mappo", Blind)


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_env_is_not_asked_for_masks_after_an_end(mode):
    env = variant(action_masks=lambda self: np.eye(2, dtype=bool)[{1: self.bit, 2: self.bit, 3: self.bit}[self.left]])

    def make():
        envs = gym.vector.SyncVectorEnv([env] * 2, autoreset_mode=mode)
        gym.vector.SyncVectorEnv([env], autoreset_mode=gym.vector.AutoresetMode.DISABLED)  # They share their metadata.
        return envs

    assert np.nanmin(quick_train("ppo", make).metrics()["train/return"]) == 3


def test_a_callback_gets_the_envs_own_attribute():
    seen, env = [], variant(steps="mine", _steps="mine too")
    quick_train("ppo", env, callbacks=[lambda p: seen.append([p.envs.get_env_attr(k)[0] for k in ("steps", "_steps")])])
    assert seen[-1] == ["mine", "mine too"]


def test_a_worker_knows_a_replaced_id_and_can_end_its_simulator(monkeypatch):
    def simulated():
        env, simulator = gym.make("Pendulum-v1"), subprocess.Popen(["sleep", "30"])
        simulator.terminate()
        assert psutil.Process(simulator.pid).wait(10) is not None
        return env

    spec = gym.envs.registration.EnvSpec("Pendulum-v1", gym.spec("Pendulum-v1").entry_point, max_episode_steps=7)
    monkeypatch.setitem(gym.registry, "Pendulum-v1", spec)
    run = quick_train("ppo", simulated, vector_env="subprocess", num_envs=1, eval_every=0)
    assert np.nanmax(run.metrics()["train/length"]) == 7


class Pretrained(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.frozen, self.mixing = nn.BatchNorm1d(1).requires_grad_(False), torch.randn(1, 4)
        self.layer = nn.Linear(4, 4)

    def forward(self, obs):
        return self.layer((self.frozen(obs) @ self.mixing).sin())


def test_an_encoder_loads_as_it_was_trained_with_its_frozen_parts_unmoved():
    policies = []
    run = quick_train("ppo", Echo, encoder=Pretrained, callbacks=[lambda p: policies.append(p.algorithm.policy)])
    trained, loaded = (
        next(part for part in policy.modules() if isinstance(part, Pretrained))
        for policy in (policies[-1], tx.load(run, encoder=Pretrained).policy)
    )
    assert torch.equal(loaded.mixing, trained.mixing)
    assert (loaded.frozen.running_mean.item(), loaded.frozen.num_batches_tracked.item()) == (0, 0)


def test_an_encoder_with_effects_in_python_is_not_compiled():
    class Counting(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.passes = 0

        def forward(self, obs):
            self.passes += self.training
            return obs

    counts, buffer = [], collect(build(tx.DQN, Echo), Echo)
    with pytest.warns(UserWarning, match=r"changes Counting\.passes"):
        for compile in (False, True):
            dqn = build(tx.DQN, Echo, encoder=Counting, compile=compile, gradient_steps=3)
            update(dqn, buffer)
            counts.append(next(part.passes for part in dqn.policy.modules() if isinstance(part, Counting)))
    assert counts[0] == counts[1] > 0


ENDS = {"terminations": [False, True], "truncations": [False, False]}


def test_demonstrations_may_be_lists_arrays_or_tables():
    seen = [[0.0], [1.0], [1.0]]
    forms = [seen, np.array(seen), np.rec.fromarrays([[0.0, 1.0, 1.0]], names="bit")]
    logs = [[{"observations": form, "actions": (0, 1), "rewards": np.ones(2), **ENDS}] for form in forms]
    first, *others = (quick_train("dqn", Echo, demonstrations=log) for log in logs)
    for other in others:
        assert_same_run(first, other)


@pytest.mark.parametrize("team", [False, True])
def test_a_demonstrated_action_that_its_mask_forbids_is_refused(team):
    def log(actions):
        own = {
            "observations": [[0.0]] * 3,
            "actions": actions,
            "rewards": [0, 0],
            "infos": [{"action_mask": [1, 0]}] * 3,
        }
        return ({name: {"a": part, "b": part} for name, part in own.items()} if team else own) | ENDS

    class Masked(Pair):
        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {agent: {"action_mask": np.int8([1, 0])} for agent in self.agents}

    env = functools.partial(Masked, names="ab") if team else variant(tell=lambda self: {"action_mask": [1, 0]})
    with pytest.raises(tx.UsageError, match=r"episode 1 .* step 1 .*forbids"):
        quick_train("maddpg" if team else "dqn", env, demonstrations=[log([0, 0]), log([0, 1])])
