import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_run, build, collect, mean_return, quick_train, update
from sparse_envs import Seek
from tianshou.data import Batch, HERVectorReplayBuffer, ReplayBuffer
from toy_envs import Counter

import tianshou_ext as tx
from tianshou_ext.envs.goals import OverRows, goals_of
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.hindsight import Hindsight
from tianshou_ext.tree import take


def played(env, *episodes):
    buffer = ReplayBuffer(100)
    for actions in episodes:
        obs, _ = env.reset(seed=0)
        for act in actions:
            after, rew, terminated, truncated, _ = env.step(act)
            buffer.add(Batch(obs=obs, act=act, rew=rew, terminated=terminated, truncated=truncated, obs_next=after))
            obs = after
    return Rows(buffer)


def redrawn(env, *episodes, row=0, **settings):
    """Every (goal, reward, discount) that this row is learnt with."""
    dqn, rows = build(tx.DQN, lambda: env, **{"hindsight": 1.0, "gamma": 0.5} | settings), played(env, *episodes)
    dqn.reward_pipeline.hindsight.goals = goals_of(env.observation_space, [env])
    dqn.reward_pipeline.catch_up(rows)
    batch = take(dqn._gathered_ahead(rows, np.full((1, 200), row)), 0)
    goal = batch["obs"]["desired_goal"][:, 0]
    assert (batch["obs_next"]["desired_goal"].reshape(200, -1) == goal[:, None]).all()
    assert set(rows.columns["obs"]["desired_goal"][: rows.count, 0]) == {env.fixed}
    reward, discount = (batch[key].reshape(200, -1)[:, -1] for key in ("reward", "discount"))
    return set(zip(goal.tolist(), reward.tolist(), discount.tolist(), strict=True))


AWAY, THERE = [0, 0, 0], [1, 1]


def test_goals_come_from_later_in_the_same_episode_and_end_it_as_the_real_goal_does():
    assert redrawn(Seek(2, length=3), AWAY, THERE) == {(-1, 0, 0), (-2, -1, 0.5), (-3, -1, 0.5)}
    assert redrawn(Seek(2, length=3), AWAY, THERE, row=2) == {(-3, 0, 0)}


def test_a_goal_that_does_not_end_the_episode_keeps_its_future():
    found = redrawn(Seek(2, ends=False, length=3), AWAY, [1, 1, 1])
    assert found == {(-1, 0, 0.5), (-2, -1, 0.5), (-3, -1, 0.5)}


def test_compute_terminated_is_believed_before_any_goal_was_reached():
    class Says(Seek):
        def compute_terminated(self, achieved, desired, info):
            return self.compute_reward(achieved, desired, info) == 0

    assert redrawn(Says(2, length=3), AWAY, row=2) == {(-3, 0, 0)}


@pytest.mark.parametrize("says", [False, True])
def test_a_compute_terminated_that_step_contradicts_is_not_believed(says):
    class Wrong(Seek):
        def compute_terminated(self, achieved, desired, info):
            return says

    assert redrawn(Wrong(2, length=3), AWAY, THERE) == redrawn(Seek(2, length=3), AWAY, THERE)


def test_a_fall_ends_the_episode_under_any_goal():
    assert redrawn(Seek(2, ends=False, cliff=-2), [0, 0], row=1) == {(-2, 0, 0)}


def test_a_sum_of_several_rewards_stops_at_the_new_goal():
    found = redrawn(Seek(2, length=3), AWAY, THERE, n_step=3, cut_n_step=True)
    assert found == {(-1, 0, 0), (-2, -1, 0), (-3, -1.5, 0)}


def test_a_sum_that_cannot_be_cut_takes_one_reward_since_the_later_actions_served_another_goal():
    assert redrawn(Seek(2, length=3), AWAY, THERE, n_step=3) == {(-1, 0, 0), (-2, -1, 0.5), (-3, -1, 0.5)}


def test_the_rest_of_a_batch_keeps_its_real_goal():
    assert (2, -1, 0.5) in redrawn(Seek(2, length=3), AWAY, THERE, hindsight=0.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, info: -np.linalg.norm(a - b, axis=-1),
        lambda a, b, info: -float(np.linalg.norm(a - b)),
        lambda a, b, info: 0.0 if (a == b).all() else -np.hypot(a[0] - b[0], a[1] - b[1]),
    ],
)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_function_for_one_row_gives_the_same_as_one_for_many(function, count):
    achieved = np.arange(1.0, count + 1)[:, None] * [3, 4]
    assert OverRows(function)(achieved, 0 * achieved).tolist() == [-5 * (i + 1) for i in range(count)]


class NeedsInfo(Seek):
    def compute_reward(self, achieved, desired, info):
        return info["success"] - 1.0


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (NeedsInfo, "KeyError.*may need info"),
        (lambda: gym.wrappers.TransformReward(Seek(), lambda reward: 2 * reward), "gives -1 for a step that earned -2"),
    ],
)
def test_a_function_that_cannot_repeat_the_real_rewards_is_not_learnt_from(env, words):
    with pytest.warns(UserWarning, match=f"compute_reward.*{words}.*hindsight is off"):
        run = quick_train("dqn", env, verdict_episodes=0)
    assert np.isfinite(run.metrics()["eval/return"][-1])
    with pytest.warns(UserWarning, match="hindsight is off"):
        assert redrawn(NeedsInfo(2, length=3), AWAY) == {(2, -1, 0.5)}


@pytest.mark.parametrize("units", [{}, {"unit": 1000.0, "origin": 5e5}])
def test_auto_finds_the_goals_under_a_wrapper_and_learns_the_shortest_way_in_any_units(units):
    def make():
        return gym.wrappers.RecordEpisodeStatistics(Seek(**units))

    run = tx.train("dqn", make, steps=1500, gamma=0.8, hidden_sizes=(32,), eval_every=0, progress=False)
    assert "hindsight = 0.8" in Path(run, "config.toml").read_text()
    for goal in (-3, -1, 2):
        assert mean_return(run, functools.partial(Seek, goal, **units)) == 1 - abs(goal)


@pytest.mark.parametrize("algorithm", ["dqn", "redq"])
def test_subprocesses_give_the_same_run(algorithm):
    env = functools.partial(Seek, box=algorithm == "redq")
    runs = [quick_train(algorithm, env, vector_env=kind, verdict_episodes=0) for kind in ("inline", "subprocess")]
    assert_same_run(*runs)


class Nested(Seek):
    """Its goals are Dicts."""

    def __init__(self):
        super().__init__()
        flat = self.observation_space
        self.observation_space = gym.spaces.Dict({key: gym.spaces.Dict(x=part) for key, part in flat.items()})

    def see(self):
        return {key: {"x": value} for key, value in super().see().items()}

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved["x"], desired["x"], info)


@pytest.mark.filterwarnings("error:.*hindsight is off")
@pytest.mark.parametrize(
    "env",
    [Nested, *(functools.partial(kind, [Seek] * 2) for kind in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv))],
)
def test_goals_are_found_as_dicts_and_inside_vector_envs(env, monkeypatch):
    rewards, relabel = [], Hindsight.relabel
    monkeypatch.setattr(Hindsight, "relabel", lambda *args: rewards.append(drawn := relabel(*args)) or drawn)
    quick_train("dqn", env, eval_every=0)
    assert np.mean([drawn.reward.mean() for drawn in rewards]) > -0.8, "a real goal is reached at one step in ten"


def her_buffer():
    reward = functools.partial(Seek().compute_reward, info=None)
    return HERVectorReplayBuffer(200, 2, compute_reward_fn=reward, horizon=6, future_k=4)


def test_tianshous_her_buffer_gets_its_terminations_recomputed():
    dqn = build(tx.DQN, Seek, gamma=0.5)
    update(dqn, buffer := collect(dqn, Seek, 150, her_buffer()))
    batch = take(dqn._gathered_ahead(Rows(buffer), np.arange(60).repeat(5)[None]), 0)
    reached = (batch["obs_next"]["achieved_goal"] == batch["obs_next"]["desired_goal"])[:, 0]
    assert reached.mean() > 0.3
    assert (batch["reward"] == reached - 1.0).all()
    assert (batch["discount"] == 0.5 * ~reached).all()


def test_an_algorithm_with_memory_refuses_a_her_buffer():
    sac = build(tx.RNNSAC, Seek)
    with pytest.raises(tx.UsageError, match="HER buffer"):
        update(sac, collect(sac, Seek, 60, her_buffer()))


def test_ppo_names_the_algorithm_that_suits_a_goal_env():
    with pytest.warns(UserWarning, match="has goals.*redq should suit it better than ppo"):
        quick_train("ppo", functools.partial(Seek, box=True), verdict_episodes=0)


def test_hindsight_without_goals_is_refused():
    with pytest.raises(tx.UsageError, match="hindsight needs an env with goals"):
        quick_train("dqn", Counter, hindsight=0.5)
