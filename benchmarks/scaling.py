"""How cost grows: with the number of agents, with the buffer, and over a recurrent update's bare networks.

    python benchmarks/scaling.py [agents buffer recurrent atari]

Needs an idle machine.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousCritic

import tianshou_ext as tx
from tianshou_ext.replay.frames import UniformFrameStackBuffer
from tianshou_ext.tree import from_batch, leaves


def medians(jobs: list[Callable[[], Any]], rounds: int) -> list[float]:
    """Milliseconds per call, with the jobs taking turns."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, seconds in zip(jobs, times, strict=True):
            started = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - started)
    return [1000 * statistics.median(seconds[1:]) for seconds in times]


def collector_for(algorithm: Any, make: Callable[[], Any], buffer: Any) -> tx.FastCollector:
    algorithm.policy.is_within_training_step = True
    return tx.FastCollector(algorithm, DummyVectorEnv([make] * buffer.buffer_num), buffer, True, seed=0)


def from_env(cls: Any, env: Any, **settings: Any) -> Any:
    return cls.from_spaces(env.observation_space, env.action_space, seed=0, device="cpu", **settings)


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def time_team(count: int, batch_size: int) -> None:
    env = tx.ParallelEnvAdapter(tx.make_env("mpe/simple_spread-v4", N=count))
    names, size, adam = env.agents, 6 * count, AdamOptimizerFactory()
    actors = {name: Net(state_shape=size, action_shape=5, hidden_sizes=[64, 64]) for name in names}
    bodies = {
        name: Net(state_shape=size * count, action_shape=5 * count, hidden_sizes=[64, 64], concat=True)
        for name in names
    }
    policy = tx.MADDPGPolicy(actors=actors, observation_space=env.observation_space, action_space=env.action_space)
    critics = {name: ContinuousCritic(preprocess_net=body) for name, body in bodies.items()}
    both = [from_env(tx.MADDPG, env), tx.MADDPG(policy=policy, critics=critics, policy_optim=adam, critic_optim=adam)]
    buffer = tx.FastReplayBuffer(100, 1)
    for algorithm in both:
        collector_for(algorithm, lambda: env, buffer).collect(n_step=50, random=True)
    batched, loop = medians([lambda a=a: a.update(buffer, batch_size) for a in both], 3 if count > 10 else 15)
    print(f"| {count} | {batch_size} | {batched:.1f} | {loop:.1f} | {loop / batched:.2f} |", flush=True)


def agents() -> None:
    print("| agents | batch | batched, ms | one network per agent, ms | ratio |\n|--:|--:|--:|--:|--:|")
    for count in (3, 10, 30):
        for batch_size in (128, 1024):
            time_team(count, batch_size)


def buffer() -> None:
    def make() -> Any:
        return tx.make_env("CartPole-v1")

    def loop(size: int) -> Callable[[], None]:
        algorithm, before = from_env(tx.DQN, make(), eps_end=1.0), resident_mb()
        rows = tx.FastReplayBuffer(size, 1)
        collector = collector_for(algorithm, make, rows)
        collector.collect(n_step=10_000)
        # Copies of real rows fill the rest, which collecting would take minutes to do.
        columns = leaves(from_batch(rows._meta))
        for column in columns:
            column.reshape(-1, 10_000, *column.shape[1:])[1:] = column[:10_000].copy()
        rows._lengths[0] = size
        stored, grown = sum(column.nbytes for column in columns) / 1e6, resident_mb() - before
        print(f"{size:,} rows: the arrays are {stored:.1f} MB, and the process grew {grown:.1f} MB.")

        def train() -> None:
            for _ in range(250):
                collector.collect(n_step=4)
                rows.hasnull()
                algorithm.update(rows, 64)

        return train

    loops = [loop(10_000), loop(1_000_000)]
    medians(loops, 1)
    before, (small, large) = resident_mb(), medians(loops, 15)
    print(f"DQN's speed with 1M rows is {small / large:.2f} of that with 10k.")
    print(f"Over those 32,000 steps on full buffers the process grew {resident_mb() - before:.1f} MB.")


def recurrent() -> None:
    def make() -> Any:
        return tx.PreviousActionReward(tx.make_env("tianshou_ext/PendulumNoVel-v1"))

    algorithm, rows = from_env(tx.RNNSAC, make()), tx.FastReplayBuffer(2000, 1)
    collector_for(algorithm, make, rows).collect(n_step=2000, random=True)
    batch = algorithm.batch_of(rows, np.arange(16) * 99)
    actor, act = algorithm.policy.actor, batch["act"]

    def features(net: Any) -> torch.Tensor:
        with torch.no_grad():
            state = net.unroll(batch["burn_obs"], batch["memory"]["actor"])[1]
        return net.unroll(batch["obs"], state)[0]

    def bare() -> None:
        """Every network pass that an update needs, and nothing else."""
        fresh = actor.head(features(actor))[0]
        with torch.no_grad():
            for net in algorithm.target.net.values():
                net.head(features(net), fresh)
        pairs = [(net, features(net)[:, :-1]) for net in algorithm.critics.values()]
        torch.autograd.grad(
            sum(net.head(x.detach(), fresh[:, :-1]).sum() for net, x in pairs), algorithm.policy_optim.params
        )
        torch.autograd.grad(sum(net.head(x, act).sum() for net, x in pairs), algorithm.critic_optim.params)

    update, networks = medians([lambda: algorithm.update(rows, 256), bare], 100)
    print(f"RNN-SAC: an update takes {update:.1f} ms, {update / networks:.2f} times its networks' {networks:.1f} ms.")


def atari() -> None:
    def make() -> Any:
        return tx.make_env("ALE/Pong-v5")

    algorithm, rows = from_env(tx.DQN, make(), hidden_sizes=(512,)), UniformFrameStackBuffer(1_000_000, 4)
    collector = collector_for(algorithm, make, rows)
    collector.collect(n_step=1000, random=True)
    before = resident_mb()
    collector.collect(n_step=40_000, random=True)
    grown = resident_mb() - before
    print(f"Pong: 40,000 transitions take {grown:.0f} MB, so 1M take {grown / 40:.1f} GB.")


def measure(part: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    part()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agents, buffer, recurrent, atari)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        # A process each, or memory that one part freed would hide the next one's growth.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(measure, parts[name]).result()
