import numpy as np
import pytest
from helpers import build, collect, update
from toy_envs import Aim

import tianshou_ext as tx
from tianshou_ext.replay.rows import Rows
from tianshou_ext.rewards.late_pay import ridge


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
    dqn = build(tx.DQN, env, share_late_pay=True)
    update(dqn, buffer := collect(dqn, env, 960))
    index = buffer.sample_indices(0)
    return dqn.way.read(Rows(buffer), index), buffer[index]


def test_each_step_gets_what_it_earned_and_the_buffer_keeps_what_was_paid():
    rewards, rows = learnt_rewards(Invoiced)
    assert np.corrcoef(rewards, rows.obs[:, 0] + 2 * rows.act)[0, 1] > 0.9
    assert rewards.sum() == pytest.approx(rows.rew.sum(), rel=0.01)
    assert not rows.rew[~rows.done].any()


@pytest.mark.parametrize("env", [lambda: Invoiced(late=False), lambda: Invoiced(lambda owed: float(owed > 20))])
def test_rewards_at_every_step_and_wins_stay_as_they_are(env):
    rewards, rows = learnt_rewards(env)
    assert rewards.tolist() == rows.rew.tolist()


def test_the_regression_finds_an_exact_law_and_ignores_noise():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 3))
    y = np.c_[x @ [1, -2, 0], rng.standard_normal(200)]
    weights = ridge(x.T @ x, x.T @ y, (y * y).sum(0), 200)
    assert weights[:, 0] == pytest.approx([1, -2, 0], abs=1e-3)
    assert weights[:, 1] == pytest.approx(0, abs=0.1)
