"""Whole episodes driven by onnxruntime, against `tx.load`."""

import functools

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import quick_train
from test_algorithms import LOPSIDED, OBSERVATIONS, image
from toy_envs import UNIT, Crowd, Strict

import tianshou_ext as tx

DTYPES = {"float": np.float32, "double": np.float64}


class Model:
    """What a user writes to deploy: nothing but onnxruntime and NumPy."""

    def __init__(self, file, count):
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        self.inputs = {entry.name: entry for entry in self.session.get_inputs()}
        self.state = np.zeros((count, self.inputs["state"].shape[1])) if "state" in self.inputs else None

    def act(self, observations, rewards, infos):
        feed = {}
        for name, entry in self.inputs.items():
            if name.startswith("obs"):
                keys = [int(key) if key.isdigit() else key for key in name.split(".")[1:]]
                value = [functools.reduce(lambda part, key: part[key], keys, obs) for obs in observations]
            else:
                value = (
                    [info[name] for info in infos]
                    if name == "action_mask"
                    else {"reward": rewards, "state": self.state}[name]
                )
            kind = entry.type[len("tensor(") : -1]
            feed[name] = np.array(value, DTYPES.get(kind, kind))
        action, self.state = [*self.session.run(None, feed), None][:2]
        return action


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", (OBSERVATIONS["nested"], spaces.Discrete(4, start=3), "info"), {"dueling": True}),
        ("ppo", (image(18, 18, 3), spaces.MultiDiscrete([3, 2], start=[1, 0])), {}),
        ("redq", (spaces.Box(0, 50, (3,), np.float64), LOPSIDED), {}),
        ("rnn-sac", (UNIT, LOPSIDED), {"rnn_layers": 2}),
        ("rnn-sac", (UNIT, spaces.Discrete(4, start=1), "action_mask"), {"rnn": "gru"}),
        ("recurrent-ppo", (spaces.Discrete(5), spaces.MultiBinary(3)), {"prev_reward": False}),
    ],
)
def test_single_agents(algorithm, env, settings):
    run = quick_train(algorithm, lambda: Strict(*env), normalize_obs=True, lr=0.02, **settings)
    (run.path / "checkpoint.npz").unlink()
    (file,) = tx.export(run)
    for count in (1, 4):
        model, agents, envs = (
            Model(file, count),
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
    models, agent = dict(zip(env.possible_agents, (Model(file, 2) for file in files), strict=True)), tx.load(run)
    obs, infos = env.reset(seed=0)
    while env.agents:
        everything = {"action_mask": np.ones(5)}
        actions = {
            name: model.act([obs[name]] * 2, None, [infos[name] or everything] * 2)[1] for name, model in models.items()
        }
        for name, expected in agent.act(obs, info=infos).items():
            np.testing.assert_allclose(actions[name], expected, atol=1e-4)
        obs, _, _, _, infos = env.step(actions)
