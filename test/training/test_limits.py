"""Runs with limits."""

import functools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pairs
import pytest
from helpers import assert_identical, quick_train, solve, weights
from toy_envs import Tolls

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.collect.endings import spends_a_budget
from tianshou_ext.plan.plan import Plan
from tianshou_ext.replay.rows import Rows
from tianshou_ext.training.imitation.logged_costs import logged_costs
from tianshou_ext.training.periodic.run_state import RunState
from tianshou_ext.training.periodic.stopping import StopRules


def limited(algorithm, env=Tolls, bound=2, **settings):
    steps = {"ppo": 4096, "dqn": 1000}[algorithm]
    usual = {"steps": steps, "eval_every": steps // 20, "eval_episodes": 2, "limits": {"toll": bound}}
    return solve(algorithm, env, **usual | {"lr": 2e-3} | settings)


def outcome(run, env=None, best=False):
    result = tx.evaluate(run, env=env, episodes=2, best=best)
    return result.mean, result.info["toll:sum"].mean()


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_it_finds_the_best_policy_within_the_limit(algorithm):
    run = limited(algorithm)
    assert outcome(run) == outcome(run, best=True) == (36, 2)
    assert run.verdict.within_limits
    assert run.verdict.costs["agent"]["toll"].mean == 2
    assert run.metrics()["eval/return"][-1] == 36, "the env's own"
    assert run.metrics()["train/price/toll"][-1] > 0


def test_units_do_not_matter():
    prices = [
        quick_train("ppo", functools.partial(Tolls, False, reward, toll), limits={"toll": toll / 2}).metrics()[
            "train/price/toll"
        ]
        * (toll / reward)
        for reward, toll in [(1, 1), (1e6, 1), (1, 1e6)]
    ]
    assert prices[0][-1] > 0
    assert prices[1] == pytest.approx(prices[0], rel=1e-4) == prices[2]


def test_a_price_keeps_a_discrete_policy_trying_other_choices():
    runs = [quick_train("ppo", Tolls, limits={"toll": bound}) for bound in (0.5, 4)]
    assert [run.metrics()["train/ent_coef"][-1] for run in runs] == [pytest.approx(0.05), 0]


def test_a_bound_of_0():
    assert outcome(limited("ppo", bound=0)) == (0, 0)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_a_bound_that_is_never_reached_changes_nothing(algorithm):
    free, bound = (quick_train(algorithm, Tolls, **settings) for settings in ({}, {"limits": {"toll": 4}}))
    assert_identical(*(weights(tx.load(run).policy) for run in (free, bound)))


def test_a_limit_that_no_policy_can_keep_is_said_plainly_and_stops_nothing():
    run = quick_train("ppo", Tolls, limits={"toll": -1}, stop_at=-5, baseline=lambda obs: 0, verdict_episodes=5)
    assert not run.stop_reason
    assert not run.verdict.within_limits
    assert run.verdict.outcome != "better"
    assert "It breaks the limits" in run.verdict.summary
    assert "over_the_limit" in str(run.verdict)
    with pytest.warns(UserWarning, match="No evaluation of this run kept the limits"):
        quick_train("ppo", Tolls, limits={"toll": -1}, verdict_episodes=0)


class Gusty(Tolls):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.np_random.random(), *rest


def test_an_agent_over_its_limit_is_never_better_and_every_table_shows_the_costs():
    settings = {"start_from": lambda obs: 1, "copy_steps": 96, "baseline": lambda obs: 0, "verdict_episodes": 12}
    run = quick_train("ppo", Gusty, limits={"toll": 1}, **settings)
    assert run.verdict.difference.low > 0
    assert (run.verdict.outcome, run.verdict.within_limits) == ("worse", False)
    assert "For your baseline, toll is 0 an episode, within the limit" in run.verdict.summary
    rows = tx.compare({"agent": run, "rule": lambda obs: 0}, env=Gusty, episodes=5).rows()
    assert [row[3] for row in rows][:2] == ["toll, at most 1", "4, over"]
    assert "toll, at most 1" in tx.report(run, env=Gusty, baseline=lambda obs: 0, episodes=4).read_text()


def test_a_sweep_shows_the_costs(monkeypatch):
    monkeypatch.setattr("tianshou_ext.experiments.sweep.run_locally", lambda trials, _: [t.run() or t for t in trials])
    settings = {"steps": 64, "limits": {"toll": 1}, "baseline": lambda obs: 1, "progress": False}
    result = tx.sweep("ppo", Tolls, seeds=[0, 1], episodes=3, out="sweep", **settings)
    assert result.rows[0].costs["baseline toll"] == (4, 4, 4)
    assert "cost toll" in str(result)
    assert "cost_toll_high" in Path("sweep/results.csv").read_text()


def test_best_and_patience_put_the_limits_first():
    state = RunState()
    rules, history = StopRules(None, state), [(9, 2.0), (5, 1.0), (7, 1.5), (1, 0.0), (8, 0.1), (2, 0.0)]
    found = [(rules.note_score(*one, has_learnt=True), state.stale_evaluations) for one in history]
    assert found == [(True, 0), (True, 0), (False, 1), (True, 0), (False, 1), (True, 0)]


@pytest.mark.parametrize("mode", [None, "subprocess", *gym.vector.AutoresetMode])
def test_the_buffer_keeps_each_steps_own_cost(mode, monkeypatch):
    native, seen = isinstance(mode, gym.vector.AutoresetMode), []
    env = (lambda: gym.vector.SyncVectorEnv([Tolls] * 2, autoreset_mode=mode)) if native else Tolls
    update = tx.DQN.update
    monkeypatch.setattr(tx.DQN, "update", lambda self, buffer, size: seen.append(buffer) or update(self, buffer, size))
    quick_train("dqn", env, limits={"toll": 1}, **{"vector_env": mode} if mode == "subprocess" else {})
    index = Rows(seen[0]).ordered()[0]
    assert seen[0].info.costs[index, 0].tolist() == seen[0].act[index].tolist()


def test_the_flag_keeps_a_key_as_it_is_typed():
    assert Plan.resolve("ppo", "x", {"limits": "a-b=1, c/d=2e3"}).run.limits == {"a-b": 1, "c/d": 2000}
    assert main(["train", "ppo", "toy_envs:Tolls", "--limits", "toll=1", "--steps", "64", "--out", "run"]) == 0
    assert tx.resume("run", steps=96).verdict.costs["agent"].keys() == {"toll"}


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (Tolls, {"limits": {"tol": 1}}, "names 'tol', but info never held it.*It held 'toll'"),
        (functools.partial(Tolls, toll=np.nan), {"limits": {"toll": 1}}, r"info\['toll'\].*nan"),
        (Tolls, {"limits": {"toll": np.nan}}, "finite number"),
        (Tolls, {"limits": "toll"}, "finite number"),
        (Tolls, {"limits": "toll=1 toll=2"}, "twice"),
        (Tolls, {"limits": ["toll"]}, "must be a dict"),
    ],
)
def test_refusals(env, settings, words):
    with pytest.raises(tx.UsageError, match=words):
        quick_train("ppo", env, out="run", **settings)
    assert not Path("run").exists()


def test_the_costs_of_demonstrations():
    same = [[{"c": 9}, {"c": 1}, {}], [{"c": True}, None], {"c": [9, 1, None]}]
    for infos in same:
        np.testing.assert_array_equal(logged_costs(infos, ["c"], 2, []), [[1], [np.nan]])
    assert logged_costs({"a": {"c": [1]}, "b": [{"c": 2}], "d": {}}, ["c"], 1, ["a", "b", "d"]).tolist() == [[1.5]]
    plain = {name: values[0] for name, values in pairs.FEATURES.items()}
    train = functools.partial(quick_train, "dqn", lambda: pairs.Task(plain), limits={"cost": 1})
    for infos, words in [
        (None, "infos is missing"),
        ({}, "never hold 'cost'"),
        ({"cost": [np.nan] * 5}, "nan at step"),
    ]:
        with pytest.raises(tx.UsageError, match=words):
            train(demonstrations=[pairs.episode(plain, pairs.Task) | {"infos": infos}])


@pytest.mark.parametrize(
    ("budget", "sums", "ends"),
    [
        (2, [0, 1, 2, 3, 3, 4, 5], [3, 6]),
        (0.3, [0, 0.1, 0.1 + 0.2, 0.4], [3]),
        (0, [0, 0, 0.5, 0.5, 0.6], [2, 4]),
        (-1, [0, 1, 2], []),
        (2, [0, -5, -1, 2], []),
    ],
)
def test_a_budget_is_spent_each_time_the_sum_passes_a_multiple_of_it(budget, sums, ends):
    sums = np.array(sums, float)[:, None]
    assert (np.flatnonzero(spends_a_budget(sums[:-1], sums[1:], np.array([budget]))) + 1).tolist() == ends


class Ledge(gym.Env):
    """Walking pays 1 and running 2, for 30 steps. Running costs 1, and a third action falls off."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, 1.0 + (action == 1), action == 2, self.t == 30, {"cost": float(action == 1)}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_where_living_pays_a_limit_is_kept_without_a_price_and_without_falling(algorithm):
    run = solve(algorithm, Ledge, limits={"cost": 8}, steps=3072, gamma=0.95, eval_every=512, verdict_episodes=5)
    metrics = run.metrics()
    assert (run.verdict.within_limits, run.verdict.scores["agent"]) == (True, 30)
    assert not metrics["train/price/cost"][metrics["step"] < 1500].any()
    assert np.nanmax(metrics["train/length"]) > 20  # The env's own episodes are what is logged.
