"""What programs rely on beside the code in the docs."""

import os
import signal

import pytest
from helpers import build, quick_train
from processes import finish
from toy_envs import Counter

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.settings.retired import RETIRED


@pytest.mark.parametrize("name", RETIRED)
def test_a_retired_setting_says_what_to_do(name, tmp_path, capsys):
    (tmp_path / "c.toml").write_text(f"{name} = true")
    for call in (
        lambda: tx.train("ppo", "CartPole-v1", **{name: True}),
        lambda: tx.train("auto", "CartPole-v1", config="c.toml"),
        lambda: build(tx.DQN, Counter, **{name: True}),
    ):
        with pytest.raises(tx.UsageError, match=f"{name} is retired. {RETIRED[name][:10]}"):
            call()
    assert main(["train", "ppo", "CartPole-v1", f"--{name.replace('_', '-')}"]) == 2
    assert "is retired" in capsys.readouterr().err


def test_the_help_starts_with_the_settings_that_a_user_may_want(capsys):
    with pytest.raises(SystemExit):
        main(["train", "ppo", "--help"])
    text = capsys.readouterr().out
    places = [text.index(words) for words in ("How long to train", "--steps", "--baseline", "advanced", "--eps-clip")]
    assert places == sorted(places)


def test_results_and_errors_keep_their_attributes():
    run = quick_train("ppo", "CartPole-v1", steps=32)
    result = tx.evaluate(run.path, episodes=2)
    assert (result.mean, result.std) == (result.returns.mean(), result.returns.std())
    assert (result.lengths.tolist(), result.agent_returns) == (result.returns.tolist(), {})
    assert issubclass(tx.UsageError, ValueError)
    assert issubclass(tx.TrainingError, RuntimeError)


def test_exit_codes():
    def interrupted(number):
        def step(self, action):
            os.kill(os.getpid(), number)
            return original(self, action)

        original, Counter.step = Counter.step, step
        return main(["train", "ppo", "toy_envs:Counter"])

    assert main(["--version"]) == main(["train", "ppo", "CartPole-v1", "--steps", "16"]) == 0
    assert main(["train", "dqn", "toy_envs:Faulty", "--env-kwargs", "fault=obs"]) == 1
    assert main(["train", "ppo", "CartPole-v1", "--steps", "0"]) == 2
    assert finish(lambda: interrupted(signal.SIGINT))[0] == 130
    assert finish(lambda: interrupted(signal.SIGTERM))[0] == 143
