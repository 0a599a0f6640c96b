import functools
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import Echo, Licensed, Nim, Pair, best_nim_move, variant
from helpers import assert_same_run, quick_train, solve
from judged_envs import SHOWS, Dial, Fork, Fuse, half, perfect

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.judging.findings import still_improving
from tianshou_ext.judging.play.arena import Played, Trace


def names(run):
    return {finding.name for finding in run.verdict.findings}


def idle(env, **settings):
    """A run whose agent stays near 0."""
    return quick_train("ppo", env, **{"lr": 1e-12, "verdict_episodes": 20, "eval_max_steps": 100} | settings)


@pytest.mark.parametrize(("algorithm", "env"), [("ppo", Echo), ("mappo", Pair)])
def test_a_healthy_run_is_better_and_has_no_finding(algorithm, env):
    run = solve(algorithm, env, eval_every=10**5, steps=2560)
    assert (run.verdict.outcome, run.verdict.within_limits) == ("better", True)
    assert names(run) <= {"still_improving"}
    assert json.loads((run.path / "verdict.json").read_text())["difference"]["low"] > 0


def test_the_outcome_is_against_the_baseline_and_a_simple_yardstick_that_wins_is_told(capsys):
    flags = ["--steps", "64", "--lr", "1e-12", "--verdict-episodes", "40", "--out", "a"]
    assert main(["train", "ppo", "judged_envs:Dial", "--baseline", "judged_envs:perfect", *flags]) == 0
    verdict = tx.Run("a").verdict
    assert (verdict.outcome, verdict.against) == ("worse", "baseline")
    assert verdict.difference.low < -2.5 < verdict.difference.high
    assert "Worse than your baseline by 2." in capsys.readouterr().out
    assert "always choosing 0" in verdict.summary
    assert verdict.episodes < 40
    assert "stuck_action" in names(tx.Run("a"))
    assert idle(Dial, baseline=lambda obs: -obs).verdict.outcome == "better"
    assert idle(Dial, baseline=idle(Dial)).verdict.outcome == "level"


def test_it_follows_the_score_and_plays_a_games_baseline_in_the_agents_seat():
    assert idle(Dial, baseline=perfect, score="info/miss:sum").verdict.outcome == "better"
    verdict = idle(Nim, baseline=best_nim_move, verdict_episodes=100).verdict
    assert (verdict.outcome, set(verdict.scores)) == ("worse", {"agent", "baseline", "random"})


def test_it_takes_at_most_a_fifth_of_the_steps_and_changes_nothing():
    steps = []
    env = variant(answer=lambda self, action: steps.append(1) or action)
    silent = quick_train("dqn", env, steps=600, verdict_episodes=0)
    alone, judged = len(steps), quick_train("dqn", env, steps=600)
    assert 60 < len(steps) - 2 * alone <= 120
    assert silent.verdict is None
    assert_same_run(silent, judged)


def test_it_is_off_for_classic_and_without_evaluations_unless_there_is_a_baseline():
    for settings in ({"recipe": "classic"}, {"eval_every": 0}):
        assert quick_train("ppo", Dial, **settings).verdict is None
        assert quick_train("ppo", Dial, baseline=half, **settings).verdict.against == "baseline"


def test_a_baseline_is_tried_before_training_and_a_later_failure_loses_nothing():
    with pytest.raises(ZeroDivisionError, match="The baseline raised that"):
        idle(Dial, baseline=lambda obs: 1 / 0, out="never")
    assert not Path("never").exists()
    calls = itertools.count()
    with pytest.warns(UserWarning, match="verdict failed: .*division"):
        run = idle(Dial, baseline=lambda obs: obs if next(calls) < 20 else 1 / 0)
    assert (run.verdict.outcome, "agent" in run.verdict.scores) == ("unknown", True)
    assert tx.resume(run, 128, baseline=perfect).verdict.outcome == "worse"


def test_a_resume_without_the_baseline_keeps_the_old_verdict():
    run = idle(Dial, baseline=lambda obs: obs)
    with pytest.warns(UserWarning, match="pass baseline= again"):
        verdict = tx.resume(run, 128).verdict
    assert (verdict.outcome, verdict.against, verdict.step, verdict.policy) == ("worse", "baseline", 96, None)
    assert verdict.summary.startswith("This is the verdict of step 96")
    with pytest.raises(tx.UsageError, match="perfekt"):
        idle(Dial, baseline="judged_envs:perfekt", out="never")


def test_a_simulator_with_one_licence_gets_its_verdict():
    assert quick_train("ppo", Licensed, num_envs=1, eval_every=0, verdict_episodes=4).verdict.episodes == 4


@pytest.mark.parametrize("name", ["repeated_episodes", "reward_never_varies", "late_reward"])
def test_a_run_finds(name):
    assert name in names(idle(SHOWS[name]))


def test_cut_episodes():
    assert "cut_episodes" in names(idle(Dial, eval_max_steps=3))
    assert "cut_episodes" not in names(idle(Dial, eval_max_steps=5))


def test_ends_early_unless_the_env_calls_it_a_success():
    class Goal(Fuse):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"success": rest[2]}

    for env, found in [(Fuse, True), (Goal, False)]:
        run = solve("ppo", functools.partial(env, 0), gamma=0.9, verdict_episodes=20)
        assert ("ends_early" in names(run)) == found


def test_a_constant_action_that_never_ends_an_episode_leaves_steps_for_the_others():
    class Restless(Dial):
        def step(self, action):
            obs, reward, *_, info = super().step(action)
            return obs, reward, bool(abs(action[0]) > 0.01), False, info

    assert solve("ppo", Restless, steps=512, eval_every=512, eval_max_steps=1000).verdict.episodes >= 10


def test_sampling_is_better():
    assert "sampling_is_better" in names(idle(Fork, steps=200))


def test_still_improving():
    def found(curve):
        return still_improving({"eval/score": curve, "train/return": curve})

    rng = np.random.default_rng(0)
    assert "rose by 3" in found(np.arange(12.0)).message
    assert not any(found(np.r_[0, 50, 100 + rng.normal(size=18)]) for _ in range(100))


def test_a_sweeps_table_has_the_difference_from_the_baseline(monkeypatch):
    monkeypatch.setattr("tianshou_ext.experiments.sweep.run_locally", lambda trials, _: [t.run() or t for t in trials])
    result = tx.sweep("ppo", Dial, steps=16, lr=1e-12, baseline=perfect, episodes=40, progress=False, out="s")
    assert result.rows[0].difference.low < -2.5 < result.rows[0].difference.high < -2
    assert "less baseline" in str(result)


def test_episodes_that_differ_only_by_the_networks_rounding_are_one_episode():
    def played(action, reward):
        traces = [Trace(i, 7, [np.array([value])]) for i, value in enumerate((0.5, action))]
        return Played([SimpleNamespace(rewards=[value]) for value in (2.0, reward)], traces)

    assert played(0.5 + 1e-7, 2 + 1e-7).repeats
    assert not played(0.5 + 1e-7, 2.1).repeats
    assert not played(0.6, 2.0).repeats
    assert not played(0.5, 2.0).repeats, "the observations differ, and no action explains that"


class Gusts(gym.Env):
    """The best action is the observation, which jumps between -1 and 1."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([1]), {}

    def step(self, action):
        self.t += 1
        return np.float32([(-1) ** self.t]), -abs(action[0] + (-1) ** self.t), False, self.t == 40, {}


@pytest.mark.parametrize(("share", "is_told"), [(0.1, True), (0.0, True), (0.9, False)])
def test_an_action_that_travels_far_more_than_the_baselines_is_told(share, is_told):
    run = solve("ppo", Gusts, steps=1024, gamma=0.5, baseline=lambda obs: share * obs, verdict_episodes=5)
    told = [finding.message for finding in run.verdict.findings if finding.name == "restless_action"]
    assert len(told) == is_told
    assert all(f"your baseline's by {2 * share:g}." in text for text in told)
