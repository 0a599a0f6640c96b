"""Features work together, or are refused at the start. `make pairs` runs every case, and the suite a seeded slice."""

import functools
import os
import warnings
from pathlib import Path

import numpy as np
import pairs
import pytest
from freeze import flat
from helpers import MEMORY, assert_same_run, quick_settings, solve
from onnx_model import OnnxModel
from pairs import name_of

import tianshou_ext as tx

CASES = pairs.cases() if os.environ.get("ALL_PAIRS") else pairs.inline_cases(3)


def test_every_pair_that_is_not_refused_has_a_case():
    covered, features = set().union(*map(pairs.pairs_in, pairs.cases())), pairs.FEATURES
    every = [{a: x, b: y} for a in features for b in features if a < b for x in features[a] for y in features[b]]
    assert [pair for pair in every if pairs.allowed(pair) and not pairs.pairs_in(pair) <= covered] == []


@pytest.mark.parametrize(("pair", "words"), pairs.REFUSED, ids=lambda x: name_of(x) if isinstance(x, dict) else "")
def test_a_refusal_names_both_features(pair, words):
    usual = {name: values[0] for name, values in pairs.FEATURES.items()} | {"algorithm": "ppo"}
    usual |= {"algorithm": "dqn", "observations": "goals"} if "hindsight" in pair else {}
    case = usual | ({"actions": "box"} if pair.get("algorithm") == "redq" else {}) | pair
    with pytest.raises(tx.UsageError, match=words):
        tx.train(case["algorithm"], functools.partial(pairs.make, case), out="run", **pairs.settings_of(case))
    assert not Path("run").exists()


class PowerCut(Exception):
    pass


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_trains_resumes_evaluates_and_exports(case, monkeypatch):
    algorithm, env = case["algorithm"], functools.partial(pairs.make, case)
    settings = quick_settings(algorithm) | pairs.settings_of(case)
    again = {"env": env} | {key: settings[key] for key in ("encoder", "opponents") if key in settings}
    if case["start_from"] == "run":
        settings["start_from"] = tx.train(algorithm, env, **settings | {"steps": 48, "vector_env": "inline", "seed": 1})
    warnings.filterwarnings("error", ".*(verdict failed|hindsight is off)")
    if case["sweep"]:
        monkeypatch.setattr(
            "tianshou_ext.experiments.sweep.run_locally", lambda trials, _: [t.run() or t for t in trials]
        )
        result = tx.sweep(algorithm, env, seeds=[0], episodes=2, out="sweep", **settings)
        assert not result.failures
        whole = tx.Run("sweep/default/seed-0")
    else:
        whole = tx.train(algorithm, env, **settings)
    assert (whole.verdict.against == "baseline") == (case["baseline"] or case["start_from"] == "rule")

    def cut(progress):
        if progress.step >= 0.6 * settings["steps"]:
            raise PowerCut

    with pytest.raises(PowerCut):
        tx.train(algorithm, env, out="cut", callbacks=[cut], **settings)
    baseline = settings.get("baseline", settings["start_from"] if case["start_from"] == "rule" else None)
    resumed = tx.resume("cut", callbacks=[], baseline=baseline, **again)
    if case["vector"] in pairs.VECTORS:  # Its episodes start anew.
        assert resumed.metrics()["step"][-1] >= settings["steps"]
    else:
        assert_same_run(whole, resumed)
    assert np.isfinite(tx.evaluate(whole, episodes=2, **again).mean)

    agent, task = tx.load(whole, encoder=again.get("encoder")), pairs.Task(case)
    model = OnnxModel(tx.export(whole, encoder=again.get("encoder"))[0], 1)
    (obs, info), reward = task.reset(seed=0), 0.0
    for _ in range(3):
        action = agent.act_for("p_0", obs, reward, info)
        mask = {"action_mask": np.int8(flat(info["action_mask"]))} if case["masks"] else {}
        assert flat_outputs(model.act([obs], [reward], [mask])) == pytest.approx(flat(action), abs=1e-4)
        obs, reward, _, _, info = task.step(action)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_learns_a_task_of_one_step(case):
    """Some need the larger budget, since their rule or demonstrations are wrong half the time."""
    steps = (2048 if "ppo" in case["algorithm"] else 640) * (3 if case["late_pay"] else 1)
    assert any(share_of_mistakes(case, budget) <= 0.1 for budget in (steps, 3 * steps)), "chance makes half"


def share_of_mistakes(case, steps):
    algorithm, env = case["algorithm"], functools.partial(pairs.make, case, pairs.Cue)
    settings = pairs.settings_of(case, pairs.Cue) | {"lr": 3e-3, "verdict_episodes": 0}
    settings |= {} if "ppo" in algorithm else {"updates_per_step": 0.5, "collect_steps": 8}
    settings |= {"gamma": 0.95} if case["late_pay"] else {}
    settings |= {"param_noise_scale": 0.1} if case["param_noise"] else {}  # It grows by only 1% in 10 updates.
    settings |= MEMORY if algorithm in ("rnn-sac", "recurrent-ppo") else {}
    settings |= {"steps": steps, "eval_every": steps // 2, "eval_episodes": 2}
    if case["start_from"] == "run":
        settings["start_from"] = solve(algorithm, env, **settings | {"steps": 48, "vector_env": "inline", "seed": 1})
    agent, task = tx.load(solve(algorithm, env, **settings), encoder=settings.get("encoder")), pairs.Cue(case)
    mistakes = []
    for seed in range(40):
        agent.reset()
        (obs, info), over = task.reset(seed=seed), False
        while not over:
            obs, _, _, over, info = task.step(agent.act_for("p_0", obs, 0.0, info))
            mistakes.append(task.was_high != task.cue)
    return np.mean(mistakes)


def flat_outputs(outputs):
    return np.hstack([np.ravel(part) for part in (outputs if isinstance(outputs, list) else [outputs])]).tolist()


@pytest.mark.parametrize("case", CASES[:: 1 if len(CASES) > 3 else 3], ids=name_of)
def test_a_run_that_is_fitted_into_a_time_is_repeated_by_its_config(case, monkeypatch):
    for name in ("_LEAST_GRACE", "_ROUND_SHARE"):  # No config repeats an evaluation that the clock cut short.
        monkeypatch.setattr(f"tianshou_ext.training.periodic.jobs.{name}", np.inf)
    env, settings = functools.partial(pairs.make, case), quick_settings(case["algorithm"]) | pairs.settings_of(case)
    # Among opponents, the form of the demonstrations says whether a team's algorithm is meant.
    algorithm = case["algorithm"] if case["players"] == "opponents" and case["demonstrations"] else "auto"
    run = tx.train(algorithm, env, max_seconds=3, **settings | {"steps": "auto"})
    own = {key: settings[key] for key in ("encoder", "demonstrations", "start_from", "baseline") if key in settings}
    assert_same_run(run, tx.train(env=env, config=run.path / "config.toml", **own))
