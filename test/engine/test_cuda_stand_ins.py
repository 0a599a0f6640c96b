"""What the CUDA path must get right, tried with stand-ins for the driver."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import case, collect, quick_train, update, weights
from torch import nn

import tianshou_ext as tx
from tianshou_ext.engine import global_rng, precision
from tianshou_ext.engine.compiling import graphs
from tianshou_ext.experiments import workers
from tianshou_ext.nets.layers import MLP
from tianshou_ext.nets.own_encoder import loose_tensors
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.description import describe
from tianshou_ext.prepare.speed import with_compiling_settled, with_device_settled
from tianshou_ext.store.archive import read_archive
from tianshou_ext.training.periodic.messages import opening

BACKENDS = torch.backends


def switches():
    return [part.fp32_precision for part in (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn)]


@pytest.fixture
def driver(monkeypatch):
    now = SimpleNamespace(stream="default", captures=0, most=0, fails=False, collected=[])

    @contextlib.contextmanager
    def graph(*_, **__):
        now.stream, now.captures = "side", now.captures + 1
        now.collected.append(gc.isenabled())
        time.sleep(0.02)
        yield
        now.most, now.captures = max(now.most, now.captures), now.captures - 1
        if now.fails:  # As in torch, before the stream is put back.
            raise RuntimeError("the capture failed")
        now.stream = "default"

    def stream():
        return SimpleNamespace(name=now.stream, wait_stream=lambda other: None)

    stand_ins = {"graph": graph, "CUDAGraph": object, "Stream": stream, "current_stream": stream}
    stand_ins |= dict.fromkeys(("device", "stream"), lambda _: contextlib.nullcontext())
    for name, value in (stand_ins | {"set_stream": lambda to: setattr(now, "stream", to.name)}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    return now


def capture():
    graphs.captured(lambda: [torch.ones(1)], [torch.zeros(1)])


def test_captures_take_turns_and_no_garbage_is_collected_in_them(driver):
    threads = [threading.Thread(target=capture) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (driver.most, driver.collected, gc.isenabled()) == (1, [False, False], True)


def test_a_failed_capture_puts_the_stream_back(driver):
    driver.fails = True
    with pytest.raises(RuntimeError):
        capture()
    assert (driver.stream, gc.isenabled()) == ("default", True)


def test_an_update_turns_tf32_off_and_overlapping_ones_put_it_back():
    before, seen = switches(), []

    class Spy(nn.Linear):
        def forward(self, x):
            seen.extend(switches() if torch.is_grad_enabled() else [])
            return super().forward(x)

    quick_train("ppo", "CartPole-v1", steps=32, encoder=lambda space: Spy(4, 3))
    assert set(seen) == {"ieee"}
    first, second = precision.products_in("bfloat16"), precision.products_in("float32")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert switches() == ["ieee"] * 3
    second.__exit__(None, None, None)
    precision.PRECISION.set("float32")
    assert switches() == before


@pytest.mark.parametrize("size", [None, 2])
def test_tf32_is_on_only_for_the_products_between_hidden_layers(size):
    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "mm" in op.__name__:
                seen.append(switches()[0])
            return op(*args, **kwargs or {})

    net, x, seen = MLP(3, [4, 5], 2, ensemble_size=size), torch.randn(6, 3), []
    expected = torch.autograd.grad(net(x).square().sum(), [*net.parameters()])
    with precision.products_in("tf32", cuda=True), Products():
        torch.testing.assert_close(torch.autograd.grad(net(x).square().sum(), [*net.parameters()]), expected)
    assert seen == ["ieee", "tf32", "ieee", "ieee", "ieee", "tf32", "tf32", "ieee"]


def test_every_gpus_generator_is_saved_and_restored(monkeypatch):
    gpus = [torch.Generator().manual_seed(seed) for seed in (1, 2)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: [gpu.get_state() for gpu in gpus])
    monkeypatch.setattr(
        torch.cuda, "set_rng_state_all", lambda states: list(map(torch.Generator.set_state, gpus, states))
    )
    state, drawn = global_rng.global_rng_state(), torch.rand(3, generator=gpus[1])
    global_rng.restore_global_rng(state)
    assert torch.equal(torch.rand(3, generator=gpus[1]), drawn)


def test_a_sweep_opens_one_context_per_gpu_and_spreads_over_them_on_ray(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(workers, "usable_cores", lambda: 16)
    trials = {
        name: workers.Trial(Plan.resolve("ppo", "CartPole-v1", {"device": name}), 1)
        for name in ("auto", "cuda", "cuda:1", "cpu")
    }
    assert [workers.default_workers([trial.plan], 0) for trial in trials.values()] == [2, 2, 1, 16]
    assert workers.default_workers([trials["auto"].plan], 0.25) == 8
    for name, number, visible in [("auto", 1, ""), ("cuda", 0, "4"), ("cuda", 1, "7"), ("cuda:1", 0, "4,7")]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
        workers._choose_gpu(trials[name], number)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.parametrize("settings", [{}, {"recipe": "classic"}, {"encoder": "frozen_envs:Features"}])
def test_with_nothing_set_a_run_on_cuda_gets_graphs(settings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert with_compiling_settled(Plan.resolve("ppo", "CartPole-v1", settings)).run.compile
    assert not with_compiling_settled(Plan.resolve("ppo", "CartPole-v1", settings, {"compile": False})).run.compile


@pytest.mark.parametrize(
    ("algorithm", "settings", "expected"),
    [
        ("ppo", {}, ("auto", "tf32")),
        ("ppo", {"precision": "float32"}, ("auto", "float32")),
        ("ppo", {"compile": False}, ("cpu", "float32")),
        ("ppo", {"compile": False, "device": "cuda"}, ("cuda", "tf32")),
        ("redq", {"compile": False, "hidden_sizes": (512, 512)}, ("auto", "tf32")),
    ],
)
def test_a_run_takes_the_gpu_in_tf32_unless_it_is_small_and_eager(algorithm, settings, expected, monkeypatch):
    plan = Plan.resolve(algorithm, "Pendulum-v1", settings)
    env = describe(plan)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    plan = with_device_settled(with_compiling_settled(plan.fitted(env.task)), env)
    assert (plan.run.device, plan.config.precision) == expected
    assert {"tf32": "in tf32.", "float32": "in float32."}[expected[1]] in opening(
        plan, Path()
    ) or "off the GPU" in plan.remarks[0]


def test_an_encoders_plain_tensors_follow_it_to_its_device_and_are_saved():
    class Fixed(nn.Linear):
        def __init__(self, space):
            super().__init__(space.shape[0], 3)
            self.mix, self.shifts = torch.randn(3, 3), {"first": [torch.randn(3)]}

        def forward(self, obs):
            return super().forward(obs) @ self.mix + self.shifts["first"][0]

    algorithm = case("dqn", encoder=Fixed, device="meta")[0]
    held = loose_tensors(algorithm).values()
    tensors = [value["first"][0] if isinstance(value, dict) else value for value in held]
    assert [tensor.device.type for tensor in tensors] == ["meta"] * 4
    run = quick_train("dqn", "CartPole-v1", encoder=Fixed)
    first, second = (loose_tensors(tx.load(run, encoder=Fixed).policy) for _ in range(2))
    with read_archive(run.path / "final.npz", "policy") as content:
        torch.testing.assert_close([first, second], [content["loose"]] * 2)


def test_the_cuda_tests_need_none_of_the_extras():
    hide = "import sys; sys.modules.update(dict.fromkeys('onnxruntime imageio ray popgym minari optuna'.split()))"
    file = str(Path(__file__).with_name("test_cuda.py"))
    collect = f"import pytest; sys.exit(pytest.main(['-q', '--collect-only', {file!r}]))"
    assert subprocess.run([sys.executable, "-c", f"{hide}; {collect}"], capture_output=True).returncode == 0


def test_missing_private_kernels_cost_one_warning_and_give_the_same_weights(monkeypatch):
    (fast, make), (slow, _) = (case("maddpg") for _ in range(2))
    update(fast, buffer := collect(case("maddpg")[0], make))
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    for name in ("_fused_adam_", "_fused_adamw_", "_foreach_norm", "_foreach_mul", "_foreach_lerp_"):
        monkeypatch.delattr(torch, name)
    with pytest.warns(UserWarning, match="lacks a kernel") as caught:
        update(slow, buffer)
    assert len(caught) == 1
    torch.testing.assert_close(weights(slow), weights(fast), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["dqn", "ppo"])
def test_a_trainer_with_other_private_hooks_gives_the_same_run(name, monkeypatch):
    from tianshou_ext.training import trainers

    usual = weights(tx.load(quick_train(name, "CartPole-v1")).policy)
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    for hook in trainers._SHORTCUTS:
        monkeypatch.delattr(trainers._Quiet, hook)
    monkeypatch.delattr(trainers._OffPolicy, "_update_step")
    monkeypatch.setattr(trainers, "_SHORTCUTS", ("_renamed",))
    with pytest.warns(UserWarning, match="other hooks"):
        torch.testing.assert_close(weights(tx.load(quick_train(name, "CartPole-v1")).policy), usual, atol=0, rtol=0)
