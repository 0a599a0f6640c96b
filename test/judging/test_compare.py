import functools
import json

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import Echo, Ledger, Nim, Pair, best_nim_move, variant
from gymnasium import spaces
from helpers import quick_train
from judged_envs import SHOWS, Dial, half, perfect

import tianshou_ext as tx
from tianshou_ext.cli import main


def test_pairing_removes_the_luck_and_the_seeds_repeat_the_episodes():
    result = tx.compare({"perfect": perfect, "half": half, "random": "random"}, env=Dial, episodes=60)
    mean, low, high = result.difference("perfect", "half")
    assert low < 1.25 < high < low + 0.3 < 10 < result["half"].high - result["half"].low
    assert result.difference("half", "perfect") == pytest.approx((-mean, -high, -low))
    env, own = Dial(), []
    for seed in result["half"].seeds:
        obs, steps = env.reset(seed=seed)[0], []
        for _ in range(5):
            obs, reward, *_ = env.step(half(obs))
            steps.append(reward)
        own.append(sum(steps))
    assert result["half"].returns == pytest.approx(own)
    assert "perfect less this" in str(result)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("ppo", Dial),
        ("recurrent-ppo", "CartPole-v1"),
        ("mappo", "mpe/simple_spread-v4"),
        ("dqn", Nim),
        ("dqn", "Taxi-v4"),
    ],
)
def test_a_run_scores_the_same_in_compare_and_in_evaluate(algorithm, env):
    run = quick_train(algorithm, env, verdict_episodes=0)
    alone, together = (
        tx.evaluate(run, episodes=7),
        tx.compare({"run": run, "loaded": tx.load(run), "random": "random"}, episodes=7),
    )
    for name in ("run", "loaded"):
        assert together[name].returns == pytest.approx(alone.returns, rel=1e-4)
    assert together["random"].seeds == alone.seeds


def test_rules_with_state_with_info_and_with_other_parameters():
    class Counting:
        def reset(self):
            self.steps = 0

        def __call__(self, obs, info):
            assert info.get("step", 0) == self.steps
            self.steps += 1
            return [float(obs[0])]

    rule = Counting()
    result = tx.compare(
        {"state": rule, "class": Counting, "default": lambda obs, gain=1: gain * obs[0]},
        env=Dial,
        env_kwargs={"bill": 0},
        episodes=12,
    )
    assert [own.mean for own in result.values()] == [0, 0, 0]
    assert not vars(rule)


@pytest.mark.parametrize("action", [np.nan, [0, 0], "up", None])
def test_a_bad_action_is_refused_with_the_observation(action):
    with pytest.raises(tx.UsageError, match=r"'rule' chose .*The observation was array"):
        tx.compare({"rule": lambda obs: action}, env=Dial)


def test_an_action_beyond_the_bounds_is_clipped():
    with pytest.warns(UserWarning, match="clipped"):
        result = tx.compare({"far": lambda obs: 50, "edge": lambda obs: 1}, env=Dial, episodes=3)
    assert result.difference("far", "edge").mean == 0


def test_teams_and_games():
    def copy_bit(obs):
        return int(obs[0])

    players = {"each": {"agent": copy_bit}, "whole": lambda obs: {a: copy_bit(own) for a, own in obs.items()}}
    result = tx.compare(
        players | {"one": {"agent_0": copy_bit, "agent_1": lambda obs: 1 - copy_bit(obs)}}, env=Pair, episodes=6
    )
    assert [own.mean for own in result.values()] == [1, 1, 0.5]
    with pytest.raises(tx.UsageError, match="no player for agent_1"):
        tx.compare({"rule": {"agent_0": copy_bit}}, env=Pair)
    game = tx.compare({"best": best_nim_move, "random": "random"}, env=Nim)
    assert game.difference("best", "random").low > 0
    assert game["best"].outcomes.keys() == {"first", "second"}


def test_it_says_where_there_is_no_interval_or_no_pairing():
    same = tx.compare({"a": perfect, "b": half}, env=SHOWS["repeated_episodes"], episodes=4)
    assert np.isnan(same.difference("a", "b")[1:]).all()
    assert "no interval" in str(same)
    assert "ignores its seed" in str(tx.compare({"a": half}, env=SHOWS["ignores_seed"], episodes=4))


def test_an_env_that_walks_through_data_gives_every_player_the_same_records():
    Ledger.visited.clear()
    assert tx.compare({"a": "random", "b": "random"}, env=Ledger, episodes=9).difference("a", "b").mean == 0
    assert Ledger.visited == set(range(9))


KEYS = ["step:sum", "step:mean", "step:min", "step:max", "alarm:sum", "step"]


@pytest.mark.parametrize("kind", ["inline", "subprocess", "NextStep", "SameStep"])
def test_info_is_summed_up_over_an_episode(kind):
    native = kind.endswith("Step")
    env = functools.partial(gym.vector.SyncVectorEnv, [Dial] * 2, autoreset_mode=kind) if native else Dial
    run = quick_train("ppo", env, log_info=KEYS, score="info/step:sum", vector_env="inline" if native else kind)
    results = [
        tx.evaluate(run, env=env, episodes=3),
        tx.compare({"rule": half}, env=env, episodes=3, log_info=KEYS)["rule"],
    ]
    for key, value in zip(KEYS, [15, 3, 1, 5, 1, 5], strict=True):
        assert [run.metrics()[f"{scope}/info/{key}"][-1] for scope in ("train", "eval")] == [value] * 2
        assert [result.info[key].tolist() for result in results] == [[value] * 3] * 2
    assert run.metrics()["eval/score"][-1] == 15


def test_a_key_as_written_wins_a_missing_one_warns_and_success_comes_unasked():
    env = variant(tell=lambda self: {"n": 1, "n:sum": 7, "success": np.array([self.left == 0])})
    with pytest.warns(UserWarning, match=r"no step .* info\['typo'\]"):
        info = tx.compare({"a": "random"}, env=env, episodes=1, log_info=["n:sum", "typo:max"])["a"].info
    assert (info["n:sum"], info["success"]) == (7, 1)
    assert quick_train("dqn", env).metrics()["train/info/success"][-1] == 1
    assert tx.compare({"a": {"agent": lambda obs: int(obs[0])}}, env=Pair, episodes=2, log_info=["paid:sum"])["a"].info[
        "paid:sum"
    ].tolist() == [1, 1]


def test_what_the_caller_gives_wins_over_the_saved_env_kwargs():
    run = quick_train("ppo", Dial, env_kwargs={"bill": 1e6}, verdict_episodes=0)
    assert tx.evaluate(run, episodes=5).mean < -1e4
    for given in ({"env_kwargs": {"bill": 0}}, {"env": functools.partial(Dial, bill=0)}, {"env": lambda: Dial(0)}):
        assert tx.evaluate(run, episodes=5, **given).mean > -10


def test_players_that_do_not_fit_are_refused():
    runs = {"dial": quick_train("ppo", Dial, verdict_episodes=0), "echo": quick_train("ppo", Echo, verdict_episodes=0)}
    for players, options, words in [
        (runs, {}, "differ in their env"),
        (runs, {"env": Dial}, "'echo' does not fit"),
        ({"a": half}, {}, "say where they play"),
        ({"a": "nowhere"}, {"env": Dial}, "there is no 'nowhere'"),
        ([half], {}, "a dict of players"),
    ]:
        with pytest.raises(tx.UsageError, match=words):
            tx.compare(players, **options)


def test_the_commands_give_json(capsys):
    run = quick_train("ppo", Dial, out="a=b", verdict_episodes=0)
    assert (
        main(
            [
                "compare",
                "a=b",
                "rule=judged_envs:perfect",
                "random",
                "--episodes",
                "4",
                "--env-kwargs",
                "bill=0",
                "--json",
            ]
        )
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["differences"]["rule"]["a=b"]["mean"] == pytest.approx(
        -tx.evaluate(run, episodes=4, env_kwargs={"bill": 0}).mean
    )
    assert main(["eval", "a=b", "--episodes", "1", "--log-info", "step:max", "--json"]) == 0
    alone = json.loads(capsys.readouterr().out)
    assert (alone["low"], alone["seeds"], alone["info"]["step:max"]["mean"]) == (
        None,
        result["players"]["rule"]["seeds"][:1],
        5,
    )


def test_an_agent_warns_once_of_a_sensor_far_outside_its_training(recwarn):
    import onnx

    space = spaces.Dict({"kelvin": spaces.Box(-np.inf, np.inf, (2,)), "mode": spaces.Discrete(2)})
    env = variant(
        observation_space=space, show=lambda self: {"kelvin": np.float32([290 + self.bit, 0]), "mode": self.bit}
    )
    for algorithm in ("ppo", "rnn-sac"):
        run = quick_train(algorithm, env, verdict_episodes=0)
        agent = tx.load(run)
        recwarn.clear()
        for kelvin in (295, 290_000, 290_000):
            agent.act({"kelvin": [kelvin, 0], "mode": 0}, 0.0)
        assert [str(w.message)[:68] for w in recwarn] == [
            "obs.kelvin[0] is 290000, but in training it lay between 290 and 291."
        ]
    about = json.loads(onnx.load(tx.export(run)[0]).metadata_props[-1].value)
    assert about["training_range"] == {"obs.kelvin": {"low": [290, 0], "high": [291, 0]}}
