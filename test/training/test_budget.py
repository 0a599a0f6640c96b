"""`steps="auto"`. Time here is a clock that only the env moves, so no test depends on the machine's speed."""

import time

import gymnasium as gym
import numpy as np
import pytest
from helpers import TINY, assert_same_run, quick_train

import tianshou_ext as tx
from tianshou_ext.plan.record import Record
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.plans import load_plan
from tianshou_ext.training.periodic.jobs import Jobs

SECONDS = 200


class Clock:
    now, step, slows_by = 0.0, 0.1, 1.0


class Costly(gym.Wrapper):
    def __init__(self, name="Pendulum-v1"):
        super().__init__(gym.make(name, max_episode_steps=10))

    def step(self, action):
        Clock.now += Clock.step * (Clock.slows_by if Clock.now > 0.3 * SECONDS else 1)
        return super().step(action)


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    monkeypatch.setattr(Clock, "now", 1e-9)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: Clock.now)


def timed(algorithm, **settings):
    cheap = (
        {"collect_steps": 32, "epochs": 1} if "ppo" in algorithm else {"updates_per_step": 0.05, "collect_steps": 20}
    )
    settings = cheap | TINY | {"progress": False} | settings
    return tx.train(algorithm, Costly, steps="auto", max_seconds=SECONDS, **settings)


@pytest.mark.parametrize("slows_by", [0.5, 1, 3])
@pytest.mark.parametrize("algorithm", ["ppo", "redq"])
def test_it_ends_on_time_annealed_and_judged_though_its_speed_changes(monkeypatch, algorithm, slows_by):
    monkeypatch.setattr(Clock, "slows_by", slows_by)
    rates = []
    run = timed(algorithm, log_every=1, callbacks=[lambda p: rates.append(p.algorithm.optimizers()[0].get_lr())])
    assert Clock.now == pytest.approx(SECONDS, rel=0.1)
    assert rates[-1] < 0.1 * rates[0]
    assert run.verdict.episodes > 0
    saved = read_config(run.path / "config.toml")
    assert (saved["steps"], saved["max_seconds"], run.stop_reason) == (run.metrics()["step"][-1], "none", None)


class Endless(gym.Wrapper):
    """Its episodes never end, and it reports a cost only if it is asked to."""

    def __init__(self, cost=None):
        super().__init__(gym.make("Pendulum-v1").unwrapped)
        self.info = {cost: 1.0} if cost else {}

    def step(self, action):
        Clock.now += Clock.step
        assert Clock.now < 1.1 * SECONDS
        return *super().step(action)[:4], self.info


@pytest.mark.parametrize("given", [{}, {"limits": {"wear": 1e9}, "baseline": lambda obs: [0]}])
def test_the_time_holds_on_endless_episodes(given):
    settings = {"collect_steps": 32, "epochs": 1, "progress": False, "env_kwargs": {"cost": "wear"}}
    run = tx.train("ppo", Endless, steps="auto", max_seconds=SECONDS, **settings | TINY | given)
    assert run.metrics()["step"][-1] > 0.4 * SECONDS / Clock.step
    assert run.verdict is not None


def test_the_search_for_a_cost_has_a_bound():
    with pytest.raises(tx.UsageError, match="never held it"):
        tx.train("ppo", Endless, steps="auto", max_seconds=SECONDS, limits={"wear": 1})
    assert Clock.now < 0.2 * SECONDS


def entropy_weights(monkeypatch, slows_by, **settings):
    monkeypatch.setattr(Clock, "slows_by", slows_by)
    used, update = [], tx.RecurrentPPO.update

    def spy(self, *args, **kwargs):
        step, stats = self.progress["env_steps"], update(self, *args, **kwargs)
        used.append((step, stats.ent_coef))
        return stats

    monkeypatch.setattr(tx.RecurrentPPO, "update", spy)
    run = timed("recurrent-ppo", env_kwargs={"name": "CartPole-v1"}, verdict_episodes=0, **settings)
    assert read_config(run.path / "config.toml")["record"]["replanned"] != "none"
    return run, *np.array(used[2:]).T  # The first two are the trial's.


@pytest.mark.parametrize("slows_by", [0.3, 3])
def test_the_recipes_entropy_bonus_runs_out_with_the_run(monkeypatch, slows_by):
    run, _, weights = entropy_weights(monkeypatch, slows_by)
    assert weights[0] == pytest.approx(0.1)
    assert 0 < weights[-1] < 0.01
    assert_same_run(run, tx.train(config=run.path / "config.toml"))


def test_a_users_own_schedule_stays_on_its_steps(monkeypatch):
    _, steps, weights = entropy_weights(monkeypatch, 3, ent_coef_schedule=[(0, 0.1), (5001, 0.0)])
    assert weights == pytest.approx(0.1 * (1 - steps / 5001))


class PowerCut(Exception):
    pass


def rule(obs):
    return np.zeros(1, np.float32)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", {"novelty": 0.5}), ("redq", {"start_from": rule, "verdict_episodes": 0})]
)
def test_its_config_repeats_it_on_a_machine_of_another_speed(monkeypatch, algorithm, settings):
    monkeypatch.setattr(Clock, "slows_by", 2)
    run = timed(algorithm, **settings)
    assert read_config(run.path / "config.toml")["record"]["replanned"] != "none"
    monkeypatch.setattr(Clock, "step", 7.0)
    assert_same_run(run, tx.train(config=run.path / "config.toml"))
    assert load_plan(None, None, {"steps": 10**6}, run.path / "config.toml").run.record.replanned is None


def test_a_resume_follows_the_plan_on_disk(monkeypatch):
    def cut(progress):
        if Clock.now > 0.7 * SECONDS:
            raise PowerCut

    monkeypatch.setattr(Clock, "slows_by", 2)
    with pytest.raises(PowerCut):
        timed("ppo", out="cut", log_every=32, callbacks=[cut])
    assert read_config(tx.Run("cut").path / "config.toml")["record"]["replanned"] != "none"
    whole = tx.train(config="cut/config.toml", callbacks=[])
    assert_same_run(whole, tx.resume("cut", callbacks=[]))


def test_the_total_at_each_step():
    run = RunSettings(steps=100)
    run.replan(20, 300)
    run.replan(50, 80)
    assert [run.total_at(step) for step in (0, 19, 20, 49, 50, 80)] == [100, 100, 300, 300, 80, 80]
    with pytest.raises(tx.UsageError, match="beyond its step"):
        Record(replanned=[(50, 40)])


def test_a_copy_that_the_time_cuts_short_is_repeated_by_its_config(monkeypatch):
    def rule(obs):
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(Jobs, "seconds_left", property(lambda jobs: 9.0 if jobs.step < 20 else 0.0))
        run = quick_train("ppo", "CartPole-v1", start_from=rule, copy_steps=64)
    assert run.metrics()["step"][0] == 22
    assert_same_run(run, tx.train(config=run.path / "config.toml", start_from=rule, baseline=rule))


def test_a_run_that_is_fitted_into_a_time_may_stop_early():
    run = tx.train(
        "ppo", "CartPole-v1", steps="auto", max_seconds=20, stop_at=5, patience=3, compile=False, progress=False
    )
    assert np.isfinite(run.metrics()["eval/return"]).sum() == 1
