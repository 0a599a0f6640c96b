"""Fixed opponents, self-play, and other forms of a team's env."""

import functools
import warnings

import numpy as np
import pettingzoo
import pytest
from awkward_envs import (
    BIT,
    Nim,
    Pair,
    best_nim_move,
    variant,
)
from gymnasium import spaces
from helpers import (
    assert_same_run,
    changed,
    mean_return,
    quick_train,
    solve,
    weights,
)

import tianshou_ext as tx
from tianshou_ext.envs.several.seats import OUTCOME, PreviousBySeat
from tianshou_ext.prepare.opponents import Opponents


def seated(seat, opponent, pile):
    return Opponents(evaluating=True).one_seat(
        Nim((pile,)), {"second" if seat == "first" else "first": opponent}, "ppo"
    )


def test_the_losers_last_move_gets_its_penalty():
    env = seated("first", best_nim_move, 3)
    assert env.reset(seed=0)[0]["stones"] == 3
    obs, reward, terminated, _, info = env.step(0)
    assert (obs["stones"], reward, terminated, info[OUTCOME]) == (0, -1, True, -1)
    env = seated("second", lambda obs: 0, 3)
    assert env.reset(seed=0)[0]["stones"] == 2
    assert env.step(1)[1:3] == (1, True)


def test_a_game_lost_before_the_first_turn_still_counts():
    env = seated("second", best_nim_move, 2)
    env.reset(seed=0)
    assert env.step(0)[1:3] == (-1, True)


def test_an_opponents_illegal_move_is_refused():
    for move, words in [(1, "mask forbids"), (7, "not in Discrete")]:
        with pytest.raises(tx.UsageError, match=words):
            seated("second", lambda obs, move=move: move, 1).reset(seed=0)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_self_play_finds_the_winning_rule(algorithm):
    run = solve(algorithm, Nim, gamma=0.9, steps=4096 if algorithm == "ppo" else 2000, eval_every=10**5)
    agent = tx.load(run)
    for stones in (2, 4, 5, 7):
        assert agent.act({"stones": stones, "action_mask": [1, 1]}) == stones % 3 - 1
    first = tx.evaluate(run, env=functools.partial(Nim, (7,)), opponents=best_nim_move, episodes=30).outcomes
    assert first["first"]["losses"] == first["second"]["wins"] == 0 < first["first"]["wins"] * first["second"]["losses"]
    assert tx.evaluate(run, opponents=run.path, episodes=30).outcomes.keys() == {"first", "second"}
    assert run.metrics()["eval/first/wins"][-1] > 0.5


@pytest.mark.parametrize(("algorithm", "vector_env"), [("recurrent-ppo", "inline"), ("dqn", "subprocess")])
def test_a_run_with_a_pool_of_opponents_resumes_exactly(algorithm, vector_env):
    options = {"steps": 192, "eval_every": 32, "opponent_pool": 3, "vector_env": vector_env, "lr": 0.02}
    whole = quick_train(algorithm, "classic/tictactoe-v3", **options)
    cut = quick_train(algorithm, "classic/tictactoe-v3", callbacks=[lambda at: at.step == 96 and at.stop()], **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be replayed")
        assert_same_run(whole, tx.resume(cut, callbacks=[]))


def test_each_seat_sees_its_own_previous_action():
    env = PreviousBySeat(Opponents().one_seat(Nim((7,)), None, "ppo"))
    env.reset(seed=0)
    assert [env.step(action)[0]["prev_action"].tolist() for action in (1, 0, 0)] == [[0, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize("game", [name for name in pettingzoo.aec_registry if name.startswith("classic/")])
def test_every_classic_game_trains_by_id(game):
    run = quick_train("ppo", game, steps=8, num_envs=1, eval_episodes=1, eval_max_steps=4)
    untrained = quick_train("ppo", game, steps=8, num_envs=1, eval_every=0, lr=1e-30)
    assert changed(weights(tx.load(untrained).policy), tx.load(run).policy)
    assert np.isfinite(run.metrics()["eval/score"][-1])


def test_one_seat_of_a_parallel_env_learns_against_the_rest():
    run = solve("dqn", Pair, opponents={"agent_0": "random"})
    assert mean_return(run) == 1
    team = solve("mappo", Pair, opponents={"agent_0": run})
    assert tx.evaluate(team, episodes=5).agent_returns.keys() == {"agent_1"}
    assert mean_return(team) == 1
    for algorithm, opponents, words in [
        ("ppo", None, "mappo or maddpg"),
        ("mappo", "random", "which agents"),
        ("ppo", {"ag": "random"}, "none is left"),
        ("ppo", {"agnt_0": "random"}, "Did you mean 'agent_0'"),
    ]:
        with pytest.raises(tx.UsageError, match=words):
            quick_train(algorithm, Pair, opponents=opponents)


def test_a_trained_team_can_be_played_against_another():
    result = tx.evaluate(solve("mappo", Pair), opponents={"agent_1": lambda obs: 1 - int(obs[0])}, episodes=10)
    assert {agent: returns.mean() for agent, returns in result.agent_returns.items()} == {"agent_0": 1, "agent_1": 0}
    assert result.mean == 1


@pytest.mark.parametrize(
    ("algorithm", "env"), [("mappo", "Foraging-8x8-2p-2f-v3"), ("maddpg", "rware:rware-tiny-2ag-v2")]
)
def test_gymnasium_teams_train_by_id(algorithm, env):
    run, untrained = (quick_train(algorithm, env, episode_length=50, lr=lr) for lr in (0.01, 1e-30))
    assert changed(weights(tx.load(untrained).policy), tx.load(run).policy)
    assert np.isfinite([run.metrics()[f"eval/agent_{i}/return"][-1] for i in (0, 1)]).all()


def test_each_agent_of_a_tuple_team_gets_its_own_action():
    def step(self, actions):
        return (np.float32([0]),) * 12, list(actions), True, False, {}

    twelve = {
        "observation_space": spaces.Tuple([BIT] * 12),
        "action_space": spaces.Tuple([spaces.Discrete(1, start=i) for i in range(12)]),
    }
    make = variant(show=lambda self: (np.float32([0]),) * 12, step=step, **twelve)
    run = quick_train("mappo", make, steps=8, opponents={"agent_1": "random"})
    result = tx.evaluate(run, env=make, episodes=1)
    assert {int(agent[6:]): returns[0] for agent, returns in result.agent_returns.items()} == {
        i: i for i in range(12) if i != 1
    }
    assert result.mean == pytest.approx(65 / 11)


def test_an_opponent_given_by_prefix_replaces_the_one_trained_against():
    def make():
        return Pair(names=["foe_0", "hero"])

    rival, calls = quick_train("dqn", make, opponents={"hero": "random"}, out="rival"), []
    run = quick_train("mappo", make, steps=8, opponents={"foe_0": rival})
    rival.path.rename("moved")
    tx.evaluate(run, env=make, episodes=3, opponents={"foe": lambda obs: calls.append(obs) or 0})
    assert len(calls) == 3


class HeadStart(Pair):
    """Ten steps. The hider is alone for three, and the seeker then earns 1 a step."""

    def __init__(self):
        super().__init__(names=("hider", "seeker"))

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["hider"]
        return {"hider": np.float32([0])}, {"hider": {}}

    def step(self, actions):
        self.t += 1
        there = self.possible_agents[: 1 + (self.t >= 3)]
        self.agents = there * (self.t < 10)
        seen, ended, cut, infos = (dict.fromkeys(there, x) for x in (np.float32([0]), False, self.t == 10, {}))
        return seen, {agent: float(agent in actions) for agent in there}, ended, cut, infos


@pytest.mark.parametrize("algorithm", ["ppo", "maddpg", "mappo"])
def test_a_learner_that_joins_late_plays_its_part(algorithm):
    run = quick_train(algorithm, HeadStart, opponents={"hider": "random"}, verdict_episodes=0)
    assert (run.metrics()["train/return"][-1], tx.evaluate(run, episodes=2).mean) == (7, 7)
