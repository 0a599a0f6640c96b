import numpy as np
import pytest
from helpers import quick_train

import tianshou_ext as tx
from tianshou_ext.envs.vector.atari import atari_vector
from tianshou_ext.envs.vector.native import NativeEnvs

ale = pytest.importorskip("ale_py")
GAME = "ALE/Breakout-v5"


def test_the_vector_shows_and_pays_what_the_single_env_does(monkeypatch):
    made = ale.vector_env.AtariVectorEnv
    monkeypatch.setattr(ale.vector_env, "AtariVectorEnv", lambda *args, **given: made(*args, **given | {"noop_max": 0}))
    single, vector = (
        tx.make_env(GAME, repeat_action_probability=0.0),
        atari_vector(GAME, {"repeat_action_probability": 0.0}, 2),
    )
    single.env.noop_max = 0
    np.testing.assert_array_equal(vector.reset(seed=0)[0][1], single.reset(seed=0)[0])
    ends, over = 0, False
    for action in np.random.default_rng(0).integers(4, size=700):
        expected = (single.reset()[0], 0, False, False) if over else single.step(action)[:4]
        found = [part[1] for part in vector.step(np.array([0, action]))[:4]]
        assert tuple(found[1:]) == expected[1:]
        if not (over := expected[2]):  # The last frames differ in when they are pooled, and no value is read there.
            np.testing.assert_array_equal(found[0], expected[0])
        ends += over
    assert ends >= 2


def test_its_actions_are_sticky_and_its_rewards_are_not_clipped(monkeypatch):
    monkeypatch.setattr(
        ale.vector_env, "AtariVectorEnv", lambda *args, **given: (asked.update(given), made(*args, **given))[1]
    )
    asked, made = {}, ale.AtariVectorEnv
    atari_vector(GAME, {}, 2)
    assert (asked["repeat_action_probability"], asked["reward_clipping"], asked["noop_max"]) == (0.25, False, 30)


@pytest.mark.parametrize(
    ("settings", "in_vector"),
    [({}, True), ({"num_envs": 1}, False), ({"seed_episodes": True}, False), ({"env_kwargs": {"mode": 4}}, False)],
)
def test_several_copies_train_in_it_unless_they_need_single_envs(settings, in_vector):
    seen = []
    callbacks = [lambda progress: seen.append(isinstance(progress.envs, NativeEnvs))]
    quick_train("ppo", GAME, steps=32, eval_episodes=1, callbacks=callbacks, **settings)
    assert set(seen) == {in_vector}
