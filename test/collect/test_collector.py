"""The fast collector and buffers, against the stock ones."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from helpers import CASES, assert_identical, build, case, vector
from tianshou.data import Batch, Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import VectorEnvNormObs
from tianshou.utils.torch_utils import policy_within_training_step
from toy_envs import Counter, Faulty, Strict, Unruly

import tianshou_ext as tx
from tianshou_ext.replay.frames import FrameStore, PrioritizedFrameStackBuffer, UniformFrameStackBuffer
from tianshou_ext.tree import from_batch


def stored(buffer):
    """What both collectors promise to store."""
    rows = from_batch(buffer[buffer.sample_indices(0)])
    rows["policy"].pop("hidden_state", None)
    rows["info"].pop("env_id", None)
    return rows


class Reseeded(gym.Wrapper):
    """Gives Crowd, which draws a new generator at every reset, a repeatable one."""

    resets = 0

    def reset(self, **kwargs):
        self.resets += 1
        return self.env.reset(seed=self.resets)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("prioritized", [False, True])
def test_stores_what_the_stock_parts_store(name, prioritized):
    options = {"alpha": 0.6, "beta": 0.4} if prioritized else {}
    stock = PrioritizedVectorReplayBuffer if prioritized else VectorReplayBuffer
    fast = tx.FastPrioritizedReplayBuffer if prioritized else tx.FastReplayBuffer
    results = []
    for collector_class, buffer_class in [
        (Collector, stock),
        (tx.FastCollector, fast),
        (tx.FastCollector, stock),
        (Collector, fast),
    ]:
        algorithm, make = case(name)
        envs = vector((lambda make=make: Reseeded(make())) if name == "maddpg" else make, 3)
        collector = collector_class(algorithm, envs, buffer_class(60, 3, **options), exploration_noise=True)
        collector.reset()
        rng, seen = np.random.default_rng(1), {}
        with policy_within_training_step(algorithm.policy):
            for i in range(8):  # Wraps around several times.
                count = int(rng.integers(3, 8))
                stats = collector.collect(**{"n_episode": count} if i == 7 else {"n_step": 3 * count})
                seen[i] = {"returns": stats.returns, "lens": stats.lens, "steps": stats.n_collected_steps}
                seen[i] |= {"rows": stored(collector.buffer), "open": collector.buffer.unfinished_index()}
        results.append(seen)
    for other in results[1:]:
        assert_identical(results[0], other)


@pytest.mark.parametrize("fast", [True, False])
def test_an_unruly_env_is_stored_faithfully(fast):
    algorithm = build(tx.DQN, Unruly)
    make = Unruly if fast else lambda: tx.CollectableEnv(Unruly())
    collector = (tx.FastCollector if fast else Collector)(algorithm, vector(make, 1), VectorReplayBuffer(9, 1))
    collector.collect(n_step=5, reset_before_collect=True)
    rows = collector.buffer[:5]
    assert not collector.buffer.hasnull()
    assert rows.obs.key_keys[:, 0].tolist() == [0, 1.5, 2.5, 3.5, 0]
    assert (rows.obs_next.pair.item_1 - rows.obs.pair.item_1 == 0.125).all()


def test_episode_lengths_survive_buffer_resets_and_small_buffers():
    algorithm = build(tx.PPO, lambda: gym.make("Pendulum-v1"))
    collector = tx.FastCollector(algorithm, vector(lambda: gym.make("Pendulum-v1"), 1), tx.FastReplayBuffer(16, 1))
    collector.collect(n_step=150)
    collector.reset_buffer(keep_statistics=True)
    assert collector.collect(n_step=50).lens.tolist() == [200]


def test_vector_env_wrappers_and_extra_info_are_kept():
    class Tagged(Counter):
        def _see(self):
            return super()._see()[0], {"t": self.t, "other": None}

    envs = VectorEnvNormObs(vector(Tagged))
    collector = tx.FastCollector(build(tx.DQN, Tagged), envs, tx.FastReplayBuffer(40, 2), info_keys=["t"])
    collector.collect(n_step=40)
    assert collector.buffer.obs.min() < 0
    assert list(collector.buffer.info.keys()) == ["t"]
    assert collector.buffer.info.t.min() == 1


@pytest.mark.parametrize(
    ("fault", "words"), [("obs", "obs of env 0 is nan at step 10"), ("reward", "reward of env 0 is inf")]
)
def test_values_that_are_not_finite_never_reach_the_buffer(fault, words):
    collector = tx.FastCollector(build(tx.DQN, Faulty), vector(lambda: Faulty(fault, 5)), tx.FastReplayBuffer(99, 2))
    with pytest.raises(tx.TrainingError, match=words):
        collector.collect(n_step=40)
    assert len(collector.buffer) == 8


def test_the_fast_buffer_checks_rows_from_the_stock_collector():
    row = Batch(obs=[[0.0]], act=[0], rew=[np.inf], terminated=[False], truncated=[False], obs_next=[[0.0]])
    with pytest.raises(tx.TrainingError, match="rew of env 1"):
        tx.FastReplayBuffer(4, 2).add(row, [1])


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("prioritized", [False, True])
def test_frame_stacks_read_back_exactly_from_one_copy(padding, prioritized, tmp_path):
    def make():
        return FrameStackObservation(Strict(spaces.Box(0, 255, (16, 16), np.uint8)), 4, padding_type=padding)

    def frame_buffer():
        return PrioritizedFrameStackBuffer(40, 2, alpha=1, beta=1) if prioritized else UniformFrameStackBuffer(40, 2)

    buffers = [frame_buffer(), tx.FastReplayBuffer(40, 2)]
    for buffer in buffers:
        algorithm = build(tx.DQN, make)
        collector = tx.FastCollector(algorithm, vector(make), buffer, seed=0)
        for steps in (50, 66):
            collector.collect(n_step=steps, reset_before_collect=True)
    tx.save_checkpoint(tmp_path / "c", algorithm, buffers[0])
    tx.load_checkpoint(tmp_path / "c", algorithm, loaded := frame_buffer())
    for key in ("obs", "obs_next"):
        assert_identical(buffers[0][:][key], buffers[1][:][key])
        assert_identical(loaded[:][key], buffers[1][:][key])
    # One frame per row, one or two per episode start, and the oldest row's stack.
    assert np.count_nonzero(buffers[0].store.uses) <= 40 + 2 * 8 + 2 * 4


def test_a_frame_store_reuses_its_room_and_grows_when_it_must():
    store, held, rng = FrameStore(np.zeros(5, np.uint8), 50), {}, np.random.default_rng(0)
    for _ in range(1000):
        frames = rng.integers(256, size=(3, 5), dtype=np.uint8)
        store.use(places := store.put(frames))
        held |= dict(zip(places.tolist(), frames, strict=True))
        if len(held) > 90:
            store.release(gone := rng.choice(list(held), 3, replace=False))
            held = {place: frame for place, frame in held.items() if place not in gone}
    assert (store.frames[list(held)] == list(held.values())).all()
    assert (len(held), len(store.frames)) == (90, 112)
