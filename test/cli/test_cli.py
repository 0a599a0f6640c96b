import json
import re
import tomllib
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from helpers import (
    quick_train,
)

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.plan.table import ALGORITHMS

MISTAKES = {
    "trian": "Did you mean 'train'",
    "train dqn": "Name an algorithm and an env",
    "train dqm CartPole-v1": "Did you mean 'dqn'",
    "train dqn Cartpole-v1": "Did you mean 'CartPole-v1'",
    "train maddpg mpe/simple_spred-v4": "Did you mean 'mpe/simple_spread-v4'",
    "train dqn nowhere:make": "no module 'nowhere'",
    "train dqn toy_envs:Countr": "Did you mean 'Counter'",
    "train dqn CartPole-v1 --gama 0.9": "Did you mean 'gamma'",
    "train dqn CartPole-v1 --epochs 3": "belongs to ppo",
    "train dqn CartPole-v1 --gamma 1.5": "gamma must be at least 0 and at most 1",
    "train dqn CartPole-v1 --lr -1e-3": "lr must be greater than 0",
    "train dqn CartPole-v1 --lr nan": "finite number",
    "train dqn CartPole-v1 --steps": "needs a value",
    "train dqn CartPole-v1 --dueling false": "--no-dueling",
    "train dqn CartPole-v1 --hidden-sizes 64 0": "at least 1",
    "train dqn CartPole-v1 --env-kwargs colour=red": "does not accept",
    "train dqn CartPole-v1 --config missing.toml": "Cannot read",
    "train dqn CartPole-v1 --buffer-size 1e12": "GB",
    "train dqn CartPole-v1 --device gpu": "auto, cpu, cuda or cuda:N",
    f"train dqn CartPole-v1 --device cuda:{torch.cuda.device_count()}": "CUDA GPU",
    "train dqn Pendulum-v1": "Use PPO",
    "train redq CartPole-v1": "Use PPO",
    "train redq Pendulum-v1 --subset-size 11 --ensemble-size 10": "at most ensemble_size",
    "train ppo mpe/simple_spread-v4": "Use mappo or maddpg",
    "train maddpg CartPole-v1": "needs a PettingZoo env",
    "train maddpg mpe/simple_spread-v4 --score agnt_0": "Did you mean 'agent_0'",
    "sweep ppo CartPole-v1 --grid lr=1,-1": "greater than 0",
    "sweep dqn Pendulum-v1": "Use PPO",
    "resume nothing": "not a run folder",
    "eval nothing --episodes many": "--episodes",
    "export": "required",
    "plot .": "no run",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_mistakes_get_one_message_before_anything_is_written(command, capsys, tmp_path):
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("error:")) == ("", 1)
    assert MISTAKES[command] in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_help_explains_every_setting(algorithm, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", algorithm, "--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert stop.value.code == 0
    for name, about in ALGORITHMS[algorithm].declarations().items():
        assert f"--{name.replace('_', '-')}" in text
        assert about.help[:12] in text


def test_flags_reach_the_run_and_eval_reports_each_agent(capsys):
    flags = "--steps 1e2 --warmup_steps=40 --num-envs 2 --batch-size 8 --hidden-sizes 8 4"
    flags += " --twin-critics --no-share-parameters"
    flags += " --max-grad-norm none --eval-episodes 1 --env-kwargs N=2 continuous_actions=true --out a"
    assert main(f"train maddpg mpe/simple_spread-v4 {flags}".split()) == 0
    out, err = capsys.readouterr()
    assert "The run is in a" in out
    assert "100/100" in err
    expected = {
        "steps": 100,
        "warmup_steps": 40,
        "hidden_sizes": [8, 4],
        "twin_critics": True,
        "share_parameters": False,
    }
    expected |= {"max_grad_norm": "none", "env_kwargs": {"N": 2, "continuous_actions": True}}
    assert expected.items() <= tomllib.loads(Path("a/config.toml").read_text()).items()
    assert main(["eval", "a", "--episodes", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["agents"]) == ["agent_0", "agent_1"]
    assert result["mean"] == pytest.approx(np.mean([agent["mean"] for agent in result["agents"].values()]))
    assert result["returns"] == tx.evaluate("a", episodes=3).returns.tolist()


@pytest.mark.parametrize(
    ("algorithm", "env", "file"),
    [("recurrent-ppo", "tianshou_ext/PendulumNoVel-v1", "a.gif"), ("maddpg", "mpe/simple_spread-v4", "a.mp4")],
)
def test_record(algorithm, env, file):
    assert main(["record", str(quick_train(algorithm, env).path), "--out", file, "--max-frames", "6"]) == 0
    frames = imageio.imread(file, index=None)
    assert len(frames) == 6
    assert (frames[0] != frames[-1]).any()


def test_plot_groups_seeds(monkeypatch):
    from matplotlib.figure import Figure

    runs = [quick_train("ppo", "Pendulum-v1", seed=seed, lr=lr) for lr, seed in ((0.1, 0), (0.1, 1), (0.2, 0))]
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *args, **kwargs: (figures.append(self), save(self, *args, **kwargs))
    )
    assert main(["plot", "runs"]) == 0
    (axes,) = figures[0].axes
    assert [line.get_label() for line in axes.lines] == ["ppo lr=0.1 (2 seeds)", "ppo lr=0.2"]
    finals = [run.metrics()["eval/score"][-1] for run in runs[:2]]
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(np.mean(finals))
    band = axes.collections[0].get_paths()[0].vertices
    reach = 12.7062 * np.ptp(finals) / 2  # Student's t for two seeds, times their standard error.
    assert sorted(set(band[band[:, 0] == 96, 1])) == pytest.approx(np.mean(finals) + np.array([-reach, reach]), 1e-4)
    assert imageio.imread("runs/curves.png").ndim == 3


@pytest.mark.parametrize("command", ["plot", "record", "export"])
def test_a_place_that_cannot_be_written_is_one_message(command, capsys):
    run, name = quick_train("ppo", "CartPole-v1", steps=32), {"plot": "a.png", "record": "a.gif", "export": "a.onnx"}
    assert main([command, str(run.path), "--out", str(run.path / "final.npz" / name[command])]) == 2
    assert re.fullmatch(r"error: Cannot write .*\n", capsys.readouterr().err)
