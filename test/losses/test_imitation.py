import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import BOX, batch_of, case, collect, reached

from tianshou_ext.algorithms.base.cloning import BehaviourCloning
from tianshou_ext.algorithms.base.expert_actions import expert_record
from tianshou_ext.losses.imitation import choice_loss, value_loss
from tianshou_ext.losses.reduce import spread_of
from tianshou_ext.plan.run import OffPolicyRun
from tianshou_ext.replay.buffers import FastPrioritizedReplayBuffer, FastReplayBuffer, rewrite
from tianshou_ext.replay.rows import Rows
from tianshou_ext.spaces.columns import Columns
from tianshou_ext.spaces.warp import ActionWarp
from tianshou_ext.training.periodic import imitation_floor
from tianshou_ext.training.periodic.run_state import RunState

T = torch.tensor


def test_the_losses_by_hand():
    assert value_loss(T([[1.0, 5, 9]]), T([[3.0, 4, 0]]), T([[0.5, 3, 0]])).tolist() == [5]
    assert value_loss(T([[1.0, 5]]), T([[3.0, 0]]), T([[4.0, 0]]), T(3.0)).tolist() == [2]
    logits, chosen = T([[[math.log(3), 0, 50]], [[1.0, 2, 3]]]), T([[[1.0, 0, 0]]] * 2)
    legal = T([[[True, True, False]], [[False] * 3]])
    expected = -(0.9 * math.log(3 / 4) + 0.1 * math.log(1 / 4))
    assert choice_loss(logits, chosen, legal, 0.2).tolist() == pytest.approx([expected, 0])
    assert spread_of(T([1.0, 5, 99]), T([0.5, 0.5, 0])) == 2


def test_choices_become_one_hot_columns():
    assert Columns(spaces.MultiDiscrete([2, 3])).of(torch.tensor([[1, 2]]), (1,)).tolist() == [[0, 1, 0, 0, 1]]
    assert Columns(BOX).of(torch.tensor([[0.5, -1]]), (1,)).tolist() == [[0.5, -1]]


def test_a_focus_has_the_scale_of_the_advice_and_still_reaches_the_bounds():
    every = np.ones(3, bool)
    focus = ActionWarp.around(
        np.array([-0.95, 0.0, -1.0]), np.array([0.01, 0.5, 0.0]), every, every, np.zeros((2, 3), bool)
    )
    assert focus.width.tolist() == [0.02, 0, 0], "wide advice, and a constant at a bound, keep the declared scale"
    assert focus.outward(np.array([[-1.0] * 3, [1.0] * 3])) == pytest.approx(np.array([[-1.0] * 3, [1.0] * 3]))
    inner = np.random.default_rng(0).uniform(-1, 1, (50, 3))
    assert focus.inward(focus.outward(inner)) == pytest.approx(inner)
    one_spread = np.diff(focus.inward(np.array([[-0.95] * 3, [-0.94] * 3]))[:, 0])
    assert one_spread == pytest.approx(2 * math.asinh(0.5) / (math.asinh(97.5) + math.asinh(2.5)))


def test_the_weight_of_imitation_fades_by_half_of_what_follows_the_copy():
    run = OffPolicyRun(steps=1100, copy_steps=100, start_from=abs, imitation=2.0)
    assert [run.imitation_at(step) for step in (0, 100, 350, 600, 1100)] == [2, 2, 0.25, 0, 0]


def test_imitation_comes_back_while_the_policy_is_behind_the_copy():
    state, found, copy = RunState(), [], np.array([10.0, 50, 90, 20, 70])
    imitation_floor.note_scores(state, copy, is_copy=True)
    for lead in (1, -5, -5, -5, -5, 0, 5):
        imitation_floor.note_scores(state, copy + lead + [0.1, -0.1, 0, 0.2, -0.2], is_copy=False)
        found.append(state.imitation_floor)
    assert found == pytest.approx([0, 0.03, 0.09, 0.27, 0.3, 0.21, 0.147])


@pytest.mark.parametrize(
    "make", [FastReplayBuffer, lambda *sizes: FastPrioritizedReplayBuffer(*sizes, alpha=1, beta=1)]
)
def test_kept_rows_outlive_the_others_and_keep_a_quarter_of_each_batch(make):
    def write(reward, ring):
        no, zero = np.zeros(1, bool), np.zeros((1, 1))
        rows = {"obs": zero, "obs_next": zero, "act": zero, "terminated": no, "truncated": no, "done": no}
        buffer.write(rows | {"rew": np.array([reward])}, [ring])

    buffer = make(100, 2)
    buffer.keep(3)
    for reward in (1.0, 2.0, 3.0):
        write(reward, 2)
    for step in range(500):
        write(0.0, step % 2)
    rng = np.random.default_rng(0)
    drawn = np.array([buffer.rew[Rows(buffer).sample(rng.random(40))] for _ in range(20)])
    assert set((drawn > 0).sum(1)) == {10}
    assert set(drawn.flat) == {0, 1, 2, 3}


def advised(name):
    algorithm, make_env = case(name)
    buffer = collect(algorithm, make_env, buffer=FastReplayBuffer(100, 2))
    index = Rows(buffer).ordered()[0]
    rewrite(buffer, {"policy": expert_record(buffer.act[index])}, index)
    BehaviourCloning(algorithm).measure(Rows(buffer))
    return algorithm, buffer, index


def test_dqn_adds_a_cross_entropy_in_the_unit_of_its_targets():
    algorithm, buffer, index = advised("dqn-auto")
    plain = algorithm._critic_loss(batch_of(algorithm, buffer, index))[0]
    algorithm.imitation = 2.0
    batch = batch_of(algorithm, buffer, index)
    spread = algorithm._target(batch).std(correction=0)
    q = algorithm.policy.output({"obs": algorithm.policy.normalized(batch["obs"])})
    entropy = torch.nn.functional.cross_entropy(q / (0.1 * spread), batch["act"].view(-1), label_smoothing=0.01)
    added = algorithm._critic_loss(batch)[0] - plain
    assert added.item() == pytest.approx((2 * 0.1 * spread**2 * entropy).item(), rel=1e-3)
    assert reached(added, algorithm.policy)
