"""The data path on a device that is not the host, without a GPU."""

import os
from unittest import mock

import numpy as np
import pairs
import pytest
import torch
from foreign_device import ForeignDevice
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import CASES, assert_identical, build, case, quick_train, update, vector
from tianshou.utils.torch_utils import policy_within_training_step
from toy_envs import Strict

import tianshou_ext as tx
from tianshou_ext.algorithms.base.cloning import BehaviourCloning
from tianshou_ext.algorithms.base.expert_actions import expert_record
from tianshou_ext.replay.buffers import rewrite
from tianshou_ext.replay.frames import UniformFrameStackBuffer
from tianshou_ext.replay.rows import Rows

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter", "error:compile is on")
BUFFERS = {
    "on the device": lambda device: tx.FastReplayBuffer(100, 2, device=device),
    "prioritized": lambda device: tx.FastPrioritizedReplayBuffer(100, 2, alpha=0.6, beta=0.4, device=device),
    "on the host": lambda device: tx.FastReplayBuffer(100, 2),
}


def trained(algorithm, make, buffer, waits=lambda: 0, before_update=lambda *_: None):
    """The statistics of three collections and updates, which lap the buffer, and how often the last update waited."""
    collector = tx.FastCollector(algorithm, vector(make), buffer, exploration_noise=True, seed=0)
    algorithm.gradient_steps, stats = 3, []
    for _ in range(3):
        with policy_within_training_step(algorithm.policy):
            collector.collect(n_step=44)
        before_update(algorithm, buffer)
        before = waits()
        stats.append(update(algorithm, buffer, epochs=2).get_loss_stats_dict())
    return stats, waits() - before


def assert_same_on_both(make_algorithm, make, make_buffer, graphs=True, **options):
    expected = trained(make_algorithm("cpu"), make, make_buffer("cpu"), **options)[0]
    with ForeignDevice() as device, mock.patch("tianshou_ext.engine.steps.captured", device.captured):
        algorithm = make_algorithm("meta")
        algorithm.runner.compile = algorithm.policy.runner.compile = graphs
        stats, waits = trained(algorithm, make, make_buffer("meta"), lambda: device.waits, **options)
    assert stats == [pytest.approx(own, rel=1e-3, abs=1e-5) for own in expected]
    assert waits == 1


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name in CASES for kind in BUFFERS if kind != "prioritized" or "ppo" not in name]
)
def test_a_device_learns_what_the_cpu_does_and_is_waited_for_once(name, kind):
    settings = {"normalize_obs": True, "max_grad_norm": 1.0} | ({"dropout": 0.0} if name == "redq" else {})
    assert_same_on_both(
        lambda device: case(name, device=device, **settings)[0],
        CASES[name][1],
        BUFFERS[kind],
        graphs=kind != "on the host" or "auto" in name,
    )


@pytest.mark.parametrize("name", ["dqn-auto", "redq-auto", "rnn-sac-discrete", "maddpg"])
def test_it_also_imitates_and_pays_for_costs(name):
    def guide(algorithm, buffer):
        index = Rows(buffer).everything()
        rewrite(buffer, {"policy": expert_record(buffer.act[index]), "info": {"costs": index[:, None] / 50}}, index)
        BehaviourCloning(algorithm).measure(Rows(buffer))
        algorithm.imitation, algorithm.reward_pipeline.multipliers = 0.5, np.array([2.0])

    make_buffer = BUFFERS["on the device"]
    assert_same_on_both(lambda device: case(name, device=device)[0], CASES[name][1], make_buffer, before_update=guide)


@pytest.mark.parametrize("kind", [tx.DQN, tx.PPO])
def test_frames_go_to_the_device_once_each_and_as_bytes(kind):
    def make():
        return FrameStackObservation(Strict(spaces.Box(0, 255, (16, 16), np.uint8)), 4)

    def make_buffer(device):
        buffers.append(UniformFrameStackBuffer(100, 2, device=device))
        return buffers[-1]

    buffers = []
    assert_same_on_both(lambda device: build(kind, make, device=device), make, make_buffer)
    frames = buffers[1].views.tables[torch.device("meta")].frames
    assert frames.dtype == torch.uint8
    assert len(frames) < 2 * 100


@pytest.mark.parametrize("name", ["dqn-sparse", "rnn-sac-auto"])
def test_a_checkpoint_goes_to_the_device_and_back(name, tmp_path):
    (algorithm, make), buffer = case(name, normalize_obs=True), BUFFERS["prioritized"]("cpu")
    trained(algorithm, make, buffer)
    tx.save_checkpoint(tmp_path / "cpu", algorithm, buffer)
    with ForeignDevice():
        moved = case(name, normalize_obs=True, device="meta")[0], BUFFERS["prioritized"]("meta")
        tx.load_checkpoint(tmp_path / "cpu", *moved)
        tx.save_checkpoint(tmp_path / "device", *moved)
        moved[0].gradient_steps = 3
        there = update(*moved).get_loss_stats_dict()
    back = case(name, normalize_obs=True)[0], BUFFERS["prioritized"]("cpu")
    tx.load_checkpoint(tmp_path / "device", *back)
    assert_identical(back[0].state_dict(), algorithm.state_dict())
    back[0].gradient_steps = 3
    expected = update(algorithm, buffer).get_loss_stats_dict()
    assert update(*back).get_loss_stats_dict() == expected
    assert there == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.fixture
def runs_on_the_device(monkeypatch):
    """`train` refuses the meta device, and asks CUDA how much memory is free."""
    monkeypatch.setattr("tianshou_ext.training.build.setup.resolve_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr("tianshou_ext.training.build.storage.free_memory", lambda device: 10**7)
    with ForeignDevice() as device:
        monkeypatch.setattr("tianshou_ext.engine.steps.captured", device.captured)
        yield


@pytest.mark.usefixtures("runs_on_the_device")
@pytest.mark.parametrize("features", pairs.inline_cases(None if os.environ.get("ALL_PAIRS") else 3), ids=pairs.name_of)
def test_whole_runs_work_there(features):
    pairs.train_and_resume(features, "meta")


@pytest.mark.usefixtures("runs_on_the_device")
@pytest.mark.parametrize(("size", "stays"), [(1000, False), (10**6, True)])
def test_a_buffer_that_does_not_fit_stays_on_the_host_and_the_run_says_so(size, stays, capsys):
    quick_train("dqn", "CartPole-v1", device="meta", buffer_size=size, progress=True, verdict_episodes=0)
    assert ("GB stays on the host" in capsys.readouterr().err) == stays


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_running_out_of_gpu_memory_is_explained_and_loses_nothing(name, monkeypatch, tmp_path):
    def fail_late(self, batch):
        if self.progress["updates"] >= 4:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")
        return step(self, batch)

    kind = {"dqn": tx.DQN, "ppo": tx.PPO}[name]
    step = kind._step
    with monkeypatch.context() as patch:
        patch.setattr(kind, "_step", fail_late)
        with pytest.raises(
            tx.TrainingError, match=r"ran out of memory \(Tried to allocate 2.00 GiB\).*saved.*device=cpu"
        ):
            quick_train(name, "CartPole-v1", steps=160, compile=False, out=tmp_path / "run")
    assert tx.load(tmp_path / "run" / "final.npz").act(np.zeros(4, np.float32)) in (0, 1)
    assert tx.resume(tmp_path / "run", device="cpu").metrics()["step"][-1] == 160
