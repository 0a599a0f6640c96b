import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_run
from processes import child, wait_for
from race_envs import Recall

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.experiments.race import halving
from tianshou_ext.experiments.race.candidates import plan_of
from tianshou_ext.experiments.race.running import RACE_EPISODES
from tianshou_ext.experiments.race.sizing import race_for
from tianshou_ext.experiments.workers import workers_for
from tianshou_ext.inference.evaluation import VERDICT, episode_seeds
from tianshou_ext.inference.intervals import paired
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.plans import load_plan
from tianshou_ext.store.race_file import Candidate, Race, Result

QUICK = {"epochs": 4, "lr": 0.01, "collect_steps": 128, "compile": False, "progress": False, "verdict_episodes": 40}


@pytest.fixture
def in_this_process(monkeypatch):
    def run(waiting, workers):
        while waiting:
            (trial := waiting.popleft()).run()
            yield trial

    monkeypatch.setattr("tianshou_ext.experiments.race.running.run_locally", run)


def sized(env="Pendulum-v1", workers=2, **settings):
    return race_for(load_plan("auto", env, settings), workers)


def simulated(count, lanes, budget, outcome):
    """A whole race, in which `outcome` fills in each run."""
    field = [Candidate(f"number {i}", "ppo", lesson=f"Lesson {i}.") for i in range(count)]
    race = Race(field, halving.heats_for(count - 1, lanes, budget, 25), lanes, budget, True, 20, seed=7)
    while runs := halving.next_runs(race):
        race.runs += runs
        for run in runs:
            outcome(run)
    return race


@pytest.mark.parametrize(
    ("count", "lanes", "budget", "heats"),
    [(2, 2, 300, []), (6, 2, 300, [5]), (9, 2, 3600, [8, 4, 2]), (61, 16, 3600, [60, 30])],
)
def test_the_best_challenger_meets_the_first_and_no_lane_is_overbooked(count, lanes, budget, heats):
    race = simulated(count, lanes, budget, lambda run: run.scores.extend([run.candidate] * 2))
    assert race.heats == heats
    assert halving.winner(race).candidate == count - 1
    assert (race.runs[0].candidate, halving.share_of(race, race.runs[0])) == (0, 1)
    assert sum(halving.share_of(race, run) for run in race.runs) == pytest.approx(lanes)
    finalists = [(run.candidate, run.seed) for run in race.runs if run.round == len(heats)]
    assert len(set(finalists)) == len(finalists) == lanes


def test_limits_come_first_and_a_candidate_that_fails_is_passed_over():
    def outcome(run):
        run.error = "broken" if run.candidate == 5 else ""
        run.scores = [] if run.error else [float(run.candidate)] * 2
        run.excess = 0.0 if run.candidate == 2 else 1.0

    race = simulated(6, 2, 300, outcome)
    assert halving.summary(race, halving.winner(race)) == (
        "6 candidates raced, and number 2 won with 2, against 0 for number 0. It kept the limits, which come first."
    )


def test_a_slow_starter_gets_credit_for_half_of_its_late_rise():
    rising = Result(1, 0, 0, scores=[8.0], curve=[[1, 2, 3, 4], [0, 0, 4, 8]])
    plain, curious = Candidate("plain", "ppo"), Candidate("a novelty bonus", "ppo", {"novelty": 1.0})
    assert halving.promise(rising, plain) == pytest.approx(8 + 8 / 2)
    assert halving.promise(rising, curious) == 8
    assert halving.promise(Result(2, 0, 0, scores=[10.0], curve=[[1, 2, 3, 4], [10, 12, 11, 10]]), plain) == 10


def test_a_winner_among_equals_is_seldom_called_better():
    """A run's luck depends on the episode. On the race's own episodes the winner would often look better."""

    def luck(world, run, stream):
        return [np.random.default_rng([world, run.candidate, seed]).normal() for seed in episode_seeds(stream, 10)]

    fresh = own = 0
    for world in range(200):
        race = simulated(8, 8, 300, lambda run, at=world: run.scores.extend(luck(at, run, RACE_EPISODES)))
        best = halving.winner(race)
        own += paired(np.array(best.scores), np.zeros(10), False).low > 0
        fresh += paired(np.array(luck(world, best, (best.seed, VERDICT))), np.zeros(10), False).low > 0
    assert fresh / 200 <= 0.05 < own / 200


def test_the_field_follows_the_env_and_leaves_what_the_user_set():
    names = [own.name for own in sized(max_seconds=300, start_from=lambda obs: [0.0]).candidates]
    assert names[:3] == ["the usual ppo", "recurrent-ppo", "redq"]
    assert (len(names), names[-1]) == (6, "a start from nothing")
    assert [name.split()[1] for name in names[3:5]] == ["horizon"] * 2
    race = sized(max_seconds=3600, workers=8, gamma=0.9, epochs=3)
    assert {own.algorithm for own in race.candidates} == {"ppo", "recurrent-ppo"}
    assert not any("gamma" in own.settings for own in race.candidates)
    assert len(race.candidates) == race.lanes == 8


def test_a_start_from_nothing_is_still_judged_against_the_rule():
    def rule(obs):
        return [0.0]

    plan = load_plan("auto", "Pendulum-v1", {"max_seconds": 300, "start_from": rule})
    run = plan_of(plan, Candidate("", "ppo", {"start_from": None})).run
    assert (run.start_from, run.baseline) == (None, rule)


def counting():
    steps = []
    return lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: steps.append(1) or reward)


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"max_seconds": 60}, "too small"),
        ({"steps": 100_000}, "too small"),
        ({"max_seconds": 600, "workers": 1}, "one core"),
        ({"max_seconds": 600, "callbacks": [print]}, "callbacks"),
        ({"max_seconds": 600, "eval_envs": 0}, "eval_envs=0"),
        ({"max_seconds": 600, "env": "classic/tictactoe-v3"}, "self-play"),
        ({"max_seconds": 600, "env": counting()}, "shares with your script"),
    ],
)
def test_one_candidate_is_taken_where_a_race_would_not_pay_or_work(settings, why):
    assert why in sized(**settings)


def test_a_race_finds_that_memory_helps_and_leaves_one_run_that_its_config_repeats(in_this_process, capsys):
    run = tx.train("auto", Recall, steps=4096, candidates=2, out="won", **QUICK | {"progress": True})
    assert "Memory helped" in capsys.readouterr().err
    race = Race.read(run.path)
    assert sum(own.steps for own in race.runs) <= 4096
    assert (run.verdict.outcome, run.verdict.scores["agent"]) == ("better", 1)
    assert not any(path.is_dir() and path.name != "tensorboard" for path in run.path.iterdir())
    config = read_config(run.path / "config.toml")
    assert (config["algorithm"], config["candidates"], config["progress"]) == ("recurrent-ppo", 1, True)
    assert_same_run(run, tx.train("auto", config=run.path / "config.toml", progress=False))
    assert "<td>recurrent-ppo</td>" in tx.report(run, episodes=3).read_text()
    assert tx.resume(run, steps=2304, progress=False).metrics()["step"][-1] == 2304


def test_a_race_whose_candidates_all_fail_says_why_and_can_go_on(in_this_process, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tianshou_ext.experiments.workers.start", lambda plan: 1 / 0)
        with pytest.raises(tx.TrainingError, match="division by zero"):
            tx.train("auto", Recall, steps=512, candidates=2, out="race", **QUICK)
    with pytest.raises(tx.UsageError, match="race in race is not over"):
        tx.load("race")
    assert main(["resume", "race"]) == 0
    assert tx.Run("race").verdict is not None


def test_no_more_runs_start_than_the_memory_holds(monkeypatch):
    monkeypatch.setattr("tianshou_ext.experiments.workers.usable_cores", lambda: 16)
    monkeypatch.setattr("tianshou_ext.experiments.workers.available_memory", lambda: 3.5e9)
    with workers_for(load_plan("auto", Recall, {"max_seconds": 600}), ray=False) as workers:
        assert workers == 3


def test_a_race_from_logs_in_memory_resumes_when_they_are_given_again(in_this_process, monkeypatch):
    logs = [
        {"observations": [0, 2, 2], "actions": [0, 0], "rewards": [0, 1], "terminations": [0, 1], "truncations": [0, 0]}
    ]
    with monkeypatch.context() as patch:
        patch.setattr("tianshou_ext.experiments.workers.start", lambda plan: 1 / 0)
        with pytest.raises(tx.TrainingError):
            tx.train("auto", Recall, steps=256, candidates=2, out="race", demonstrations=logs, **QUICK)
    with pytest.raises(tx.UsageError, match="as demonstrations="):
        tx.resume("race")
    assert (tx.resume("race", demonstrations=logs).path / "copy.npz").exists()


def test_a_race_survives_a_dead_worker_and_a_kill():
    def race():
        kwargs = {"dies": os.path.abspath("died"), "parent": os.getpid()}
        tx.train("auto", Recall, steps=4096, candidates=3, out="race", env_kwargs=kwargs, **QUICK)

    def over():
        return [run for run in json.loads(Path("race/race.json").read_text())["runs"] if run["scores"]]

    with child(race) as process:
        wait_for(lambda: Path("race/race.json").exists() and over())
        os.killpg(process.pid, signal.SIGKILL)
    before = over()
    finished = Race.read(tx.resume("race").path)
    assert Path("died").exists()
    assert [bool(run.scores) for run in finished.runs] == [True] * 4
    assert all(run in over() for run in before)


def test_a_sweep_takes_one_algorithm_for_all_its_trials(monkeypatch):
    monkeypatch.setattr("tianshou_ext.experiments.sweep.run_locally", lambda trials, _: [t.run() or t for t in trials])
    result = tx.sweep("auto", Recall, seeds=[0, 1], steps=64, episodes=2, out="sweep", progress=False)
    assert len(result.rows[0].scores) == 2
    assert {read_config(path)["algorithm"] for path in Path("sweep").rglob("config.toml")} == {"dqn"}
