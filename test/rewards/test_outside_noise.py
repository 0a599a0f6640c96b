import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_run, build, mean_return, solve, update, vector

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows

LOAD, CLOCK, OTHER = range(3)


class Plant(gym.Env):
    """The action earns up to 1. The bill is 50 times a load that wanders, and 50 times a third field of that `kind`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def __init__(self, kind="outside", bill=50.0, ends="truncated", box=False):
        self.kind, self.bill, self.ends = kind, bill, ends
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if box else gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.load, self.other, self.speed, self.pipe = 0, self.np_random.normal(), 0.0, 0.0, [0.0] * 5
        self.start = float(self.load > 0)
        self.other = self.start if self.kind == "not yet" else 0.0
        return self.show(), {}

    def show(self):
        return np.array([self.load, self.t % 24, self.other, self.speed])

    def step(self, action):
        push = float(np.ravel(action)[0]) if np.ndim(action) else 2.0 * action - 1
        earned = push * np.sign(self.load)
        reward = earned - self.bill * (self.load + self.other)
        chance = self.np_random.normal(size=2)
        self.pipe.append(push)
        moved = {
            "outside": 0.0,
            "weakly": 0.06 * push,
            "late": 0.5 * self.pipe.pop(0),
            "through another": self.speed * np.sign(self.load),
            "by the load's sign": 0.5 * earned,
            "in its spread": 0.4 * chance[1] * push,
        }
        if self.kind == "not yet":
            self.other = self.start
        elif self.kind == "seldom":
            self.other = float(self.other or (push > 0 and chance[1] > 2.3))
        else:
            self.other = 0.9 * self.other + 0.4 * chance[1] + moved[self.kind]
        self.t, self.load, self.speed = self.t + 1, 0.9 * self.load + 0.4 * chance[0], 0.5 * self.speed + 0.5 * push
        over = self.t == 96
        terminated = {"truncated": False, "deadline": over, "by the action": self.t > 60 and self.speed > 0.9}[
            self.ends
        ]
        return self.show(), reward, terminated, over and not terminated, {"earned": earned}


def watched(steps=4400, **options):
    """The stage after so many random steps, and the rewards before and after the pipeline."""
    algorithm = build(tx.DQN, Plant, remove_outside_noise=True)
    collector = tx.FastCollector(algorithm, vector(lambda: Plant(**options)), tx.FastReplayBuffer(steps, 2), seed=0)
    for _ in range(steps // 1100):
        collector.collect(n_step=1100, random=True)
        update(algorithm, collector.buffer)
    index = (rows := Rows(collector.buffer)).everything()
    pipeline = algorithm.reward_pipeline
    return pipeline.outside_noise, rows.columns["rew"][index], pipeline.read(rows, index), collector.buffer[index]


@pytest.mark.parametrize("ends", ["truncated", "deadline"])
def test_only_what_the_action_earned_is_left(ends):
    stage, before, after, rows = watched(ends=ends)
    assert stage.fields.tolist() == [LOAD, CLOCK, OTHER]
    earned = (2 * rows.act - 1) * np.sign(rows.obs[:, LOAD])
    assert before.std() > 50
    assert (after - earned).std() < 0.3  # A fit of 100 features to 2,048 rows leaves about 0.22.


@pytest.mark.parametrize(
    "kind", ["weakly", "late", "through another", "by the load's sign", "in its spread", "seldom", "not yet"]
)
def test_a_field_that_actions_move_is_never_used(kind):
    stage, before, after, rows = watched(kind=kind)
    assert OTHER not in stage.fields
    slope = np.linalg.lstsq(np.c_[rows.obs, np.ones(len(rows))], after - before)[0][OTHER]
    assert abs(slope) < 5  # Of the 50 that the field costs.


@pytest.mark.parametrize("options", [{"ends": "by the action"}, {"bill": 0.0}])
def test_it_stands_aside_where_it_could_do_harm_or_no_good(options):
    _, before, after, _ = watched(**options)
    np.testing.assert_array_equal(before, after)


def test_one_early_termination_ends_it_and_gives_old_rows_their_rewards_back():
    algorithm = build(tx.DQN, Plant, remove_outside_noise=True)
    env = Plant()
    collector = tx.FastCollector(algorithm, vector(lambda: env, 1), tx.FastReplayBuffer(4000, 1), seed=0)
    changed = []
    for steps, env.ends in ((2400, "truncated"), (1000, "by the action")):
        collector.collect(n_step=steps, random=True)
        update(algorithm, collector.buffer)
        index = (rows := Rows(collector.buffer)).everything()
        changed.append((algorithm.reward_pipeline.read(rows, index) != rows.columns["rew"][index]).mean())
    assert changed == [1, 0]


@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 6144), ("dqn", 4000)])
def test_a_large_bill_does_not_hide_the_choice(algorithm, steps):
    run = solve(algorithm, lambda: Plant(bill=500.0), steps=steps, gamma=0.9)
    assert mean_return(run, lambda: Plant(bill=0.0)) > 70  # Of 96. Chance earns 0.


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_resumed_run_is_the_same(algorithm):
    class Cut(Exception):
        pass

    def cut(progress):
        if progress.step >= 3000:
            raise Cut

    settings = {
        "steps": 5000,
        "progress": False,
        "eval_every": 5000,
        "eval_episodes": 1,
        "verdict_episodes": 0,
        "hidden_sizes": (8,),
    }
    settings |= {"updates_per_step": 0.05} if algorithm == "dqn" else {"epochs": 1}
    whole = tx.train(algorithm, Plant, **settings)
    with pytest.raises(Cut):
        tx.train(algorithm, Plant, out="cut", callbacks=[cut], **settings)
    assert_same_run(whole, tx.resume("cut", env=Plant, callbacks=[]))
