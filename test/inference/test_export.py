"""Whole episodes driven by onnxruntime, against `tx.load`."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import quick_train
from onnx_model import OnnxModel
from toy_envs import LOPSIDED, OBSERVATIONS, UNIT, Crowd, Strict, image

import tianshou_ext as tx


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", (OBSERVATIONS["nested"], spaces.Discrete(4, start=3), "info"), {"dueling": True}),
        ("ppo", (image(18, 18, 3), spaces.MultiDiscrete([3, 2], start=[1, 0])), {}),
        ("redq", (spaces.Box(0, 50, (3,), np.float64), LOPSIDED), {}),
        ("rnn-sac", (UNIT, LOPSIDED), {"rnn_layers": 2}),
        ("rnn-sac", (UNIT, spaces.Discrete(4, start=1), "action_mask"), {"rnn": "gru"}),
        ("recurrent-ppo", (image(5, 5, 2), spaces.Discrete(3)), {"cell_bits": True}),
        ("recurrent-ppo", (spaces.Discrete(5), spaces.MultiBinary(3)), {"prev_reward": False}),
    ],
)
def test_single_agents(algorithm, env, settings):
    run = quick_train(algorithm, lambda: Strict(*env), normalize_obs=True, lr=0.02, **settings)
    (run.path / "checkpoint.npz").unlink()
    (file,) = tx.export(run)
    for count in (1, 4):
        model, agents, envs = (
            OnnxModel(file, count),
            [tx.load(run) for _ in range(count)],
            [Strict(*env) for _ in range(count)],
        )
        observations, infos = zip(*(env.reset(seed=seed) for seed, env in enumerate(envs)), strict=True)
        rewards = [99.0] * count  # Left over from an earlier episode, and so ignored.
        for _ in range(7):
            actions = model.act(observations, rewards, infos)
            expected = [agent.act(*step) for agent, *step in zip(agents, observations, rewards, infos, strict=True)]
            np.testing.assert_allclose(actions, expected, atol=1e-4)
            observations, rewards, _, _, infos = zip(
                *(env.step(a) for env, a in zip(envs, actions, strict=True)), strict=True
            )


def test_maddpg_gives_one_model_per_agent():
    env = Crowd(image=True, masks=True)
    run = quick_train("maddpg", lambda: Crowd(image=True, masks=True), normalize_obs=True, lr=0.02)
    files = tx.export(run, "out/team.onnx")
    assert [file.name for file in files] == ["team-picker.onnx", "team-7.onnx", "team-a_1.onnx"]
    models, agent = dict(zip(env.possible_agents, (OnnxModel(file, 2) for file in files), strict=True)), tx.load(run)
    obs, infos = env.reset(seed=0)
    while env.agents:
        everything = {"action_mask": np.ones(5)}
        actions = {
            name: model.act([obs[name]] * 2, None, [infos[name] or everything] * 2)[1] for name, model in models.items()
        }
        for name, expected in agent.act(obs, info=infos).items():
            np.testing.assert_allclose(actions[name], expected, atol=1e-4)
        obs, _, _, _, infos = env.step(actions)


@pytest.mark.parametrize(
    ("algorithm", "actions"), [("dqn", spaces.Discrete(3)), ("redq", LOPSIDED), ("recurrent-ppo", spaces.Discrete(3))]
)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_broken_sensor_gives_no_ordinary_action(algorithm, actions, fault):
    model = OnnxModel(tx.export(quick_train(algorithm, lambda: Strict(UNIT, actions), verdict_episodes=0))[0], 2)
    good, bad = model.act([[0.5], [fault]], [0, 0], None)
    assert (actions.contains(good), actions.contains(bad)) == (True, False)
    assert model.state is None or (model.state[0].any(), model.state[1].any()) == (True, False)
