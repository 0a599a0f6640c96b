"""The auto recipe's contract."""

import ast
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_run, build, quick_train
from onnx_model import OnnxModel
from sparse_envs import Corridor
from tianshou.algorithm.optim import AdamOptimizerFactory
from toy_envs import UNIT, Aim, Counter, Strict, image

import tianshou_ext as tx
from tianshou_ext.algorithms.base.recipe import Task
from tianshou_ext.nets.encoders import Encoder
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.prepare.description import describe

UNITS = {
    "plain": {},
    "small": {"reward_unit": 1e-6, "scale": (1e-6, 1e6, 1e-6), "shift": (1.0, -3e7, 0)},
    "large": {"reward_unit": 1e6, "scale": (1e6, 1.0, 7), "shift": (0, 1e9, 1e9)},
}
SHORT = {"dqn": {"steps": 1000}, "ppo": {"steps": 2560}, "redq": {"steps": 400, "updates_per_step": 2, "gamma": 0.5}}
OTHERS = {"rnn-sac": {"steps": 600, "gamma": 0.5}, "recurrent-ppo": {"steps": 3072}}
OTHERS |= {"maddpg": {"steps": 1000, "gamma": 0.5}, "mappo": {"steps": 3072}}


def planned(algorithm, env, *layers):
    plan = Plan.resolve(algorithm, env, *layers)
    return plan.fitted(describe(plan).task)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "waves"),
    [
        ("ppo", Corridor, {}, 32),
        ("dqn", "MountainCar-v0", {}, 32),
        ("dqn", "MountainCar-v0", {"steps": 1000}, 0),  # The trial cannot afford to see an episode end.
        ("ppo", Corridor, {"encoder": lambda space: torch.nn.Linear(1, 2)}, 0),
        ("ppo", lambda: Corridor(cells=1), {}, 0),
        ("ppo", "CartPole-v1", {}, 0),
        ("ppo", "Pendulum-v1", {}, 0),
        ("dqn", "Acrobot-v1", {}, 0),
    ],
)
def test_waves_are_for_a_few_fields_where_random_play_is_paid_alike(algorithm, env, settings, waves):
    assert planned(algorithm, env, settings).config.waves == waves


def test_waves_are_sines_and_cosines_of_the_vectors_alone():
    encoder = Encoder({"a": gym.spaces.Box(-9, 9, (1,)), "b": gym.spaces.Discrete(2)}, waves=4)
    assert encoder.waves.rates.abs()[0].tolist() == pytest.approx([1, 12 ** (1 / 3), 12 ** (2 / 3), 12])
    encoder.waves.rates[:] = torch.tensor([0, 0.5, 1, 1.5]) * np.pi
    found = encoder({"a": torch.ones(1, 1), "b": torch.tensor([1])})
    assert found[0].tolist() == pytest.approx([1, 0, 1, 0, 1, 0, -1, 1, 0, -1, 0], abs=1e-6)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "recurrent-ppo", "rnn-sac"])
@pytest.mark.parametrize(
    ("space", "given", "bits"),
    [
        (image(7, 7, 3), {}, True),
        (image(7, 7, 3), {"encoder": lambda space: torch.nn.Flatten()}, False),
        (image(16, 16, 3), {}, False),
        (gym.spaces.Box(0, 1, (7, 7, 3), np.uint8), {}, False),
        (gym.spaces.Box(0, 9, (7, 7, 3)), {}, False),
    ],
)
def test_a_small_grid_of_bytes_is_read_bit_by_bit(algorithm, space, given, bits):
    assert planned(algorithm, lambda: Strict(space, gym.spaces.Discrete(2)), given).config.cell_bits is bits


def test_the_first_layer_gets_each_bit_of_a_cell_whatever_the_normaliser_has_seen():
    space = gym.spaces.Dict(grid=gym.spaces.Box(0, 6, (5, 5, 2), np.uint8), size=gym.spaces.Box(0, 9, (1,), np.int64))
    policy = tx.PPO.from_spaces(space, gym.spaces.Discrete(2), recipe="auto", cell_bits=True).policy
    grid, seen = np.zeros((2, 5, 5, 2), np.uint8), []
    grid[0, 1, 2] = 6, 3
    policy.update_normalizer(obs := {"grid": grid, "size": np.array([[1], [3]])})
    encoder = next(part for part in policy.actor.modules() if isinstance(part, Encoder))
    encoder.parts[0].layers[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    features = encoder(policy.normalized({key: torch.tensor(value) for key, value in obs.items()}))
    assert seen[0][0, :, 1, 2].tolist() == [0, 1, 1, 1, 1, 0]  # Ones, twos and fours, of both channels.
    assert (seen[0].sum(), features[:, -1].tolist()) == (4, [-1, 1])


def aiming_pair(**units):
    """One agent of a team in each of two copies of `Aim`."""

    class Both(gym.Env):
        def __init__(self):
            self.envs = [Aim(**units), Aim(**units)]
            self.observation_space = gym.spaces.Tuple(env.observation_space for env in self.envs)
            self.action_space = gym.spaces.Tuple(env.action_space for env in self.envs)

        def reset(self, *, seed=None, options=None):
            return [env.reset(seed=seed if seed is None else seed + i)[0] for i, env in enumerate(self.envs)], {}

        def step(self, actions):
            *results, _ = zip(*(env.step(action) for env, action in zip(self.envs, actions, strict=True)), strict=True)
            return *results, {}

    return Both()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_short_run_learns_the_same_in_any_units(algorithm):
    scores, make = [], aiming_pair if ALGORITHMS[algorithm].algorithm.multi_agent else Aim
    for units in UNITS.values():
        kwargs = units | {"box": algorithm == "redq"}
        run = tx.train(algorithm, make, env_kwargs=kwargs, progress=False, eval_every=0, **(SHORT | OTHERS)[algorithm])
        scores.append(tx.evaluate(run, env=make).mean / units.get("reward_unit", 1))
    assert min(scores) > 3.6  # Of 4. Without reading both fields, at most 3.
    assert np.ptp(scores) < 0.1


@pytest.mark.parametrize("algorithm", SHORT)
def test_an_exported_agent_takes_raw_float64(algorithm):
    env = Aim(algorithm != "dqn", **UNITS["large"])
    run = quick_train(algorithm, lambda: Aim(algorithm != "dqn", **UNITS["large"]), lr=0.02)
    observations = [env.reset(seed=seed)[0] for seed in range(20)]
    expected = [tx.load(run).act(obs) for obs in observations]
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(OnnxModel(tx.export(run)[0], 20).act(observations, None, None), expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_recipe_chooses_only_what_it_may(algorithm):
    entry = ALGORITHMS[algorithm]
    for space, steps in itertools.product([UNIT, image(10, 10, 3), image(84, 84, 3)], [1, 10**4, 10**9]):
        chosen = entry.algorithm.auto(Task(space, UNIT, 3, steps))
        assert not chosen.keys() & {"num_envs", "steps", "prev_action", "prev_reward", "use_state"}
        assert Plan.resolve(algorithm, "any", chosen).values().items() >= chosen.items()


def test_it_never_sees_the_envs_name():
    by_id = planned("dqn", "Acrobot-v1")
    assert by_id.values() == planned("dqn", lambda: gym.make("Acrobot-v1")).values()
    assert by_id.values() != planned("dqn", "Acrobot-v1", {"recipe": "classic"}).values()


@pytest.mark.parametrize(("limit", "gamma"), [(3, 0.95), (200, 0.975), (10**5, 0.995), (None, 0.99)])
def test_the_discount_follows_the_time_limit(limit, gamma):
    def make():
        return gym.Wrapper(Counter() if limit is None else gym.wrappers.TimeLimit(Counter(), limit))

    assert planned("dqn", make).config.gamma == gamma
    assert planned("ppo", make).config.gamma == min(gamma, 0.99)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "recurrent-ppo"])
@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0"])
def test_one_env_gives_one_recipe_by_id_by_function_and_as_a_vector(algorithm, env):
    given = {"steps": 40_000, "num_envs": 4}
    ways = env, lambda: gym.make(env), lambda: gym.make_vec(env, 4, vectorization_mode="sync")
    by_id, *others = (planned(algorithm, way, given).values() for way in ways)
    assert others == [by_id, by_id]


def test_the_recipes_have_few_branches():
    """Each is a place where two envs may get different settings, and so where a preset could hide."""
    trees = [ast.parse(file.read_text()) for file in Path(tx.__file__).parent.glob("algorithms/*/recipe.py")]
    assert len(trees) == len(ALGORITHMS) + 1
    assert sum(isinstance(node, ast.If | ast.IfExp) for tree in trees for node in ast.walk(tree)) <= 35


def test_it_fits_itself_around_what_the_user_sets():
    assert planned("redq", "Pendulum-v1", {"subset_size": "11"}).config.ensemble_size == 11
    assert planned("redq", "Pendulum-v1", {"hidden_sizes": [7]}).config.critic_hidden_sizes == (7,)
    assert planned("redq", "Pendulum-v1", {"updates_per_step": 20}).config.actor_delay == 20
    assert planned("dqn", "CartPole-v1", {"steps": "2e5"}).config.eps_steps == 20_000


def test_a_classic_preset_stays_in_force_only_where_it_says_so():
    assert planned("dqn", "ALE/Pong-v5").run.recipe == "classic"
    assert not planned("dqn", "MountainCar-v0").config.param_noise
    assert planned("dqn", "MountainCar-v0", {"recipe": "classic"}).config.param_noise
    assert planned("dqn", "CartPole-v1").run.num_envs == 1


def test_constructors_stay_classic_unless_asked():
    assert not build(tx.DQN, Counter).settings.return_scaling
    policy = build(tx.DQN, Counter, recipe="auto").policy
    assert policy.normalizer is not None
    assert tx.DQN(policy=policy, optim=AdamOptimizerFactory(), recipe="auto").settings.return_scaling
    with pytest.raises(tx.UsageError, match="recipe must be 'auto' or 'classic'"):
        build(tx.DQN, Counter, recipe="best")


def test_a_run_says_where_its_settings_are_and_its_config_outlives_the_recipe(monkeypatch, capsys):
    first = quick_train("redq", "Pendulum-v1", progress=True)
    assert f"Its settings are in {first.path / 'config.toml'}." in capsys.readouterr().err
    assert "gamma = 0.975" in (first.path / "config.toml").read_text()
    monkeypatch.setattr(tx.REDQ, "auto", lambda task: {"gamma": 0.5, "dropout": 0.5})
    assert_same_run(first, tx.train(config=first.path / "config.toml"))


def endless(length):
    """It ends by itself after `length` steps, and states no limit."""
    env = Counter(longest=1)
    env.reset = lambda **kwargs: (Counter.reset(env, **kwargs), setattr(env, "length", length))[0]
    return env


@pytest.mark.parametrize("algorithm", ["rnn-sac", "recurrent-ppo"])
def test_memory_follows_the_length_of_an_episode(algorithm):
    short, long, unknown = (
        planned(algorithm, env) for env in (lambda: endless(3), lambda: endless(5000), "Blackjack-v1")
    )
    assert (short.run.episode_length, short.config.sequence_length, short.config.gamma) == (3, 8, 0.95)
    assert (long.run.episode_length, long.config.sequence_length, long.config.gamma) == (2000, 16, 0.99)
    assert (unknown.run.episode_length, unknown.config.sequence_length, unknown.config.gamma) == (None, 16, 0.99)
    assert planned(algorithm, Counter).run.episode_length is None  # It is cut at any step.
    assert planned(algorithm, "popgym-RepeatFirstEasy-v0").config.sequence_length == 51
    if algorithm == "rnn-sac":
        assert [(plan.config.burn_in, plan.config.stored_state) for plan in (short, long)] == [(0, True), (8, True)]
        assert not planned(algorithm, "Pendulum-v1", {"rnn_size": 512}).config.stored_state
        assert not planned(algorithm, "Pendulum-v1", {"alpha": 0.1}).config.centered_entropy


@pytest.mark.parametrize(
    ("fields", "actions", "copies"), [(3, 1, 1), (9, 20, 1), (12, 3, 4), (105, 8, 13), (5000, 1, 16)]
)
def test_redqs_critics_get_about_as_many_inputs_from_the_action_as_from_the_observation(fields, actions, copies):
    spaces = gym.spaces.Box(-1, 1, (fields,)), gym.spaces.Box(-1, 1, (actions,))
    critic = tx.REDQ.from_spaces(*spaces, recipe="auto").critic
    seen = []
    critic.mlp.forward = lambda inputs, *_: seen.append(inputs)
    critic(torch.zeros(1, fields), torch.ones(1, actions))
    assert seen[0].tolist() == [[0] * fields + [1] * (copies * actions)]


@pytest.mark.parametrize(("steps", "num_envs"), [(10_000, 8), (10_000, 64), (10**6, 8), (10**6, 3)])
def test_a_collection_of_recurrent_ppo_holds_whole_episodes_of_every_env(steps, num_envs):
    plan = planned("recurrent-ppo", "popgym-CountRecallEasy-v0", {"steps": steps, "num_envs": num_envs})
    assert (plan.config.sequence_length, plan.run.collect_steps % (51 * num_envs)) == (51, 0)


@pytest.mark.parametrize("algorithm", ["rnn-sac", "recurrent-ppo"])
def test_a_one_hot_previous_action_is_not_standardised(algorithm):
    run = quick_train(algorithm, "popgym-CountRecallEasy-v0")
    obs = {"obs": torch.zeros(1, 2), "prev_action": torch.eye(27)[:1], "prev_reward": torch.ones(1, 1)}
    seen = tx.load(run).policy.normalized(obs)
    assert torch.equal(seen["prev_action"], obs["prev_action"])
    assert seen["prev_reward"] != 1


@pytest.mark.parametrize(("fields", "actions", "decay"), [(24, 1, 0), (25, 1, 0.1), (105, 8, 0), (49, 2, 0.1)])
def test_fields_decay_only_from_nothing_and_where_there_are_many_for_each_action_value(fields, actions, decay):
    spaces = gym.spaces.Box(-1, 1, (fields,)), gym.spaces.Box(-1, 1, (actions,))
    assert tx.REDQ.auto(Task(*spaces))["field_decay"] == decay
    assert tx.REDQ.auto(Task(*spaces, given={"demonstrations": "logs.npz"}))["field_decay"] == 0


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("mappo", "mpe/simple_spread-v4"), ("maddpg", "mpe/simple_spread-v4"), ("rnn-sac", "popgym-CountRecallEasy-v0")],
)
def test_neither_a_teams_fields_nor_a_previous_action_count_as_clutter(algorithm, env):
    assert planned(algorithm, env).config.field_decay == 0


def test_a_board_games_horizon_is_the_length_of_a_random_game():
    """Random connect four lasts about 21 moves, of which the first seat makes 11."""
    assert planned("ppo", "classic/connect_four-v3").config.gamma == pytest.approx(1 - 1 / 11, abs=0.012)
    tasks = [Task(image(9, 9, 2), gym.spaces.Discrete(9), self_play=True, game_moves=moves) for moves in (2, 40, 900)]
    assert [tx.PPO.auto(task)["gamma"] for task in tasks] == [0.9, 0.975, 0.99]


def test_the_entropy_bonus_falls_unless_the_user_gave_one():
    for algorithm, env, first in [
        ("recurrent-ppo", "CartPole-v1", 0.1),
        ("ppo", "classic/connect_four-v3", 0.3),
        ("mappo", "mpe/simple_spread-v4", 0.1),
    ]:
        assert planned(algorithm, env, {"steps": 900}).config.ent_coef_schedule == ((0, first), (900, 0))
        assert planned(algorithm, env, {"ent_coef": 0.0}).config.ent_coef_schedule is None


def test_a_team_with_a_box_action_keeps_its_small_entropy_bonus():
    config = planned("mappo", "mpe/simple_spread-v4", {"env_kwargs": {"continuous_actions": True}}).config
    assert (config.ent_coef, config.ent_coef_schedule) == (0.01, None)


def test_a_teams_sums_are_cut_only_after_a_rule_or_logs():
    assert tx.MADDPG.auto(Task())["cut_n_step"] is False
    assert tx.MADDPG.auto(Task(given={"demonstrations": "logs.npz"}))["cut_n_step"] is True


@pytest.mark.parametrize(("actions", "cuts"), [(gym.spaces.Discrete(2), False), (UNIT, True)])
def test_recurrent_sac_keeps_sums_of_choices_whole_but_not_after_logs(actions, cuts):
    assert tx.RNNSAC.auto(Task(UNIT, actions, 500))["cut_n_step"] is cuts
    assert tx.RNNSAC.auto(Task(UNIT, actions, 500, given={"demonstrations": "logs.npz"}))["cut_n_step"] is True


@pytest.mark.parametrize(("limit", "matches"), [(200, True), (500, False), (None, False)])
def test_recurrent_sac_copies_its_critics_only_over_a_short_horizon(limit, matches):
    chosen = tx.RNNSAC.auto(Task(UNIT, gym.spaces.Discrete(2), limit))
    assert (chosen.get("match_critics", False), chosen["lr"]) == (matches, 3e-3 if matches else 1e-3)
