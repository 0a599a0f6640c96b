"""Runs that start from a rule or from demonstrations."""

import functools
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from awkward_envs import Pair
from gymnasium import spaces
from helpers import assert_identical, assert_same_run, mean_return, quick_train, solve, weights
from onnx_model import OnnxModel
from tianshou.algorithm.optim import AdamOptimizerFactory
from toy_envs import Aim, Recall

import tianshou_ext as tx
from tianshou_ext.algorithms.ppo.schedules import next_pace
from tianshou_ext.cli import main
from tianshou_ext.engine.optimizer import Optimizer, minimize
from tianshou_ext.nets.normalizer import Standardizer


def aim(obs):
    return int(obs[0] > obs[1])


def steer(obs):
    return [(obs[0] - obs[1]) / 2]


def task(algorithm):
    box = algorithm in ("redq", "recurrent-ppo")
    return functools.partial(Aim, box), steer if box else aim


def copy_only(algorithm, env, rule, steps=400, **settings):
    usual = {"steps": steps, "copy_steps": steps, "hidden_sizes": (16,), "progress": False, "eval_every": 0}
    return tx.train(algorithm, env, start_from=rule, **usual | settings)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "redq", "recurrent-ppo"])
def test_the_copy_is_nearly_as_good_as_the_rule(algorithm, capsys):
    env, rule = task(algorithm)
    run = copy_only(algorithm, env, rule, progress=True)
    assert tx.evaluate(run, env=env, episodes=200).mean > 3.8
    assert run.metrics()["step"][-1] == 400
    assert run.verdict.against == "baseline"
    assert "Copied the rule. In states that it had not seen, the copy" in "".join(capsys.readouterr())


def test_a_copy_behind_a_tanh_is_measured_in_that_scale(recwarn):
    env = functools.partial(Aim, True)
    copy_only("ppo", env, lambda obs: [0.9 + 0.08 * np.tanh(obs[0])], 1000, action_bound_method="tanh")
    assert not [warning for warning in recwarn if "not in the observation" in str(warning.message)]


class Remembers:
    def __init__(self, box):
        self.box = box

    def reset(self):
        self.coin = None

    def __call__(self, obs):
        self.coin = self.coin or obs[0]
        return [self.coin] if self.box else int(self.coin > 0)


@pytest.mark.parametrize(("algorithm", "box"), [("recurrent-ppo", False), ("rnn-sac", True)])
def test_memory_copies_a_rule_with_state(algorithm, box):
    env = functools.partial(Recall, box)
    assert mean_return(copy_only(algorithm, env, Remembers(box), num_envs=2, rnn_size=8), env) > 0.9


def test_a_rule_that_knows_more_than_the_observation_gets_a_warning():
    with pytest.warns(UserWarning, match="not in the observation.*recurrent-ppo"):
        copy_only("ppo", Recall, Remembers(False), 1000)


@pytest.mark.parametrize("algorithm", ["maddpg", "mappo"])
def test_a_team_copies_a_rule_for_each_agent(algorithm):
    rules = {"agent_0": lambda obs: int(obs[0]), "agent_1": lambda obs: 1 - int(obs[0])}
    agent = tx.load(copy_only(algorithm, Pair, rules, 200))
    for bit in (0, 1):
        assert agent.act(dict.fromkeys(rules, np.float32([bit]))) == {"agent_0": bit, "agent_1": 1 - bit}


class Order(gym.Env):
    """The best order is 30 times the demand, and the bounds allow 3,000 times. It notes the orders that it gets."""

    observation_space, action_space = spaces.Box(1, 2, (1,)), spaces.Box(0, 6000, (1,))

    def __init__(self, orders=None):
        self.orders = [] if orders is None else orders

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.demand = self.np_random.uniform(1, 2, 1).astype(np.float32)
        return self.demand, {}

    def step(self, action):
        self.orders.append(action[0])
        return self.demand, -abs(action[0] - 30 * self.demand[0]), True, False, {}


@pytest.mark.parametrize("algorithm", ["ppo", "redq"])
def test_it_explores_at_the_scale_of_the_rule_and_improves_on_it(algorithm):
    orders = []
    settings = {
        "verdict_episodes": 30,
        "episode_length": 1,
        "finite_horizon": False,
        "eval_every": 0,
        "progress": False,
    }
    small = {"steps": 700, "copy_steps": 200, "updates_per_step": 1.5, "hidden_sizes": (32, 32), "batch_size": 32}
    train = functools.partial(solve, lr=3e-3) if algorithm == "ppo" else functools.partial(tx.train, **small)
    run = train(algorithm, lambda: Order(orders), start_from=lambda obs: 25 * obs, **settings)
    assert np.quantile(orders[run.metrics()["step"][-1].astype(int) // 5 :][:150], 0.95) < 100
    assert run.verdict.outcome == "better"
    agent, obs = tx.load(run), np.float32([1.5])
    assert agent.policy.map_action(np.float32([[-1], [1]])).ravel() == pytest.approx([0, 6000], abs=0.01)
    assert OnnxModel(tx.export(run)[0], 1).act([obs], [0], [{}])[0] == pytest.approx(agent.act(obs), rel=1e-4)
    assert tx.export(run.path / "copy.npz")[0].name == "copy.onnx"


@pytest.mark.parametrize("algorithm", ["ppo", "redq"])
def test_a_rule_at_a_bound_does_not_freeze_the_policy(algorithm):
    env = functools.partial(Aim, True)
    assert mean_return(solve(algorithm, env, start_from=lambda obs: [1.0], copy_steps=100), env) > 2, "the rule gets 0"


@pytest.mark.parametrize("algorithm", ["ppo", "redq"])
def test_the_actor_stands_still_while_the_critic_catches_up(algorithm, monkeypatch):
    kind, moved = tx.PPO if algorithm == "ppo" else tx.REDQ, []
    catch_up = kind.pretrain_critic

    def watched(self, *args):
        actor, critic = weights(self.policy), weights(self.critic)
        catch_up(self, *args)
        torch.testing.assert_close(weights(self.policy), actor, atol=1e-6, rtol=0)
        moved.extend(name for name, value in weights(self.critic).items() if (value != critic[name]).any())

    monkeypatch.setattr(kind, "pretrain_critic", watched)
    quick_train(algorithm, functools.partial(Aim, True), start_from=steer)
    assert moved


@pytest.mark.parametrize(
    ("box", "rule", "error", "words"),
    [
        (False, lambda obs: 1 / 0, ZeroDivisionError, "The rule in start_from raised that"),
        (False, lambda obs: 2, tx.UsageError, "chose 2, which is not in Discrete"),
        (False, lambda obs: None, tx.UsageError, "chose None"),
        (True, lambda obs: [np.nan], tx.UsageError, r"chose \[nan\]"),
        (True, lambda obs: [0, 0], tx.UsageError, r"chose \[0, 0\]"),
    ],
)
def test_a_faulty_rule_is_shown_with_its_observation(box, rule, error, words):
    with pytest.raises(error, match=rf"{words}.*The observation was array\(\["):
        quick_train("ppo", functools.partial(Aim, box), start_from=rule, out="run")
    assert not Path("run").exists()


def test_the_types_of_a_rules_action_do_not_matter_and_its_excess_is_clipped_with_one_warning():
    env = functools.partial(Aim, True)
    first = quick_train("ppo", env, start_from=lambda obs: np.float32([np.sign(obs[0])]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        second = quick_train("ppo", env, start_from=lambda obs: 7 * float(np.sign(obs[0])))
    assert sum("is clipped" in str(warning.message) for warning in caught) == 1
    assert_same_run(first, second)


def test_a_resume_needs_the_rule_only_for_the_verdict():
    run = quick_train("dqn", Aim, start_from=lambda obs: 0)
    with pytest.warns(UserWarning, match="pass baseline= again"):
        assert tx.resume(run, steps=128).metrics()["step"][-1] == 128


def test_a_command_takes_a_rule_by_name(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("my_rules.py").write_text("def aim(obs):\n    return int(obs[0] > obs[1])\n")
    flags = "--start-from my_rules:aim --steps 200 --copy-steps 200 --out run"
    assert main(["train", "dqn", "toy_envs:Aim", *flags.split()]) == 0
    assert mean_return("run") > 3.5


@pytest.mark.parametrize("every", [0, 768])
def test_the_copy_is_delivered_when_learning_spoils_it(every):
    run = solve("ppo", Aim, start_from=aim, lr=1.0, ent_coef=50.0, eval_every=every, verdict_episodes=40)
    assert run.verdict.policy == "copy.npz"
    assert "copy.npz, the copy that the run started from, beats the final policy" in str(run.verdict)


def logs(rule, box, count=60):
    env = Aim(box)
    for seed in range(count):
        seen, steps = [env.reset(seed=seed)[0]], []
        for _ in range(4):
            obs, *result, _ = env.step(action := rule(seen[-1]))
            seen.append(obs), steps.append((action, *result))
        columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        yield {"observations": seen, **dict(columns)}


@pytest.mark.full_verdict
@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "redq"])
def test_with_no_steps_a_run_only_imitates(algorithm):
    env, rule = task(algorithm)
    run = tx.train(algorithm, env, demonstrations=list(logs(rule, rule is steer)), steps=0, progress=False)
    assert run.metrics()["step"].tolist() == [0]
    assert mean_return(run, env) > 3.8
    assert run.verdict.outcome == "better"
    assert tx.report(run, env=env, episodes=5).exists()
    assert tx.resume(run, env=env, steps=16).metrics()["step"][-1] == 16


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_demonstrations_of_the_worst_play_do_not_hold_a_run_back(algorithm):
    assert mean_return(solve(algorithm, Aim, demonstrations=list(logs(lambda obs: 1 - aim(obs), False)))) > 3.5


def test_logs_may_be_shorter_than_a_sequence():
    run = quick_train("rnn-sac", Aim, demonstrations=list(logs(aim, False, 1)), sequence_length=8, eval_every=0)
    assert run.metrics()["step"][-1] == 96


def test_logs_that_never_earn_do_not_make_an_env_look_sparse():
    worst = list(logs(lambda obs: 1 - aim(obs), False))
    runs = [solve("dqn", Aim, demonstrations=worst, steps=400, novelty=novelty) for novelty in (0.0, "auto")]
    assert_identical(*(tx.load(run, best=False).policy.state_dict() for run in runs))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 0, "start_from": aim}, "Copying a rule takes steps"),
        ({"copy_steps": 5}, "needs one as start_from"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(tx.UsageError, match=words):
        tx.train("ppo", Aim, **settings)


@pytest.mark.filterwarnings("error:.*cannot be imported")
def test_a_rule_that_is_given_again_beside_a_config_is_the_baseline_again():
    def rule(obs):
        return int(obs[2] > 0)

    first = quick_train("ppo", "CartPole-v1", start_from=rule, verdict_episodes=4)
    again = tx.train("ppo", "CartPole-v1", config=first.path / "config.toml", start_from=rule)
    assert again.verdict.against == first.verdict.against == "baseline"


class Orders(gym.Env):
    """Three orders under bounds that are far too wide. Any change from 10, 4 and 0 costs. The first steps are noisy."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(0, 3000, (3,))
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        obs = np.float32(self.np_random.normal(size=3) * (30 if self.steps < 200 else 1))
        return obs, -float(np.abs(action - [10, 4, 0]).sum()), False, self.t == 10, {}


def test_a_clone_of_small_standing_orders_explores_at_their_scale_and_keeps_its_normaliser():
    run = solve("ppo", Orders, start_from=lambda obs: [10, 4, 0], steps=8192, copy_steps=512, verdict_episodes=0)
    assert np.nanmin(run.metrics()["train/return"][1:]) > -50  # One order of 1% of the bounds would cost 300.
    assert np.nanmax(run.metrics()["train/kl"]) < 0.5
    copy, final = (tx.load(run.path / name).policy.normalizer.parts[0] for name in ("copy.npz", "final.npz"))
    assert final.count > 2 * copy.count
    assert final.scale.tolist() == copy.scale.tolist()


def test_a_pinned_field_is_standardised_anew_only_once_it_outgrows_its_scale():
    part = Standardizer(gym.spaces.Box(-np.inf, np.inf, (3,)))
    part.update(np.array([[-1.0, -1, 5], [1, 1, 5]]))
    part.pinned = True
    part.update(np.array([[-2.0, -7, 3], [2, 7, 7]]))
    assert part.scale.tolist() == pytest.approx([1, 1 / 5, 1 / 2**0.5])


@pytest.mark.parametrize(
    ("pace", "kl", "after"), [(0.1, 0.08, 0.05), (0.1, 9.0, 0.03), (0.1, 0.0, 0.13), (0.9, 0.0, 1)]
)
def test_a_cloned_actors_pace_follows_the_kl(pace, kl, after):
    assert next_pace(pace, 0.02, kl) == pytest.approx(after)


def test_only_the_actor_takes_the_pace():
    layers = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    before = [layer.weight.item() for layer in layers]
    optimizer = Optimizer(layers, AdamOptimizerFactory(lr=0.1))
    optimizer.clipped_apart, optimizer.paced = 1, True
    optimizer.pace.fill_(0.25)
    minimize(sum(layer.weight.sum() for layer in layers), optimizer)
    assert [old - layer.weight.item() for old, layer in zip(before, layers, strict=True)] == pytest.approx(
        [0.025, 0.1], rel=1e-4
    )
