"""The examples run, and so do the code and commands in the README and the docs, with every run cut short."""

import itertools
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.plan.plan import Plan
from tianshou_ext.store.config_file import read_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def made(folder, *names):
    return all(Path(folder, name).stat().st_size for name in names)


def repeated(first):
    (again,) = Path("runs").glob("ppo-CartPole-v1-*")
    return read_config(again / "config.toml")["gamma"] == read_config(first / "config.toml")["gamma"] == 0.98


OUTCOMES = {
    "README.md": lambda names, printed: made("runs/memory", "policy.onnx", "final.npz"),
    "runs.md": lambda names, printed: (
        made("runs/first", "curves.png", "agent.gif", "best.npz", "versions.json")
        and len(json.loads(next(line for line in printed.splitlines() if line.startswith("{")))["returns"]) == 20
        and repeated(Path("runs/first"))
    ),
    "your-env.md": lambda names, printed: tx.load("runs/corridor").act(0, info={"action_mask": [0, 1]}) == 1,
    "judging.md": lambda names, printed: (
        made("runs/pole", "verdict.json", "report.html") and list(names["comparison"]) == ["rule", "agent", "chance"]
    ),
    "deploy.md": lambda names, printed: (
        [given.name for given in names["model"].get_inputs()] == ["obs", "reward", "state"]
        and names["env"].action_space.contains(names["action"][0])
    ),
    "scaling-out.md": lambda names, printed: made("runs/lr", "lr=0.001/seed-0/score.json", "results.csv", "curves.png"),
    "customizing.md": lambda names, printed: (
        made("runs/tuned", "final.npz") and "eval/info/tilt" in tx.Run("runs/upright").metrics()
    ),
    "your-rule.md": lambda names, printed: made("runs/guided", "copy.npz") and made("runs/imitated", "final.npz"),
    "limits.md": lambda names, printed: "train/price/strain" in tx.Run("runs/gentle").metrics(),
    "sparse-rewards.md": lambda names, printed: (
        read_config(next(Path("runs").glob("*/config.toml")))["hindsight"] == 0.8
    ),
    "several-agents.md": lambda names, printed: re.search(r"^\{'listener_0': \d\}$", printed, re.MULTILINE),
    "plain-tianshou.md": lambda names, printed: names["algorithm"].progress["updates"] == 400 * 0.25,
}
"""What each page says that its code leaves behind. A cut run learns nothing, so none is a score."""


@pytest.mark.parametrize("name", ["dqn", "ppo", "redq", "rnn_sac", "recurrent_ppo", "maddpg", "mappo"])
def test_examples(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "16"])
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["algorithm"].progress["updates"] > 0


def test_the_demo_solves_its_env(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    score, picture = re.search(r"episodes: (\S+) of.*curve is (\S+)\.", capsys.readouterr().out, re.DOTALL).groups()
    assert float(score) >= 475
    assert Path(picture).exists()


@pytest.fixture
def short_runs(monkeypatch):
    """Shortens every run, after its settings have been checked."""
    resolve = Plan.resolve

    def shortened(*args, **kwargs):
        plan = resolve(*args, **kwargs)
        warmup = (
            {"warmup_steps": 40, "updates_per_step": 0.05, "buffer_size": 2000}
            if "warmup_steps" in plan.values()
            else {}
        )
        return plan.with_run(steps=min(plan.run.steps, 160), eval_episodes=1, progress=False, compile=False, **warmup)

    monkeypatch.setattr(Plan, "resolve", shortened)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("own_env", r"(?s)Nothing is wrong.*Open \S+report.html\nOn a Friday .* \[\[\d+"),
        ("pid", r"(?s)pid less this.*its copy.*the agent"),
        ("encoder", "at rest: [01]"),
        ("curriculum", r"full gravity: -\d"),
        ("optuna_study", "Best: {'lr'"),
        ("tictactoe", "You win|A draw|You lose"),
        ("batched", "Metres from the goal"),
        ("from_logs", r"(?s)1,440 rows in 30 episodes.*{'pump': \d.*report.html.*array"),
        ("travel", "travel, at most 2.5"),
    ],
)
def test_the_examples_of_runs_when_cut_to_160_steps(name, outcome, short_runs, monkeypatch, capsys):
    answers = itertools.cycle("y012345678")
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert re.search(outcome, capsys.readouterr().out)


def test_weights_and_biases_gets_the_rows():
    subprocess.run([sys.executable, ROOT / "examples/wandb_offline.py"], check=True, capture_output=True)
    (record,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"explained_variance" in record.read_bytes()


@pytest.mark.parametrize("page", [page for page in PAGES if FENCE.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_on_each_page_runs_when_cut_to_160_steps(page, short_runs, capsys):
    """Blocks marked `text` are not run. A block that starts with `# NAME.ext` is saved as that file."""
    namespace = {"__name__": "__main__"}
    for language, code in FENCE.findall(page.read_text()):
        if saved := re.match(r"# (\w+\.\w+)\n", code):
            Path(saved[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.splitlines():
                command, *args = shlex.split(line, comments=True)
                assert command != "tianshou-ext" or main(args) == 0, line
    if page.name in OUTCOMES:
        assert OUTCOMES[page.name](namespace, capsys.readouterr().out)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_settings_page_is_current_and_every_public_name_is_documented():
    writer = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert writer["page"]() == (ROOT / "docs/settings.md").read_text(), "run `make docs`"
    assert writer["keywords"]() == (ROOT / "tianshou_ext/settings/keywords.py").read_text(), "run `make docs`"
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in tx.__all__ if f"`{name}" not in reference] == []
