"""Batched simulators are read right in every form, and one instance serves a whole run."""

import functools

import numpy as np
import pytest
import torch
from batched_envs import (
    FORMS,
    Cues,
    LikeGymnax,
    LikeIsaacLab,
    LikeManiSkill,
    LikeMjlab,
    LikeRslRl,
    NeverResets,
    NextStep,
    navigation,
)
from foreign_device import ForeignDevice
from gymnasium import spaces
from helpers import assert_identical, quick_settings, weights
from onnx_model import OnnxModel
from tianshou.utils.torch_utils import policy_within_training_step

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows
from tianshou_ext.store.config_file import read_config
from tianshou_ext.tree import from_batch


def quick_train(algorithm, env, **settings):
    usual = {name: value for name, value in quick_settings(algorithm).items() if name != "num_envs"}
    return tx.train(algorithm, env, **usual | settings)


def collected(make, steps=72):
    envs = tx.make_env(make)
    algorithm = tx.PPO.from_spaces(envs.single_observation_space, envs.single_action_space)
    collector = tx.FastCollector(algorithm, make(), tx.FastReplayBuffer(600, 6), seed=0)
    stats = collector.collect(n_step=steps, random=True)
    return collector.buffer[Rows(collector.buffer).everything()], stats


def first_group(obs):
    return obs if isinstance(obs, np.ndarray) else next(iter(obs.values()))


def follow_cue(obs):
    return obs[:, :1].clone()


@pytest.mark.parametrize("make", FORMS)
def test_every_form_gives_the_true_transitions(make):
    rows, stats = collected(make)
    obs, after = first_group(rows.obs), first_group(rows.obs_next)
    length = 2 + obs[:, 1] % 3
    np.testing.assert_array_equal(rows.rew, (rows.act[:, 0] * obs[:, 0] > 0) + 0.25)
    np.testing.assert_array_equal(rows.done, obs[:, 2] == length - 1)
    np.testing.assert_array_equal(rows.truncated, rows.done & (length == 4))
    np.testing.assert_array_equal(rows.terminated, rows.done & (length < 4))
    gives_last = make in (LikeIsaacLab, LikeManiSkill, LikeGymnax, NextStep)
    np.testing.assert_array_equal(after[:, 2], obs[:, 2] + (gives_last | ~rows.done))
    assert set(stats.lens) == {2, 3, 4}


def test_spaces_are_the_stated_ones_or_what_the_arrays_show():
    isaac, mjlab, rsl = (tx.make_env(make) for make in (LikeIsaacLab, LikeMjlab, LikeRslRl))
    assert isaac.single_observation_space["policy"] == spaces.Box(-9999, 9999, (3,))
    assert isaac.single_observation_space["critic"] == mjlab.single_observation_space["critic"]
    assert mjlab.single_action_space == rsl.single_action_space == spaces.Box(-np.inf, np.inf, (1,))
    assert tx.make_env(LikeManiSkill).single_action_space == spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize("make", [functools.partial(NextStep, declared=False), NeverResets])
def test_a_reset_mode_that_cannot_be_told_is_refused(make):
    with pytest.raises(tx.UsageError, match="autoreset_mode"):
        quick_train("ppo", make)


def test_what_is_missing_is_named():
    with pytest.raises(tx.UsageError, match="single_action_space or num_actions"):
        tx.make_env(type("Mute", (Cues,), {"single_action_space": None}))
    with pytest.raises(tx.UsageError, match="a row for each of its 6 copies"):
        tx.make_env(type("Flat", (Cues,), {"shown": lambda self, obs: obs[0]}))
    with pytest.raises(tx.UsageError, match=r"needs reset\(\)"):
        quick_train("ppo", type("Endless", (LikeRslRl,), {"episode_length_buf": None}))
    with pytest.raises(tx.UsageError, match="a function that makes the env"):
        tx.train("ppo", Cues())


@pytest.mark.parametrize("make", FORMS)
def test_one_instance_serves_training_evaluations_and_the_verdict(make):
    made = []
    run = tx.train(
        "ppo",
        lambda: made.append(make(48)) or made[-1],
        steps=6000,
        eval_every=1500,
        log_info=["push", "push:sum"],
        verdict_episodes=48,
        progress=False,
    )
    assert len(made) == 1
    assert getattr(made[0], "closed", True)
    assert run.verdict.outcome == "better"
    assert run.verdict.scores["agent"] == 3 * 1.25  # Counting any later episode would favour the short ones.
    assert run.metrics()["eval/info/push"][-1] > 0.1


@pytest.mark.parametrize("call", [tx.check, lambda make: tx.compare({"random": "random"}, env=make, episodes=4)])
def test_a_tool_makes_one_instance_too(call):
    before = Cues.made
    call(Cues)
    assert Cues.made == before + 1


def test_an_evaluation_cuts_no_episode_into_another():
    def look(progress):
        tx.compare({"random": "random"}, env=Cues, episodes=2)

    run = quick_train("redq", Cues, steps=240, eval_every=6, callbacks=[look], log_every=18)
    assert read_config(run.path / "config.toml")["eval_every"] == 2 * 4 * 6
    algorithm = tx.REDQ.from_spaces(spaces.Box(-np.inf, np.inf, (3,)), Cues.single_action_space)
    buffer = tx.FastReplayBuffer(600, 6)
    envs = tx.make_env(Cues)
    collector = tx.FastCollector(algorithm, envs, buffer, seed=0)
    for _ in range(5):
        collector.collect(n_step=18, random=True)
        type(envs)(envs.simulator, 2, owns=False).reset(seed=1)
    index, same_episode = Rows(buffer).ordered()
    clocks = buffer.obs[index, 2]
    np.testing.assert_array_equal(np.roll(clocks, -1), np.where(same_episode, clocks + 1, 0))


def test_a_seed_decides_the_run():
    first, second = (quick_train("ppo", LikeIsaacLab, verdict_episodes=5) for _ in range(2))
    assert_identical(weights(tx.load(first).policy), weights(tx.load(second).policy))
    assert first.verdict.scores == second.verdict.scores


class Alternating:
    """It keeps a state for each copy, and is right on every other step of an episode."""

    steps = torch.zeros(48, 1)

    def reset(self, copies):
        self.steps = self.steps.index_fill(0, copies, 0)

    def __call__(self, obs):
        self.steps = self.steps + 1
        return obs[:, :1] * (self.steps % 2 * 2 - 1)


@pytest.mark.parametrize(
    ("rule", "score"), [(follow_cue, 3.75), (lambda obs: [obs[0]], 3.75), (Alternating, 0.75 + 5 / 3)]
)
def test_a_rule_may_take_one_copy_or_the_whole_batch(rule, score):
    table = tx.compare({"rule": rule}, env=functools.partial(Cues, 48), episodes=48)
    assert table["rule"].mean == pytest.approx(score)


def test_a_rule_that_fits_neither_form_is_told_of_both():
    with pytest.raises(tx.UsageError, match="for each copy") as caught:
        tx.compare({"rule": lambda obs: torch.zeros(2, 2)}, env=Cues, episodes=2)
    assert "one copy too" in str(caught.value.__notes__)


@pytest.mark.parametrize("algorithm", ["ppo", "redq"])
def test_a_run_copies_a_batched_rule_whose_actions_have_no_bounds(algorithm):
    run = tx.train(
        algorithm,
        functools.partial(LikeIsaacLab, 48),
        start_from=lambda obs: 40 * obs["policy"][:, :1],
        steps=960,
        copy_steps=960,
        verdict_episodes=0,
        progress=False,
    )
    actions = tx.load(run).act_batch({"policy": torch.tensor([[-1.0, 3, 0], [1, 7, 1]])})
    np.testing.assert_allclose(actions, [[-40], [40]], rtol=0.2)


def test_limits_bind_a_batched_env():
    make = functools.partial(LikeManiSkill, 48)
    run = tx.train("ppo", make, limits={"push": 0.6}, steps=20_000, verdict_episodes=48, progress=False)
    assert run.verdict.within_limits
    assert run.verdict.scores["agent"] > 3


@pytest.mark.parametrize("algorithm", ["ppo", "recurrent-ppo", "redq", "rnn-sac"])
def test_the_agent_and_its_model_take_only_the_actors_groups(algorithm):
    run = quick_train(algorithm, LikeRslRl, recipe="auto")
    assert list(read_config(run.path / "config.toml")["critic_only"]) == ["privileged_state"]
    obs = {"state": torch.tensor([[1.0, 0, 0], [-1, 1, 1]])}
    actions = tx.load(run).act_batch(obs)
    assert isinstance(actions, torch.Tensor)
    assert torch.equal(actions, tx.load(run).act_batch(obs | {"privileged_state": torch.full((2, 2), torch.nan)}))
    np.testing.assert_allclose(tx.load(run).act({"state": obs["state"][0].numpy()}), actions[0], atol=1e-5)
    model = OnnxModel(tx.export(run)[0], 2)
    np.testing.assert_allclose(
        model.act([{"state": row} for row in obs["state"].numpy()], [0, 0], None), actions, atol=1e-5
    )


def test_the_report_and_a_resume_work():
    run = quick_train("ppo", "batched_envs:LikeMjlab", recipe="auto", verdict_episodes=5)
    assert "random play" in tx.report(run, episodes=4).read_text()
    assert tx.resume(run, steps=192).verdict.step >= 192


@pytest.mark.parametrize("options", [{}, {"dict_spaces": True, "terminated_truncated": True}])
def test_a_vmas_team_gets_its_own_rewards_and_new_episodes(options):
    envs, twin = tx.make_env(navigation, **options), navigation()
    envs.reset(seed=3)
    twin.reset(seed=3)
    push = np.full((4, 2), 0.5, np.float32)
    for step in range(1, 8):
        _, reward, terminated, truncated, info = envs.step({"agent_0": push, "agent_1": -push})
        assert (terminated.any(), truncated.all()) == (False, step == 6)
        if step <= 6:
            seen, own = twin.step([torch.tensor(push), torch.tensor(-push)])[:2]
            np.testing.assert_allclose(info["agent_rewards"], torch.stack(own, 1))
            np.testing.assert_allclose(reward, info["agent_rewards"].mean(1))
        if step == 6:
            np.testing.assert_allclose(info["final_obs"]["agent_1"], seen[1])
    np.testing.assert_allclose(info["agent_returns"], info["agent_rewards"])


@pytest.mark.parametrize(("algorithm", "continuous"), [("auto", True), ("mappo", False), ("maddpg", True)])
def test_a_team_trains_on_vmas_as_it_comes(algorithm, continuous):
    make = functools.partial(navigation, continuous_actions=continuous)
    rule = {"baseline": lambda obs: [(-own[:, 4:6]).clamp(-1, 1) for own in obs]} if continuous else {}
    if algorithm == "maddpg":
        rule = {"start_from": rule["baseline"]}
    run = tx.train(algorithm, make, steps=240, verdict_episodes=4, log_info=["pos_rew"], progress=False, **rule)
    assert not rule or run.verdict.scores["baseline"] > run.verdict.scores["random"]
    env = make()
    actions = tx.load(run).act_batch(obs := env.reset())
    one = tx.load(run).act({"agent_1": obs[1][2].numpy()})
    np.testing.assert_allclose(actions[1][2], one["agent_1"], atol=1e-5)
    assert env.step(actions)[0][0].shape == obs[0].shape


def test_one_learner_is_refused_a_batched_team():
    with pytest.raises(tx.UsageError, match="mappo or maddpg"):
        quick_train("ppo", navigation)


def test_episodes_are_staggered_and_those_that_this_shortens_are_not_counted():
    algorithm = tx.PPO.from_spaces(tx.make_env(tx.Hover).single_observation_space, tx.Hover.single_action_space)
    env = type("Brief", (tx.Hover,), {"max_episode_length": 10})(64)
    collector = tx.FastCollector(algorithm, env, tx.FastReplayBuffer(64 * 30, 64), seed=0)
    collector.staggers = True
    stats = collector.collect(n_step=64 * 25)
    assert set(stats.lens) == {10}
    assert collector.buffer.done.reshape(64, 30)[:, :25].sum(0).max() < 20


def test_what_a_callback_sets_holds_for_training_only():
    class Paid(Cues):
        bonus = 0.0

        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + self.bonus, *rest

    def raise_pay(progress):
        progress.envs.set_env_attr("bonus", 100.0)

    run = quick_train("ppo", Paid, steps=240, callbacks=[raise_pay], verdict_episodes=6)
    assert run.metrics()["train/return"][-1] > 200
    assert max(np.nanmax(run.metrics()["eval/return"]), run.verdict.scores["agent"]) <= 5


def test_an_env_that_goes_on_past_its_time_limit_is_refused():
    class Undone(Cues):
        """As ManiSkill without its wrapper: a success terminates, and may be lost again."""

        def step(self, action):
            reward, _, timed_out = self.advance(action)
            return self.obs, reward, self.obs[:, 2] == 1, timed_out, {}

    with pytest.raises(tx.UsageError, match="past its time limit"):
        collected(Undone)


def test_masks_from_a_method_are_honoured():
    class Masked(Cues):
        single_action_space = spaces.Discrete(2)

        def action_masks(self):
            return torch.stack([self.obs[:, 0] < 0, self.obs[:, 0] > 0], 1)

        def step(self, action):
            return super().step(2.0 * action[:, None] - 1)

    run = quick_train("dqn", Masked, verdict_episodes=6)
    assert run.verdict.scores == {"agent": 3.75, "random": 3.75}
    obs, masks = torch.zeros(2, 3), torch.tensor([[0, 1], [1, 0]])
    for info in ({"action_mask": masks}, [{"action_mask": mask.numpy()} for mask in masks]):
        assert tx.load(run).act_batch(obs, info=info).tolist() == [1, 0]


def test_the_classic_recipe_hides_the_critics_group_too():
    run = quick_train("ppo", LikeIsaacLab, recipe="classic")
    assert list(read_config(run.path / "config.toml")["critic_only"]) == ["critic"]


def played_by_ppo(make, device="cpu", steps=600):
    """Two collections. The first shows how the simulator resets."""
    envs = tx.make_env(make)
    algorithm = tx.PPO.from_spaces(envs.single_observation_space, envs.single_action_space, seed=0, device=device)
    collector = tx.FastCollector(algorithm, envs, tx.FastReplayBuffer(2 * steps, envs.num_envs), seed=0)
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=10 * envs.num_envs)
        yield
        collector.collect(n_step=steps)
    yield collector.buffer[Rows(collector.buffer).everything()]


@pytest.mark.parametrize("make", FORMS)
def test_playing_ahead_stores_what_stepping_one_by_one_does(make, monkeypatch):
    ahead = [*played_by_ppo(make, steps=90)][-1]
    monkeypatch.setattr("tianshou_ext.collect.collector.simulator_at_hand", lambda *_: None)
    assert_identical(from_batch(ahead), from_batch([*played_by_ppo(make, steps=90)][-1]))


def test_the_host_waits_for_a_simulators_device_equally_often_however_long_the_collection():
    def make():
        env = tx.Hover(6)
        env.device = torch.device("meta")
        env._drawn = lambda: torch.linspace(-1, 1, 48).view(6, 8).to("meta")
        env.reset()
        return env

    waits = []
    for steps in (12, 240):
        with ForeignDevice() as device:
            playing = played_by_ppo(make, "meta", steps + 60)
            next(playing)
            before = device.waits
            assert len(next(playing)) == steps + 120
            waits.append(device.waits - before)
    assert waits[0] == waits[1] <= 4  # One transfer for each dtype, in a row.
