"""Compiled steps, and the rules that let a step run on a GPU, checked without one."""

import copy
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
    CASES,
    assert_same_run,
    build,
    case,
    collect,
    quick_train,
    recorded_steps,
    update,
    weights,
)
from sparse_envs import Seek
from tianshou.algorithm.optim import AdamOptimizerFactory
from torch.utils._python_dispatch import TorchDispatchMode
from toy_envs import Counter, image

import tianshou_ext as tx
from tianshou_ext.engine import device
from tianshou_ext.engine.compiling import libraries
from tianshou_ext.engine.kernels import decompositions
from tianshou_ext.envs.goals import goals_of
from tianshou_ext.spaces.observations import stacker

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
slow = pytest.mark.slow


class OneDevice(TorchDispatchMode):
    """Fails on what a CUDA graph cannot hold: a tensor made on the host inside the step."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta for x in tensors), op
        # Fused Adam has no meta kernel.
        return decompositions().get(op, op)(*args, **kwargs or {})


@pytest.mark.parametrize("name", CASES)
def test_every_step_runs_on_the_meta_device(name):
    """Meta tensors have no values, so .item(), NumPy, x[mask] or a branch on a value would raise."""
    settings = {"max_grad_norm": 1.0, "normalize_obs": True}
    (algorithm, make), (meta, _) = case(name, **settings), case(name, device="meta", **settings)
    calls = recorded_steps(algorithm, collect(algorithm, make))
    assert len({step for step, _ in calls}) == (2 if name.startswith(("redq", "maddpg")) else 1)
    for step, batch in dict(calls).items():
        tensors = meta.runner.tensors(batch)
        with OneDevice():
            outputs = getattr(meta, step)(tensors)
        assert all(value.is_meta and not value.requires_grad for value in outputs.values())


@needs_compiler
def test_a_batch_with_other_goals_runs_compiled_and_on_the_meta_device():
    kinds = ({}, {"compile": True}, {"device": "meta"})
    eager, compiled, meta = (build(tx.DQN, Seek, recipe="auto", hindsight=1.0, **kind) for kind in kinds)
    eager.reward_pipeline.hindsight.goals = goals_of(Seek().observation_space, [Seek()])
    batch = recorded_steps(copy.deepcopy(eager), collect(copy.deepcopy(eager), Seek))[0][1]
    losses = [float(dqn.runner(dqn._step, batch)["loss"]) for dqn in (eager, compiled)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    tensors = meta.runner.tensors(batch)
    with OneDevice():
        assert meta._step(tensors)["loss"].is_meta


@pytest.mark.parametrize("name", CASES)
def test_acting_runs_on_the_meta_device(name):
    (algorithm, make), (meta, _) = case(name, normalize_obs=True), case(name, device="meta", normalize_obs=True)
    env, algorithm.policy.is_within_training_step = make(), True
    decision = algorithm.policy.decide(stacker(env.observation_space)([env.reset(seed=0)[0]]), None, None)
    inputs = meta.policy.runner.tensors(decision.inputs)
    with OneDevice():
        assert meta.policy.compute(inputs)["act"].shape == decision.act.shape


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
    tensors = device.unpack(device.pack(arrays, pin=False), arrays)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@needs_compiler
@pytest.mark.parametrize(
    "name",
    [
        "dqn-auto",
        "redq",
        "rnn-sac-auto",
        *(pytest.param(name, marks=slow) for name in ("dqn-sparse", "mappo", "maddpg")),
    ],
)
def test_compiled_and_eager_agree_and_nothing_recompiles(name):
    short = {"sequence_length": 2, "burn_in": 0, "n_step": 1} if name.startswith("rnn") else {}
    (eager, make), (compiled, _) = case(name, **short), case(name, compile=True, **short)
    counts = []
    for turn in range(4):
        # Acting is compiled in the same way for all, so one algorithm shows it.
        buffer = collect(copy.deepcopy(eager), make, steps=60 + 2 * turn)
        if name == "dqn-auto" and turn == 0:
            assert (collect(compiled, make).act == collect(eager, make).act).all()
            assert len(compiled.policy.runner.prepared) == 1
        expected, stats = (update(algorithm, buffer).get_loss_stats_dict() for algorithm in (eager, compiled))
        assert stats == pytest.approx(expected, rel=1e-3, abs=1e-5)
        counts.append(len(compiled.runner.prepared))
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


def test_staging_blocks_carry_each_batch_in_turn():
    like = [np.zeros(3, np.float32), np.zeros((2, 2), bool)]
    staging = device.Staging(like, depth=2, pin=False)
    block = torch.empty(staging.size, dtype=torch.uint8)
    for turn in range(3):
        staging.send([np.full(3, turn, np.float64), np.eye(2, dtype=bool)], block)
        assert [x.tolist() for x in device.unpack(block, like)] == [[turn] * 3, [[True, False], [False, True]]]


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
        return lambda arrays: step([torch.tensor(device.prepare(array, False)) for array in arrays])

    tried = []
    monkeypatch.setattr("tianshou_ext.engine.steps.compiled", build_all_but_the_first)
    monkeypatch.setattr("tianshou_ext.engine.steps.has_compiler", lambda: True)
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    algorithm, make = case("maddpg", compile=True)
    buffer = collect(case("maddpg")[0], make)
    with pytest.warns(UserWarning, match="no luck"):
        [update(algorithm, buffer) for _ in range(4)]
    assert ([key[0] for key in algorithm.runner.prepared], len(tried)) == (["_actor_step"], 2)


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


def test_a_short_run_does_not_import_torchs_compiler():
    code = "import sys, tianshou_ext as tx; tx.train('redq', 'Pendulum-v1', steps=40)"
    code += "; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
