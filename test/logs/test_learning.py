"""Runs from logs alone: they gain where the logs show how, and claim no more than that."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from logged_plant import BEST, ROLES, Plant, half_open, history, varied_logs

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.logs.learnt import learnt_from
from tianshou_ext.logs.simulator import LearntSimulator
from tianshou_ext.store.config_file import read_config

pytestmark = pytest.mark.filterwarnings("ignore:.*too few updates")
QUICK = {"progress": False, "compile": False, "num_envs": 32}
ROW = {"shift": "day", "heat": 1.0, "clock": 3}


@pytest.fixture(autouse=True, scope="module")
def _short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tianshou_ext.logs.behaviour._STEPS", 400)
        patch.setattr("tianshou_ext.logs.dynamics._STEPS", 400)
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, _short_fits):
    return tx.train("ppo", varied_logs(), steps=20_000, out=tmp_path_factory.mktemp("logs") / "run", **QUICK)


def test_it_finds_the_best_actions_and_its_estimate_holds_the_true_gain(trained):
    agent = tx.load(trained)
    assert {shift: agent.act(ROW | {"shift": shift})["valve"] for shift in BEST} == pytest.approx(BEST, abs=0.05)
    verdict = trained.verdict
    true_gain = tx.evaluate(trained, env=Plant).mean - varied_logs().mean_return()
    assert (verdict.outcome, verdict.against) == ("unknown", "logs")
    assert 0.5 < verdict.estimate.low < true_gain + 0.1
    assert verdict.estimate.mean == pytest.approx(true_gain, abs=0.4)


def test_the_simulator_keeps_clocks_categories_and_noise():
    env = learnt_from(varied_logs())
    assert not set(env.training.episode) & set(env.held_out.episode)
    simulator = env.with_copies(2000)()
    before = simulator.reset(seed=0)[0]
    obs, _, terminated, _, info = simulator.step({"valve": torch.full((2000,), 0.5)})
    noise = obs["heat"] - 0.5 * before["heat"] - 0.5
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.05), abs=0.015)
    assert (obs["shift"].float().mean(), info["flow"].mean()) == pytest.approx((0.5, 0.5), abs=0.08)
    assert (obs["clock"] == 1).all() and not terminated.any()


def test_the_simulator_ends_episodes_where_the_logs_do():
    frame = history(0.15, 200)
    frame = frame[(frame["valve"] > 0.7).groupby(frame["batch"]).transform(lambda own: own.cumsum() - own) == 0]
    simulator = learnt_from(tx.read_logs(frame, **ROLES)).with_copies(200)()
    ended = simulator.step({"valve": torch.tensor([0.5, 0.8]).repeat_interleave(100)})[2].float()
    assert (ended[:100].mean(), ended[100:].mean()) == pytest.approx((0, 1), abs=0.1)


def test_it_goes_no_further_than_the_logs_show(monkeypatch):
    """More valve always seems to pay. The logs have one shift near 0.2, and the other near 0.8."""
    frame = history(0.03, rule=lambda obs: 0.2 if obs["shift"] == "day" else 0.8).assign(
        profit=lambda own: own["valve"]
    )
    logs = tx.read_logs(frame, **ROLES)

    def valve():
        return tx.load(tx.train("ppo", logs, steps=20_000, **QUICK).path / "final.npz").act(ROW)["valve"]

    assert 0.18 < valve() < 0.32
    monkeypatch.setattr(LearntSimulator, "penalty", property(lambda _: 0.0, lambda *_: None), raising=False)
    assert valve() > 0.4


def test_logs_whose_actions_never_vary_give_the_copy_and_no_estimate():
    logs = tx.read_logs(history(0, rule=lambda obs: 0.9 - 0.4 * obs["heat"][0]), **ROLES, costs=["flow"])
    run = tx.train("auto", logs, max_seconds=100, limits={"flow": 9}, **QUICK)
    verdict = run.verdict
    assert (verdict.outcome, verdict.estimate, verdict.within_limits, verdict.step) == ("unknown", None, None, 0)
    assert "random changes" in verdict.findings[0].message
    assert tx.load(run).act(ROW)["valve"] == pytest.approx(0.5, abs=0.02)


def test_a_copy_that_nothing_will_correct_keeps_a_timers_jumps():
    def timer(obs):
        return (0.9 - 0.2 * obs["heat"][0]) * (obs["clock"] in (2, 4, 5, 7))

    frame = history(0, episodes=30, rule=timer)
    agent = tx.load(tx.train("ppo", tx.read_logs(frame, **ROLES), **QUICK))
    assert max(abs(agent.act(row)["valve"] - row["valve"]) for _, row in frame.iterrows()) < 0.1


def test_where_actions_change_nothing_the_copy_is_delivered():
    frame = history(0.15).assign(profit=np.random.default_rng(1).normal(size=1000))
    verdict = tx.train("ppo", tx.read_logs(frame, **ROLES), steps=5000, **QUICK).verdict
    assert verdict.policy == "copy.npz"
    assert verdict.estimate.low < 0


def test_a_limit_is_kept_or_said_to_be_unclear():
    run = tx.train("ppo", varied_logs(), steps=30_000, limits={"flow": 4.2}, **QUICK)
    true_cost = tx.evaluate(run, env=Plant).info["flow:sum"].mean()
    assert true_cost < 4.2 * 1.1
    assert run.verdict.within_limits is not False
    assert run.verdict.costs["agent"]["flow"].mean == pytest.approx(true_cost, abs=0.3)


def test_the_estimate_is_over_the_baseline_if_the_logs_cover_that():
    run = tx.train("ppo", varied_logs(), steps=64, baseline=half_open, **QUICK)
    assert (run.verdict.against, run.verdict.estimate.mean) == ("baseline", pytest.approx(0, abs=0.4))
    run = tx.train("ppo", varied_logs(), steps=64, baseline=lambda row: {"valve": 0.02}, **QUICK)
    assert run.verdict.estimate is None
    assert "your baseline's actions" in run.verdict.summary


def test_a_real_env_gives_a_verdict_and_can_go_on_from_the_run(trained):
    run = tx.train("ppo", varied_logs(), steps=10_000, eval_env=Plant, baseline=half_open, verdict_episodes=20, **QUICK)
    assert (run.verdict.outcome, run.verdict.estimate) == ("better", None)
    assert tx.compare({"agent": trained, "rule": half_open}, env=Plant, episodes=10).difference("agent", "rule").low > 1
    further = tx.train("ppo", Plant, start_from=trained, steps=64, lr=1e-9, progress=False)
    assert tx.load(further).act(ROW) == pytest.approx(tx.load(trained).act(ROW), abs=0.05)
    for call in (lambda: tx.evaluate(trained), lambda: tx.compare({"agent": trained})):
        with pytest.raises(tx.UsageError, match="give a real env"):
            call()


def test_the_folder_alone_resumes_and_repeats_the_run():
    first = tx.train("ppo", varied_logs(), steps=640, out="first", **QUICK)
    again = tx.train(config="first/config.toml", out="again")
    assert again.verdict.estimate == first.verdict.estimate
    shutil.move("first", "moved")
    assert main(["resume", "moved", "--steps", "1280", "--no-progress"]) == 0
    assert tx.Run("moved").verdict.step == 1280
    with pytest.raises(tx.UsageError, match="its own logs"):
        tx.resume("moved", env=Plant)


@pytest.mark.parametrize(
    "algorithm", ["ppo", "recurrent-ppo", "dqn", "redq", pytest.param("rnn-sac", marks=pytest.mark.slow)]
)
def test_every_algorithm_acts_and_exports_by_column(algorithm):
    frame = history(0.15, 30)
    actions = {"valve": (4 * frame["valve"]).round() * 25, "fan": np.where(frame["flow"] > 0.5, "on", "off")}
    columns = {"redq": ["flow"], "rnn-sac": ["flow"], "dqn": ["valve", "fan"]}.get(algorithm, ["valve", "fan", "flow"])
    logs = tx.read_logs(frame.assign(**actions), **ROLES | {"actions": columns})
    small = {"warmup_steps": 64, "updates_per_step": 0.02} if "ppo" not in algorithm else {}
    run = tx.train(algorithm, logs, steps=320, **QUICK, **small)
    action = tx.load(run).act(ROW | {"other": 1})
    assert list(action) == columns
    assert action.get("valve", 0) in (0, 25, 50, 75, 100) and action.get("fan", "on") in ("on", "off")
    assert tx.load(run).act_batch(pd.DataFrame([ROW, ROW]))[1] == pytest.approx(action, abs=1e-5)
    model = onnxruntime.InferenceSession(tx.export(run)[0])
    labels = json.loads(model.get_modelmeta().custom_metadata_map["tianshou_ext"])["labels"]
    feed = {"obs.shift": [labels["obs.shift"].index("day")], "obs.heat": [1.0], "obs.clock": [3.0], "reward": [0.0]}
    feed = {own.name: feed.get(own.name) or np.zeros((1, own.shape[1]), np.float32) for own in model.get_inputs()}
    for name, (value,) in zip(columns, model.run([f"action.{name}" for name in columns], feed), strict=True):
        assert (labels["action.fan"][value] if name == "fan" else pytest.approx(value, abs=1e-5)) == action[name]
    with pytest.raises(tx.UsageError, match="'dusk', which is none of"):
        tx.load(run).act(ROW | {"shift": "dusk"})
    with pytest.raises(tx.UsageError, match="'heat' is missing"):
        tx.load(run).act({"shift": "day"})


def test_the_command_takes_a_file_and_the_report_keeps_its_text_as_text(capsys):
    history(0.15, 30).replace("day", "<b>$day$").rename(columns={"heat": "<i>heat"}).to_csv("plant.csv", sep=";")
    columns = "--observations shift <i>heat --actions valve --reward profit --episode batch --spaces valve=0:1"
    assert main(f"train auto plant.csv {columns} --steps 640 --eps-clip 0.2 --num-envs 16 --out run".split()) == 0
    said = capsys.readouterr()
    assert "300 rows in 30 episodes" in said.err and "Only the real thing" in said.out
    page = tx.report("run").read_text()
    assert "How well the simulator predicts" in page and "departs from the logs" in page
    assert 'class="verdict unknown"' in page and "&lt;i&gt;heat" in page and "<b>" not in page and "<i>" not in page
    assert main(["train", "auto", "plant.csv"]) == 2
    assert "--observations" in capsys.readouterr().err


@pytest.mark.slow
def test_a_race_and_a_sweep_run_in_the_simulator():
    run = tx.train("auto", varied_logs(), steps=1280, candidates=2, eps_clip=0.2, **QUICK)
    assert (run.path / "race.json").exists() and run.verdict.estimate is not None
    assert read_config(run.path / "config.toml")["env"].startswith("logs ")
    assert not tx.sweep("ppo", varied_logs(), seeds=[0], steps=320, episodes=2, workers=1, **QUICK).failures


def test_logs_are_demonstrations_beside_a_real_env():
    frame = history(0, 30, rule=lambda obs: BEST[obs["shift"]])
    run = tx.train("ppo", Plant, demonstrations=tx.read_logs(frame, **ROLES), steps=0, progress=False)
    assert tx.evaluate(run, episodes=5).mean > -0.2
    cart = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 4)), columns=list("abcd")).assign(r=1)
    logs = tx.read_logs(cart.assign(push=cart["c"] > 0), observations=list("abcd"), actions=["push"], reward="r")
    agent = tx.load(tx.train("dqn", "CartPole-v1", demonstrations=logs, steps=0, progress=False))
    assert [agent.act([0, 0, lean, 0]) for lean in (-0.4, 0.4)] == [0, 1]
    with pytest.raises(tx.UsageError, match="has 3 values, and the logs have 4"):
        tx.train("ppo", "Pendulum-v1", demonstrations=logs, steps=0)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("mappo", {}, "for a team"),
        ("ppo", {"start_from": half_open}, "Give your rule as baseline"),
        ("ppo", {"limits": {"heat": 1}}, "among the costs"),
        ("ppo", {"env_kwargs": {"size": 1}}, "no env to take them"),
        ("ppo", {}, "takes 20 episodes, and these have 5"),
    ],
)
def test_what_is_refused_before_any_fit(algorithm, settings, message):
    with pytest.raises(tx.UsageError, match=message):
        tx.train(algorithm, tx.read_logs(history(0.1, 5), **ROLES), **settings)
    assert not Path("runs").exists()
