"""What self-play learns from, and how it picks its best policy."""

import contextlib
import copy
import functools

import numpy as np
import pytest
import torch
from awkward_envs import Nim
from gymnasium import spaces
from helpers import quick_train

import tianshou_ext as tx
from tianshou_ext.nets.encoders import Encoder
from tianshou_ext.plan.plan import Plan
from tianshou_ext.replay.rows import Rows
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.training.build.setup import build
from tianshou_ext.training.periodic.run_state import RunState
from tianshou_ext.training.periodic.scoring import lead_over_best
from tianshou_ext.training.periodic.stopping import StopRules


@pytest.fixture
def set_up(request):
    def made(algorithm, env, **settings):
        request.addfinalizer((stack := contextlib.ExitStack()).close)
        return build(
            Plan.resolve(algorithm, env, {"num_envs": 2, "opponent_pool": 0, "device": "cpu"} | settings), stack
        )

    return made


def games_in(rows, ring):
    """Each as (stones before, stones taken, reward) for every move, and the stones that it was shown next."""
    index = rows.offsets[ring] + np.arange(rows.lengths[ring])
    stones, after = (rows.columns[key]["stones"][index] for key in ("obs", "obs_next"))
    moves = np.c_[stones, rows.columns["act"][index] + 1, rows.columns["rew"][index], after].astype(int)
    return np.split(moves, np.flatnonzero(rows.columns["terminated"][index]) + 1)[:-1]


@pytest.mark.parametrize("algorithm", ["ppo", "recurrent-ppo", "dqn"])
def test_the_other_seats_rows_are_the_other_half_of_each_game(set_up, algorithm):
    setup = set_up(algorithm, functools.partial(Nim, (7,)))
    setup.algorithm.policy.is_within_training_step = True
    setup.collector.collect(n_step=200)
    rows = Rows(setup.collector.buffer)
    assert (len(rows.lengths), rows.env_steps) == (4, 200)
    if algorithm == "recurrent-ppo":
        assert rows.columns["policy"]["memory"]["actor"][rows.offsets[2] :].any()
    for env in range(2):
        pairs = list(zip(games_in(rows, env), games_in(rows, env + 2), strict=True))
        assert len(pairs) > 20
        for ours, theirs in pairs:
            moves = sorted([*ours.tolist(), *theirs.tolist()], reverse=True)
            assert [move[0] for move in moves] == [7, *(move[0] - move[1] for move in moves[:-1])]
            assert [move[2] for move in moves] == [0] * (len(moves) - 2) + [-1, 1]
            assert theirs[:-1, 3].tolist() == theirs[1:, 0].tolist()


def test_an_earlier_policys_moves_are_not_learnt_from(set_up, monkeypatch):
    monkeypatch.setattr("tianshou_ext.collect.self_play._CURRENT_SHARE_ALL_SEATS", 0)
    setup = set_up("ppo", functools.partial(Nim, (7,)), opponent_pool=1)
    setup.collector.stepper._remember(0, setup.algorithm.policy.state_dict())
    setup.collector.collect(n_step=40)
    assert Rows(setup.collector.buffer).lengths.tolist() == [20, 20, 0, 0]


def test_ppos_schedules_count_the_learners_moves_alone():
    seen = []
    quick_train("ppo", Nim, callbacks=[lambda at: seen.append((at.step, at.algorithm.progress["env_steps"]))])
    assert seen[-1] == (96, 96)


def test_a_duel_tells_the_stronger_of_two_policies_and_leaves_the_evaluation_as_it_was(set_up):
    """With 2 stones left, taking both wins and taking one loses."""
    setup = set_up("ppo", functools.partial(Nim, (2,)), duel_episodes=30)
    policy, states = setup.algorithm.policy, []
    for bias in ([9.0, 0.0], [0.0, 9.0]):
        policy.actor.head.layers[-1].bias.data.copy_(torch.tensor(bias))
        states.append(copy.deepcopy(policy.state_dict()))
    weak, strong = states
    assert lead_over_best(setup, RunState(), int) is None
    assert lead_over_best(setup, RunState(champion=strong), int) == 0
    lead = lead_over_best(setup, RunState(champion=weak), int)
    assert lead > 1.5
    policy.load_state_dict(weak)
    assert lead_over_best(setup, RunState(champion=strong), int) == -lead
    assert {type(player).__name__ for player in setup.eval_envs.workers[0].env.players.values()} == {"RandomPlayer"}


def test_the_duel_decides_which_policy_is_kept_whatever_the_score():
    rules = StopRules(None, state := RunState())
    kept = [rules.note_score(score, 0.0, True, lead) for score, lead in [(0.9, None), (0.5, 0.2), (1.0, -0.1), (0, 0)]]
    assert (kept, state.stale_evaluations) == ([True, True, False, True], 2)
    run = quick_train("ppo", Nim, steps=320, eval_every=32, lr=0.05)
    steps, leads = run.metrics()["step"], run.metrics()["eval/lead_over_best"]
    assert read_policy(run.path / "best.npz")["step"] == steps[leads >= 0][-1]


def test_a_board_encoder_tells_the_edge_from_an_empty_cell():
    space = spaces.Box(0, 1, (6, 7, 2), np.int8)
    cells = Encoder(space, board=8)(torch.zeros(1, 6, 7, 2)).view(8, 6, 7)
    assert torch.equal(cells[:, 1, 1], cells[:, 3, 4])
    assert not any(torch.equal(cells[:, 1, 1], cells[:, *place]) for place in [(0, 1), (5, 1), (1, 0), (1, 6)])


def test_limits_rule_out_the_other_seats():
    with pytest.raises(tx.UsageError, match="rule out all_seats"):
        quick_train("ppo", Nim, limits={"cost": 1}, all_seats=True)
