"""The user's own encoder, wrappers, metrics, callbacks, logger, weights and episodes in a run."""

import functools
import itertools
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from awkward_envs import (
    BIT,
    Doubled,
    Echo,
    Features,
    Graded,
    Pair,
    variant,
)
from gymnasium import spaces
from helpers import (
    assert_identical,
    assert_same_run,
    mean_return,
    quick_train,
    solve,
)
from onnx_model import OnnxModel
from tianshou.highlevel.config import OffPolicyTrainingConfig, OnPolicyTrainingConfig
from tianshou.highlevel.env import EnvFactoryRegistered, VectorEnvType
from tianshou.highlevel.experiment import ExperimentConfig
from tianshou.utils import LazyLogger
from torch import nn
from toy_envs import UNIT, Aim, Constant, Strict

import tianshou_ext as tx
from tianshou_ext.cli.__init__ import main
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.store.plans import saved_plan
from tianshou_ext.store.policy_file import read_policy


def weights_of(run, **options):
    return tx.load(run, **options).policy.state_dict()


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_with_an_encoder_acting_agrees_everywhere_and_resuming_is_exact(algorithm):
    options = (
        {"encoder": Features, "anneal_lr": False, "eps_steps": 50} if algorithm == "dqn" else {"encoder": Features}
    )
    options |= {"recipe": "classic", "lr": 0.02, "eval_every": 32}
    make, kwargs = Aim, {"box": algorithm == "ppo"}
    whole, cut = (quick_train(algorithm, make, env_kwargs=kwargs, steps=steps, **options) for steps in (128, 64))
    assert_identical(weights_of(whole, encoder=Features), weights_of(tx.resume(cut, 128), encoder=Features))
    with pytest.raises(tx.UsageError, match="trained with the encoder awkward_envs:Features"):
        tx.load(whole)
    agent, rows = tx.load(whole, encoder=Features), np.random.default_rng(0).uniform(-9, 9, (30, 3))
    expected = [agent.act(row) for row in rows]
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(agent.act_batch(rows), expected, atol=1e-5)
    exported = OnnxModel(tx.export(whole, encoder="awkward_envs:Features")[0], 30)
    np.testing.assert_allclose(exported.act(rows, None, None), expected, atol=1e-5)
    assert np.isfinite(mean_return(whole))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_encoder_is_in_training_mode_only_where_its_gradient_is_taken(algorithm):
    calls, made = set(), []

    class Spy(Features):
        def __init__(self, space):
            super().__init__(space)
            made.append((self, self[0].weight.detach().clone()))

        def forward(self, obs):
            calls.add((self.training, torch.is_grad_enabled()))
            return super().forward(obs)

    env = Pair if algorithm in ("maddpg", "mappo") else functools.partial(Aim, algorithm != "dqn")
    quick_train(algorithm, env, encoder=Spy, verdict_episodes=0)
    assert calls == {(True, True), (False, False)}
    assert len(made) == (1 if algorithm == "dqn" else 2)
    assert all(0 < (net[0].weight - first).abs().max() < 0.1 for net, first in made), (
        "trained, and not initialised again"
    )


def test_an_encoder_sees_the_envs_own_structure():
    seen = []

    class RewardStage(nn.Module):
        def __init__(self, space):
            super().__init__()
            seen.append(space)

        def forward(self, obs):
            return obs["obs"][1]["keys"].float()

    inner = spaces.Tuple([UNIT, spaces.Dict(keys=spaces.Box(0, 9, (2,), np.int64))])
    for algorithm in ("dqn", "recurrent-ppo"):
        quick_train(
            algorithm, lambda: Strict(inner, mask="action_mask"), encoder=RewardStage, steps=40, verdict_episodes=0
        )
    assert seen == [spaces.Dict(obs=inner)] * 3
    with pytest.raises(tx.UsageError, match=r"must give \[batch, features\]"):
        quick_train("ppo", Echo, encoder=lambda space: nn.Flatten(0))


def test_wrappers_apply_everywhere_and_are_remembered(capsys):
    run = solve("ppo", Echo, wrappers=[Doubled, (Doubled, {"factors": (2, 5)})], eval_every=9999)
    assert run.metrics()["eval/return"][-1] == mean_return(tx.resume(run)) == 60
    assert run.metrics()["train/return"][-1] > 30
    local = quick_train("ppo", Echo, wrappers=[lambda env: Doubled(env)])
    with pytest.raises(tx.UsageError, match="as wrappers="):
        tx.evaluate(local)
    assert mean_return(local, wrappers=[Doubled]) == 2 * mean_return(local, wrappers=[])
    flags = "train ppo awkward_envs:Echo --steps 8 --out a"
    flags += " --wrappers awkward_envs:Doubled factors=(3,) awkward_envs:Doubled"
    assert main(flags.split()) == 0
    assert mean_return("a") == pytest.approx(6 * mean_return("a", wrappers=[]))


@pytest.mark.parametrize("vector_env", ["inline", "subprocess"])
def test_values_in_info_are_logged_and_can_be_the_score(vector_env):
    run = quick_train("dqn", Graded, score="info/share", vector_env=vector_env)
    metrics, result = run.metrics(), tx.evaluate(run, deterministic=False)
    for scope in ("train", "eval"):
        np.testing.assert_allclose(metrics[f"{scope}/info/share"], metrics[f"{scope}/return"] / 3, atol=1e-6)
    np.testing.assert_array_equal(metrics["eval/score"], metrics["eval/info/share"])
    assert 0 < np.nanmean(metrics["train/info/is_success"]) < 1
    assert (result.info["is_success"] == (result.returns == 3)).all()
    assert tx.plot(run, metric="info/share").exists()
    with pytest.raises(tx.UsageError, match=r"info\['shares'\] is to be logged"):
        quick_train("dqn", Graded, log_info="shares")


def test_a_teams_info_is_the_mean_over_its_agents():
    result = tx.evaluate(quick_train("maddpg", Pair, log_info=["paid"]))
    assert (result.info["paid"] == result.returns).all()


def test_stop_at_ends_a_long_run_and_the_callback_sees_every_row(capsys):
    rows = []
    run = tx.train("ppo", Echo, steps=10**6, stop_at=3, compile=False, callbacks=[lambda at: rows.append(at.metrics)])
    metrics = run.metrics()
    assert [row["step"] for row in rows] == metrics["step"].tolist()
    assert metrics["step"][-1] <= 12_288
    assert rows[-1]["eval/score"] == mean_return(run) == 3
    assert "reached stop_at=3" in run.stop_reason
    assert run.stop_reason in capsys.readouterr().err


@pytest.mark.filterwarnings("error:.*verdict failed")
@pytest.mark.parametrize(
    ("setting", "words", "ends"),
    [({"patience": 2}, "patience=2", (48, 80)), ({"max_seconds": 1e-9}, "max_seconds", (0, 0))],
)
def test_a_run_that_stops_early_is_complete_and_resumes(setting, words, ends):
    run = quick_train(
        "ppo", functools.partial(Constant, UNIT, True), steps=999, collect_steps=16, eval_every=16, **setting
    )
    assert words in run.stop_reason
    assert read_policy(run)["step"] == ends[0]
    assert read_policy(tx.resume(run, env=functools.partial(Constant, UNIT, True)))["step"] == ends[1]


def harder(progress):
    if progress.step == 32:
        progress.envs.set_env_attr("bonus", 10.0)


@pytest.mark.parametrize("vector_env", ["inline", "subprocess"])
def test_a_curriculum_survives_a_callback_that_stops_or_raises(vector_env):
    def failing(progress):
        if progress.step == 96:
            raise KeyError("pruned")

    options = {"steps": 160, "vector_env": vector_env, "eval_every": 32}
    whole = quick_train("ppo", Graded, callbacks=[harder], **options)
    assert (whole.metrics()["train/return"] > 20).tolist() == [False, True, True, True, True]
    cut = quick_train("ppo", Graded, callbacks=[harder, lambda at: at.step == 64 and at.stop()], **options)
    assert "a callback" in cut.stop_reason
    with pytest.raises(KeyError, match="pruned"):
        tx.resume(cut, callbacks=[failing])
    assert read_policy(cut)["step"] == 96
    assert_same_run(whole, tx.resume(cut, callbacks=[]))
    assert cut.stop_reason is None


def test_a_logger_gets_every_row():
    class Memo(LazyLogger):
        def write(self, step_type, step, data):
            written.update({(f"{step_type.split('/')[0]}/{name}", step): value for name, value in data.items()})

    written = {}
    metrics = quick_train("dqn", Echo, logger=Memo()).metrics()
    for name in metrics.keys() - {"step", "seconds"}:
        np.testing.assert_allclose([written.get((name, step), np.nan) for step in metrics["step"]], metrics[name], 1e-6)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_run_started_from_a_solved_one_is_solved_at_once(algorithm):
    def shifted():
        return gym.wrappers.TransformObservation(Echo(), lambda obs: obs + 900, BIT)

    source = solve(algorithm, shifted)
    run = tx.train(algorithm, shifted, start_from=source, lr=1e-9, steps=64, eval_every=8, seed=1, progress=False)
    assert set(run.metrics()["eval/score"]) == {3}
    values = []
    for folder in (source, run):
        kind, config = tx.DQN if algorithm == "dqn" else tx.PPO, saved_plan(folder, shifted).config
        learner, seen = kind.from_spaces(BIT, Echo.action_space, **config.to_dict()), torch.tensor([[-1.0], [1.0]])
        tx.load_checkpoint(folder.path / "checkpoint.npz", learner)
        output = (learner.policy.model if algorithm == "dqn" else learner.critic)(seen).detach().numpy()
        values.append(learner.reward_pipeline.popart.shift + learner.reward_pipeline.popart.scale * output)
    assert values[1] == pytest.approx(values[0], abs=1e-4), "the critic means the same, though its centre may move"
    with pytest.raises(tx.UsageError, match="another observation space"):
        tx.train(algorithm, Aim, start_from=source)
    with pytest.raises(tx.UsageError, match="start_from has hidden_sizes=16"):
        tx.train(algorithm, shifted, start_from=source, hidden_sizes=[4])


def episodes(count=40, **changes):
    """Of random play in `Echo`, whose observations are moved far from 0."""
    rng = np.random.default_rng(0)
    for bits, actions in zip(rng.integers(2, size=(count, 4, 1)), rng.integers(2, size=(count, 3)), strict=True):
        ends = {"terminations": [0, 0, 1], "truncations": [False] * 3}
        yield {"observations": 900.0 + bits, "actions": actions, "rewards": actions == bits[:3, 0], **ends} | changes


FAR = variant(show=lambda self: np.float32([900 + self.bit]))


@pytest.mark.parametrize("algorithm", ["dqn", "rnn-sac"])
def test_demonstrations_teach_with_almost_no_env_steps(algorithm):
    run = solve(algorithm, FAR, demonstrations=episodes(), steps=4, collect_steps=1, updates_per_step=30)
    assert mean_return(run, FAR) == 3
    assert tx.resume(run, steps=5, env=FAR).metrics()["step"][-1] == 5


def test_demonstrations_from_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    from minari import create_dataset_from_buffers
    from minari.data_collector import EpisodeBuffer

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        buffers = [EpisodeBuffer(**episode) for episode in episodes()]
        create_dataset_from_buffers("far/random-v0", buffers, observation_space=BIT, action_space=Echo.action_space)
    run = solve("dqn", FAR, demonstrations="far/random-v0", steps=4, collect_steps=1, updates_per_step=30)
    assert mean_return(run, FAR) == 3


def test_demonstrations_for_a_team():
    def episode(bit, action):
        own = {"observations": [[bit], [0]], "actions": [action], "rewards": [float(action == bit)]}
        return {name: dict.fromkeys(["agent_0", "agent_1"], value) for name, value in own.items()} | ends

    ends = {"terminations": [True], "truncations": [False]}
    given = [episode(*pair) for pair in itertools.product((0, 1), repeat=2)]
    assert mean_return(solve("maddpg", Pair, demonstrations=given, steps=4, collect_steps=1, updates_per_step=40)) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"observations": np.zeros((3, 1))}, "observations has 3 entries"),
        ({"observations": np.zeros((4, 2))}, "observations has shape"),
        ({"observations": np.full((4, 1), np.nan)}, "observations of step 0 is nan"),
        ({"actions": [0, 2, 1]}, "actions holds 2"),
        ({"actions": [0, 0.5, 1]}, "actions .*holds 0.5"),
        ({"rewards": [0, np.inf, 0]}, "rewards of step 1 is inf"),
        ({"terminations": [1, 0, 1]}, "terminations must be false"),
        ({"truncations": None}, "truncations is missing"),
    ],
)
def test_a_malformed_demonstration_is_refused(change, words):
    with pytest.raises(tx.UsageError, match=f"In episode 2 of demonstrations, {words}"):
        quick_train("dqn", FAR, demonstrations=[*episodes(2), *episodes(1, **change)], out="a")
    assert not Path("a").exists()


def test_a_batch_keeps_a_memory_per_row():
    run = quick_train("rnn-sac", "Pendulum-v1", lr=0.02)
    batched, alone, rng = tx.load(run), [tx.load(run) for _ in range(3)], np.random.default_rng(0)
    for step in range(6):
        if step == 3:
            batched.reset(rows=[False, True, False])
            alone[1].reset()
        obs, rewards = rng.uniform(-1, 1, (3, 3)), rng.normal(size=3)
        expected = [agent.act(*own) for agent, *own in zip(alone, obs, rewards, strict=True)]
        np.testing.assert_allclose(batched.act_batch(obs, rewards), expected, atol=1e-5)
    with pytest.raises(tx.UsageError, match="remembers 3 episodes"):
        batched.act_batch(obs[:2], rewards[:2])


def test_a_batch_may_come_from_a_vector_env():
    make = functools.partial(Strict, spaces.Dict(x=UNIT), mask="info")
    envs, agent = gym.vector.SyncVectorEnv([make] * 9), tx.load(quick_train("ppo", make))
    obs, info = envs.reset(seed=0)
    assert info["action_mask"][np.arange(9), agent.act_batch(obs, info=info)].all()


def test_evaluation_can_sample():
    make = variant(show=lambda self: [0], answer=lambda self, action: self.bit + action)
    run = quick_train("ppo", make, steps=8)
    assert mean_return(run, make) in (0, 3)
    assert 0.5 < mean_return(run, make, deterministic=False) < 2.5


def test_the_seams_reach_a_sweeps_workers():
    options = {"encoder": lambda space: Features(space), "wrappers": [lambda env: Doubled(env)], "score": "info/share"}
    result = tx.sweep("ppo", Graded, seeds=[0], episodes=5, callbacks=[lambda at: at.stop()], progress=False, **options)
    assert not result.failures
    assert 0 <= result.rows[0].scores[0] <= 1
    assert "a callback" in tx.Run(result.path / "default/seed-0").stop_reason


@pytest.mark.parametrize(("algorithm", "config"), [("ppo", OnPolicyTrainingConfig), ("dqn", OffPolicyTrainingConfig)])
def test_tianshous_experiment_runs_our_algorithms(algorithm, config):
    envs = EnvFactoryRegistered(task="CartPole-v1", venv_type=VectorEnvType.DUMMY)
    sizes = {"num_training_envs": 2, "num_test_envs": 1, "collection_step_num_env_steps": 16, "batch_size": 8}
    training = config(max_epochs=1, epoch_num_steps=32, buffer_size=64, **sizes)
    builder = tx.ExperimentBuilder(algorithm, envs, ExperimentConfig(watch=False), training, gamma=0.5, recipe="auto")
    learner = builder.build().run().world.algorithm
    assert learner.settings.gamma == 0.5
    assert learner.progress["updates"] > 0


def test_a_change_in_mid_episode_is_replayed_where_it_was_made():
    def weaken(progress):
        progress.envs.set_env_attr("max_torque", 2 - progress.step / 100)

    options = {"steps": 128, "eval_every": 32}
    whole = quick_train("ppo", "Pendulum-v1", callbacks=[weaken], **options)
    cut = quick_train("ppo", "Pendulum-v1", callbacks=[weaken, lambda at: at.step == 96 and at.stop()], **options)
    assert_same_run(whole, tx.resume(cut, callbacks=[weaken]))


def test_success_that_is_reported_only_when_it_happens():
    make = variant(tell=lambda self: {"is_success": True} if self.right == 3 else {})
    rates = [quick_train("dqn", env, log_every=96, eval_every=96).metrics() for env in (make, Graded)]
    for name in ("train/info/is_success", "eval/info/is_success"):
        assert rates[0][name] == rates[1][name] < 1


def test_patience_waits_for_the_warm_up():
    assert (
        quick_train("dqn", Echo, warmup_steps=96, steps=104, eval_every=2, log_every=2, patience=3).stop_reason is None
    )


def test_an_episode_that_evaluation_cuts_is_not_the_envs_fault():
    make = variant(tell=lambda self: {} if self.left else {"done": 1})
    run = quick_train("ppo", make, log_info=["done"], eval_max_steps=2)
    assert np.isnan(tx.evaluate(run, episodes=2, env=make).info["done"]).all()
    with pytest.raises(tx.UsageError, match="cut at eval_max_steps"):
        quick_train("ppo", make, score="info/done", eval_max_steps=2)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"wrappers": [(Doubled, {"factor": 2})]}, "Doubled cannot be applied"),
        ({"wrappers": [lambda env: None]}, "returned NoneType"),
        ({"encoder": lambda: None}, "called with the observation space"),
        ({"encoder": nn.Linear(1, 1)}, "function or a class"),
        ({"logger": "os:getcwd"}, "must be a Tianshou logger"),
        ({"callbacks": ["os:getcdw"]}, "Did you mean 'getcwd'"),
    ],
)
def test_code_that_does_not_fit_is_refused(settings, words):
    with pytest.raises(tx.UsageError, match=words):
        quick_train("ppo", Echo, **settings)
