"""Building small algorithms and buffers, and comparing their state."""

import copy
import json
import zipfile
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from tianshou.algorithm.algorithm_base import OnPolicyAlgorithm
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.torch_utils import policy_within_training_step
from toy_envs import Counter, Crowd

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows
from tianshou_ext.store.archive import read_archive
from tianshou_ext.store.policy_file import read_policy

BOX = spaces.Box(-2, 2, (2,))
TINY = {"hidden_sizes": (8,)}
MEMORY = {"encoder_sizes": (6,), "rnn_size": 5, "sequence_length": 4}

CASES = {
    "dqn": (tx.DQN, Counter, {"n_step": 2, "target_update_freq": 2}),
    "ppo": (
        tx.PPO,
        Counter,
        {"kl_coef": 0.2, "lr_schedule": ((0, 1e-2), (400, 0)), "ent_coef_schedule": ((0, 0.1), (400, 0))},
    ),
    "redq": (
        tx.REDQ,
        lambda: Counter(BOX),
        {"ensemble_size": 3, "actor_delay": 2, "dropout": 0.1, "layer_norm": True, "return_scaling": True},
    ),
    "rnn-sac": (tx.RNNSAC, lambda: Counter(BOX), {**MEMORY, "burn_in": 2, "stored_state": True}),
    "rnn-sac-discrete": (tx.RNNSAC, lambda: Counter(masks=True), {**MEMORY, "burn_in": 2, "rnn": "gru"}),
    "recurrent-ppo": (tx.RecurrentPPO, lambda: Counter(BOX), MEMORY),
    "maddpg": (
        tx.MADDPG,
        lambda: tx.ParallelEnvAdapter(Crowd(turnover=True)),
        {"twin_critics": True, "policy_noise": 0.2},
    ),
    "mappo": (tx.MAPPO, lambda: tx.ParallelEnvAdapter(Crowd(turnover=True, masks=True)), {"kl_coef": 0.2}),
    "rnn-sac-auto": (tx.RNNSAC, lambda: Counter(spaces.MultiDiscrete([2, 3])), {**MEMORY, "recipe": "auto"}),
    "dqn-auto": (tx.DQN, Counter, {"recipe": "auto", "huber_loss_delta": 0.5}),
    "dqn-sparse": (tx.DQN, Counter, {"recipe": "auto", "waves": 3, "novelty": 0.5}),
    "redq-auto": (tx.REDQ, lambda: Counter(BOX), {"recipe": "auto"}),
    "ppo-auto": (tx.PPO, lambda: Counter(BOX), {"recipe": "auto", "field_decay": 0.1}),
    "maddpg-auto": (
        tx.MADDPG,
        lambda: tx.ParallelEnvAdapter(Crowd(turnover=True)),
        {"recipe": "auto", "n_step": 3, "cut_n_step": True, "field_decay": 0.1},
    ),
}
OFF_POLICY = [name for name in CASES if "ppo" not in name]


def build(cls, make_env, **settings):
    env = make_env()
    return cls.from_spaces(env.observation_space, env.action_space, **{"seed": 0, "device": "cpu", **TINY, **settings})


def case(name, **settings):
    cls, make_env, defaults = CASES[name]
    return build(cls, make_env, **defaults | settings), make_env


def vector(make_env, count=2, seed=0):
    envs = DummyVectorEnv([make_env] * count)
    envs.seed(seed)
    return envs


def collect(algorithm, make_env, steps=60, buffer=None, count=2):
    """A stock buffer, filled by the stock collector."""
    buffer = VectorReplayBuffer(1000, count) if buffer is None else buffer
    collector = Collector(algorithm, vector(make_env, count), buffer, exploration_noise=True)
    collector.reset(gym_reset_kwargs={"seed": 0} if count == 1 else None)
    with policy_within_training_step(algorithm.policy):
        collector.collect(n_step=steps)
    return buffer


def update(algorithm, buffer, size=16, epochs=1):
    with policy_within_training_step(algorithm.policy):
        if isinstance(algorithm, OnPolicyAlgorithm):
            return algorithm.update(buffer, size, epochs)
        return algorithm.update(buffer, size)


def batch_of(algorithm, buffer, index):
    """The tensors that an off-policy step would get for these rows."""
    return algorithm.batch_of(buffer, index)


def weights(module):
    return {name: parameter.detach().cpu().clone() for name, parameter in module.named_parameters()}


def changed(before, module):
    return {name for name, value in weights(module).items() if not torch.equal(value, before[name])}


def reached(loss, module):
    """The names of the parameters that get a non-zero gradient."""
    named = {name: p for name, p in module.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
    return {name for name, grad in zip(named, grads, strict=True) if grad is not None and grad.abs().sum() > 0}


def assert_identical(a, b, path="state"):
    if isinstance(a, dict):
        assert a.keys() == b.keys(), path
        for key in a:
            assert_identical(a[key], b[key], f"{path}.{key}")
    elif isinstance(a, torch.Tensor | np.ndarray):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), err_msg=path)
    else:
        assert a == b, path


def snapshot(algorithm):
    return copy.deepcopy(algorithm.state_dict())


def quick_settings(algorithm):
    small = {"steps": 96, "batch_size": 16, "eval_every": 48, "eval_episodes": 2, "progress": False, "device": "cpu"}
    small |= {"num_envs": 2, "log_every": 24, "eval_max_steps": 20, **TINY}
    if "ppo" in algorithm:
        small |= {"collect_steps": 32, "epochs": 1}
    else:
        small |= {"collect_steps": 8, "warmup_steps": 32, "buffer_size": 500, "updates_per_step": 0.125}
    if algorithm in ("rnn-sac", "recurrent-ppo"):
        small |= MEMORY
    return small


def quick_train(algorithm, env, **settings):
    return tx.train(algorithm, env, **quick_settings(algorithm) | settings)


def rewrite_header(path, **changes):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    entries["tree.json"] = json.dumps(json.loads(entries["tree.json"]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def before_the_fetch(algorithm, buffer, size=16):
    """An update up to where the host would fetch its outputs."""
    with policy_within_training_step(algorithm.policy):
        if isinstance(algorithm, OnPolicyAlgorithm):
            return algorithm._epochs(algorithm._begin(Rows(buffer)), size, 2, algorithm._apply_schedules())
        algorithm.gradient_steps = 2
        algorithm._catch_up(Rows(buffer))
        return algorithm._bursts(Rows(buffer), size)[0]


def assert_same_run(a, b):
    metrics = [tx.Run(path).metrics() for path in (a, b)]
    assert all(columns.pop("seconds").size for columns in metrics)
    assert_identical(*metrics)
    for file in ("final.npz", "best.npz"):
        assert_identical(*(read_policy(Path(path, file))["policy"] for path in (a, b)))
    with (
        read_archive(Path(a, "checkpoint.npz"), "checkpoint") as one,
        read_archive(Path(b, "checkpoint.npz"), "checkpoint") as two,
    ):
        assert_identical(one["algorithm"], two["algorithm"])


def spy_on_batches(algorithm):
    batches, step = [], algorithm._step
    algorithm._step = lambda batch: (batches.append(batch), step(batch))[1]
    return batches


def solve(algorithm, env, **settings):
    """Enough training for an env that needs one right answer per step."""
    enough = {"ppo": 1536, "recurrent-ppo": 2048, "mappo": 2048}.get(algorithm, 600)
    usual = {"steps": enough, "gamma": 0.3, "lr": 0.01, "progress": False, "eval_every": 0, "hidden_sizes": (16,)}
    usual |= {"collect_steps": 128, "epochs": 4} if "ppo" in algorithm else {"batch_size": 32}
    return tx.train(algorithm, env, **usual | {"device": "cpu"} | settings)


def mean_return(run, env=None, **options):
    return tx.evaluate(run, episodes=20, env=env, **options).mean
