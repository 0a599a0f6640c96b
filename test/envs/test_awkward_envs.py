"""Envs as people really write them give the right result, or a refusal that names the cause."""

import collections
import math
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from awkward_envs import (
    BIT,
    KEYWORDS,
    Echo,
    Ledger,
    Licensed,
    OwnDice,
    Pair,
    Particular,
    guarded,
    variant,
)
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import (
    assert_same_run,
    build,
    mean_return,
    quick_train,
    solve,
)
from toy_envs import image

import tianshou_ext as tx
from tianshou_ext.settings.literals import read_pairs
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.plans import load_plan


def test_an_env_is_seeded_once_in_training_and_in_evaluation():
    Ledger.visited.clear()
    run = quick_train("dqn", Ledger, num_envs=1, eval_every=0)
    assert Ledger.visited == set(range(33))
    Ledger.visited.clear()
    tx.evaluate(run, episodes=50)
    assert Ledger.visited == set(range(50))
    Ledger.visited.clear()
    quick_train("dqn", Ledger, num_envs=1, eval_episodes=40, verdict_episodes=0)
    assert Ledger.visited == set(range(40))


@pytest.mark.parametrize("vector_env", ["inline", "subprocess"])
def test_an_envs_own_generators_are_restored(vector_env):
    options = {"anneal_lr": False, "recipe": "classic", "vector_env": vector_env}
    whole, cut = (quick_train("dqn", OwnDice, steps=steps, eval_every=16, **options) for steps in (96, 64))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_same_run(whole, tx.resume(cut, steps=96))


def test_an_env_that_needs_a_seed_at_every_reset_is_told_how_to_get_one():
    class Forgetful(Echo):
        def reset(self, *, seed=None, options=None):
            self.np_random = np.random.default_rng(seed)
            return super().reset()

    with pytest.warns(UserWarning, match="a random generator at every reset.*seed_episodes"):
        quick_train("ppo", Forgetful)
    assert_same_run(*(quick_train("ppo", Forgetful, seed_episodes=True) for _ in range(2)))


def test_env_kwargs_keep_their_types():
    run = quick_train("ppo", Particular, env_kwargs=KEYWORDS, vector_env="subprocess")
    assert len(tx.evaluate(tx.resume(run, steps=128), episodes=2).returns) == 2
    assert load_plan(None, None, {}, run.path / "config.toml").run.env_kwargs == KEYWORDS
    with pytest.raises(tx.UsageError, match="plain data"):
        quick_train("ppo", Particular, env_kwargs={"table": np.zeros(2)})
    ordered = KEYWORDS | {"costs": collections.OrderedDict(KEYWORDS["costs"])}
    run = quick_train("ppo", Particular, env_kwargs=ordered)
    with pytest.raises(tx.UsageError, match="env_kwargs"):
        tx.resume(run, steps=128)
    assert tx.resume(run, steps=128, env_kwargs=ordered).metrics()["step"][-1] == 128


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a=false max-cycles=50", {"a": False, "max_cycles": 50}),
        ("at=(1, 2), top=-inf name=two words", {"at": (1, 2), "top": -math.inf, "name": "two words"}),
        ("say='a b=c' empty=", {"say": "a b=c", "empty": ""}),
        ('{"a": null, "b": [true]}', {"a": None, "b": [True]}),
    ],
)
def test_env_kwargs_on_the_command_line(text, expected):
    assert repr(read_pairs(text)) == repr(expected)


@pytest.mark.parametrize("text", ["a=1 b", "a=[1, 2", "a=1 a=2"])
def test_unclear_env_kwargs_are_refused(text):
    with pytest.raises(tx.UsageError, match=r"unclear|twice"):
        read_pairs(text)


def in_obs(mask, key="action_mask", **members):
    space = spaces.Dict({"bit": BIT, key: spaces.Box(0, 1, np.shape(mask), np.int8)})
    return variant(observation_space=space, show=lambda self: {"bit": Echo.show(self), key: mask}, **members)


def in_info(mask, **members):
    return variant(tell=lambda self: {"action_mask": mask}, **members)


SIX = {"action_space": spaces.Discrete(6), "answer": guarded(lambda action: action < 2)}
BOARD = [[1, 1, 0], [0, 0, 0]]
BY_METHOD = variant(action_masks=lambda self: np.ravel(BOARD), **SIX)
SWITCHES = {"action_space": spaces.MultiBinary(3), "answer": guarded(lambda action: action[1] > action[2])}
PARTS = {"action_space": spaces.Tuple([spaces.Discrete(2), BIT, spaces.Discrete(3, start=4)])}
MASKED = {
    "board in obs": in_obs(BOARD, **SIX),
    "plural key": in_obs(np.ravel(BOARD), "action_masks", **SIX),
    "board in info": in_info(BOARD, **SIX),
    "method": lambda: gym.Wrapper(BY_METHOD()),
    "property": variant(action_masks=property(lambda self: np.ravel(BOARD)), **SIX),
    "flat for a structure": in_info([1, 1, 0, 1, 0], answer=guarded(lambda action: action[2] == 5), **PARTS),
    "list per part": in_info(
        [[1, 1], [0, 0, 1]], action_space=spaces.MultiDiscrete([2, 3]), answer=guarded(lambda action: action[1] == 2)
    ),
    "switches in info": in_info([[1, 1], [0, 1], [1, 0]], **SWITCHES),
    "switches in obs": in_obs([1, 1, 0, 1, 1, 0], **SWITCHES),
    "structured": in_info((None, None, [0, 1, 0]), answer=guarded(lambda action: action[2] == 5), **PARTS),
}


@pytest.mark.parametrize("name", MASKED)
def test_every_form_of_mask_is_honoured(name):
    make = MASKED[name]
    for algorithm in [
        "ppo",
        *["dqn"] * isinstance(make().action_space, spaces.Discrete),
        *["rnn-sac"] * ("list" in name),
    ]:
        run, env = quick_train(algorithm, make), make()
        obs, info = env.reset(seed=0)
        info = {"action_mask": BOARD} if name in ("method", "property") else info
        env.step(tx.load(run).act(obs, info=info, deterministic=False))


def test_a_mask_method_works_in_subprocesses_and_is_asked_for_in_deployment():
    run = quick_train("dqn", BY_METHOD, vector_env="subprocess")
    with pytest.raises(tx.UsageError, match=r"env.action_masks\(\)"):
        tx.load(run).act([0], info={})


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (in_obs([[1, 1], [0, 0]], **SIX), r"obs\['action_mask'\] has 4 elements, but there are 6"),
        (in_info([1, 1], **SIX), "has 2 elements, but there are 6"),
        (in_info([0, 0, -np.inf, 0, 0, 0], **SIX), "1 for each legal action"),
        (in_info([1, 1, 0], **SWITCHES), r"unclear for MultiBinary.*\(3, 2\)"),
        (in_info([1], action_space=BIT), "continuous actions have no mask"),
        (variant(observation_space=spaces.Box(0, 1, (1,), int), show=lambda self: [0.5]), "obs .*holds 0.5"),
        (
            variant(
                observation_space=spaces.Dict(x=spaces.Box(0, 255, (1,), np.uint8)),
                show=lambda _: {"x": np.array([300])},
            ),
            r"obs\['x'\] .*holds 300",
        ),
        (variant(observation_space=spaces.Box(0, 1, (0,)), show=lambda self: []), "observation space .* is empty"),
        (variant(action_space=spaces.Box(0, 1, (0,))), "action space .* is empty"),
        (lambda: gym.Wrapper(gym.wrappers.NormalizeObservation(Echo())), "set normalize_obs"),
    ],
)
def test_what_would_be_misread_is_refused(env, words):
    with pytest.raises(tx.UsageError, match=words):
        quick_train("ppo", env, out="a")
    assert not Path("a/config.toml").exists()


@pytest.mark.parametrize("algorithm", ["dqn", "recurrent-ppo"])
def test_an_empty_part_of_an_observation_does_no_harm(algorithm):
    space = spaces.Dict(bit=BIT, none=spaces.Box(0, 1, (0,)))
    env = variant(observation_space=space, show=lambda self: {"bit": Echo.show(self), "none": []})
    assert mean_return(solve(algorithm, env), env) == 3


def test_an_env_may_change_its_action_in_place():
    def answer(self, action):
        action *= 500

    env = tx.PreviousActionReward(variant(action_space=spaces.Box(-1, 1, (1,)), answer=answer)())
    env.reset(seed=0)
    assert env.step(np.float32([0.5]))[0]["prev_action"] == [0.5]


def structured(space, read):
    def answer(self, action):
        assert space.contains(action), action
        return read(action)

    return variant(action_space=space, answer=answer)


MIXED = spaces.Dict(
    pick=spaces.Discrete(2, start=3), rest=spaces.Tuple([spaces.Box(0, 10, (1, 1)), spaces.MultiBinary(1)])
)
CHOICES = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])


@pytest.mark.parametrize(
    ("algorithm", "space", "read"),
    [
        ("ppo", MIXED, lambda a: a["pick"] - 3 if a["pick"] - 3 == (a["rest"][0].item() > 5) else -1),
        ("dqn", CHOICES, lambda a: a[1] if a[0] == 2 else -1),
    ],
)
def test_structured_actions_are_learnt_and_exported(algorithm, space, read):
    env = structured(space, read)
    run = solve(algorithm, env)
    assert mean_return(run, env) == 3
    action, model = tx.load(run).act([1]), onnxruntime.InferenceSession(tx.export(run)[0])
    outputs = dict(
        zip([out.name for out in model.get_outputs()], model.run(None, {"obs": np.float32([[1]])}), strict=True)
    )
    names = ["action.pick", "action.rest.0", "action.rest.1"] if space is MIXED else ["action.0", "action.1"]
    expected = [action["pick"], *action["rest"]] if space is MIXED else action
    assert list(outputs) == names
    for value, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(value[0], wanted, atol=1e-4)


def test_other_algorithms_take_structured_actions_of_their_kind():
    boxes = spaces.Dict(a=spaces.Box(-3, 1, (2,)), b=spaces.Box(0, 9, (), np.int64))
    for algorithm, space in [("redq", boxes), ("rnn-sac", CHOICES), ("recurrent-ppo", MIXED)]:
        assert space.contains(tx.load(quick_train(algorithm, structured(space, lambda _: 0))).act([0]))
    for algorithm in ("maddpg", "mappo"):
        run = quick_train(algorithm, lambda: Pair(lambda *_: 0, action_space=MIXED))
        assert MIXED.contains(tx.load(run).act({"agent_1": [0]})["agent_1"])
    with pytest.raises(tx.UsageError, match="cannot mix discrete and continuous"):
        quick_train("redq", structured(MIXED, None))


def test_words_that_carry_the_task_are_learnt_from():
    orders = ["Put RED on blue", "put blue on red"]  # The same words, in another order.
    env = variant(observation_space=spaces.Dict(say=spaces.Text(20)), show=lambda self: {"say": orders[self.bit]})
    run = solve("dqn", env)
    assert [tx.load(run).act({"say": order.lower()}) for order in orders] == [0, 1]


def test_a_grid_of_small_codes_is_learnt_from():
    env = variant(observation_space=image(5, 5, 2), show=lambda self: np.full((5, 5, 2), 1 + self.bit, np.uint8))
    assert mean_return(solve("ppo", env), env) == 3
    assert quick_train("ppo", "minigrid:MiniGrid-Empty-Random-6x6-v0").metrics()["step"][-1] == 96


def test_a_simulator_that_opens_only_once():
    with pytest.warns(UserWarning, match="no licence is free.*borrows"):
        run = quick_train("dqn", Licensed, num_envs=1)
    assert len(tx.evaluate(run, episodes=7).returns) == 7
    apart = quick_train("dqn", Echo, num_envs=1, eval_envs=1)
    assert_same_run(run, apart)  # Borrowing the env did not disturb its episodes.
    with pytest.raises(tx.UsageError, match=r"no licence is free.*num_envs=1"):
        quick_train("dqn", Licensed)
    assert Licensed.open_copies == 0


class Clock(gym.Env):
    """Shows its step and pays it, up to a time limit of 2 or 3."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.limit = 0, self.np_random.integers(2, 4)
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.t, False, self.t == self.limit, {"t": self.t}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_native_vector_env_gives_true_transitions(mode):
    def make():
        return SyncVectorEnv([Clock] * 3, autoreset_mode=mode)

    buffer = tx.FastReplayBuffer(300, 3)
    stats = tx.FastCollector(build(tx.DQN, Clock), make(), buffer, seed=0).collect(n_step=60)
    rows = buffer[:]
    assert len(rows) == stats.n_collected_steps
    assert (rows.obs_next[:, 0] == rows.rew).all()
    assert (rows.obs_next == rows.obs + 1).all()
    assert set(stats.returns) == {3, 6}
    run = quick_train("recurrent-ppo", make, num_envs=3, log_info=["t"])
    result = tx.evaluate(run, episodes=10, env=make)
    assert result.returns.tolist() == [{2: 3, 3: 6}[length] for length in result.lengths]
    assert (result.info["t"] == result.lengths).all()
    with pytest.warns(UserWarning, match="could not be replayed"):
        assert tx.resume(run, steps=192, env=make).metrics()["step"][-1] >= 192


def test_a_vector_env_decides_num_envs():
    run = solve("ppo", lambda: SyncVectorEnv([BY_METHOD] * 4))
    assert read_config(run.path / "config.toml")["num_envs"] == 4
    assert mean_return(run, BY_METHOD) == 3
    with pytest.raises(tx.UsageError, match="vector of 4 already"):
        quick_train("ppo", lambda: SyncVectorEnv([Echo] * 4))


def test_envpool_by_id():
    first, second = (quick_train("ppo", "envpool/CartPole-v1", eval_max_steps=500) for _ in range(2))
    assert_same_run(first, second)
    result = tx.evaluate(first, episodes=12)
    assert (result.returns == result.lengths).all()
