import functools

import numpy as np
import pairs
import pytest
import torch
from helpers import CASES, before_the_fetch, case, collect, quick_train, update, weights
from toy_envs import Crowd, Recall

import tianshou_ext as tx

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", CASES)
def test_cuda_agrees_with_cpu_and_the_graph_with_eager(name):
    alike = {"dropout": 0.0} if name == "redq" else {}  # A GPU makes its masks from a hash, and a CPU draws them.
    cpu, make = case(name, **alike)
    eager, graph = (case(name, device="cuda", compile=compile, **alike)[0] for compile in (False, "auto"))
    buffers = [collect(case(name)[0], make, buffer=tx.FastReplayBuffer(100, 2, device=at)) for at in ("cpu", "cuda")]
    for algorithm in (cpu, eager, graph):
        algorithm.gradient_steps = 3
    for _ in range(3):
        expected = update(cpu, buffers[0]).get_loss_stats_dict()
        for algorithm, buffer in zip((eager, graph), buffers, strict=True):
            assert update(algorithm, buffer).get_loss_stats_dict() == pytest.approx(expected, rel=1e-2, abs=1e-4)
    assert graph.runner.compile
    torch.testing.assert_close(weights(graph), weights(eager), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(weights(eager), weights(cpu), atol=1e-3, rtol=1e-2)


def test_the_graph_drops_the_units_that_the_eager_step_drops():
    (eager, make), (graph, _) = (case("redq", device="cuda", compile=compile) for compile in (False, True))
    buffer = collect(case("redq")[0], make)
    for _ in range(4):
        update(eager, buffer)
        update(graph, buffer)
    torch.testing.assert_close(weights(graph), weights(eager), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_an_update_does_not_wait_for_the_device_before_its_end(name):
    algorithm, make = case(name, device="cuda")
    buffer = collect(algorithm, make, buffer=tx.FastPrioritizedReplayBuffer(100, 2, alpha=1, beta=1, device="cuda"))
    for _ in range(2):
        before_the_fetch(algorithm, buffer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = before_the_fetch(algorithm, buffer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(own.values.is_cuda for own in outputs)


@pytest.mark.parametrize("features", pairs.inline_cases(10), ids=pairs.name_of)
def test_features_work_together(features):
    pairs.train_and_resume(features, "cuda")


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "least"),
    [
        (
            "dqn",
            "FrozenLake-v1",
            {"steps": 8000, "gamma": 0.9, "target_update_freq": 50, "env_kwargs": {"is_slippery": False}},
            0.9,
        ),
        ("ppo", "CartPole-v1", {"steps": 20_000}, 200),
        ("redq", "Pendulum-v1", {"steps": 4000}, -400),
        ("rnn-sac", functools.partial(Recall, True), {"steps": 3000}, 0.6),
        ("recurrent-ppo", Recall, {"steps": 8000}, 0.9),
        ("mappo", Crowd, {"steps": 8000, "gamma": 0}, 1.5),
        ("maddpg", Crowd, {"steps": 4000, "updates_per_step": 0.15, "lr": 0.01, "gamma": 0}, 1.5),
    ],
)
def test_learns_from_a_graph(algorithm, env, settings, least):
    run = tx.train(algorithm, env, progress=False, eval_every=0, **settings)
    assert tx.evaluate(run, episodes=20, env=env).mean > least


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(first, second):
    run = quick_train("rnn-sac", "Pendulum-v1", device=first, prioritized=True, normalize_obs=True)
    assert tx.resume(run, steps=192, device=second).metrics()["step"][-1] == 192
    obs = np.ones(3, np.float32)
    assert tx.load(run, device="cuda").act(obs) == pytest.approx(tx.load(run).act(obs), abs=1e-4)
