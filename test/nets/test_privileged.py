"""What is `critic_only` moves the critics, and never an action."""

import functools

import numpy as np
import pairs
import pytest
from helpers import quick_train
from onnx_model import OnnxModel

import tianshou_ext as tx

PLAIN = {name: values[0] for name, values in pairs.FEATURES.items()} | {"observations": "dict", "actions": "box"}


def env_for(algorithm):
    return functools.partial(pairs.make, PLAIN | {"algorithm": algorithm})


@pytest.mark.parametrize("encoder", [None, pairs.Encoder])
@pytest.mark.parametrize("algorithm", ["ppo", "recurrent-ppo", "redq", "rnn-sac", "mappo", "maddpg"])
def test_only_the_critics_have_weights_for_it(algorithm, encoder):
    def weight_counts(**settings):
        env = env_for(algorithm)()
        env = tx.ParallelEnvAdapter(env) if algorithm in pairs.TEAMS else env
        kind = getattr(tx, {"recurrent-ppo": "RecurrentPPO"}.get(algorithm, algorithm.upper().replace("-", "")))
        built = kind.from_spaces(env.observation_space, env.action_space, encoder=encoder, **settings)
        critics = [part for name, part in built.named_children() if name.startswith("critic") and "optim" not in name]
        actor = getattr(built.policy, "actor", None) or built.policy.actors
        return [sum(p.numel() for part in parts for p in part.parameters()) for parts in ([actor], critics)]

    actor, critics = weight_counts()
    blind_actor, same_critics = weight_counts(critic_only=["mode"])
    assert blind_actor < actor
    assert same_critics == critics > 0


@pytest.mark.parametrize("algorithm", pairs.TEAMS)
def test_a_team_acts_without_it(algorithm):
    run = quick_train(algorithm, env_for(algorithm), critic_only=["mode"])
    obs = {"level": np.float32([1, -2])}
    action = tx.load(run).act({"p_1": obs})["p_1"]
    np.testing.assert_array_equal(action, tx.load(run).act({"p_1": obs | {"mode": 2}})["p_1"])
    np.testing.assert_allclose(OnnxModel(tx.export(run)[1], 1).act([obs], None, None)[0], action, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"critic_only": ["mood"]}, "mode"),
        ({"critic_only": ["mode", "level"]}, "see nothing"),
        ({"critic_only": ["mode"], "share_layers": True}, "share_layers"),
    ],
)
def test_what_cannot_be_kept_from_the_actor_is_refused(settings, words):
    with pytest.raises(tx.UsageError, match=words):
        quick_train("ppo", env_for("ppo"), **settings)
