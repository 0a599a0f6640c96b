import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_identical, build, collect, mean_return, quick_train, update, weights
from sparse_envs import Corridor
from tianshou.data import Batch, ReplayBuffer
from toy_envs import Aim, Counter

import tianshou_ext as tx
from tianshou_ext.collect.acting import Decision
from tianshou_ext.collect.ez_greedy import hold
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.cells import cells_of, fit_grids, split
from tianshou_ext.rewards.novelty import Novelty
from tianshou_ext.rewards.pipeline import RewardPipeline
from tianshou_ext.rewards.popart import PopArt


def bonus(places, once=False, progress=0.0, ends=()):
    buffer = ReplayBuffer(256)
    for i, place in enumerate(places):
        buffer.add(Batch(obs=0, act=0, rew=1.0, terminated=i in ends, truncated=False, obs_next=place))
    novelty, rows = Novelty(1.0, 0.9, spaces.Discrete(4), spaces.Discrete(2)), Rows(buffer)
    novelty.progress, index = progress, np.arange(len(places))
    pipeline = RewardPipeline(PopArt(0.9, enabled=False), None, novelty=novelty)
    pipeline.catch_up(rows, once)
    return pipeline.read(rows, index) - 1


def standardised(values):
    return (values - np.mean(values)) / np.std(values)


def test_a_replayed_row_earns_one_over_the_root_of_its_visits_around_a_mean_of_0():
    assert bonus([0] * 9 + [1] * 4 + [2, 3, 3]) == pytest.approx(
        standardised([1 / 3] * 9 + [1 / 2] * 4 + [1, 0.5**0.5, 0.5**0.5])
    )


def test_on_policy_only_an_episodes_first_visit_earns_it():
    assert bonus([0, 0, 1, 0, 0], once=True, ends=[2]) == pytest.approx(standardised([0.5, 0, 1, 0.5, 0]))


@pytest.mark.parametrize(("progress", "left"), [(0.5, 1), (0.65, 0.5), (0.8, 0)])
def test_it_is_gone_before_the_run_ends(progress, left):
    assert bonus([0, 0, 0, 1], progress=progress) == pytest.approx(left * bonus([0, 0, 0, 1]))


def cells(space, obs):
    return cells_of(fit_grids(*split(space, obs), seed=0), *split(space, obs))


@pytest.mark.parametrize("fields", [2, 9])
def test_cells_do_not_depend_on_units(fields):
    rng, space = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (fields,), np.float64)
    obs = rng.standard_normal((200, fields))
    assert (cells(space, obs) == cells(space, obs * np.geomspace(1e-3, 1e5, fields) + 1e4)).all()


def test_a_grid_must_match_exactly_and_a_large_image_roughly():
    for side, same in ((7, False), (64, True)):
        obs = np.random.default_rng(0).integers(256, size=(20, side, side, 3), dtype=np.uint8)
        obs[1], obs[1, 0, 0, 0] = obs[2], obs[2, 0, 0, 0] ^ 1
        found = cells(spaces.Box(0, 255, obs.shape[1:], np.uint8), obs)
        assert (found[1] == found[2]).all() == same
        assert (found[2] != found[3]).any()


@pytest.mark.parametrize(
    ("env", "used"),
    [
        (Corridor, True),
        (functools.partial(Corridor, wage=-1.0), True),
        (functools.partial(gym.make, "MountainCarContinuous-v0", max_episode_steps=100), True),
        (functools.partial(Corridor, cells=2), False),
        (functools.partial(gym.make, "CartPole-v1"), False),
        (functools.partial(gym.make, "Pendulum-v1"), False),
        (Aim, False),
    ],
)
def test_auto_uses_it_only_where_rewards_are_a_wage_or_a_cost_of_effort(env, used):
    ppo = build(tx.PPO, env, novelty="auto")
    update(ppo, collect(ppo, env, 600), 600)
    assert (ppo.reward_pipeline.novelty.strength > 0) == used


@pytest.mark.parametrize("cls", [tx.DQN, tx.PPO])
def test_dense_rewards_are_learnt_exactly_as_without_it(cls):
    found = []
    for novelty in (0.0, "auto"):
        algorithm = build(cls, Aim, novelty=novelty, return_scaling=True)
        for _ in range(3):
            update(algorithm, collect(algorithm, Aim, 200))
        found.append(weights(algorithm))
    assert_identical(*found)


@pytest.mark.parametrize(("algorithm", "steps"), [("dqn", 4000), ("ppo", 12_000)])
def test_it_finds_a_prize_that_chance_does_not_in_any_units(algorithm, steps):
    env = functools.partial(Corridor, cells=20, prize=1e4, unit=1e-3)
    settings = {"steps": steps, "eval_every": 0, "verdict_episodes": 0, "progress": False, "hidden_sizes": (16,)}
    assert mean_return(tx.train(algorithm, env, **settings), env) == 1e4


def test_a_held_action_lasts_its_steps_in_its_own_env():
    state, acts = {"held": np.array([7, 7]), "held_for": np.array([2, 0])}, []
    for _ in range(3):
        decision = Decision(np.array([1, 1]), {}, {}, {}, {})
        hold(decision, state, 0.0, np.random.default_rng(0), None)
        state = decision.state
        acts.append(decision.act.tolist())
    assert acts == [[7, 1], [7, 1], [1, 1]]


def test_the_lengths_of_holds_have_a_heavy_tail():
    decision = Decision(np.zeros(40_000), {}, {}, {}, {})
    hold(decision, None, 0.5, np.random.default_rng(0), lambda _: np.ones(40_000))
    lengths = np.bincount(decision.state["held_for"][decision.act == 1] + 1)
    assert decision.act.mean() == pytest.approx(0.5, abs=0.01)
    assert lengths[1] / lengths[4] == pytest.approx(4**1.5, rel=0.1)


@pytest.mark.parametrize(
    ("algorithm", "env", "holds"),
    [
        ("dqn", Corridor, True),
        ("ppo", Corridor, False),
        ("dqn", Aim, False),
        ("dqn", functools.partial(Counter, masks=True), False),
    ],
)
def test_only_an_off_policy_run_with_a_bonus_and_no_mask_holds_actions(algorithm, env, holds, monkeypatch):
    chances = []
    monkeypatch.setattr("tianshou_ext.algorithms.base.policy.hold", lambda *args: chances.append(args[2]))
    quick_train(algorithm, env, steps=640, novelty="auto" if env is Aim else 2.0)
    assert max(chances, default=0) == 0.05 * holds


def test_logs_and_the_saved_agent_hold_none_of_it():
    runs = [quick_train("dqn", Corridor, novelty=weight, verdict_episodes=0) for weight in (0.0, 5.0)]
    assert np.nanmax(abs(runs[1].metrics()["train/return"])) == 0
    plain, curious = (tx.load(run, best=False).policy.state_dict() for run in runs)
    assert plain.keys() == curious.keys()
    with pytest.raises(AssertionError):
        assert_identical(plain, curious)
