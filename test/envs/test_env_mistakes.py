"""The mistakes that people make in their own envs are refused, with the cause."""

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import Echo, Pair, variant
from gymnasium import spaces
from helpers import assert_same_run, quick_train
from toy_envs import Counter, Crowd

import tianshou_ext as tx


def altered(base, reset=lambda *result: result, step=lambda *result: result):
    class Altered(base):
        def reset(self, seed=None, options=None):
            return reset(*super().reset(seed=seed, options=options))

        def step(self, action):
            return step(*super().step(action))

    return Altered


def with_rewards(change):
    return altered(Crowd, step=lambda obs, rewards, *rest: (obs, change(rewards), *rest))


@pytest.mark.parametrize(("algorithm", "base"), [("ppo", Counter), ("rnn-sac", Counter), ("maddpg", Crowd)])
def test_old_style_envs_are_refused_and_leave_the_folder_free(algorithm, base):
    with pytest.raises(tx.UsageError, match=r"reset\(\) must return \(observation, info\)"):
        quick_train(algorithm, altered(base, reset=lambda obs, info: obs), out="a")
    with pytest.raises(tx.UsageError, match=r"step\(\) must return .* truncated"):
        quick_train(algorithm, altered(base, step=lambda *result: result[:4]), out="a")
    with pytest.raises(tx.UsageError, match="must take a seed"):
        quick_train(algorithm, type("Seedless", (base,), {"reset": lambda self: None}), out="a")
    assert quick_train(algorithm, base, out="a").metrics()["step"][-1] == 96


def test_collectable_env_names_the_same_mistakes():
    def stepped(**changes):
        env = tx.CollectableEnv(altered(Counter, **changes)())
        env.reset(seed=0)
        return env.step(env.action_space.sample())

    def paying(reward):
        return lambda obs, _, *rest: (obs, reward, *rest)

    with pytest.raises(tx.UsageError, match=r"reset\(\) must return"):
        stepped(reset=lambda obs, info: obs)
    with pytest.raises(tx.UsageError, match=r"step\(\) must return"):
        stepped(step=lambda *result: result[:4])
    with pytest.raises(tx.UsageError, match="reward must be one number"):
        stepped(step=paying(np.ones(2)))
    assert stepped(step=paying(np.array([1.5])))[1] == 1.5


@pytest.mark.parametrize(("algorithm", "base"), [("ppo", Counter), ("recurrent-ppo", Counter), ("maddpg", Crowd)])
def test_a_factory_must_make_a_new_env(algorithm, base):
    env, run = base(), quick_train(algorithm, base)
    with pytest.raises(tx.UsageError, match="same env twice"):
        quick_train(algorithm, lambda: env, eval_every=0)
    with pytest.raises(tx.UsageError, match="same env twice"):
        tx.evaluate(run, env=lambda: env)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rewards: {str(agent).title(): r for agent, r in rewards.items()}, "keys .*'Picker'.*agents .*'picker'"),
        (lambda rewards: 1.0, "rewards must be a dict keyed by agent, not float"),
        (lambda rewards: dict.fromkeys(rewards, np.ones(2)), "reward for an agent must be one number"),
    ],
)
def test_wrong_agent_rewards(change, words):
    with pytest.raises(tx.UsageError, match=words):
        quick_train("maddpg", with_rewards(change))


def test_arrays_of_one_element_count_as_numbers():
    boxed = {
        "maddpg": (Crowd, with_rewards(lambda rewards: {agent: np.array([r]) for agent, r in rewards.items()})),
        "ppo": (Counter, altered(Counter, step=lambda o, r, end, cut, info: (o, r, end, cut or np.array([0]), info))),
    }
    for algorithm, envs in boxed.items():
        np.testing.assert_array_equal(*(quick_train(algorithm, env).metrics()["train/return"] for env in envs))


@pytest.mark.parametrize(
    ("space", "good", "bad"), [(spaces.Discrete(3, start=1), 3, 0), (spaces.MultiDiscrete([2, 5]), [1, 4], [2, 0])]
)
def test_a_category_outside_its_space(space, good, bad):
    def make(value):
        env = altered(Counter, lambda obs, info: (good, info), lambda obs, *rest: (value, *rest))()
        env.observation_space = space
        return env

    with pytest.raises(tx.UsageError, match="outside its space"):
        quick_train("dqn", lambda: make(bad))
    with pytest.raises(tx.UsageError, match="outside its space"):
        tx.load(quick_train("dqn", lambda: make(good))).act(bad)


def test_record_works_with_a_factory_that_takes_no_render_mode():
    drawing = type("Drawing", (Counter,), {"render": lambda self: np.zeros((8, 8, 3), np.uint8)})
    run = quick_train("ppo", Counter)
    assert tx.record(run, env=lambda: drawing()).stat().st_size > 0
    with pytest.raises(tx.UsageError, match="must return an image"):
        tx.record(run)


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


def test_an_old_env_trains_behind_a_wrapper_that_mends_its_reset():
    class Old(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)

        def reset(self):
            return 0

        def step(self, action):
            return 0, float(action), True, False, {}

    class Mended(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(), {}

    assert quick_train("ppo", lambda: gym.wrappers.TimeLimit(Mended(Old()), 5)).metrics()["step"][-1] > 0
    with pytest.raises(tx.UsageError, match="must take a seed"):
        quick_train("ppo", lambda: gym.wrappers.TimeLimit(Old(), 5))
