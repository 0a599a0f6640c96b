"""Compiled steps."""

import copy
import functools
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformObservation
from helpers import (
    assert_same_run,
    build,
    case,
    collect,
    quick_train,
    update,
    vector,
    weights,
)
from sparse_envs import Seek
from tianshou.algorithm.optim import AdamOptimizerFactory
from toy_envs import Counter, image

import tianshou_ext as tx
from tianshou_ext.engine import device
from tianshou_ext.engine.compiling import libraries
from tianshou_ext.envs.goals import goals_of

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
slow = pytest.mark.slow


@needs_compiler
@slow
def test_a_batch_with_other_goals_runs_compiled():
    both = [build(tx.DQN, Seek, recipe="auto", hindsight=1.0, compile=compile) for compile in (False, True)]
    buffer = collect(copy.deepcopy(both[0]), Seek, buffer=tx.FastReplayBuffer(100, 2))
    for dqn in both:
        dqn.reward_pipeline.hindsight.goals = goals_of(Seek().observation_space, [Seek()])
    assert update(both[1], buffer).loss == pytest.approx(update(both[0], buffer).loss, rel=1e-4)
    assert all(both[1].runner.prepared.values())


def test_a_policys_own_tensors_join_the_device_of_the_users_network():
    spaces = {"action_space": Counter().action_space, "observation_space": Counter().observation_space}
    policy = tx.DQNPolicy(model=torch.nn.Linear(2, 3, device="meta"), normalize_obs=True, param_noise=True, **spaces)
    assert all(buffer.is_meta for buffer in tx.DQN(policy=policy, optim=AdamOptimizerFactory()).buffers())


def test_one_packed_block_carries_every_array():
    arrays = [
        np.arange(3, dtype=np.uint8),
        np.array(0.5, np.float32),
        np.eye(3, dtype=bool),
        np.arange(6).reshape(2, 3),
        np.zeros((0, 2), np.float32),
    ]
    block = device.Block(arrays, 2, torch.device("cpu"))
    block.fill(arrays)
    tensors = [tensor[1] for tensor in block.tensors]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@needs_compiler
@pytest.mark.parametrize(
    "name",
    ["dqn-auto", "redq", *(pytest.param(own, marks=slow) for own in ("rnn-sac-auto", "dqn-sparse", "mappo", "maddpg"))],
)
def test_compiled_and_eager_agree_and_nothing_recompiles(name):
    short = {"sequence_length": 2, "burn_in": 0, "n_step": 1} if name.startswith("rnn") else {}
    (eager, make), (compiled, _) = case(name, **short), case(name, compile=True, **short)
    counts = []
    if name == "dqn-auto":  # Acting is compiled in the same way for all, so one algorithm shows it.
        assert (collect(compiled, make).act == collect(eager, make).act).all()
        assert len(compiled.policy.runner.prepared) == 1
    kind = (
        functools.partial(tx.FastPrioritizedReplayBuffer, alpha=0.6, beta=0.4)
        if name == "redq"
        else tx.FastReplayBuffer
    )
    actor = copy.deepcopy(eager)
    collectors = [tx.FastCollector(copy.deepcopy(actor), vector(make), kind(100, 2), seed=0) for _ in range(2)]
    for turn in range(4):
        stats = []
        for algorithm, collector in zip((eager, compiled), collectors, strict=True):
            collector.collect(n_step=60 + 2 * turn, random=True)
            algorithm.gradient_steps = 1 + turn
            stats.append(update(algorithm, collector.buffer).get_loss_stats_dict())
        assert stats[1] == pytest.approx(stats[0], rel=1e-3, abs=1e-5)
        counts.append(sum(map(bool, compiled.runner.prepared.values())))
    assert counts[1:] == [2 if name.startswith(("redq", "maddpg")) else 1] * 3
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-3)


@needs_compiler
def test_compiled_acting_follows_the_weights_of_a_critic_whose_memory_it_records():
    (eager, make), (compiled, _) = case("recurrent-ppo"), case("recurrent-ppo", compile=True)
    for _ in range(2):
        expected, got = (collect(algorithm, make).policy.memory for algorithm in (eager, compiled))
        np.testing.assert_allclose(got.critic, expected.critic, atol=1e-5)
        for parameter in (*eager.parameters(), *compiled.parameters()):
            parameter.data.add_(0.1)
    assert len(compiled.policy.runner.prepared) == 1


@needs_compiler
@slow
def test_a_step_on_channels_last_images_compiles():
    def make():
        pixels = np.arange(50).reshape(5, 5, 2)
        return TransformObservation(Counter(), lambda obs: (pixels * obs).astype(np.uint8), image(5, 5, 2))

    eager, compiled = build(tx.DQN, make), build(tx.DQN, make, compile=True)
    # torch lays out a convolution's result differently for one row, and from 16 rows up.
    buffer = collect(eager, make, count=1)
    assert (collect(compiled, make, count=1).act == buffer.act).all()
    for algorithm in (eager, compiled):
        update(algorithm, buffer, size=32)
    assert len(compiled.runner.prepared) == len(compiled.policy.runner.prepared) == 1
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-3)


def test_without_a_compiler_it_warns_once_and_runs_eagerly(monkeypatch):
    name, words = "dqn", "no C++ compiler"
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pairs = case(name), case(name, compile=True)
        stats = [update(algorithm, collect(algorithm, make)).get_loss_stats_dict() for algorithm, make in pairs]
    assert stats[0] == stats[1]
    assert [words in str(warning.message) for warning in caught if "compile" in str(warning.message)] == [True]


@needs_compiler
def test_a_compiled_step_is_kept_for_the_next_run_of_the_same_step(monkeypatch):
    def loss(**settings):
        algorithm, make = case("dqn-auto", **settings)
        return update(algorithm, collect(case("dqn-auto")[0], make)).loss

    loss(compile=True)
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    monkeypatch.setattr("torch._inductor.aot_compile", lambda *args, **kwargs: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert loss(compile=True, seed=1, lr=0.5) == pytest.approx(loss(seed=1), rel=1e-4)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        loss(compile=True, huber_loss_delta=0.25)


def test_a_compiler_that_fails_costs_one_warning():
    command = [sys.executable, "-m", "tianshou_ext", "train", "ppo", "CartPole-v1", "--steps", "64", "--compile"]
    broken = os.environ | {"CXX": "false", "TIANSHOU_EXT_CACHE": "cache", "TORCHINDUCTOR_CACHE_DIR": os.getcwd()}
    done = subprocess.run([*command, "--no-progress"], env=broken, capture_output=True, text=True, check=True)
    assert done.stderr.count("warning: compile is on, but compiling failed") == 1
    assert "Traceback" not in done.stderr


def test_one_step_that_fails_to_build_leaves_the_other_compiled(monkeypatch):
    def build_all_but_the_first(step, state, examples):
        if not (tried.append(1) or len(tried) > 1):
            raise RuntimeError("no luck")
        return lambda inputs: lambda: step(inputs)

    tried = []
    monkeypatch.setattr("tianshou_ext.engine.steps.compiled", build_all_but_the_first)
    monkeypatch.setattr("tianshou_ext.engine.steps.has_compiler", lambda: True)
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    algorithm, make = case("maddpg", compile=True)
    buffer = collect(case("maddpg")[0], make)
    with pytest.warns(UserWarning, match="no luck"):
        [update(algorithm, buffer) for _ in range(4)]
    assert [(key[0], bool(built)) for key, built in algorithm.runner.prepared.items()] == [
        ("_update_critic", False),
        ("_update_actor", True),
    ]


@needs_compiler
@slow
def test_a_damaged_build_is_made_again(monkeypatch, tmp_path):
    settings = {"compile": True, "hidden_sizes": (3,)}
    monkeypatch.setenv("TIANSHOU_EXT_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    warnings.filterwarnings("error", "compile is on")
    run = quick_train("dqn", "CartPole-v1", **settings)
    files = list(cache.glob("*.so"))
    assert len(files) == 2
    smaller = min(files, key=lambda file: file.stat().st_size)
    smaller.unlink()  # It is in use, so it must not be written over.
    smaller.write_bytes(b"damaged")
    assert_same_run(run, quick_train("dqn", "CartPole-v1", **settings))
    assert len([file for file in cache.glob("*.so") if file.stat().st_size > 100]) == 2


def test_the_cache_drops_the_libraries_that_were_used_longest_ago(monkeypatch, tmp_path):
    monkeypatch.setenv("TIANSHOU_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(libraries, "MOST_BYTES", 25)
    names = [*(f"{digit * 32}-{'0' * 16}.so" for digit in "cab"), "the-users.so"]
    for age, name in enumerate(names):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    libraries._make_room()
    assert [(tmp_path / name).exists() for name in names] == [True, True, False, True]


def test_a_short_run_imports_neither_torchs_compiler_nor_scipys_statistics():
    code = "import sys, tianshou_ext as tx; tx.train('redq', 'Pendulum-v1', steps=40)"
    code += "; print('torch._dynamo' in sys.modules or 'scipy.stats' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
