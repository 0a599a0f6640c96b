"""A game's result, over all its seats."""

import functools
import shutil
from typing import ClassVar

import pytest
from gymnasium import spaces
from helpers import mean_return, quick_train, solve
from pettingzoo import AECEnv
from torch import nn

import tianshou_ext as tx
from tianshou_ext.store.policy_file import read_policy


class OneRound(AECEnv):
    """Each seat bids once and leaves with its pay, which `pay` gives from the seat's number and the bids so far."""

    metadata: ClassVar = {}
    BID = spaces.Discrete(3)

    def __init__(self, pay, seats=3, together=False, accumulates=True):
        self.pay, self.together, self.accumulates = pay, together, accumulates
        self.possible_agents = [f"p_{i}" for i in range(seats)]

    def observation_space(self, agent):
        return self.BID

    action_space = observation_space

    def observe(self, agent):
        return len(self.bids) % 3

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.bids = list(self.possible_agents), "p_0", []
        for name, start in (("rewards", 0), ("_cumulative_rewards", 0), ("terminations", False), ("infos", {})):
            setattr(self, name, dict.fromkeys(self.agents, start))
        self.truncations = dict(self.terminations)

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            self._was_dead_step(None)
            self.agent_selection = next(iter(self.agents), mover)
            return
        self.bids.append(int(action))
        self._clear_rewards()
        if self.together and len(self.bids) < len(self.agents):
            self.agent_selection = self.agents[len(self.bids)]
            return
        for agent in self.agents if self.together else [mover]:
            self.terminations[agent], self.rewards[agent] = True, self.pay(int(agent[2:]), self.bids)
        if self.accumulates:
            self._accumulate_rewards()


def fixed(*pays):
    return functools.partial(OneRound, lambda seat, bids: pays[seat], len(pays))


@pytest.mark.parametrize(
    ("pays", "results"),
    [((0, 0, 1), "losses losses wins"), ((5, 2, 5), "wins losses wins"), ((0, 0), "draws draws")],
)
def test_a_seat_that_leaves_early_is_judged_once_all_have_played(pays, results):
    outcomes = tx.evaluate(quick_train("ppo", fixed(*pays)), env=fixed(*pays), episodes=20).outcomes
    assert " ".join(kind for seat in sorted(outcomes) for kind, count in outcomes[seat].items() if count) == results


def test_an_opponents_name_is_not_a_prefix_of_another():
    env, others = fixed(*range(12)), {f"p_{i}": "random" for i in range(1, 12)}
    run = quick_train("ppo", env, opponents=others)
    assert list(tx.evaluate(run, env=env, episodes=10, opponents={"p_1": "random"}).outcomes) == ["p_0"]


def test_a_cooperative_game_is_played_with_its_partners():
    env = functools.partial(OneRound, lambda seat, bids: float(bids == [2, 1]), 2, together=True)
    run = solve("ppo", env, eval_every=768)
    assert mean_return(run, env) == run.metrics()["eval/score"][-1] == 1
    assert mean_return(run, env, opponents="random") < 0.7


def test_rewards_that_are_never_accumulated_are_refused():
    with pytest.raises(tx.UsageError, match="_accumulate_rewards"):
        quick_train("ppo", functools.partial(fixed(1, 2), accumulates=False))


def embedding(space):
    return nn.Embedding(space.n, 4)


def test_a_run_with_an_encoder_can_be_an_opponent():
    rival = quick_train("ppo", fixed(1, 2), encoder=embedding)
    assert tx.evaluate(quick_train("dqn", fixed(1, 2), opponents={"p_0": rival}), env=fixed(1, 2)).mean == 2


def test_the_best_policy_is_scored_again_when_its_opponent_has_changed():
    def game(sign):
        return functools.partial(OneRound, lambda seat, bids: sign * bids[0], 2, together=True)

    high, low = (solve("ppo", game(sign), steps=512, opponents={"p_1": "random"}) for sign in (1, -1))
    run = quick_train("ppo", game(1), opponents={"p_0": high})
    assert read_policy(run.path / "best.npz")["score"] == 2
    shutil.copy(low.path / "final.npz", high.path)
    tx.resume(run, 144, env=game(1))
    assert read_policy(run.path / "best.npz")["score"] == 0
