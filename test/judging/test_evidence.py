"""A verdict claims only what its episodes show."""

import functools
import itertools
import time

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import Echo
from gymnasium import spaces
from helpers import quick_train
from judged_envs import SHOWS, Dial, Market, always_long, dial, half, insider, perfect
from toy_envs import Tolls

import tianshou_ext as tx
from tianshou_ext.judging.outcome import Standing, is_settled
from tianshou_ext.judging.play.arena import Pairing, open_arena
from tianshou_ext.judging.play.contest import EARLY, LAST, Allowance, Contest, Lengths
from tianshou_ext.prepare.choice import plan_for_env


def idle(env, **settings):
    return quick_train("ppo", env, **{"lr": 1e-12, "eval_max_steps": 100} | settings)


def standing(env, agent, baseline, most=40, seed=0, **settings):
    """Of a rule in the agent's place, with the looks that a verdict takes."""
    with open_arena(plan_for_env(env, {"recipe": "classic", **settings}), 3, (seed, 0)) as arena:
        contest = Contest(arena, {"agent": agent, "baseline": baseline, "random": "random"}, (seed, 0), most)
        for look in contest.looks():
            contest.play_up_to(look)
            contest.weigh_data(None)
            if look < most and is_settled(contest):
                return Standing(contest, EARLY)
        return Standing(contest, LAST)


def test_a_lead_by_a_hair_is_level():
    class Slope(gym.Env):
        observation_space = action_space = spaces.Box(0, 1, (1,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.worth = self.np_random.uniform(1, 2, 1).astype(np.float32)
            return self.worth - 1, {}

        def step(self, action):
            return self.worth - 1, float(self.worth[0]) * float(action[0]), True, False, {}

    outcomes = [standing(Slope, lambda obs: [1], lambda obs, less=less: [1 - less]).outcome for less in (1e-5, 1e-2)]
    assert outcomes == ["level", "better"]


def test_with_no_episode_nothing_is_known():
    verdict = quick_train("ppo", "Pendulum-v1", eval_max_steps=200).verdict
    assert (verdict.outcome, verdict.episodes) == ("unknown", 0)
    assert "Nothing is known" in verdict.summary


def test_a_limit_is_not_kept_unseen():
    class Long(Tolls):
        def step(self, action):
            obs, reward, _, _, info = super().step(action)
            self.t, self.taken = 0, getattr(self, "taken", 0) + 1
            return obs, reward, self.taken % 60 == 0, False, info

    verdict = quick_train("ppo", Long, limits={"toll": 1e6}, eval_max_steps=100).verdict
    assert (verdict.outcome, verdict.within_limits) == ("unknown", None)


@pytest.mark.parametrize(("agent", "outcome"), [(perfect, "better"), (half, "level"), (lambda obs: obs / 2.1, "worse")])
def test_an_env_without_chance_has_an_exact_answer(agent, outcome):
    found = standing(SHOWS["repeated_episodes"], agent, half)
    assert found.outcome == outcome
    assert "the exact result of its one episode" in found.summary()


def test_level_needs_a_narrow_interval():
    def noisy(size):
        rng = np.random.default_rng(0)
        return lambda obs: np.clip(obs + size * rng.normal(), -1, 1)

    assert standing(dial(), noisy(0.05), noisy(0.05)).outcome == "level"
    assert standing(dial(), noisy(0.5), noisy(0.5), most=5).outcome == "unknown"


class Coin(gym.Env):
    """One step, whose pay no action changes on average. `luck` is where its chance comes from."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, luck, record):
        self.luck, self.record = luck, np.random.default_rng(record).normal(size=(4000, 3))
        self.own, self.row = np.random.default_rng([record, next(self.copies)]), -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        starts_over = self.luck in ("seed", "global") or (self.luck == "rewinds" and seed is not None)
        self.row = 0 if starts_over else self.row + 1
        source = {"seed": self.np_random, "own": self.own, "drifts": self.own, "global": np.random}.get(self.luck)
        self.drawn = self.record[self.row] if source is None else source.normal(size=3)
        return int(self.drawn[2] > 0), {}

    def step(self, action):
        return 0, self.drawn[action] + 5 * self.drawn[2] + self.row * (self.luck == "drifts"), True, False, {}


@pytest.mark.parametrize(
    ("luck", "pairing"),
    [
        ("seed", Pairing.BY_SEED),
        ("global", Pairing.BY_GLOBAL_SEED),
        ("walks", Pairing.BY_COPY),
        ("rewinds", Pairing.BY_COPY),
        ("own", Pairing.NONE),
        ("drifts", Pairing.NONE),
    ],
)
def test_an_agent_that_equals_its_baseline_is_seldom_called_better(luck, pairing):
    Coin.copies = itertools.count()
    found = [standing(functools.partial(Coin, luck, n), lambda obs: 0, lambda obs: 1, 20, n) for n in range(60)]
    assert {own.contest.pairing for own in found} == {pairing}
    assert np.mean([own.outcome == "better" for own in found]) <= 0.05
    if pairing is not Pairing.NONE:
        assert np.mean([own.gaps["baseline"].high - own.gaps["baseline"].low for own in found]) < 2, (
            "the luck is shared"
        )


def test_every_figure_covers_the_same_episodes():
    verdict = idle(Dial, baseline=perfect, limits={"miss": 9}, steps=2000, collect_steps=1000).verdict
    assert verdict.difference.mean == pytest.approx(verdict.scores["agent"] - verdict.scores["baseline"])
    assert verdict.difference.mean == pytest.approx(-verdict.costs["agent"]["miss"].mean)
    assert verdict.costs.keys() == verdict.scores.keys()


@pytest.mark.full_verdict
def test_a_fast_env_affords_a_clear_answer_after_a_short_run():
    verdict = idle(Dial, baseline=perfect, steps=32).verdict
    assert (verdict.outcome, verdict.episodes) == ("worse", 10)


def test_an_endless_episode_is_cut_at_one_length_for_all(monkeypatch):
    now, env = (
        [0.0],
        dial(outcome=lambda self, miss: (now.__setitem__(0, now[0] + 1e-3) or 1 - miss, miss > 1.5, False)),
    )
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with open_arena(plan_for_env(env, {"recipe": "classic"}), 1, (0, 0)) as arena:
        players = {"agent": lambda obs: -obs, "baseline": perfect}
        allowance = Allowance(10, 0, began=0.0)
        contest = Contest(arena, players, (0, 0), 1000, allowance, Lengths(5, 50))
        contest.play_up_to(1000)
        found = Standing(contest, LAST)
    assert now[0] < 10.1
    assert {episode.length for episode in contest.played["baseline"].episodes} == {contest.cutoff.length}
    assert found.outcome == "worse"
    assert "all were cut after" in found.summary()


def copied(rule, **settings):
    usual = {"steps": 600, "copy_steps": 600, "verdict_episodes": 40, "hidden_sizes": (16,), "progress": False}
    return tx.train("ppo", Market, start_from=rule, eval_every=0, **usual | settings)


def test_a_win_on_the_data_of_training_is_unknown_and_one_on_held_out_data_counts():
    run = copied(insider, env_kwargs={"leak": True}, baseline=always_long)
    assert run.verdict.difference.low > 0
    assert (run.verdict.outcome, run.verdict.findings[0].name) == ("unknown", "seen_in_training")
    assert "eval_env_kwargs" in run.verdict.findings[0].message
    page = tx.report(run, episodes=20).read_text()
    assert ("seen_in_training" in page, "not trained on" in page) == (True, False)
    for held_out in ({"eval_env_kwargs": {"record": 1}}, {"eval_env": lambda **_: Market(1, leak=True)}):
        verdict = copied(insider, env_kwargs={"leak": True}, baseline=always_long, **held_out).verdict
        assert (verdict.outcome, [found.name for found in verdict.findings]) == ("better", [])


def test_held_out_arguments_that_give_the_same_data_do_not_help():
    verdict = copied(insider, env_kwargs={"leak": True}, baseline=always_long, eval_env_kwargs={"rows": 601}).verdict
    assert verdict.outcome == "unknown"


def test_a_loss_on_the_data_of_training_is_still_a_loss_and_fresh_draws_raise_no_alarm():
    assert copied(always_long, env_kwargs={"leak": True}, baseline=insider).verdict.outcome == "worse"
    assert copied(insider, env_kwargs={"leak": True, "rows": 0}, baseline=always_long).verdict.outcome == "better"


def test_episodes_from_a_short_record_count_as_the_data_that_they_hold():
    found = standing(functools.partial(Market, 2, 300), lambda obs: 0, always_long, 80)
    assert found.contest.data.distinct == pytest.approx(1 / (1 + 80 * 20 / 280), rel=0.2)
    assert "The episodes overlap" in found.summary()


def test_evaluate_takes_the_held_out_env_and_one_that_does_not_fit_is_refused():
    run = idle(Dial, env_kwargs={"bill": 0}, eval_env_kwargs={"bill": 1e6})
    assert tx.evaluate(run, episodes=5).mean < -1e4 < -10 < run.metrics()["train/return"][-1]
    with pytest.raises(tx.UsageError, match=r"eval_env .*does not fit the training env"):
        idle(Dial, eval_env=Echo)
