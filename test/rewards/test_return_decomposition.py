import numpy as np
import pytest
from gymnasium import spaces
from helpers import build, collect, quick_train, update, vector
from tianshou.data import VectorReplayBuffer
from toy_envs import Aim

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.return_decomposition import ridge


class Invoiced(Aim):
    """A step earns its first field, and 2 more for action 1. `pay` turns 20 steps' sum into the last reward."""

    def __init__(self, pay=float, late=True):
        super().__init__()
        self.pay, self.late, self.owed = pay, late, 0.0

    def step(self, action):
        earned, self.t = self.fields[0] + 2 * action, self.t + 1
        self.owed, over = earned + self.owed * (self.t > 1), self.t == 20
        return self._see(), self.pay(self.owed) * over if self.late else earned, over, False, {}


def learnt_rewards(env):
    dqn, buffer = build(tx.DQN, env, share_late_pay=True), VectorReplayBuffer(4000, 2)
    collector = tx.FastCollector(dqn, vector(env), buffer, seed=0)
    for _ in range(10):
        collector.collect(n_step=320, random=True)
        update(dqn, buffer)
    index = buffer.sample_indices(0)
    return dqn.reward_pipeline.read(Rows(buffer), index), buffer[index]


def test_each_step_gets_what_it_earned_and_the_buffer_keeps_what_was_paid():
    rewards, rows = learnt_rewards(Invoiced)
    assert np.corrcoef(rewards, rows.obs[:, 0] + 2 * rows.act)[0, 1] > 0.9
    assert rewards.reshape(-1, 20).sum(1) == pytest.approx(rows.rew[rows.done]), "each episode keeps its return"
    assert not rows.rew[~rows.done].any()


@pytest.mark.parametrize(
    "env",
    [
        lambda: Invoiced(late=False),
        lambda: Invoiced(lambda owed: float(owed > 20)),
        lambda: Invoiced(lambda owed: np.sin(3 * owed)),
    ],
)
def test_rewards_at_every_step_wins_and_pay_that_the_fit_cannot_predict_stay_as_they_are(env):
    rewards, rows = learnt_rewards(env)
    assert rewards.tolist() == rows.rew.tolist()


def test_sharing_goes_on_once_every_return_is_the_same():
    class Steady(Invoiced):
        def step(self, action):
            self.fields = np.zeros_like(self.fields)
            return super().step(action)

    dqn, buffer = build(tx.DQN, Steady, share_late_pay=True), VectorReplayBuffer(8000, 2)
    collector = tx.FastCollector(dqn, vector(Steady), buffer, seed=0)
    for turn in range(14):
        solved = turn >= 10
        collector.steer = (lambda decision, actions: np.ones_like(actions)) if solved else None
        collector.collect(n_step=320, random=not solved)
        update(dqn, buffer)
    stage = dqn.reward_pipeline.return_decomposition
    assert set(stage.state["tests"][:, 0, 0]) == {40}
    assert stage.unexplained < 0.01


def test_many_actions_add_few_features():
    class Many(Invoiced):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(2000)

    dqn = build(tx.DQN, Many, share_late_pay=True)
    update(dqn, collect(dqn, Many, 400))
    assert len(dqn.reward_pipeline.return_decomposition.state["xx"]) < 250


def test_a_run_that_starts_from_another_learns_its_own_envs_rewards(monkeypatch):
    read, update_ = [], tx.DQN.update

    def spy(self, buffer, size):
        stats, index = update_(self, buffer, size), buffer.sample_indices(0)
        read.append(np.ptp(self.reward_pipeline.read(Rows(buffer), index) - buffer.rew[index]) < 1e-9)  # Centered.
        return stats

    monkeypatch.setattr(tx.DQN, "update", spy)
    settings = {"steps": 3200, "collect_steps": 160, "updates_per_step": 0.01, "buffer_size": 4000, "eval_every": 0}
    first = quick_train("dqn", Invoiced, **settings)
    assert not read[-1]
    read.clear()
    quick_train("dqn", lambda: Invoiced(late=False), start_from=first, **settings | {"steps": 640})
    assert set(read) == {True}


def test_the_regression_finds_an_exact_law_and_ignores_noise():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 3))
    y = np.c_[x @ [1, -2, 0], rng.standard_normal(200)]
    weights = ridge(x.T @ x, x.T @ y, (y * y).sum(0), 200)
    assert weights[:, 0] == pytest.approx([1, -2, 0], abs=1e-3)
    assert weights[:, 1] == pytest.approx(0, abs=0.1)
